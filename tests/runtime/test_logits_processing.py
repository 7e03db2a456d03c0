"""Penalties, biases, logprobs and several samples, against transformers and in every mode."""

from collections import Counter

import pytest
import torch
from msgspec.structs import replace
from transformers import RepetitionPenaltyLogitsProcessor

from sparsegen.runtime import Request
from sparsegen.runtime.worker import sampler
from support.checkpoints import oracle
from support.engines import LOSSLESS, THIN, generate, load, prompts, token_ids
from support.targets import GPU, on_devices, on_triton

DENSE = {"preset": "dense"}
OPTIONS = [
    {},
    {"repetition_penalty": 1.8},
    {"presence_penalty": 1.5},
    {"frequency_penalty": -0.3},
    {"logit_bias": {5: 4.0, 77: 3.0, 200: -100.0}, "frequency_penalty": 0.9},
    {"logit_bias": {9: 6.0}, "repetition_penalty": 1.3, "presence_penalty": 0.4},
    {"logit_bias": {9: 100.0}, "stop_token_ids": [9], "min_tokens": 11},
]
ROWS = [
    Request(prompt_token_ids=prompt, max_tokens=40, **options)
    for prompt, options in zip(prompts(*range(30, 72, 6)), OPTIONS, strict=True)
]


@torch.inference_mode()
def reference(model, request):
    """Greedy decoding, with the penalties as transformers and OpenAI define them."""
    prompt, output, ends = request.prompt_token_ids, [], request.stop_token_ids or []
    while len(output) < request.max_tokens and not set(output) & set(ends):
        ids = torch.tensor([prompt + output])
        logits = model(ids).logits[:, -1]
        for token, bias in (request.logit_bias or {}).items():
            logits[0, token] += bias
        [logits] = RepetitionPenaltyLogitsProcessor(request.repetition_penalty or 1.0)(ids, logits)
        for token, count in Counter(output).items():
            logits[token] -= (request.presence_penalty or 0) + count * (
                request.frequency_penalty or 0
            )
        if len(output) < (request.min_tokens or 0):
            logits[ends] = -torch.inf
        output.append(int(logits.argmax()))
    return output


@pytest.fixture(scope="module")
def model(tiny):
    return oracle(tiny("llama"))


@pytest.fixture(scope="module")
def expected(model):
    outputs = [reference(model, row) for row in ROWS]
    for row, output in zip(ROWS[1:], outputs[1:], strict=True):
        assert output != reference(model, replace(ROWS[0], prompt_token_ids=row.prompt_token_ids))
    return outputs


@on_devices
@pytest.mark.parametrize("settings", [DENSE, DENSE | {"kv_cache_tokens": 320}, LOSSLESS])
def test_penalties_equal_the_reference(tiny, target, settings, expected, monkeypatch):
    monkeypatch.setattr(sampler, "WIDE_ROWS", 4)
    engine = load(tiny("llama"), target, **settings)
    engine.runner.pads = True
    assert token_ids(engine, ROWS) == expected
    stats, drafts = engine.stats, settings is LOSSLESS
    assert (stats.preemptions > 0) == ("kv_cache_tokens" in settings)
    assert (stats.dense_rows, stats.draft_rounds > 0) == (6 * drafts, drafts)
    assert (stats.graph_steps > 0) == (target == GPU)
    assert token_ids(engine, ROWS[::-1]) == expected[::-1]  # in each other's request slots


@on_devices
def test_sparse_rows_with_penalties_end_as_they_would_alone(tiny, target):
    settings = THIN | {"temperature": 0.9, "min_p": 0.05}
    alone = token_ids(load(tiny("llama"), target, max_num_seqs=1, **settings), ROWS)
    crowded = load(tiny("llama"), target, kv_cache_tokens=320, **settings)
    assert token_ids(crowded, ROWS) == alone
    assert crowded.stats.preemptions > 0 < crowded.stats.blocks_skipped
    assert alone[-1][11:] == [9]


@on_triton
def test_triton_processes_logits_as_the_twins_do(tiny, target, expected):
    row = replace(ROWS[5], max_tokens=3)
    assert token_ids(load(tiny("llama"), target, **DENSE), [row]) == [expected[5][:3]]


def test_plain_rows_pay_nothing(tiny):
    engine = load(tiny("llama"), temperature=1.0, min_p=0.1, n=2, max_tokens=3)
    engine.model.decoder.kernels.process_logits = None
    assert len(token_ids(engine, prompts(5))[0]) == 3
    assert "processor" not in vars(engine.runner._sampler)
    assert not engine.runner._sampler.reports.any()


