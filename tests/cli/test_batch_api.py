import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.tokenizer import Tokenizer
from sparsegen.runtime.io.batch_logprobs import Scored, text_logprobs, text_offsets
from sparsegen.runtime.requests.rows import TopLogprob
from support.checkpoints import GPT2
from support.command import gen, read_rows, write_rows
from support.vocabularies import byte_fallback, saved

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 4}
TEXT = {"prompt": "Hi", "max_tokens": 4}
BEGUN = CHAT | {
    "messages": [{"role": "assistant", "content": "Well,"}],
    "continue_final_message": True,
}
SAMPLED = {"n": 2, "temperature": 1, "seed": 3}


def call(custom_id, body, **changes):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    envelope = {"custom_id": custom_id, "method": "POST", "url": url}
    return envelope | {"body": body | {"model": "m"}} | changes


def answers(run, path, *rows, flags=()):
    run(write_rows(path, *rows), *flags)
    return read_rows(path.with_suffix(".out.jsonl"))


def bodies_of(lines):
    return [line["response"]["body"] for line in lines]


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
        call("tools", CHAT | {"functions": [{"name": "f"}]}),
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


def test_tokens_that_are_parts_of_characters(run, tmp_path):
    body = {"prompt": "😀😀😀😀", "max_tokens": 4, "logprobs": 3}
    flags = "-m", GPT2, "--device", "cpu"
    [body] = bodies_of(answers(run, tmp_path / "in.jsonl", call("r", body), flags=flags))
    [choice] = Completion.model_validate(body, strict=True).choices
    assert (choice.text, choice.logprobs.text_offset) == ("😀😀", [0, 0, 1, 1])
    assert choice.logprobs.tokens == [r"bytes:\xf0\x9f\x98", r"bytes:\x80"] * 2
    assert [len(top) for top in choice.logprobs.top_logprobs] == [3] * 4
    assert [max(top, key=top.get) for top in choice.logprobs.top_logprobs] == choice.logprobs.tokens


def test_a_chats_tokens_have_their_bytes(run, tmp_path):
    asked = CHAT | {"max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    [body] = bodies_of(answers(run, tmp_path / "in.jsonl", call("r", asked)))
    [choice] = ChatCompletion.model_validate(body, strict=True).choices
    utf8 = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert (utf8.decode(errors="replace"), utf8.isascii()) == (choice.message.content, False)
    assert all(entry.top_logprobs[0].bytes == entry.bytes for entry in choice.logprobs.content)


def test_alternatives_with_the_same_bytes_are_all_kept(tmp_path):
    codec = byte_fallback()
    tokenizer = Tokenizer(Checkpoint(str(saved(codec, tmp_path))))
    letter, byte = codec.token_to_id("a"), codec.token_to_id("<0x61>")
    top = [TopLogprob(letter, "a", -1.0), TopLogprob(byte, "a", -2.0)]
    logprobs = text_logprobs([Scored("a", [letter], [-1.0], [top])], tokenizer)
    assert logprobs["top_logprobs"] == [{"a": -1.0, f"token_id:{byte}": -2.0}]


@pytest.mark.parametrize(
    ("text", "pieces", "offsets"),
    [
        ("a é", [b"a", b" \xc3", b"\xa9"], [0, 1, 2]),
        ("<b>", [b"<s>", b"<b", b"</s>", b">"], [0, 0, 2, 2]),  # special tokens
        ("ab", [b"a", b"bSTO", b"P"], [0, 1, 2]),
        ("a b", [b" a", b" b"], [0, 1]),  # the first space was dropped
        ("\ufffdab", [b"\xf0\x9f", b"a", b"b"], [0, 1, 2]),
    ],
)
def test_offsets_point_into_the_text(text, pieces, offsets):
    assert list(text_offsets(text, pieces)) == offsets


def test_a_list_of_prompts_gets_choices_for_each(run, interrupted, tmp_path):
    prompts, asked = ["Hi", "Good day", "Hi"], SAMPLED | {"max_tokens": 4}
    rows = [call("r", asked | {"prompt": p}) for p in [prompts, *prompts, [[1, 2], [3]], [3]]]
    rows += [call("bad", TEXT | {"prompt": p}) for p in (["a", "x" * 600], ["a"] * 2049)]
    interrupted(write_rows(tmp_path / "in.jsonl", *rows), "--shard", "0/1")
    assert "6 of 8 rows" in run(tmp_path / "in.jsonl", "--shard", "0/1").stderr
    assert "8 rows from" in gen("merge", *tmp_path.glob("*.shard-*")).stderr
    *good, long, many = read_rows(tmp_path / "in.out.jsonl")
    together, *apart, ids, last_ids = (Completion(**body) for body in bodies_of(good))
    assert [choice.index for choice in together.choices] == list(range(6))
    assert [c.text for c in together.choices] == [c.text for one in apart for c in one.choices]
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (12, 24)
    assert [c.text for c in ids.choices[2:]] == [c.text for c in last_ids.choices]
    assert long["error"]["message"].startswith("prompt 2: 600 tokens")
    assert "2,048 prompts" in many["error"]["message"]


def test_echo_puts_the_prompt_and_its_scores_first(run, tmp_path):
    asked = {"prompt": "Hé!", "max_tokens": 2, "logprobs": 1}
    changes = [{}, {"max_tokens": 0}, {"logprobs": None}, {"truncate_prompt_tokens": 1}]
    rows = [call("r", asked | {"echo": True} | change) for change in changes]
    *lines, chat, plain = answers(
        run,
        tmp_path / "in.jsonl",
        *rows,
        call("chat", BEGUN | {"echo": True}),
        asked | {"prompt_logprobs": 0},
    )
    whole, scored, unscored, cut = (body["choices"][0] for body in bodies_of(lines))
    assert (whole["text"], scored["text"]) == ("Hé!" + plain["text"], "Hé!")
    expected = pytest.approx(plain["prompt_logprobs"] + plain["logprobs"], abs=1e-4)
    assert whole["logprobs"]["token_logprobs"] == expected
    assert whole["logprobs"]["text_offset"][:5] == [0, 1, 1, 2, 3]
    assert [top and len(top) for top in scored["logprobs"]["top_logprobs"]] == [None, 1, 1, 1]
    assert (unscored["text"], unscored["logprobs"]) == (whole["text"], None)
    assert (cut["text"][0], len(cut["logprobs"]["tokens"])) == ("!", 3)
    assert bodies_of([chat])[0]["choices"][0]["message"]["content"].startswith("Well,")
    assert "prompt_token_ids" not in bodies_of(lines)[0]


def test_a_top_p_of_0_is_greedy(run, tmp_path):
    rows = call("r", TEXT | {"temperature": 5, "top_p": 0}), call("r", TEXT)
    narrow, greedy = bodies_of(answers(run, tmp_path / "in.jsonl", *rows))
    assert narrow["choices"] == greedy["choices"]
