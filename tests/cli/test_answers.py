"""The flags and fields that shape an answer: constraints, templates, reasoning and tools."""

import json
from importlib.metadata import version

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from support.calls import TOOLS
from support.command import gen, read_rows, write_rows

ROW = {"prompt": "a", "max_tokens": 40}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 200, "temperature": 0}
OPENED = "{{ tools | length if tools }}{{ reasoning_effort }}<think>"


@pytest.fixture
def results(run, tmp_path):
    def results(rows, *flags):
        done = run(write_rows(tmp_path / "in.jsonl", *rows), "--overwrite", *flags)
        assert done.exit_code == 0, done.stderr
        return read_rows(tmp_path / "in.out.jsonl")

    return results


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        """As an editor on Windows would."""
        text = content if isinstance(content, str) else json.dumps(content, indent=2)
        (tmp_path / name).write_text(text, "utf-8-sig", newline="\r\n")
        return tmp_path / name

    return saved


def test_a_jobs_constraint_holds_unless_the_row_has_its_own(results, saved):
    own = [
        {"guided_choice": ["x"]},
        {"guided_regex": " y"},
        {"guided_json": {"const": 1}},
        {"guided_grammar": 'root ::= "z"'},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 2}}}},
        {"choice": "data", "grammar": "data"},
    ]
    rows = results([ROW | fields for fields in own], "--json-schema", saved("s.json", {"const": 3}))
    assert [row["text"] for row in rows] == ["x", " y", "1", "z", "2", "3"]
    assert rows[-1]["meta"] == own[-1]
    assert results([ROW], "--choice", "p", "--choice", "q")[0]["text"] in ("p", "q")
    assert results([ROW], "--regex", "r{3}")[0]["text"] == "rrr"


def test_a_result_has_the_new_fields_only_if_they_are_used(results, saved):
    [plain] = results([ROW])
    assert [*plain] == ["id", "line", "text", "token_ids", "finish_reason", "prompt_tokens", "meta"]
    flags = "--chat-template", saved("t.jinja", OPENED), "--tools", saved("t.json", TOOLS)
    flags += "--chat", "--thinking-token-budget", 3, "--return-prompt-token-ids"
    [row] = results(
        [{"prompt": "a", "tool_choice": "ping"}], *flags, "--tool-call-parser", "hermes"
    )
    assert row.keys() - plain.keys() == {"reasoning", "content", "tool_calls", "prompt_token_ids"}
    assert (row["finish_reason"], row["meta"]) == ("tool_calls", {})
    assert len(row["prompt_token_ids"]) == len("2<think>")


def test_batch_answers_have_openais_shapes(results):
    thinks = CHAT | {"chat_template": OPENED, "thinking_token_budget": 3, "n": 2}
    forced = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "ping"}}}
    bodies = [
        thinks | forced | {"reasoning_effort": "low", "return_prompt_token_ids": True},
        thinks | {"structured_outputs": {"choice": ["yes"]}},
        {"prompt": "</think>", "max_tokens": 99} | forced,
    ]
    rows = [{"custom_id": "c", "body": body} for body in bodies]
    lines = results(rows, "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
    called, answered, completed = (line["response"]["body"] for line in lines)
    for choice in ChatCompletion.model_validate(called).choices:
        [call] = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        assert (call.function.name, call.function.arguments) == ("ping", "{}")
        assert choice.message.reasoning
    assert len(called["prompt_token_ids"]) == len("2low<think>")
    message = ChatCompletion.model_validate(answered).choices[0].message
    assert (message.content, message.tool_calls) == ("yes", None)
    assert Completion.model_validate(completed).choices[0].text.startswith("<tool_call>")


def test_names_that_a_data_set_may_hold_stay_data(results):
    own = {"tool_choice": "required", "reasoning_effort": "x", "chat_template": "chatml"}
    own |= {"reasoning": "r", "content": "c", "reasoning_parser": "p", "parallel_tool_calls": 3}
    marked, plain = results([ROW | own, ROW])
    assert (marked["meta"], marked["text"]) == (own, plain["text"])


@pytest.mark.parametrize(
    ("flag", "first", "second"),
    [
        ("--regex", "a", "b"),
        ("--hf-overrides", "{}", '{"rms_norm_eps": 0.1}'),
        ("--reasoning-parser", "none", "qwen3"),
        ("--chat-template", "{{ 1 }}", "{{ 2 }}"),
    ],
)
def test_what_changes_the_output_is_part_of_the_job(run, tmp_path, saved, flag, first, second):
    def attempt(value):
        value = saved("t.jinja", value) if flag == "--chat-template" else value
        return run(write_rows(tmp_path / "in.jsonl", ROW), "--chat", flag, value)

    assert (attempt(first).exit_code, attempt(first).exit_code) == (0, 0)
    assert (refused := attempt(second)).exit_code == 2
    assert "--overwrite" in refused.stderr


def test_vllms_spellings(results, tmp_path):
    flags = "-tp", 1, "--dtype", "half", "--enable-prefix-caching", "--trust-remote-code"
    results([ROW | {"max_tokens": 1}], *flags, "--enable-auto-tool-choice")
    [stats] = tmp_path.glob("*.stats.json")
    settings = json.loads(stats.read_text())["settings"]
    assert (settings["dtype"], settings["prefix_caching"]) == ("float16", True)
    assert gen("--version").stdout.split()[-1] == version("sparsegen")


def test_a_missing_file_is_named(run, tmp_path):
    done = run(write_rows(tmp_path / "in.jsonl", ROW), "--tools", tmp_path / "none.json")
    assert (done.exit_code, "--tools" in done.stderr, "none.json" in done.stderr) == (2, True, True)