@on_devices
@pytest.mark.parametrize(
    "settings",
    [DENSE, DENSE | {"kv_cache_tokens": 192, "max_num_batched_tokens": 23}, LOSSLESS],
)
def test_logprobs_equal_the_reference(tiny, target, model, settings, monkeypatch):
    monkeypatch.setattr(sampler, "WIDE_ROWS", 16)
    engine = load(tiny("llama"), target, temperature=0.6, top_k=9, **settings)
    rows = [
        replace(row, logprobs=k, prompt_logprobs=k)
        for row, k in zip(ROWS, [3, 0, None, 20, 1, 2, 0], strict=True)
    ]
    rows += [rows[0], replace(rows[0], max_tokens=0), replace(rows[0], prompt_token_ids=[7])]
    for row, result in zip(rows, generate(engine, rows), strict=True):
        if row.logprobs is None:
            assert result.logprobs is result.prompt_logprobs is None
            continue
        ids = torch.tensor(row.prompt_token_ids + result.token_ids)
        exact = model(ids[None]).logits[0, :-1].detach().log_softmax(1)
        first, *chosen = result.prompt_logprobs + result.logprobs
        assert first is None and len(result.token_ids) <= row.max_tokens
        assert chosen == pytest.approx(exact.gather(1, ids[1:, None])[:, 0].tolist(), abs=1e-3)
        if not row.logprobs:
            assert result.top_logprobs is result.prompt_top_logprobs is None
            continue
        tops = result.prompt_top_logprobs[1:] + result.top_logprobs
        for top, own in zip(tops, exact, strict=True):
            logprobs = pytest.approx([entry.logprob for entry in top], abs=1e-3)
            assert own.topk(row.logprobs).values.tolist() == logprobs
            assert own[[entry.token_id for entry in top]].tolist() == logprobs


def test_sparse_logprobs_are_those_of_the_draw(tiny):
    engine = load(tiny("llama"), logprobs=1, **THIN)
    [result] = generate(engine, ROWS[:1])
    tops = [(top.token_id, top.logprob) for [top] in result.top_logprobs]
    assert tops == list(zip(result.token_ids, result.logprobs, strict=True))
    assert engine.stats.blocks_skipped > 0


@on_devices
@pytest.mark.parametrize("prefix_caching", [True, False])
@pytest.mark.parametrize("mode", [DENSE, THIN, LOSSLESS])
def test_samples_share_their_prompts_pages(tiny, target, mode, prefix_caching):
    row = Request(prompt_token_ids=prompts(390)[0], temperature=1.0, max_tokens=9, seed=1)
    settings = mode | {"prefix_caching": prefix_caching, "max_num_batched_tokens": 100}
    engine = load(tiny("llama"), target, kv_cache_tokens=1024, **settings)
    taken, take = [], engine.cache.pool.take
    engine.cache.pool.take = lambda: taken.append(page := take()) or page
    [result] = generate(engine, [replace(row, n=5)])
    assert len(taken) == 384 // engine.cache.page_size + 5
    assert len({tuple(sample.token_ids) for sample in result.samples}) == 5
    stats = engine.stats
    assert (stats.prompt_tokens, stats.cached_prompt_tokens, stats.output_tokens) == (390, 0, 45)
    [fewer, one] = generate(engine, [replace(row, n=2), row])
    assert fewer.samples == result.samples[:2]
    assert (one.token_ids, one.samples) == (result.token_ids, None)


def test_a_failed_sample_ends_its_row(tiny):
    engine = load(tiny("llama"), kv_cache_tokens=32, max_num_seqs=2, temperature=1.0)
    failed, good = generate(
        engine, [Request(prompt="a" * 20, n=4), Request(prompt="b", max_tokens=2)]
    )
    assert (failed.error.code, len(good.token_ids)) == ("cache_too_small", 2)
    assert engine.cache.pool.available == engine.cache.pool.capacity


@pytest.mark.parametrize(("kept", "left"), [(5, 5), (-1, 508), (-1000, None), (600, None)])
def test_truncation_keeps_the_prompts_end(tiny, kept, left):
    engine, [prompt] = load(tiny("llama"), max_tokens=4), prompts(700)
    [result] = generate(engine, [prompt], truncate_prompt_tokens=kept)
    assert [result] == generate(engine, [prompt[-left:]]) if left else result.error


@on_devices
def test_a_warm_up_changes_nothing(tiny, target):
    cold, warm = (load(tiny("llama"), target, temperature=1.0, n=2, **THIN) for _ in range(2))
    warm.runner.pads = True
    before = warm.stats
    warm.warm_up(40)
    assert warm.stats.load_s > before.load_s and warm.stats.steps == 0
    assert generate(warm, ROWS) == generate(cold, ROWS)
