"""Tool calls through the engine: read from a script, or forced on a random model."""

import json
from functools import cache

import jsonschema
import pytest

from sparsegen.runtime import SetupError
from support.calls import CALLS, NOTE, TOOLS, WRITTEN, calls_of, expected_calls
from support.engines import load
from support.scripted import say

HERMES = WRITTEN["hermes"]


@pytest.fixture(scope="module")
def engines(speaker):
    def engine(parser, has_markers=True, reasoning=None):
        usual = "openai_gptoss" if parser == "openai" else "qwen3"
        parsers = {"tool_call_parser": parser, "reasoning_parser": reasoning or usual}
        return load(speaker(has_markers), kv_cache_tokens=8192, **parsers)

    return cache(engine)


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.parametrize(
    ("parser", "has_markers"),
    [*((name, True) for name in WRITTEN), ("minimax_m2", False), ("gemma4", False)],
)
def test_the_grammar_allows_what_the_family_writes(engines, parser, has_markers):
    options = {"tools": TOOLS, "tool_choice": "required", "skip_special_tokens": False}
    result = say(engines(parser, has_markers), WRITTEN[parser], **options)
    assert (result.text, result.content) == (WRITTEN[parser], "")
    assert (calls_of(result), result.finish_reason) == (expected_calls(parser), "tool_calls")


@pytest.mark.parametrize("parser", ["hermes", "qwen3_xml", "gemma4", "mistral", "openai"])
def test_a_random_model_is_made_to_call_the_named_tool(engines, parser):
    row = {"prompt": "a", "tools": TOOLS, "tool_choice": named("note"), "thinking_token_budget": 2}
    [result] = engines(parser).generate([row | {"n": 6, "temperature": 1, "max_tokens": 600}])
    for sample in result.samples:
        [(name, arguments)] = calls_of(sample)
        jsonschema.validate(arguments, NOTE | {"additionalProperties": False})
        assert (name, sample.finish_reason, sample.content) == ("note", "tool_calls", "")
    assert len({sample.tool_calls[0]["id"] for sample in result.samples}) == 6


NESTED = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}\\d$"},
        "maybe": {"anyOf": [{"type": "string", "maxLength": 2}, {"type": "null"}]},
        "node": {"$ref": "#/$defs/node"},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
        "same": {"const": 3},
    },
    "required": ["code", "node", "pair", "same"],
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"n": {"$ref": "#/$defs/node"}},
            "additionalProperties": False,
        }
    },
}


@pytest.mark.parametrize("parser", ["hermes", "glm47", "deepseek_v32", "gemma4"])
def test_each_notation_follows_a_nested_schema(engines, parser):
    row = {"prompt": "</think>", "tools": [{"name": "f", "parameters": NESTED}], "tool_choice": "f"}
    [result] = engines(parser).generate([row | {"n": 6, "temperature": 1, "max_tokens": 600}])
    for sample in result.samples:
        [(_, arguments)] = calls_of(sample)
        jsonschema.validate(arguments, NESTED)


def test_gemmas_grammar_takes_any_value_where_the_schema_does(engines):
    text = '<|tool_call>call:f{a:[1.5,null,{b:<|"|>"\n<|"|>}]}<tool_call|>'
    tools = [{"name": "f", "parameters": {"type": "object"}}]
    result = say(engines("gemma4"), text, tools=tools, tool_choice="required")
    assert calls_of(result) == [("f", {"a": [1.5, None, {"b": '"\n'}]})]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_follow_the_reasoning(engines, choice):
    result = say(
        engines("hermes"), f"<think>a</think>\n\n{HERMES}", tools=TOOLS, tool_choice=choice
    )
    assert (result.reasoning, result.content, calls_of(result)) == ("a", "", CALLS)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_harmony_ends_at_its_call(engines, choice):
    thought = "<|channel|>analysis<|message|>a<|end|><|start|>assistant"
    text = f"{thought}{WRITTEN['openai']}<|call|>more"
    result = say(engines("openai"), text, tools=TOOLS, tool_choice=choice)
    assert (result.reasoning, result.content, calls_of(result)) == ("a", "", CALLS[:1])


def test_a_call_within_the_reasoning_is_only_a_thought(engines):
    result = say(engines("hermes"), f"<think>{HERMES}</think>No.", tools=TOOLS)
    assert (result.tool_calls, result.content, result.finish_reason) == (None, "No.", "stop")


def test_a_cut_off_call_stays_text_beside_a_whole_one(engines):
    most = len(engines("hermes").model.tokenizer.encode(HERMES)) - 4
    result = say(engines("hermes"), HERMES, tools=TOOLS, max_tokens=most)
    assert (calls_of(result), result.finish_reason) == (CALLS[:1], "length")
    assert result.content == '<tool_call>\n{"name": "ping", "arguments": {'


