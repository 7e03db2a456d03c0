"""Scores of continuations, against transformers' logits."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.runtime import Request
from sparsegen.runtime.worker import packing
from sparsegen.runtime.worker.attention import shared_prefix
from sparsegen.runtime.worker.sampler import Sampler
from support.checkpoints import edit_json, oracle, oracle_logits, save_tiny
from support.engines import LOSSLESS, THIN, generate, load, prompts, token_ids
from support.targets import on_devices

reference = cache(oracle)


def expected(folder, prompt, tokens):
    logprobs = oracle_logits(reference(folder), prompt, tokens).log_softmax(1)
    total = float(logprobs[range(len(tokens)), tokens].sum())
    return pytest.approx(total, abs=1e-3), len(tokens), logprobs.argmax(1).tolist() == tokens


def scores(result):
    assert result.error is None
    return [(each.logprob, each.tokens, each.greedy) for each in result.continuations]


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny("llama"), max_model_len=128, hf_overrides={"eos_token_id": 7})


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", THIN),
        ("llama", LOSSLESS | {"max_num_batched_tokens": 13, "kv_cache_tokens": 144}),
        ("llama", {"preset": "evict", "kv_budget": 32, "kv_cache_tokens": 64}),
        ("gemma3", {"max_num_batched_tokens": 29, "kv_cache_tokens": 192}),
    ],
)
def test_scores_are_dense_in_every_mode_beside_rows_that_generate(tiny, name, settings):
    long, short, *choices = prompts(81, 1, 1, 20, 5, 2)
    dense = load(tiny(name), preset="dense")
    [likeliest] = token_ids(dense, [long], max_tokens=4)
    choices += [likeliest, [*likeliest[:3], 9], choices[1], *([token] for token in range(10))]
    rows = [Request(prompt_token_ids=each, score_continuations=choices) for each in (long, short)]
    writer, engine = (
        Request(prompt_token_ids=long[:40], max_tokens=20),
        load(tiny(name), **settings),
    )
    written, *results = generate(engine, [writer, *rows])
    for prompt, result in zip((long, short), results, strict=True):
        assert scores(result) == [expected(tiny(name), prompt, tokens) for tokens in choices]
        assert (result.text, result.token_ids, result.prompt_tokens) == ("", [], len(prompt))
    assert [each.greedy for each in results[0].continuations[4:6]] == [True, False]
    assert [written.token_ids] == token_ids(engine, [writer])
    assert engine.cache.pool.available == engine.cache.pool.capacity


@on_devices
def test_continuations_that_read_their_prompt_together(tiny, target, monkeypatch):
    monkeypatch.setattr(shared_prefix, "LEAST_SAVED_BYTES", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(packing, "SHORT_PASS_PREFIX", 100)
    engine, (prompt, *choices) = load(tiny("llama"), target), prompts(257, 1, 2, 3, 6)
    engine.runner.pads = True
    [result] = engine.generate([Request(prompt_token_ids=prompt, score_continuations=choices)])
    assert scores(result) == [expected(tiny("llama"), prompt, tokens) for tokens in choices]
    assert engine.stats.shared_prefix_steps == 1


def test_a_preempted_continuation_counts_each_token_once(tiny):
    engine = load(tiny("llama"), kv_cache_tokens=160, max_num_batched_tokens=2)
    start, prompt, tokens = prompts(15, 5, 120)
    writer = Request(prompt_token_ids=start, max_tokens=60)
    row = Request(prompt_token_ids=prompt, score_continuations=[tokens])
    assert scores(generate(engine, [writer, row])[1]) == [expected(tiny("llama"), prompt, tokens)]
    assert engine.stats.preemptions == 1


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_a_prompt_is_fed_once_and_only_scored_tokens_get_logits(tiny, monkeypatch, prefix_caching):
    engine = load(tiny("llama"), prefix_caching=prefix_caching)
    page = engine.cache.page_size
    prompt, *choices = prompts(4 * page + 1, 3, 4, 5)
    fed, scored, launch, score = [], [], engine.runner.launch, Sampler.score
    monkeypatch.setattr(engine.runner, "launch", lambda p: fed.extend(p.tokens) or launch(p))
    monkeypatch.setattr(Sampler, "score", lambda *a: scored.append(len(a[1])) or score(*a))
    monkeypatch.setattr(Sampler, "sample", None)
    generate(engine, [Request(prompt_token_ids=prompt, score_continuations=[*choices, [1], [2]])])
    assert (len(fed), sum(scored)) == (4 * page + 3 + 4 + 5 + 1, 3 + 4 + 5 + 2)


def test_trailing_white_space_moves_to_the_continuation(tiny, engine):
    encode = engine.model.tokenizer.encode
    rows = [
        {"prompt": "Sky: \n", "score_continuations": ["blue"]},
        {"prompt_token_ids": encode("Sky:"), "score_continuations": [" \nblue"]},
        {"messages": [{"role": "user", "content": "Sky?"}], "score_continuations": ["blue"]},
    ]
    text, ids, chat = sorted(engine.generate(rows), key=lambda result: result.line)
    assert scores(text) == [expected(tiny("llama"), encode("Sky:"), encode(" \nblue"))]
    assert scores(ids) == [expected(tiny("llama"), encode("Sky:"), encode(" \nblue"))]
    assert scores(chat) == [expected(tiny("llama"), encode("user: Sky?|"), encode("blue"))]


def test_a_text_without_a_prompt_is_scored_in_windows(tiny, engine):
    [text] = prompts(300)
    [result] = engine.generate([Request(prompt="", score_continuations=[text])])
    windows = [([7], text[:128]), ([text[127]], text[128:256]), (text[171:256], text[256:])]
    total = sum(expected(tiny("llama"), *window)[0].expected for window in windows)
    assert scores(result) == [(pytest.approx(total, abs=1e-3), 300, False)]


def test_a_prompt_is_cut_to_fit_its_longest_continuation(tiny, engine):
    prompt, *choices = prompts(200, 2, 9)
    row = Request(prompt_token_ids=prompt, score_continuations=choices, truncate_prompt_tokens=-1)
    [result] = engine.generate([row])
    assert scores(result) == [expected(tiny("llama"), prompt[-120:], each) for each in choices]


@pytest.mark.parametrize(
    ("fields", "code", "cause"),
    [
        ({"score_continuations": []}, "invalid_request", "1 to 1,024"),
        ({"score_continuations": ["a"] * 1025}, "invalid_request", "not 1,025"),
        ({"score_continuations": "a"}, "invalid_request", "score_continuations"),
        ({"score_continuations": ["a", None]}, "invalid_request", "score_continuations[1]"),
        ({"score_continuations": ["a", ""]}, "invalid_request", "continuation 2 adds no token"),
        ({"score_continuations": ["\ud800"]}, "invalid_request", "surrogate"),
        ({"score_continuations": ["a" * 20_000] * 1000}, "invalid_request", "split the row"),
        ({"score_continuations": [[256]]}, "invalid_token", "256"),
        ({"score_continuations": ["a" * 128]}, "prompt_too_long", "holds 128"),
        ({"n": 2}, "invalid_request", "remove n"),
        ({"logprobs": 0}, "invalid_request", "remove logprobs"),
    ],
)
def test_a_bad_row_fails_alone(engine, fields, code, cause):
    good = {"prompt": "Hi", "score_continuations": ["a" * 127]}
    bad, other = sorted(engine.generate([good | fields, good]), key=lambda result: result.line)
    assert (bad.error.code, cause in bad.error.message) == (code, True)
    assert other.continuations[0].tokens == 127


def test_rows_that_the_model_or_the_cache_cannot_serve(tmp_path):
    folder = save_tiny("llama", tmp_path)
    weights = load_file(folder / "model.safetensors")
    weights["model.norm.weight"].fill_(torch.nan)
    save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", eos_token_id=None)
    engine = load(folder, kv_cache_tokens=64, max_num_seqs=1)
    rows = [
        Request(prompt=prompt, score_continuations=["one", "two", "three"])
        for prompt in ("Hi", "x" * 100, "")
    ]
    codes = [result.error.code for result in generate(engine, rows)]
    assert codes == ["non_finite_logits", "cache_too_small", "empty_prompt"]
    assert engine.cache.pool.available == engine.cache.pool.capacity
