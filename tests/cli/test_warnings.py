"""A row or a flag that will not do what it seems to gets one warning, and the job runs."""

import json

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatFields
from openai.types.completion_create_params import CompletionCreateParamsBase as TextFields

from sparsegen.runtime.io import foreign_fields, streams
from sparsegen.runtime.requests.fields import USUAL
from support.command import gen, read_rows, write_rows

ROW = {"prompt": "a", "max_tokens": 1}
IGNORED = {
    "sampling_params": ({"temperature": 1}, "up beside the prompt"),
    "extra_body": ({"top_k": 1}, "up beside the prompt"),
    "json_schema": ('{"type": "object"}', "response_format"),
    "regex": ("a+", "structured_outputs"),
    "lora_path": ("adapter", "--lora"),
    "reasoning_effort": ("low", "chat_template_kwargs"),
    "chat_template": ("{{ x }}", "--chat-template"),
}


@pytest.fixture
def warnings_of(run, tmp_path):
    def warnings_of(rows, *flags):
        done = run(write_rows(tmp_path / "in.jsonl", *rows), "--overwrite", *flags)
        assert done.exit_code == 0, done.stderr
        return [line for line in done.stderr.splitlines() if line.startswith("warning: ")]

    return warnings_of


def call(**body):
    return {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "a"} | body}


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_another_engines_field_says_how_to_get_its_effect(warnings_of, tmp_path, flags):
    fields = {name: value for name, (value, _) in IGNORED.items()}
    said = warnings_of([ROW, ROW | fields, ROW | fields], *flags)
    for warning, (name, (_, advice)) in zip(said, IGNORED.items(), strict=True):
        assert f"line 2: the field {name!r} is only copied to meta" in warning
        assert advice in warning
    if not flags:
        plain, marked, _ = read_rows(tmp_path / "in.out.jsonl")
        assert (marked["meta"], marked["token_ids"]) == (fields, plain["token_ids"])


def test_the_users_own_fields_and_idle_values_get_no_warning(warnings_of):
    own = {"topic": "x", "answer": 1, "model": "m", "task": "t", "user": "u", "reasoning": "r"}
    idle = {"regex": None, "num_beams": "1", "sampling_params": {}, "tool_choice": "none"}
    assert warnings_of([ROW | own | idle]) == []


def test_no_field_of_openais_is_overlooked():
    known = {*USUAL.body.options, *foreign_fields.SERVING, "model"}
    assert {*ChatFields.__annotations__, *TextFields.__annotations__} - known == set()


def test_a_batch_body_has_no_fields_of_the_users_own(warnings_of):
    body = {"max_tokens": 1, "temperature": 0, "user": "u", "task": "t", "regex": "a"}
    unknown, known = warnings_of([call(**body) | {"topic": "mine"}] * 2)
    assert ("'task' has no effect" in unknown, "'regex'" in known) == (True, True)


def test_a_field_that_beats_a_flag_is_named(warnings_of, tmp_path):
    rows = [ROW | {"n": 1, "top_k": 3, "stop": "x"}, *[ROW | {"n": 2, "temperature": 21.5}] * 2]
    n, temperature = warnings_of(rows, "--n", 1, "--temperature", 0, "--stop", "x")
    assert "line 2: the row's own n, 2, wins over the job's 1" in n
    assert "own temperature, 21.5, wins over the job's 0.0" in temperature
    assert len(read_rows(tmp_path / "in.out.jsonl")[1]["samples"]) == 2


def test_a_batch_body_is_told_what_is_used(warnings_of, tiny):
    length, temperature, model = warnings_of([call(model="gpt-4o")] * 2, "--max-model-len", 4)
    assert "no max_tokens gets 256" in length
    assert "no temperature gets 0" in temperature
    assert (
        f'"gpt-4o", and its answer repeats that name, but every row runs on {tiny("llama")}'
        in model
    )
    same = call(model=f"owner/{tiny('llama').name}")
    assert warnings_of([same], "--max-tokens", 1, "--temperature", 1) == []


def test_a_backslash_in_a_flag(warnings_of):
    [warning] = warnings_of([ROW], "--stop", r"\n\n", "--stop", "\n\n")
    assert warning.endswith(r"type it in bash or zsh as $'\n\n'")


def test_an_input_with_no_rows(warnings_of):
    [warning] = warnings_of(["", " "])
    assert warning.endswith("in.jsonl has no rows")
    assert warnings_of([ROW], "--limit", 0) == []


@pytest.mark.parametrize("filler", ["\n", "x"])
def test_a_long_first_pass_says_how_far_it_is(tmp_path, monkeypatch, filler):
    source = write_rows(tmp_path / "in.jsonl", filler * 3_000_000, json.dumps(ROW))

    monkeypatch.setattr(streams, "FIRST_NOTICE_S", 0)
    monkeypatch.setattr(streams, "NOTICE_EVERY_S", 0)
    said = gen("run", source, "-m", tmp_path / "no/model").stderr
    assert all(f"Reading {source}: {size} MB so far" in said for size in (1, 2, 3))
