"""Layers with a sliding window give their pages back, and nothing else changes."""

import logging
import shutil

import pytest
import torch
import yaml

from sparsegen.models.families import parse_config
from sparsegen.presets import shipped
from sparsegen.runtime.modes.evict.chores import Compaction
from sparsegen.runtime.worker.cache_layout import CacheLayout
from support.checkpoints import edit_json, oracle, oracle_logits
from support.engines import LOSSLESS, THIN, generate, load, logits_by_prompt, prompts, token_ids
from support.eviction import EVICT
from support.targets import GPU, on_devices

MODES = {
    "dense": {"preset": "dense"},
    "sparse": THIN,
    "unrectified": THIN | {"rectify_every": 0, "selector": "minmax"},
    "lossless": LOSSLESS,
    "evict": EVICT | {"kv_budget": 128},
    "fp8": {"preset": "dense", "kv_cache_dtype": "fp8"},
}


def poisoned(engine):
    """Every page that the pool hands out holds NaN, so no kernel may read a freed one."""
    runner = engine.runner
    launch = runner.launch

    def launch_on_nan(plan):
        # A compaction still reads the pages that it vacates, before the step writes them.
        is_compacting = any(isinstance(chore, Compaction) for chore in plan.chores)
        if not is_compacting and (pages := [page for *_, page in plan.new_pages]):
            with torch.inference_mode(), runner.stream.active():
                for tensor in runner.cache.memory.values():
                    tensor[:, pages] = torch.nan if tensor.is_floating_point() else 127
        return launch(plan)

    runner.launch = launch_on_nan
    return engine


@on_devices
@pytest.mark.parametrize("name", ["gemma2", "gemma3", "ministral", "mistral"])
def test_a_row_longer_than_the_cache_equals_transformers(tiny, target, name):
    """`--kv-cache-tokens` counts tokens that every layer keeps."""
    engine = poisoned(
        load(tiny(name), target, preset="dense", kv_cache_tokens=384, enforce_eager=True)
    )
    [row] = prompts(400)
    [output], [logits] = logits_by_prompt(engine, [row], max_tokens=40)
    expected = oracle_logits(oracle(tiny(name)), row, output).log_softmax(1)
    torch.testing.assert_close(torch.stack(logits).log_softmax(1), expected, atol=1e-4, rtol=0)
    assert engine.cache.pool.available == engine.cache.pool.capacity


@on_devices
@pytest.mark.parametrize("mode", MODES)
def test_prefix_hits_and_preemption_change_nothing(tiny, target, mode):
    shared, *tails = prompts(130, 1, 40, 9, 20, 3, 5, 7)
    rows = [shared + tail for tail in tails[:3]] + tails[3:]
    settings = MODES[mode] | {"max_tokens": 150 if target == GPU else 40, "temperature": 0.8}
    alone = load(tiny("gemma3"), target, **settings, max_num_seqs=1, prefix_caching=False)
    expected = token_ids(alone, rows)
    cache_tokens = 384 if target == GPU else 160
    engine = poisoned(load(tiny("gemma3"), target, **settings, kv_cache_tokens=cache_tokens))
    actual, stats = token_ids(engine, rows), engine.stats
    if mode == "fp8":  # rounding to FP8 magnifies float32's noise, so a rare row may go its own way
        assert sum(a == b for a, b in zip(actual, expected, strict=True)) >= 5
    else:
        assert actual == expected
    assert stats.cached_prompt_tokens >= 128
    assert stats.preemptions + stats.evictions > 0
    assert (stats.sparse_tokens > 0) == (mode not in ("dense", "fp8"))


def test_greedy_lossless_equals_dense(tiny):
    rows = prompts(90, 40)
    dense, lossless = (load(tiny("gemma2"), **MODES[mode]) for mode in ("dense", "lossless"))
    assert token_ids(lossless, rows, max_tokens=70) == token_ids(dense, rows, max_tokens=70)
    assert 0 < lossless.stats.acceptance < 1


def test_a_row_that_the_windows_cannot_save_fails_alone(tiny):
    engine = load(tiny("gemma3"), preset="dense", kv_cache_tokens=128)
    long, short = generate(engine, prompts(289, 250), max_tokens=39)
    assert (long.error.code, short.error, len(short.token_ids)) == ("cache_too_small", None, 39)
    assert "holds 288" in long.error.message  # 24 pages, of which each window takes 3


def test_eviction_with_windows_alone(tiny, caplog):
    rows = prompts(90)
    with caplog.at_level(logging.WARNING, "sparsegen"):
        engine = load(tiny("mistral"), **EVICT)
    assert "nothing to evict" in caplog.text
    assert token_ids(engine, rows) == token_ids(load(tiny("mistral"), preset="dense"), rows)


def test_a_window_that_no_row_outgrows_keeps_to_the_budget(tiny, tmp_path):
    folder, rows = shutil.copytree(tiny("mistral"), tmp_path / "model"), prompts(90)
    outputs = []
    for window in (200, None):
        edit_json(folder / "config.json", sliding_window=window)
        engine = load(folder, **EVICT, max_model_len=200)
        outputs.append(token_ids(engine, rows, max_tokens=30))
        assert engine.stats.evictions > 0
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("layers", "groups", "depth"), [(48, 6, 8), (62, 13, 5), (34, 7, 5), (26, 7, 4), (5, 1, 5)]
)
def test_layers_are_grouped_with_little_waste(layers, groups, depth):
    shape = yaml.safe_load(shipped("shapes")["gemma3-12b"].read_text())
    mixers = parse_config(shape | {"num_hidden_layers": layers}).config.mixers
    layout = CacheLayout([mixer.cache for mixer in mixers], torch.bfloat16, 64)
    assert (len(layout.groups), layout.page_bytes) == (groups, depth * 64 * 2 * 8 * 256 * 2)
    assert sorted(layer for group in layout.groups for layer in group.layers) == [*range(layers)]
    for group in layout.groups:
        assert {mixers[layer].window for layer in group.layers} == {group.spec.window}
