"""Runs the commands of docs/recipes.md as they stand there, but on tiny models."""

import json
import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from support.command import gen, read_rows

ROOT = Path(__file__).parents[2]
SECTIONS = re.split(r"^## (.+)\n", (ROOT / "docs/recipes.md").read_text(), flags=re.MULTILINE)[1:]
RECIPES = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))


@pytest.fixture
def cook(tiny, tmp_path, monkeypatch):
    """The results of each command of a recipe. A later flag takes an earlier one's place."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)

    def cook(title, *flags):
        for block in re.findall(r"```sh\n(.*?)```", RECIPES[title], re.DOTALL):
            program, *words = shlex.split(block.replace("\\\n", " "))
            done = gen(*words, "-m", tiny("llama"), *flags)
            assert (program, done.exit_code) == ("gen", 0), done.stderr
            yield read_rows(Path(words[words.index("-o") + 1]))

    return cook


def test_every_recipe_has_a_test():
    assert [title for title in RECIPES if f'cook("{title}"' not in Path(__file__).read_text()] == []


def test_synthetic_data(cook):
    [rows] = cook("Synthetic data from a table", "--max-tokens", 8)
    assert rows[2]["meta"] == {"topic": "salt, sugar and fat", "reader": "a home cook"}
    prompt = "user: Explain salt, sugar and fat to a home cook, in one paragraph.|"
    assert rows[2]["prompt_tokens"] == len(prompt)
    assert [len({sample["text"] for sample in row["samples"]}) for row in rows] == [2, 2, 2]


def test_distillation(cook):
    Path("thinks.jinja").write_text("{{ messages[0].content }}<think>")
    small = "--chat-template", "thinks.jinja", "--thinking-token-budget", 8, "--max-tokens", 24
    [rows] = cook("Distillation from a reasoning model", *small)
    assert [row["meta"] for row in rows] == [{"answer": "60"}, {"answer": "820"}]
    for row in rows:
        reasoning, content = map(str.strip, row["text"].split("</think>"))
        assert (row["reasoning"], row["content"]) == (reasoning, content)


def test_labelling(cook):
    labels, sentiments = cook("Labelling with a schema", "--max-tokens", 60)  # a token is a byte
    schema = json.loads(Path("examples/label.schema.json").read_text())
    for label, sentiment in zip(labels, sentiments, strict=True):
        jsonschema.validate(json.loads(label["text"]), schema)
        assert sentiment["text"] in ("positive", "negative")
        assert len(sentiment["top_logprobs"][0]) == 2


def test_moving_from_vllm(cook, speaker):
    [lines] = cook("Moving from `vllm run-batch`", "-m", speaker(False))
    chat, text = (line["response"]["body"] for line in lines)
    assert ChatCompletion.model_validate(chat).choices[0].message.content
    assert Completion.model_validate(text).choices[0].text
