from openai.types import Completion
from openai.types.chat import ChatCompletion

from support.command import read_rows, write_rows

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 4}
TEXT = {"prompt": "Hi", "max_tokens": 4}
SAMPLED = {"n": 2, "temperature": 1, "seed": 3}


def call(custom_id, body, **changes):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    envelope = {"custom_id": custom_id, "method": "POST", "url": url}
    return envelope | {"body": body | {"model": "m"}} | changes


def answers(run, path, *rows):
    run(write_rows(path, *rows))
    return read_rows(path.with_suffix(".out.jsonl"))


def test_answers_are_openais_and_say_what_plain_rows_do(run, tmp_path):
    bodies = [
        CHAT,
        CHAT | SAMPLED | {"logprobs": True, "top_logprobs": 3},
        CHAT | {"logprobs": True, "stream": False},
        TEXT,
        TEXT | SAMPLED | {"logprobs": 2},
    ]
    plain = answers(run, tmp_path / "plain.jsonl", *bodies)
    lines = answers(run, tmp_path / "in.jsonl", *(call(f"r{n}", b) for n, b in enumerate(bodies)))
    assert [line["custom_id"] for line in lines] == ["r0", "r1", "r2", "r3", "r4"]
    assert len({line["id"] for line in lines}) == 5
    for body, line, row in zip(bodies, lines, plain, strict=True):
        assert list(line) == ["id", "custom_id", "response", "error"]
        assert (line["error"], line["response"]["status_code"]) == (None, 200)
        is_chat, samples = "messages" in body, row.get("samples", [row])
        kind = ChatCompletion if is_chat else Completion
        parsed = kind.model_validate(line["response"]["body"], strict=True)
        assert (parsed.model, parsed.usage.prompt_tokens) == ("m", row["prompt_tokens"])
        assert parsed.usage.completion_tokens == 4 * len(samples)
        for choice, sample in zip(parsed.choices, samples, strict=True):
            assert (choice.message.content if is_chat else choice.text) == sample["text"]
            if "logprobs" not in body:
                assert choice.logprobs is None
            elif is_chat:
                content = choice.logprobs.content
                assert [entry.logprob for entry in content] == sample["logprobs"]
                assert len(content[0].top_logprobs) == body.get("top_logprobs", 0)
            else:
                assert choice.logprobs.token_logprobs == sample["logprobs"]
                assert len(choice.logprobs.top_logprobs) == 4


def test_failed_lines_keep_their_custom_id(run, tmp_path):
    lines = answers(
        run,
        tmp_path / "in.jsonl",
        '{"custom_id":',
        call("url", TEXT, url="/v1/embeddings"),
        call("method", TEXT, method="GET"),
        call("body", TEXT) | {"body": None},
        call("tools", CHAT | {"tool_choice": "required"}),
        call("long", {"prompt": "x" * 600}),
    )
    assert [(line["custom_id"], line["response"], line["error"]["code"]) for line in lines] == [
        (None, None, "invalid_json"),
        ("url", None, "unsupported"),
        ("method", None, "invalid_request"),
        ("body", None, "invalid_request"),
        ("tools", None, "unsupported"),
        ("long", None, "prompt_too_long"),
    ]


def test_a_data_sets_own_body_is_no_call(run, tmp_path):
    own = {"custom_id": 1, "body": {"prompt": "x"}, "suffix": "y"}
    [row] = answers(run, tmp_path / "in.jsonl", TEXT | own)
    assert (row["meta"], row["prompt_tokens"]) == (own, 2)