def test_none_shows_the_tools_and_reads_no_calls(engines):
    engine = engines("hermes")
    result = say(engine, HERMES, tools=TOOLS, tool_choice="none", return_prompt_token_ids=True)
    assert (result.tool_calls, result.content) == (None, HERMES)
    assert engine.model.tokenizer.continuation([], result.prompt_token_ids).startswith("note;ping;")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_one_call_at_a_time(engines, choice):
    options = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
    assert calls_of(say(engines("hermes"), HERMES, **options)) == CALLS[:1]


def test_with_a_constraint_the_model_calls_or_answers(engines):
    quoted = 'Say <tool_call>{"name": "ping"}</tool_call>'
    options = {"tools": TOOLS, "structured_outputs": {"choice": [quoted]}}
    assert calls_of(say(engines("hermes", False), HERMES, **options)) == CALLS
    answered = say(engines("hermes", False), "Sure", **options)
    assert (answered.content, answered.tool_calls) == (quoted, None)


def test_llama_marks_a_call_that_could_be_taken_for_the_answer(engines):
    options = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    call = say(engines("llama3_json"), "<|python_tag|>" + WRITTEN["llama3_json"], **options)
    answer = say(engines("llama3_json"), '{"next": 1}', **options)
    assert (calls_of(call), answer.content) == (CALLS[:1], '{"next": 1}')


def test_mistral_gets_its_own_ids_and_its_older_list(engines):
    text = '[TOOL_CALLS][{"name": "ping", "arguments": {}}]'
    options = {"tools": TOOLS, "tool_choice": "required", "chat_template": "[TOOL_CALLS] tools"}
    result = say(engines("mistral"), text, **options)
    assert (calls_of(result), len(result.tool_calls[0]["id"])) == (CALLS[1:], 9)


def test_earlier_calls_reach_the_template_as_it_expects_them(engines):
    engine = engines("mistral")
    [call] = say(engines("hermes"), HERMES, tools=TOOLS, parallel_tool_calls=False).tool_calls
    messages = [
        {"role": "assistant", "content": None, "reasoning": "why", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": {"ok": True}},
    ]
    template = (
        "{% set first, call = messages[0], messages[0].tool_calls[0] %}[TOOL_CALLS]"
        "{{ [first.reasoning_content, first.thinking, call.function.arguments.b_count, "
        "call.id | length, call.id == messages[1].tool_call_id, messages[1].content] | tojson }}"
    )
    result = say(
        engine, "", messages=messages, chat_template=template, return_prompt_token_ids=True
    )
    shown = engine.model.tokenizer.continuation([], result.prompt_token_ids)
    assert json.loads(shown) == ["why", "why", 7, 9, True, '{"ok": true}']


@pytest.mark.parametrize("test", ["m.content is none", "'x' not in m.content"])
def test_a_template_that_wants_arguments_as_text_gets_them(engines, test):
    engine, call = engines("hermes"), {"function": {"name": "f", "arguments": {"k": 1}}}
    shows = "{{ m.tool_calls[0].function.name + m.tool_calls[0].function.arguments }}"
    template = f"{{% for m in messages if {test} %}}{shows}{{% endfor %}}"
    options = {"chat_template": template, "return_prompt_token_ids": True}
    result = say(engine, "", messages=[{"role": "assistant", "tool_calls": [call]}], **options)
    assert engine.model.tokenizer.continuation([], result.prompt_token_ids) == 'f{"k": 1}'


def test_a_model_with_no_format_can_still_be_made_to_call(speaker, caplog):
    engine, options = load(speaker(False)), {"tools": TOOLS, "chat_template": "Go."}
    assert "--tool-call-parser" in say(engine, "a", **options).error.message
    assert calls_of(say(engine, "a", tool_choice="ping", **options)) == CALLS[1:]
    assert "does not show tools" in caplog.text
    assert "--chat" in say(engine, "a", prompt="a", tools=TOOLS).error.message
    with pytest.raises(SetupError, match="--tool-call-parser"):
        load(speaker(False), tools=TOOLS)


def forcing(schema):
    tool = {"name": "f", "parameters": {"properties": {"k": schema}, "required": ["k"]}}
    return {"tools": [tool], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "tool 1 must be"),
        ({"tools": TOOLS * 2}, "two tools are named"),
        ({"tools": [{"name": "f", "parameters": "x"}]}, "must be a JSON schema"),
        ({"tools": "[{"}, "tools: "),
        ({"tools": TOOLS, "tool_choice": named("other")}, "name one of the tools"),
        ({"tool_choice": "required"}, "tool_choice needs tools"),
        ({"tools": TOOLS, "tool_choice": "required", "stop": "a"}, "remove stop"),
        (forcing({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (forcing({"type": "string", "maxLength": "few"}), "tool_choice: "),
        (
            {"tools": [{"name": "f", "parameters": {"properties": [1]}}], "tool_choice": "f"},
            "JSON object",
        ),
        (forcing({"enum": []}), "allows no value"),
        (forcing({"allOf": [{"pattern": f"a{n}"} for n in range(40)]}), "schemas with patterns"),
    ],
)
def test_bad_tools_fail_their_row(engines, fields, words):
    assert words in say(engines("qwen3_xml"), "a", **fields).error.message
