"""One row, whatever it holds, fails only itself, and says why."""

import shutil
from functools import reduce

import pytest
import tokenizers
import torch
import transformers

from sparsegen.models.tokenizer import Tokenizer
from sparsegen.runtime import Request
from sparsegen.runtime.requests.stops import StopStrings
from support.checkpoints import GROUPED
from support.engines import generate, load
from support.vocabularies import byte_fallback, saved

GOOD = Request(prompt="a")


class PanicException(BaseException):
    """As Rust libraries raise."""


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny("llama"), max_tokens=3, max_model_len=64)


def failure_of(engine, row):
    before, bad, after = generate_as_given(engine, [GOOD, row, GOOD])
    assert (before.error, after.error, bad.line) == (None, None, 2)
    assert before.token_ids == after.token_ids != []
    return bad.error


def generate_as_given(engine, items):
    return sorted(engine.generate(items), key=lambda result: result.line)


@pytest.mark.parametrize("item", [None, 7, object()])
def test_an_item_that_is_no_request(engine, item):
    assert failure_of(engine, item).message.endswith(f"or a dict, got {type(item).__name__}")


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "x\ud83d"},
        {"messages": [{"role": "user", "content": "x\ud83d"}]},
        {"prompt": "a", "stop": "x\ud83d"},
        {
            "prompt": "a",
            "response_format": {
                "type": "json_schema",
                "json_schema": {"schema": {"const": "x\ud83d"}},
            },
        },
    ],
)
def test_a_lone_surrogate_is_named(engine, fields):
    error = failure_of(engine, Request(**fields))
    assert error.code == "invalid_request"
    assert "lone surrogate, \\ud83d, after 'x'" in error.message.replace("user: ", "")


def test_a_row_nested_past_the_stack(engine):
    deep = reduce(lambda inner, _: [inner], range(5000), [])
    schema = {"type": "json_schema", "json_schema": {"schema": {"const": deep}}}
    row = Request(messages=[{"role": "user", "content": "a", "x": deep}], response_format=schema)
    assert "nested too deeply" in failure_of(engine, row).message


def test_a_prompt_too_long_for_the_flag_blames_the_flag(engine):
    message = failure_of(engine, Request(prompt="a" * 70)).message
    assert "70 tokens, but --max-model-len is 64; raise it, up to 512," in message


def test_a_text_that_the_tokenizer_cannot_encode(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "model")
    saved(tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "absent")), folder)
    assert "Missing [UNK]" in failure_of(load(folder, max_tokens=3), Request(prompt="b")).message


@pytest.mark.parametrize("kind", [KeyError, PanicException])
@pytest.mark.parametrize(
    ("owner", "method", "is_hit"),
    [
        (Tokenizer, "encode_all", lambda _, texts, *__, **___: "bb" in texts),
        (Tokenizer, "continuation", lambda _, prompt, __: len(prompt) == 2),
        (StopStrings, "__init__", lambda *_: True),
        (StopStrings, "is_completed_by", lambda *_: True),
    ],
)
def test_an_unexpected_failure_at_any_stage(engine, monkeypatch, kind, owner, method, is_hit):
    usual = getattr(owner, method)

    def failing(*arguments, **options):
        if is_hit(*arguments, **options):
            raise kind(13)
        return usual(*arguments, **options)

    monkeypatch.setattr(owner, method, failing)
    error = failure_of(engine, Request(prompt="bb", stop="zz"))
    assert (error.code, error.message) == ("unexpected", f"{kind.__name__}: 13")


def test_an_interrupt_is_no_failure_of_a_row(engine, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(StopStrings, "is_completed_by", interrupted)
    with pytest.raises(KeyboardInterrupt):
        generate(engine, [Request(prompt="a", stop="z")])


@pytest.mark.parametrize(("dtype", "advice"), [("float32", "weights"), ("float16", "--dtype")])
def test_only_float16_is_advised_another_dtype(tiny, dtype, advice):
    engine = load(tiny("llama"), dtype=dtype, max_tokens=2)
    engine.model.decoder.vocabulary.embedding[255] = torch.nan
    [result] = generate(engine, [[255]])
    assert advice in result.error.message
    assert ("float32" in result.error.message) == (dtype == "float16")


def test_stray_bytes_of_a_byte_fallback_model_spoil_no_stop(tmp_path):
    codec = byte_fallback()
    config = transformers.LlamaConfig(**GROUPED | {"vocab_size": codec.get_vocab_size()})
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    engine = load(saved(codec, tmp_path), max_tokens=64, temperature=1.0, ignore_eos=True)
    rows = [Request(prompt="a b", stop=["zzzz"], seed=seed) for seed in range(6)]
    for result in generate(engine, rows):
        assert "a b" + result.text == codec.decode(codec.encode("a b").ids + result.token_ids)
        assert len(result.token_ids) == 64
