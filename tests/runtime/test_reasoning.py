"""Reasoning through the engine, on a model that writes a script."""

import json
from functools import cache

import pytest

from sparsegen.runtime import SetupError
from support.engines import LOSSLESS, load
from support.scripted import END, say

# Opener, closer, and what stands between the closer and the answer.
MARKERS = {
    "qwen3": ("<think>", "</think>", ""),
    "mistral": ("[THINK]", "[/THINK]", ""),
    "gemma4": ("<|channel>thought", "<channel|>", ""),
    "openai_gptoss": (
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
    ),
}
DIGITS = {"json": {"type": "integer", "minimum": 10, "maximum": 99}}
in_each_format = pytest.mark.parametrize("parser", MARKERS)
either_way = pytest.mark.parametrize("has_markers", [True, False], ids=["tokens", "spelled"])


@pytest.fixture(scope="module")
def engines(speaker):
    return cache(lambda parser, marked=True: load(speaker(marked), reasoning_parser=parser))


@in_each_format
@pytest.mark.parametrize("is_opened", [False, True])
def test_reasoning_is_split_from_the_answer(engines, parser, is_opened):
    opener, closer, between = MARKERS[parser]
    text = f"{'' if is_opened else opener}\nWhy?\n{closer}{between}\n\nSo."
    result = say(engines(parser), text, begun=opener * is_opened, n=2)
    assert [(s.reasoning, s.content) for s in (result, *result.samples)] == [("Why?", "So.")] * 3
    assert result.text == say(engines(None), text).text
    assert say(engines(parser), text, skip_special_tokens=False).text == text


def test_without_a_parser_nothing_is_split(engines):
    result = say(engines(None), "<think>a</think>b")
    assert (result.text, result.reasoning, result.content) == ("<think>a</think>b", None, None)


@in_each_format
@either_way
@pytest.mark.parametrize(("budget", "is_opened"), [(0, True), (5, False)])
def test_the_budget_closes_the_reasoning(engines, parser, has_markers, budget, is_opened):
    (opener, closer, between), engine = MARKERS[parser], engines(parser, has_markers)
    first = "" if is_opened else opener
    options = {"thinking_token_budget": budget, "skip_special_tokens": False}
    result = say(engine, first + "x" * 60, begun=opener * is_opened, **options)
    assert result.text.startswith(f"{first}{'x' * budget}{closer}{between}x")
    assert (result.reasoning or "", set(result.content)) == ("x" * budget, {"x"})


@either_way
@pytest.mark.parametrize("text", ["<think>abc</think>defghijkl", "abcdefghijkl <think>abcdefghi"])
def test_a_budget_that_is_not_reached_changes_nothing(engines, has_markers, text):
    assert say(engines("qwen3", has_markers), text, thinking_token_budget=6).text == text


def test_reasoning_that_opens_again_is_on_the_same_budget(engines):
    result = say(
        engines(None),
        "<think>ab</think><think>cdefgh",
        thinking_token_budget=3,
        chat_template="{{ '</think>' }}:",
    )
    assert (result.reasoning, result.content) == ("ab\nc", "efgh")


@in_each_format
@either_way
@pytest.mark.parametrize("is_opened", [False, True])
def test_a_constraint_starts_after_the_reasoning(engines, parser, has_markers, is_opened):
    (opener, closer, between), engine = MARKERS[parser], engines(parser, has_markers)
    text = f"{'' if is_opened else opener}Not JSON.{closer}{between}4 and so on"
    result = say(engine, text, begun=opener * is_opened, structured_outputs=DIGITS)
    assert (result.reasoning, result.finish_reason) == ("Not JSON.", "stop")
    assert 40 <= json.loads(result.content) <= 49


@in_each_format
@either_way
def test_a_constrained_row_may_answer_at_once(engines, parser, has_markers):
    opening = "<|channel|>final<|message|>" * (parser == "openai_gptoss")
    choice = {"choice": ["<this> ", "[THIS]"]}
    result = say(engines(parser, has_markers), opening + "<this> ", structured_outputs=choice)
    assert (result.reasoning, result.content) == (None, "<this> ")


