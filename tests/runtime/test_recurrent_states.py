"""A model with recurrent layers, under everything that reads, shares or rewinds a cache."""

import numpy as np
import pytest
import torch
import yaml
from msgspec.structs import replace

from sparsegen.models.model import Outline
from sparsegen.presets import shipped
from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.bench.floor import decode_floor_s
from sparsegen.runtime.bench.report import Ceilings
from sparsegen.runtime.bench.sharing import Row
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.assembly import Blueprint
from sparsegen.runtime.engine.instruments import Instruments
from sparsegen.runtime.scheduler.states import Role, state_number
from sparsegen.runtime.worker.attention import shared_prefix
from support.checkpoints import oracle, oracle_logits
from support.engines import (
    LOSSLESS,
    NEWEST,
    THIN,
    every_block_kept,
    generate,
    load,
    logits_by_prompt,
    prompts,
    rows_that_share_a_prefix,
    token_ids,
)
from support.eviction import EVICT
from support.fp8 import save_block_scaled
from support.targets import on_devices

DENSE = {"preset": "dense"}


def sampled_rows():
    return rows_that_share_a_prefix(temperature=0.8, top_p=0.9)


def poisoned(engine):
    """Memory may hold anything at first."""
    engine.runner.cache.slabs.fill_(torch.nan)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return engine


@on_devices
@pytest.mark.parametrize("mode", [DENSE, THIN], ids=["dense", "sparse"])
def test_sharing_padding_chunks_and_preemption_change_nothing(tiny, target, mode):
    def run(rows, pads=False, **capacity):
        engine = poisoned(load(tiny("qwen3.5"), target, **mode | capacity))
        engine.runner.pads |= pads
        return token_ids(engine, rows), engine

    rows = sampled_rows()
    apart, engine = run(rows[:4], prefix_caching=False)
    assert (engine.stats.rectifications > 0) == (mode == THIN)
    together, engine = run(rows[:4], pads=True)
    assert together == apart
    assert engine.stats.cached_prompt_tokens == 128

    cache = engine.cache  # room for three rows to start, but not to end
    rows = [replace(row, max_tokens=2 * cache.page_size + 9) for row in rows[3:]]
    pages = sum(cache.row_pages(len(row.prompt_token_ids)) for row in rows) + 3
    room = {"kv_cache_tokens": pages * cache.page_size, "max_num_batched_tokens": 23}
    squeezed, engine = run(rows, prefix_caching=False, **room)
    assert squeezed == run(rows)[0]
    assert engine.stats.preemptions > 0
    assert engine.cache.pool.available == pages


@on_devices
def test_sparse_with_every_block_selected_equals_dense(tiny, target):
    rows = sampled_rows()[:2]
    dense = token_ids(load(tiny("qwen3.5"), target, **DENSE), rows)
    engine = load(tiny("qwen3.5"), target, **THIN)
    assert token_ids(engine, rows) != dense
    with every_block_kept():
        assert token_ids(engine, rows) == dense
    assert engine.stats.sparse_tokens > 0


def held(engine, role, entries):
    """The keys, values and a state of the row in the first request slot."""
    cache, spec = engine.runner.cache, engine.model.config.mixers[0].cache
    [group], memory = cache.groups, cache.slabs.view(-1)
    pages = (group.tensors[name][:, group.table[1]] for name in "kv")
    layers = engine.runner.recurrent.starts[state_number(1, role)].tolist()
    pieces = (memory[at:][:n] for own in layers for at, n in zip(own, spec.state, strict=True))
    return [*(x.transpose(1, 2).flatten(2, 3)[:, :, :entries] for x in pages), torch.cat([*pieces])]


@on_devices
@pytest.mark.parametrize(("mode", "tokens"), [(THIN, 26), (NEWEST, 25)], ids=["sparse", "newest"])
def test_rectified_cache_and_states_equal_a_dense_prefills(tiny, target, mode, tokens):
    def decoded(max_tokens):
        engine = load(tiny("qwen3.5"), target, **mode)
        return engine, token_ids(engine, [prompt], max_tokens=max_tokens)[0]

    [prompt] = prompts(62)
    rectified, output = decoded(tokens)  # the first to be drawn after the third rectification
    dense = load(tiny("qwen3.5"), target, **DENSE)
    token_ids(dense, [prompt + output[:24]], max_tokens=1)
    expected = held(dense, Role.EXACT, 86)
    torch.testing.assert_close(held(rectified, Role.EXACT, 86), expected, atol=1e-4, rtol=1e-4)
    if mode == THIN:
        assert not torch.allclose(held(decoded(25)[0], Role.SPARSE, 86)[2], expected[2], atol=1e-2)


