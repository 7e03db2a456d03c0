import math
import random
from contextlib import contextmanager
from itertools import groupby
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from sparsegen.kernels.backend import Kernels
from sparsegen.models.model import Model, Outline
from sparsegen.runtime.bench.advice import advise
from sparsegen.runtime.bench.floor import decode_floor_s, prefill_floor_s
from sparsegen.runtime.bench.profile import Event, attribute
from sparsegen.runtime.bench.report import Ceilings
from sparsegen.runtime.bench.runs import run_apart, run_whole
from sparsegen.runtime.bench.sharing import Row, share_prefixes
from sparsegen.runtime.bench.workloads import Workload, random_requests, read_workload
from sparsegen.runtime.scheduler import cache_manager
from support.checkpoints import GROUPED, INDEXED
from support.engines import load

READING, MULTIPLYING = Ceilings(4, math.inf), Ceilings(math.inf, 2)


def decoder_of(config):
    outline = Outline.of_shape("tiny", config, torch.device("cpu"), "auto")
    return Model.load(outline, Kernels("torch")).decoder


def test_the_named_workloads_draw_their_published_lengths():
    assert [sum(side) for side in zip(*read_workload("chat-7b").lengths(), strict=True)] == [
        148_194,
        140_797,
    ]
    assert sum(output for _, output in read_workload("cpu-gpt2").lengths()) == 2236
    draws = np.random.default_rng(0)
    for request in read_workload("cpu-gpt2").requests(1000):
        prompt = request.prompt_token_ids
        assert prompt == draws.integers(1000, size=len(prompt)).tolist()


@pytest.mark.parametrize("shuffled", [False, True])
def test_prompts_are_shared_out_among_the_prefixes(shuffled):
    workload = Workload(
        num_prompts=24, num_prefixes=4, prefix_len=10, input_len=3, shuffled=shuffled
    )
    prompts = [tuple(row.prompt_token_ids) for row in workload.requests(1000)]
    assert (len(set(prompts)), set(map(len, prompts))) == (24, {13})

    def runs(prompts):
        return [len(list(run)) for _, run in groupby(prompt[:10] for prompt in prompts)]

    assert runs(sorted(prompts)) == [6] * 4
    assert (runs(prompts) != [6] * 4) == shuffled


def test_a_short_warm_up_fills_the_batch_and_shares_nothing_with_the_job():
    sizes = {"num_prompts": 24, "num_prefixes": 4, "prefix_len": 10, "input_len": 100}
    workload = Workload(**sizes, warm_up_prompts=2, warm_up_len=5)
    part, drained = workload.warm_ups(1000)
    assert [(len(row.prompt_token_ids), row.max_tokens) for row in part] == [(110, 5)] * 2
    assert [row.max_tokens for row in drained] == [2] * 8 + [3] * 8 + [4] * 8
    [prefix] = {tuple(row.prompt_token_ids[:10]) for row in part + drained}
    assert prefix not in {tuple(row.prompt_token_ids[:10]) for row in workload.requests(1000)}


@pytest.mark.parametrize("random_cache", [False, True])
def test_128_timed_steps_hold_four_rectifications(tiny, random_cache):
    engine = load(tiny("llama"), preset="resa", max_num_batched_tokens=128)
    run_apart(engine, random_requests([(300, 128)] * 3, 256), 128, random_cache)
    assert (engine.stats.sparse_tokens, engine.stats.rectifications) == (3 * 128, 3 * 4)


def test_every_run_starts_with_a_cold_cache(tiny):
    engine, requests = load(tiny("llama")), random_requests([(100, 2)], 256)
    for _ in range(2):
        run_whole(engine, requests)
        assert engine.stats.cached_prompt_tokens == 0


def test_only_fp8_activations_get_the_fp8_rate():
    outline = Outline.of_shape("", GROUPED | {"model_type": "llama"}, torch.device("cpu"), "auto")
    layers, attention = 2 * (128 * 64 + 64 * 64 + 3 * 96 * 64), 4 * 64 * 6 * 2
    for quantization, rate in (("fp8", 1), ("fp8-w8a8", 2)):
        decoder = Model.load(outline, Kernels("torch"), quantization).decoder
        floor = prefill_floor_s(decoder, [Row(3, 0)], Ceilings(1, 1, fp8_flops_per_s=2))
        assert floor == 2 * layers * 3 / rate + attention


def test_floors_by_hand():
    decoder = decoder_of(GROUPED | {"model_type": "llama"})
    layers, head = 2 * (128 * 64 + 64 * 64 + 3 * 96 * 64), 256 * 64
    cache = (11 + 12) * 2 * 2 * 32  # keys seen, layers, cache tensors, channels
    assert decode_floor_s(decoder, [Row(10, 2)], 2, READING) == cache + 2 * (layers + head)
    assert prefill_floor_s(decoder, [Row(3, 0)], Ceilings(1, 1)) == 2 * layers * 3 + 4 * 64 * 6 * 2

    rows = [Row(10, 2), Row(10, 2, shared=8)]
    own = (3 + 4) * 2 * 2 * 32
    assert decode_floor_s(decoder, rows, 2, READING) == cache + own + 2 * (layers + head)
    assert decode_floor_s(decoder, rows, 2, MULTIPLYING) == 2 * (11 + 12) * 2 * 2 * 64
    assert prefill_floor_s(decoder, rows, MULTIPLYING) == 12 * layers + (55 + 9 + 10) * 2 * 2 * 64


