"""`--template` makes prompts from a row's fields, which are all data."""

import shutil

import pytest

from sparsegen.runtime.errors import RowError
from sparsegen.runtime.io.row_template import RowTemplate
from support.command import read_rows, write_rows


def test_a_template_gives_the_results_of_its_prompts(run, tmp_path):
    fields = {"prompt": "{{ 7 * 7 }}", "n": 3, "messages": None}
    source = write_rows(tmp_path / "in.jsonl", {"id": "a"} | fields, {"id": "b", "n": 1})
    (file := tmp_path / "t.jinja").write_text(
        "Q{{ n }}:\n{{ prompt }}\n", "utf-8-sig", newline="\r\n"
    )
    assert run(source, "--template", f"@{file}", "--max-tokens", 2).exit_code == 1
    good, bad = read_rows(tmp_path / "in.out.jsonl")
    plain = write_rows(tmp_path / "plain.jsonl", {"id": "a", "prompt": "Q3:\n{{ 7 * 7 }}"})
    run(plain, "--max-tokens", 2)
    assert [good] == [row | {"meta": fields} for row in read_rows(tmp_path / "plain.out.jsonl")]
    error = {"code": "template", "message": "'prompt' is undefined; the row has 'id', 'n'"}
    assert bad == {"id": "b", "line": 2, "error": error, "meta": {"n": 1}}
    assert "changed: template" in run(source, "--template", "{{ n }}", "--max-tokens", 2).stderr


def test_a_dry_run_shows_the_first_prompt(run, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    (model / "chat_template.jinja").write_text("<{{ messages[0].role }}>{{ messages[0].content }}")
    (source := tmp_path / "in.csv").write_text("My sheet\nTopic;Two words\n\x1bcats;007\ndogs;1\n")
    template = "On {{ topic }}\n{{ row['two words'] }}"
    done = run(source, "-m", model, "--template", template, "--chat", "--dry-run")
    assert "line 1, as the model gets it:\n  | <user>On \\x1bcats\n  | 007\n" in done.stderr


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--template", "{{ a"], "--template is broken"),
        (["--template", "{{ a | nothing }}"], "--template is broken"),
        (["--template", "{{ b }}"], "in the first, 'b' is undefined; the row has 'a'"),
        (["--template", "@/no/such/file"], "cannot read --template"),
        (["--template", "{{ a }}", "--prompt-field", "a"], "not both"),
    ],
)
def test_a_mistake_is_told_before_the_model_loads(run, tmp_path, flags, words):
    done = run(write_rows(tmp_path / "in.jsonl", {"a": 1}), "-m", "/no/such/model", *flags)
    assert (done.exit_code, words in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "{{ null }}",
        "{{ null | trim }}",
        "{{ row.null }}",
        "{{ a.__class__.__mro__ }}",
        "{{ 'x' * 10**8 }}",
        "{{ a / 0 }}",
        "{% include 'other' %}",
    ],
)
def test_a_row_fails_for_what_cannot_be_printed(text):
    with pytest.raises(RowError):
        RowTemplate(text).render({"a": 1, "null": None})


def test_a_template_may_test_for_null():
    text = "{% if a is not none %}{{ a }}{% endif %}{{ b or 'B' }}{{ c | default('C') }}"
    assert RowTemplate(text).render(dict.fromkeys("abc")) == "BC"
