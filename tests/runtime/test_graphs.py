"""Padded steps, which graphs replay, against exact ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.runtime.worker import packing
from sparsegen.runtime.worker.shape import Shape
from support.engines import LOSSLESS, THIN, load, prompts, token_ids
from support.eviction import EVICT
from support.targets import GPU, on_both_backends, on_devices

EVERY_PATH = [
    ("llama", THIN),
    ("llama", LOSSLESS),
    ("deepseek-v3", THIN | {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ("glm-dsa", {}),
    ("llama", EVICT),
    ("qwen3.5", THIN),
    ("qwen3.5", LOSSLESS),
    ("gemma4", LOSSLESS),
    ("gemma4-moe-wrapped", THIN),
    ("gpt-oss", THIN),
]


@given(st.builds(Shape, st.integers(1, 20_000), *[st.integers(0, 600)] * 6))
def test_rounding_never_shrinks_a_shape(shape):
    rows = (min(size, shape.tokens) for size in shape[1:])
    shape = Shape(shape.tokens, *rows)._replace(longest_short=32 if shape.short else 0)
    assert all(padded >= size for padded, size in zip(shape.rounded(), shape, strict=True))


@given(st.integers(1, 8192), st.data())
def test_the_largest_shape_has_room_for_any_decode_step(request_slots, data):
    rows = data.draw(st.integers(1, request_slots))
    largest, step = Shape(*[request_slots] * 7).rounded(), Shape(*[rows] * 4, 0, 0, 0).rounded()
    assert all(room >= size for room, size in zip(largest, step, strict=True))


def test_no_limit_moves_a_page_table_off_the_alignment_that_kernels_are_compiled_for(tiny):
    groups = load(tiny("gemma3"), max_model_len=100, max_num_seqs=5).runner.cache.groups
    assert len(groups) > 1
    assert {group.table.data_ptr() % 16 for group in groups} == {0}


@on_both_backends
def test_padding_writes_to_no_live_slot(tiny, target):
    lengths, page_size = (3, 9, 17, 33, 65), 64 if target == GPU else 16
    rows, caches = prompts(*lengths), []
    pages = sum(-(-(length + 2) // page_size) for length in lengths)
    for pads in (False, True):
        engine = load(tiny("llama"), target, preset="dense", kv_cache_tokens=4096)
        # Hand out the first page and the last, with free ones between.
        blank = engine.cache.pool._blank
        blank.append(blank.pop(0))
        engine.runner.pads = pads
        tensors = engine.runner.cache.groups[0].tensors
        tensors["k"].fill_(torch.nan)
        tensors["v"].fill_(torch.nan)
        if target == GPU:
            torch.cuda.synchronize()
        caches.append(
            (token_ids(engine, rows, max_tokens=3), tensors["k"][:, 1:], tensors["v"][:, 1:])
        )
    (exact_tokens, *exact), (padded_tokens, *padded) = caches
    assert padded_tokens == exact_tokens
    assert engine.stats.graph_steps == (target == GPU)
    for actual, expected in zip(padded, exact, strict=True):
        written = actual[0, :, 0, :, 0].isfinite()
        assert written.sum() == sum(lengths) + 2 * len(lengths)
        assert written[0, 0] and written[-1, 0] and written.any(1).sum() == pages
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


@on_devices
@pytest.mark.parametrize("mode", [{"preset": "dense"}, THIN, LOSSLESS | {"temperature": 0.8}])
def test_graphs_equal_eager(tiny, target, mode, monkeypatch):
    monkeypatch.setattr(packing, "SHORT_PASS_PREFIX", 100)
    rows = prompts(*range(3, 400, 19))
    settings = mode | {"max_num_seqs": 12, "max_num_batched_tokens": 200, "max_tokens": 40}
    eager = load(tiny("qwen2-half-sliding"), target, enforce_eager=True, **settings)
    padded = load(tiny("qwen2-half-sliding"), target, **settings)
    padded.runner.pads = True
    assert token_ids(padded, rows) == token_ids(eager, rows)
    assert eager.stats.graph_steps == 0
    assert (padded.stats.graph_steps > padded.stats.steps / 2) == (target == GPU)


@pytest.mark.gpu
@pytest.mark.parametrize("enforce_eager", [False, True])
@pytest.mark.parametrize(("name", "mode"), EVERY_PATH)
def test_a_step_never_waits_for_the_device(tiny, enforce_eager, name, mode):
    engine = load(tiny(name), GPU, enforce_eager=enforce_eager, temperature=1.0, top_k=9, **mode)
    launch = engine.runner.launch

    def strict_launch(plan):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return launch(plan)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    engine.runner.launch = strict_launch
    token_ids(engine, prompts(5), max_tokens=5, repetition_penalty=2, logprobs=2, prompt_logprobs=2)
    token_ids(engine, prompts(5, 90), max_tokens=30)
    stats = engine.stats
    assert stats.rectifications + stats.draft_rounds + stats.evictions > 0 or not mode


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "mode"), EVERY_PATH)
def test_no_length_compiles_a_kernel_again(tiny, name, mode, monkeypatch):
    import triton

    monkeypatch.setattr(packing, "SHORT_PASS_PREFIX", 100)
    for lengths in [(5, 150), [300] * 8]:  # the second step is too large for a graph
        token_ids(load(tiny(name), GPU, **mode), prompts(*lengths), max_tokens=20)
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **call: compiled.append(call["repr"])
    )
    engine = load(tiny(name), GPU, max_model_len=400, kv_cache_tokens=3000, **mode)
    for lengths in [(1,), (16, 64, 333), range(1, 300, 7)]:
        token_ids(engine, prompts(*lengths), max_tokens=33)
    assert compiled == []