@pytest.mark.parametrize("window", [None, 3])
def test_no_schedule_reads_fewer_keys_than_the_floor(window):
    """The best one starts all rows together. With no window, the floor is exactly that."""
    decoder = decoder_of(GROUPED | {"model_type": "mistral", "sliding_window": window})
    draws = random.Random(0)
    for _ in range(200):
        prompts = [
            draws.choices([1, 256], k=draws.randint(1, 6)) for _ in range(draws.randint(1, 7))
        ]
        steps = [draws.randint(0, 4) for _ in prompts]
        reads = set()  # of a step, and a token with all that is before it
        for row, (prompt, count) in enumerate(zip(prompts, steps, strict=True)):
            for step in range(1, count + 1):
                text = (*prompt, *[f"of {row}"] * step)
                ends = range(1, len(text) + 1)[-(window or len(text)) :]
                reads |= {(step, text[:end]) for end in ends}
        rows = share_prefixes(prompts, steps)
        floor = decode_floor_s(decoder, rows, 0, READING) / (2 * 2 * 32)
        assert floor <= len(reads) if window else floor == len(reads)
        tree = {tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))}
        assert sum(row.prompt - row.shared for row in rows) == len(tree)


def test_a_profile_counts_overlapping_kernels_once():
    names = ["_product", "_attend_runs", "_sample", "_attend_tile", "nvjet_tst", "_score"]
    spans = [(0, 4), (1, 7), (9, 10), (10, 15), (15, 20), (20, 22)]
    seconds = attribute([Event(*span, name) for span, name in zip(spans, names, strict=True)])
    expected = {
        "weights": 4,
        "attention": 3,
        "host gaps": 2,
        "sampling": 1,
        "rectification": 10,
        "selection": 2,
    }
    assert seconds == expected | {"eviction": 0, "small operations": 0}


def test_floors_of_experts_and_the_indexer_by_hand():
    decoder = decoder_of(INDEXED | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FSS"})
    attention = (24 + 40) * 64 + 96 * 24 + 4 * 28 * 32 + 64 * 48
    indexer, expert = 32 * 16 * 24 + 16 * 64 + 32 * 64, 3 * 32 * 64
    always = 3 * attention + indexer + 3 * 96 * 64 + 2 * (8 * 64 + 2 * expert) + 256 * 64
    # Two tokens choose 2 of 8 experts each, and so 3.5 different ones on average.
    weights, cache = always + 2 * 3.5 * expert, 2 * (3 * 8 * 40 + 101 * 16)
    assert decode_floor_s(decoder, [Row(100, 1)] * 2, 1, READING) == weights + cache
    # The second row may pick only shared tokens, and scores 11 of its own.
    rows = [Row(100, 1), Row(100, 1, shared=90)]
    assert decode_floor_s(decoder, rows, 1, READING) == weights + cache / 2 + 11 * 16


def timed(mode, flag, seconds, changes_outputs=False):
    spread = (max(seconds) - min(seconds)) / seconds[0]
    return SimpleNamespace(workload="a.jsonl", **locals())


@pytest.mark.parametrize(
    ("dense", "default", "resa", "words"),
    [
        ([5], [10], [10], "use --dense: it is 2.00x as fast as the default."),
        (
            [9.8],
            [10],
            [11],
            "use no mode flag: the default is as fast as --dense, within the noise",
        ),
        ([9, 8, 10], [10], [11], "use no mode flag"),
        ([20], [10], [9.9], "the default is 2.00x as fast as --dense, but it changes outputs"),
        ([20], [10], [8], "use --preset resa: it is 1.25x as fast as the default, but it changes"),
        ([8.1], [10], [8], "use --dense"),
    ],
)
def test_advice(dense, default, resa, words):
    results = [
        timed("dense", "--dense", dense),
        timed("sparse", "", default, changes_outputs=True),
        timed("resa", "--preset resa", resa, changes_outputs=True),
    ]
    assert words in advise(results)


@pytest.mark.parametrize("random_cache", [False, True])
def test_timed_steps_hash_only_the_pages_that_they_fill(tiny, monkeypatch, random_cache):
    engine, hashed = load(tiny("llama"), preset="dense"), []

    @contextmanager
    def counting():
        monkeypatch.setattr(cache_manager, "blake2b", Mock(wraps=cache_manager.blake2b))
        yield
        hashed.append(cache_manager.blake2b.call_count)

    size = engine.cache.page_size
    requests = random_requests([(4 * size + 3, size)], 256)
    run_apart(engine, requests, size, random_cache, counting())
    assert hashed == [1]