def test_a_constrained_row_cannot_end_in_its_reasoning(engines):
    options = {"structured_outputs": DIGITS, "thinking_token_budget": 4, "temperature": 1}
    result = say(engines("qwen3"), "a", begun="<think>\n", **options)
    assert (result.reasoning[0], len(result.content), result.finish_reason) == ("a", 2, "stop")


def test_reasoning_that_the_prompt_has_closed_stays_closed(engines):
    options = {"begun": "<think>\n\n</think>\n\n", "structured_outputs": DIGITS}
    result = say(engines("qwen3"), "<think>a</think>12", **options)
    assert (result.reasoning, len(result.text), result.content) == (None, 2, result.text)


def test_an_answer_may_quote_the_markers(engines):
    quoted = {"choice": ["a</think>b"]}
    result = say(engines("qwen3", False), "a</think>b", structured_outputs=quoted)
    assert (result.reasoning, result.content) == (None, "a</think>b")


@pytest.mark.parametrize(
    ("fields", "is_open"),
    [
        ({"messages": [{"role": "user", "content": "Use <think>"}]}, False),
        ({"prompt": "Q <think>\nWell,"}, True),
        ({"prompt": f"Use <think>{END}A:"}, False),
        ({"prompt": "<think>a</think> b"}, False),
        (
            {
                "messages": [{"role": "assistant", "content": "<think>Well,"}],
                "continue_final_message": True,
            },
            True,
        ),
    ],
)
def test_only_the_last_turn_can_open_the_reasoning(engines, fields, is_open):
    result = say(engines("qwen3"), "so", **fields)
    assert (result.reasoning, result.content) == (("so", "") if is_open else (None, "so"))


def test_a_stop_string_cuts_every_part(engines):
    options = {"stop": "bc", "thinking_token_budget": 9, "skip_special_tokens": False}
    result = say(engines("mistral"), "[THINK]r[/THINK]ab[ARGS]cd", **options)
    assert (result.text, result.reasoning, result.content) == ("[THINK]r[/THINK]a", "r", "a")


def test_a_budget_holds_beside_other_rows_and_in_lossless_mode(speaker):
    engine = load(speaker(True), reasoning_parser="qwen3", ignore_eos=True, **LOSSLESS)
    rows = [{"prompt": "<think>", "max_tokens": 30, "thinking_token_budget": n} for n in (3, 9, -1)]
    closer = engine.model.tokenizer.added_ids["</think>"]
    *limited, free = sorted(engine.generate(rows), key=lambda result: result.line)
    for budget, result in zip((3, 9), limited, strict=True):
        assert result.token_ids[: budget + 1] == [*free.token_ids[:budget], closer]


def test_auto_finds_the_format_in_the_template(engines):
    template = "{{ messages[0].content.split('[/THINK]')[-1] }}"
    result = say(engines("auto", False), "[THINK]a[/THINK]b", chat_template=template)
    assert (result.reasoning, result.content) == ("a", "b")


def test_a_model_without_markers_is_not_taken_to_have_them(speaker, caplog):
    engine = load(speaker(False), reasoning_parser="auto")
    assert say(engine, "ab").content == "ab"
    assert "knows no markers" in caplog.text
    assert "--reasoning-parser" in say(engine, "ab", thinking_token_budget=1).error.message
    with pytest.raises(SetupError, match="--reasoning-parser"):
        load(speaker(False), thinking_token_budget=1)
    with pytest.raises(SetupError, match=r"'qwen' is unknown.*qwen3"):
        load(speaker(False), reasoning_parser="qwen")


def test_a_constraint_that_keeps_a_model_from_reasoning_is_warned_of(speaker, caplog):
    options = {"structured_outputs": DIGITS, "chat_template": "{# </think> #}<think>"}
    assert len(say(load(speaker(True)), "abc", **options).text) == 2
    assert "--reasoning-parser auto" in caplog.text


@pytest.mark.parametrize(("effort", "prompt"), [("low", "low True"), ("none", "none False")])
def test_the_effort_goes_to_the_template(engines, effort, prompt):
    options = {"chat_template": "{{ reasoning_effort }} {{ enable_thinking }}"}
    engine = engines(None)
    result = say(engine, "a", reasoning_effort=effort, return_prompt_token_ids=True, **options)
    assert result.prompt_token_ids == engine.model.tokenizer.encode(prompt)
