import pytest
import torch

from sparsegen.kernels.backend import Kernels
from sparsegen.models.model import Model, Outline
from sparsegen.runtime.bench.floor import decode_floor_s, prefill_floor_s
from sparsegen.runtime.bench.profile import Event, attribute
from sparsegen.runtime.bench.report import Ceilings
from sparsegen.runtime.bench.runs import run_apart, run_whole
from sparsegen.runtime.bench.workloads import random_requests, read_workload
from support.checkpoints import GROUPED, INDEXED
from support.engines import load


def test_the_named_workloads_draw_their_published_lengths():
    assert [sum(side) for side in zip(*read_workload("chat-7b").lengths(), strict=True)] == [
        148_194,
        140_797,
    ]
    assert sum(output for _, output in read_workload("cpu-gpt2").lengths()) == 2236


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


def test_floors_by_hand():
    config = GROUPED | {"model_type": "llama"}
    decoder = Model.load(
        Outline.of_shape("tiny", config, torch.device("cpu"), "auto"), Kernels("torch")
    ).decoder
    layers, head = 2 * (128 * 64 + 64 * 64 + 3 * 96 * 64), 256 * 64
    cache = (11 + 12) * 2 * 2 * 32  # keys seen, layers, cache tensors, channels
    assert decode_floor_s(decoder, [(10, 2)], 2, Ceilings(4, 1)) == cache + 2 * (layers + head)
    assert prefill_floor_s(decoder, [3], Ceilings(1, 1)) == 2 * layers * 3 + 4 * 64 * 6 * 2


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
    config = INDEXED | {"model_type": "glm_moe_dsa", "index_topk_pattern": "FSS"}
    outline = Outline.of_shape("tiny", config, torch.device("cpu"), "auto")
    decoder = Model.load(outline, Kernels("torch")).decoder
    attention = (24 + 40) * 64 + 96 * 24 + 4 * 28 * 32 + 64 * 48
    indexer, expert = 32 * 16 * 24 + 16 * 64 + 32 * 64, 3 * 32 * 64
    always = 3 * attention + indexer + 3 * 96 * 64 + 2 * (8 * 64 + 2 * expert) + 256 * 64
    # Two tokens choose 2 of 8 experts each, and so 3.5 different ones on average.
    weights, cache = always + 2 * 3.5 * expert, 2 * (3 * 8 * 40 + 101 * 16)
    assert decode_floor_s(decoder, [(100, 1)] * 2, 1, Ceilings(4, 1)) == weights + cache
