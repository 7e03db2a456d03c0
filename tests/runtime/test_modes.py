"""What must not change a result, and what sparse decoding must equal."""

import pytest
import torch

from support.codes import decoded, quantized
from support.engines import (
    NEWEST,
    THIN,
    every_block_kept,
    load,
    prompts,
    rows_that_share_a_prefix,
    token_ids,
)
from support.targets import Target, on_devices, on_triton

MODES = {
    "dense": {"preset": "dense"},
    "sparse": THIN,
    "minmax": THIN | {"selector": "minmax"},
    "newest": NEWEST,
    "unrectified": THIN | {"rectify_every": 0, "sparse_from": 50},
}


def sampled_rows():
    return rows_that_share_a_prefix(temperature=0.8, top_p=0.9)


@on_devices
@pytest.mark.parametrize("mode", MODES)
def test_output_does_not_depend_on_how_rows_are_run(tiny, target, mode):
    def run(rows, **capacity):
        engine = load(tiny("llama"), target, **MODES[mode] | capacity)
        return token_ids(engine, rows), engine.stats

    rows = sampled_rows()
    alone, stats = run(rows, max_num_seqs=1, prefix_caching=False)
    assert (stats.blocks_skipped > 0) == (mode != "dense")
    assert (stats.rectifications > 0) == (mode not in ("dense", "unrectified"))
    assert stats.cached_prompt_tokens == stats.preemptions == 0

    together, stats = run(rows)
    assert together == alone
    assert stats.cached_prompt_tokens >= 128
    assert run(rows[::-1])[0] == alone[::-1]
    assert run(rows, max_num_batched_tokens=7)[0] == alone
    for prefix_caching in (True, False):
        squeezed, stats = run(rows, kv_cache_tokens=384, prefix_caching=prefix_caching)
        assert squeezed == alone
        assert stats.preemptions > 0


@on_devices
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt2", "deepseek-v2"])
def test_sparse_with_every_block_selected_equals_dense(tiny, target, name):
    rows = sampled_rows()
    dense = token_ids(load(tiny(name), target, preset="dense"), rows)
    engine = load(tiny(name), target, **THIN)
    assert token_ids(engine, rows) != dense
    with every_block_kept():
        assert token_ids(engine, rows) == dense
    assert engine.stats.sparse_tokens > 0
    assert token_ids(load(tiny(name), target, **THIN | {"sparse_ratio": 1.0}), rows) == dense


def cached(engine, tensor, entries):
    """[layers, heads, entries, width] of the row in the first request slot."""
    [cache] = engine.runner.cache.groups
    return cache.tensors[tensor][:, cache.table[1]].transpose(1, 2).flatten(2, 3)[:, :, :entries]


@on_devices
def test_rows_that_choose_their_blocks_in_turns_choose_the_same(tiny, target, monkeypatch):
    def outputs():
        engine = load(tiny("llama"), target, **THIN | {"preset": "fine"})
        return token_ids(engine, prompts(*range(50, 140, 10)), max_tokens=12)

    together = outputs()
    monkeypatch.setattr("sparsegen.runtime.modes.sparse.backend.TURN_SCORES", 1)
    monkeypatch.setattr("sparsegen.runtime.modes.sparse.backend.LEAST_CONTEXT", 1)
    assert outputs() == together


@on_devices
@pytest.mark.parametrize("selector", ["minmax", "lowbit"])
@pytest.mark.parametrize("rectify_every", [8, 0])
def test_rectified_cache_equals_a_dense_prefill(tiny, target, selector, rectify_every):
    [prompt] = prompts(62)
    settings = {"selector": selector, "rectify_every": rectify_every}
    sparse = load(tiny("llama"), target, **THIN | settings)
    [output] = token_ids(sparse, [prompt], max_tokens=26)  # one step past the third rectification
    dense = load(tiny("llama"), target, preset="dense")
    token_ids(dense, [prompt + output[:24]], max_tokens=1)

    keys = cached(dense, "k", 86)
    pairs = [(cached(sparse, name, 86), cached(dense, name, 86), 1e-4) for name in "kv"]
    if selector == "minmax":
        blocks = keys[:, :, :84].unflatten(2, (21, 4))
        bounds = torch.cat([blocks.amin(3), blocks.amax(3)], -1)
        pairs.append((cached(sparse, "bounds", 21), bounds, 1e-4))
    else:
        copy = decoded(cached(sparse, "words", 12), cached(sparse, "bins", 6), bits=2)
        pairs.append((copy[:, :, :84], quantized(keys[:, :, :84], bits=2, stretch=16), 2e-2))
    for actual, expected, tolerance in pairs:
        assert torch.allclose(actual, expected, atol=tolerance) == (rectify_every > 0)


@on_devices
def test_a_dense_row_after_a_sparse_one_equals_a_cold_run(tiny, target):
    engine = load(tiny("llama"), target, **THIN | {"rectify_every": 0})
    [prompt] = prompts(70)
    history = prompt + token_ids(engine, [prompt], max_tokens=200)[0]
    followers = [[*history, token] for token in range(20)]
    warm = token_ids(engine, followers, max_tokens=1)
    assert engine.stats.cached_prompt_tokens > 0
    assert warm == token_ids(load(tiny("llama"), target, preset="dense"), followers, max_tokens=1)


def test_a_model_of_sliding_layers_alone_stays_dense(tiny):
    engine, rows = load(tiny("mistral"), **THIN), sampled_rows()
    assert token_ids(engine, rows) == token_ids(load(tiny("mistral"), preset="dense"), rows)
    assert (engine.stats.sparse_tokens, engine.stats.kv_read_fraction) == (0, 1.0)


@on_triton
def test_triton_generates_what_the_twins_do(tiny, target):
    settings = THIN | {"rectify_every": 2, "temperature": 0.7, "top_p": 0.9, "max_tokens": 5}
    engine, rows = load(tiny("qwen3"), target, **settings), prompts(5, 40)
    assert token_ids(engine, rows) == token_ids(load(tiny("qwen3"), **settings), rows)
    assert engine.stats.rectifications > 0


@pytest.mark.gpu
def test_the_twins_run_on_a_gpu_too(tiny):
    engine, rows = load(tiny("llama"), Target("torch", "cuda"), **THIN), sampled_rows()[:2]
    assert token_ids(engine, rows) == token_ids(load(tiny("llama"), **THIN), rows)
    assert (engine.stats.backend, engine.stats.graph_steps) == ("torch", 0)