@on_devices
def test_greedy_lossless_equals_dense(tiny, target):
    rows = rows_that_share_a_prefix(temperature=0)[:3]
    engine = poisoned(load(tiny("qwen3.5"), target, **LOSSLESS))
    engine.runner.pads = True
    assert token_ids(engine, rows) == token_ids(load(tiny("qwen3.5"), target, **DENSE), rows)
    assert 0 < engine.stats.acceptance < 1


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_samples_share_their_prompt(tiny, prefix_caching, monkeypatch):
    def samples(**capacity):
        engine = load(tiny("qwen3.5"), **DENSE, **capacity)
        rows = generate(engine, prompts(150, 140), n=3, temperature=1.0, seed=1, max_tokens=6)
        return [sample.token_ids for row in rows for sample in row.samples], engine.stats

    monkeypatch.setitem(shared_prefix.LEAST_SAVED_BYTES, "cpu", 0)
    together, stats = samples(prefix_caching=prefix_caching)
    assert stats.steps == 1 + 6  # both prompts at once, then all samples
    assert (stats.shared_prefix_steps > 0) == prefix_caching
    assert together == samples(max_num_seqs=1, kv_cache_tokens=272)[0]  # too small for a snapshot
    assert len(set(map(tuple, together))) == 6


def test_continuations_are_scored_from_one_snapshot(tiny):
    prompt, *endings = prompts(70, 5, 1, 30)
    engine = load(tiny("qwen3.5"), **DENSE)
    [row] = generate(engine, [Request(prompt_token_ids=prompt, score_continuations=endings)])
    reference = oracle(tiny("qwen3.5"))
    for ending, score in zip(endings, row.continuations, strict=True):
        logprobs = oracle_logits(reference, prompt, ending).log_softmax(1)
        assert score.logprob == pytest.approx(
            logprobs[range(len(ending)), ending].sum().item(), abs=1e-3
        )
    assert engine.stats.steps == 2


def test_states_stay_in_float32_beside_an_fp8_cache(tiny):
    def state_by_layer(**settings):
        engine = load(tiny("qwen3.5"), **DENSE, **settings)
        token_ids(engine, prompts(90), max_tokens=1)
        return held(engine, Role.EXACT, 0)[2].chunk(2)

    first, last = state_by_layer(kv_cache_dtype="fp8")
    first_exact, last_exact = state_by_layer()
    torch.testing.assert_close(first, first_exact, atol=1e-4, rtol=1e-4)
    assert 0 < (last - last_exact).norm() < 0.1 * last_exact.norm()


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_a_block_fp8_release_leaves_its_gates_unquantised(tiny, tmp_path, name):
    plain = ("in_proj_a", "in_proj_b", "shared_expert_gate")
    stored, meant = save_block_scaled(tiny(name), tmp_path, [16, 16], plain)
    engine, [row] = load(stored, **DENSE), prompts(30)
    [output], [logits] = logits_by_prompt(engine, [row], max_tokens=2)
    expected = oracle_logits(oracle(meant), row, output)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-4, rtol=1e-4)
    assert [size.unpacks for size in engine.model.decoder.layers[0].mixer.sizes] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_random_cache_is_never_read_as_a_state(tiny, kv_cache_dtype):
    engine = load(tiny("qwen3.5"), **THIN, kv_cache_dtype=kv_cache_dtype)
    rows = [Request(prompt_token_ids=row, max_tokens=12) for row in prompts(200) * 2]
    results = list(Instruments(engine).lockstep(rows, skips_prefill=True).advance_to(12))
    assert [(row.error, len(row.token_ids)) for row in results] == [(None, 12)] * 2


def test_eviction_is_refused(tiny):
    with pytest.raises(SetupError, match="--evict cannot run on a model with recurrent layers"):
        load(tiny("qwen3.5"), **EVICT)


@pytest.mark.parametrize("name", ["qwen3.5", "glm-dsa", "llama"])
def test_eviction_is_suggested_only_where_it_runs(tiny, name):
    [row] = generate(load(tiny(name), kv_cache_tokens=256), prompts(300), max_tokens=1)
    assert row.error.code == "cache_too_small"
    assert ("--evict" in row.error.message) == (name == "llama")


def test_the_9b_shape_has_states_of_26_pages():
    shape = yaml.safe_load(shipped("shapes")["qwen3.5-9b"].read_text())
    outline = Outline.of_shape("9b", shape, torch.device("cuda"), "auto")
    blueprint = Blueprint(outline, Options.for_job("dense", {}), max_len=4096)
    assert blueprint.token_bytes == 8 * 2 * 4 * 256 * 2
    assert blueprint.cache_tokens_for(100, 640) == 640 + 26 * 64
    assert blueprint.asked_room().tokens >= 4096

    # No two pieces overlap, and none leaves its slab.
    pages, slab = np.random.default_rng(0).permutation(26)[None], 64 * 4 * 256 // 2
    starts = blueprint.layout.states.starts(pages, pool_pages=26).ravel()
    ends = starts + np.tile(outline.config.mixers[0].cache.state, 24)
    assert (np.sort(ends)[:-1] <= np.sort(starts)[1:]).all()
    assert (starts // slab == (ends - 1) // slab).all() and ends.max() <= 16 * 26 * slab


def test_the_floor_counts_a_state_read_and_written_in_each_step(tiny):
    decoder = load(tiny("qwen3.5"), **DENSE).model.decoder
    ceilings = Ceilings(bytes_per_s=1.0, flops_per_s=1e30)
    one, two = (decode_floor_s(decoder, [Row(9, 1, 0)] * n, 1, ceilings) for n in (1, 2))
    state, entries = 2 * (6 * 16 * 32 + 3 * (2 * 2 * 16 + 6 * 32)), 10 * 2 * 2 * 32
    assert two - one == 4 * (2 * state + entries)
