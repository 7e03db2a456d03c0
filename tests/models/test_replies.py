"""Reading reasoning and tool calls out of text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from sparsegen.models.chat import formats
from sparsegen.models.chat.calls import extract_calls
from sparsegen.models.chat.formats import CALL_PARSERS, REASONING_PARSERS, choose_formats
from sparsegen.models.chat.reasoning import Stage, split_reasoning, stage_after, without_framing
from sparsegen.models.chat.tools import parameters_by_name
from support.calls import ARGUMENTS, CALLS, JSON, TOOLS, WRITTEN, expected_calls


def read(parser, text, tools=TOOLS):
    for form in CALL_PARSERS[parser]:
        calls, rest = extract_calls(text, form, parameters_by_name(tools))
        if calls:
            break
    return [(name, json.loads(arguments)) for name, arguments in calls], rest


def test_every_format_has_a_sample():
    assert {CALL_PARSERS[name] for name in WRITTEN} == set(CALL_PARSERS.values())


@pytest.mark.parametrize("parser", WRITTEN)
def test_calls_are_read_and_the_text_around_them_stays(parser):
    before = "" if parser == "llama3_json" else "One moment. "
    assert read(parser, f"{before}{WRITTEN[parser]} Done.") == (
        expected_calls(parser),
        f"{before} Done.",
    )


@pytest.mark.parametrize("parser", WRITTEN)
def test_a_call_that_is_cut_off_anywhere_stays_text(parser):
    text, counts = WRITTEN[parser], []
    for end in range(len(text)):
        calls, rest = read(parser, text[:end])
        assert calls == CALLS[: len(calls)]
        assert text[:end].endswith(rest) if calls else rest == text[:end]
        counts.append(len(calls))
    assert counts == sorted(counts)
    assert counts[text.index("ü")] == 0


@pytest.mark.parametrize("parser", WRITTEN)
@given(data=st.data())
def test_no_damage_to_a_call_raises(parser, data):
    text = WRITTEN[parser]
    start, end = (data.draw(st.integers(0, len(text))) for _ in range(2))
    damaged = text[:start] + data.draw(st.text('{}[]<>"\\:,\n a1', max_size=3)) + text[end:]
    calls, rest = read(parser, damaged)
    assert all(name and isinstance(arguments, dict) for name, arguments in calls)
    assert calls or rest == damaged


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", '<tool_call>{"name": "note", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "note", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "note", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", "<tool_call>" + "[" * 100_000),
        ("hermes", "<tool_call>" * 5000),
        ("gemma4", "<|tool_call>call:note" + "{a:" * 5000),
        ("glm45", "<tool_call>I will now call it</tool_call>"),
        ("llama3_json", '{"name": "Ada", "parameters": {}}'),
        ("llama3_json", 'Write {"name": "note", "parameters": {}}'),
        (
            "qwen3_xml",
            "<tool_call><function=note><parameter=a_text>x<parameter=b_count>1</parameter>"
            "</function></tool_call>",
        ),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_no_call_stays_text(parser, text):
    assert read(parser, text) == ([], text)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", f'<tool_call>{{"arguments": {JSON}, "name": "note"}}</tool_call>'),
        ("hermes", f"<tool_call>{json.dumps({'name': 'note', 'arguments': JSON})}</tool_call>"),
        ("mistral", f'[TOOL_CALLS] [{{"name": "note", "arguments": {JSON}, "id": "a"}}]'),
        ("mistral", f"[TOOL_CALLS]note[CALL_ID]abcdefghi[ARGS]{JSON}"),
        ("llama3_json", f'<|python_tag|>{{"name": "note", "parameters": {JSON}}}'),
        ("openai", f"to=functions.note<|channel|>commentary json<|message|>{JSON}"),
        ("qwen3_xml", WRITTEN["qwen3_xml"].split("\n<tool_call>")[0].replace("true", "True")),
        ("glm45", WRITTEN["glm47"].split("<tool_call>ping")[0]),
    ],
)
def test_other_ways_to_write_a_call(parser, text):
    assert read(parser, text) == ([("note", ARGUMENTS)], "")


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "  if x:\n    y\n", "  if x:\n    y\n"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "integer"}]}, "1.5", "1.5"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "-1e3", -1000),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "integer"}, "many", "many"),
        ({"$ref": "#/properties/k"}, "1", "1"),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "array"}, "['a', open('b')]", "['a', open('b')]"),
        ({}, '{"a": [1]}', {"a": [1]}),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, written, value):
    tool = {"function": {"name": "f", "parameters": {"properties": {"k": schema}}}}
    text = f"<tool_call><function=f><parameter=k>\n{written}\n</parameter></function></tool_call>"
    assert read("qwen3_xml", text, [tool])[0] == [("f", {"k": value})]


QWEN_TURN, GEMMA_TURN = "<|im_start|>assistant\n", "<|turn>model\n"


@pytest.mark.parametrize("has_calls", [False, True])
@pytest.mark.parametrize("content", ["", "It is 4.\n\nAnything else?"])
@pytest.mark.parametrize(
    ("family", "parser", "prompt", "thought"),
    [
        ("qwen3", "hermes", QWEN_TURN, "<think>\nTwo and\ntwo.\n</think>\n\n"),
        ("qwen3", "hermes", QWEN_TURN, ""),
        ("qwen3_5", "qwen3_xml", QWEN_TURN + "<think>\n", "Two and two.\n</think>\n\n"),
        ("qwen3_5", "qwen3_xml", QWEN_TURN + "<think>\n\n</think>\n\n", ""),
        ("gemma4", "gemma4", GEMMA_TURN, "<|channel>thought\nTwo and two.\n<channel|>"),
        ("gemma4", "gemma4", GEMMA_TURN + "<|channel>thought\n<channel|>", ""),
    ],
)
def test_transformers_reads_the_same(family, parser, prompt, thought, content, has_calls):
    [template] = [own for types, own in _RESPONSE_TEMPLATE_FALLBACKS.items() if family in types]
    text = thought + content + WRITTEN[parser] * has_calls
    theirs = parse_response(text, template, prefix=prompt, tools=TOOLS)
    form = formats.GEMMA_THOUGHT if family == "gemma4" else formats.THINK
    reasoning, rest = split_reasoning(text, form, stage_after(prompt, form, False), False)
    calls, rest = read(parser, rest)
    functions = [call["function"] for call in theirs.get("tool_calls", [])]
    assert calls == [(f["name"], f["arguments"]) for f in functions] == CALLS * has_calls
    assert (reasoning or "", rest.strip()) == (
        theirs.get("thinking", ""),
        theirs.get("content", ""),
    )


@pytest.mark.parametrize(
    ("stage", "text", "parts"),
    [
        (Stage.UNDECIDED, "<think>cut o", ("cut o", "")),
        (Stage.REASONING, "cut o", ("cut o", "")),
        (Stage.REASONING, "<think>again</think>a", ("again", "a")),
        (Stage.UNDECIDED, "unopened</think>a", ("unopened", "a")),
        (Stage.UNDECIDED, "\n<think>\n\n</think>a", (None, "a")),
        (Stage.UNDECIDED, "Use <think>x</think>.", (None, "Use <think>x</think>.")),
        (Stage.REASONING, "r</think>a</think>", ("r", "a</think>")),
        (Stage.ANSWERING, "a</think>b", (None, "a</think>b")),
    ],
)
def test_where_reasoning_ends(stage, text, parts):
    assert split_reasoning(text, formats.THINK, stage, False) == parts


def test_harmonys_messages_are_sorted_by_channel():
    form, start = formats.HARMONY_ANALYSIS, "<|end|><|start|>assistant<|channel|>"
    text = (
        f"<|channel|>analysis<|message|>r1{start}commentary<|message|>Wait.{start}"
        f"analysis<|message|>r2{start}final<|message|>Done."
    )
    reasoning, rest = split_reasoning(text, form, Stage.UNDECIDED, False)
    assert (reasoning, without_framing(rest, form)) == ("r1\nr2", "Wait.\nDone.")


@pytest.mark.parametrize("parser", [name for name in WRITTEN if name != "llama3_json"])
def test_a_template_that_writes_a_format_is_known_by_it(parser):
    assert choose_formats(CALL_PARSERS, "auto", WRITTEN[parser]) == CALL_PARSERS[parser]


def test_the_template_tells_before_the_vocabulary():
    assert choose_formats(CALL_PARSERS, "auto", "[TOOL_CALLS] [", "[TOOL_CALLS] [ARGS]") == (
        formats.MISTRAL_LIST,
        formats.MISTRAL,
    )
    assert choose_formats(REASONING_PARSERS, "auto", "", "</think>") == (formats.THINK,)
    assert choose_formats(REASONING_PARSERS, "auto", "think", "<s>") == ()
