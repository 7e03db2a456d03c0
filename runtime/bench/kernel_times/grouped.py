"""Grouped attention, selection, eviction and the other kernels, at the sizes of the 7b shape."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from ....kernels.backend import Kernels
from ....kernels.layout import Drafts, Draws, KeyCodes, Norm, ScoreState
from ...config.options import usual_sparsity
from ...config.settings import USUAL_INTERVAL, USUAL_WINDOW
from .problems import PAGE, Call, Case, Heads, Problem, Rig

HEADS, KV_HEADS, DIM, HIDDEN, MLP, VOCABULARY = 28, 4, 128, 3584, 18944, 152_064
GROUPED = Heads(HEADS, KV_HEADS, DIM)
COARSE, FINE = usual_sparsity("sparse"), usual_sparsity("auto")
BLOCK, BITS, LAYOUT = COARSE.block_size, COARSE.key_bits, COARSE.block_layout
DECODE_SIZES = {"cuda": [(14, 65_536), (64, 16_384), (256, 1024)], "cpu": [(4, 4096)]}
PREFILL_TOKENS = {"cuda": 16_384, "cpu": 512}
EVICTION_SIZES = {"cuda": (256, 2048), "cpu": (4, 512)}


def cases(rig: Rig) -> Iterator[tuple[str, Iterator[Case]]]:
    for rows, length in DECODE_SIZES[rig.device.type]:
        yield f"{rows} x {length:,}", _attention(rig, rows, length)
        yield f"{rows} tokens", _layer(rig, rows)
    tokens = PREFILL_TOKENS[rig.device.type]
    problem = rig.problem(GROUPED, 1, tokens, tokens)
    moved, flops = 2 * problem.q.nbytes + problem.cache_bytes, 2 * HEADS * DIM * tokens**2
    prefill: Case = ("causal prefill", [problem.call(rig.kernels.extend)], moved, flops)
    yield f"1 x {tokens:,}", iter([prefill])
    rows, budget = EVICTION_SIZES[rig.device.type]
    yield f"{rows} x {budget:,}", _eviction(rig, rows, budget)


def _attention(rig: Rig, rows: int, length: int) -> Iterator[Case]:
    kernels, device = rig.kernels, rig.device
    problems = [rig.problem(GROUPED, rows, length) for _ in range(rig.copies)]
    cache_bytes, blocks = problems[0].cache_bytes, length // BLOCK
    yield "dense decode", [problem.call(kernels.decode) for problem in problems], cache_bytes, 0

    kept_blocks = math.ceil(blocks * COARSE.sparse_ratio)
    kept = torch.full((rows,), kept_blocks, device=device, dtype=torch.int32)
    summarize, score = zip(*(_minmax_calls(kernels, problem) for problem in problems), strict=True)
    bound_bytes = rows * blocks * KV_HEADS * 2 * DIM * problems[0].q.element_size()
    yield "minmax summaries", summarize, cache_bytes // 2 + bound_bytes, 0
    yield "minmax scores", score, bound_bytes, 0
    lowbit = (_lowbit_calls(kernels, problem, length) for problem in problems)
    encode, score, choose = zip(*lowbit, strict=True)
    copy_bytes = rows * length * KV_HEADS * DIM * (BITS * PAGE // 8 + 4) // PAGE
    yield "lowbit summaries", encode, cache_bytes // 2 + copy_bytes, 0
    yield "lowbit scores", score, copy_bytes, 0

    top, attend = [], []
    for problem, scores in zip(problems, score, strict=True):
        top.append(
            partial(kernels.top_blocks, scores(), problem.kv, problem.queries, kept, *LAYOUT)
        )
        attend.append(problem.call(kernels.sparse_decode, top[-1]()))
    yield "top-k blocks", top, 4 * rows * KV_HEADS * (blocks + kept_blocks), 0
    yield "sparse decode", attend, cache_bytes * kept_blocks // blocks, 0
    yield "bucket scores and choice", choose, copy_bytes, 0
    attend = [p.call(kernels.sparse_decode, own()) for p, own in zip(problems, choose, strict=True)]
    yield "sparse decode, small blocks", attend, int(cache_bytes * FINE.sparse_ratio), 0

    for count in (8, 32):
        short = rig.problem(GROUPED, rows, length, count)
        flops = 4 * HEADS * DIM * count * rows * length
        yield f"{count}-token dense pass", [short.call(kernels.short_pass)], cache_bytes, flops


def _layered_scales(problem: Problem) -> torch.Tensor | None:
    return None if problem.kv.k_scales is None else problem.kv.k_scales[None]


def _minmax_calls(kernels: Kernels, problem: Problem) -> tuple[Call, Call]:
    """One that builds every summary, and one that scores from them."""
    q, kv = problem.q, problem.kv
    bounds = q.new_empty(1, len(kv.k), KV_HEADS, PAGE // BLOCK, 2 * DIM)
    blocks = *problem.stretches(BLOCK), _layered_scales(problem)
    return (
        partial(kernels.summarize_blocks, kv.k[None], bounds, kv.table, *blocks),
        partial(kernels.score_blocks, q, kv, bounds[0], problem.queries),
    )


def _lowbit_calls(kernels: Kernels, problem: Problem, length: int) -> tuple[Call, Call, Call]:
    """As `_minmax_calls`, and one that chooses small blocks in buckets."""
    q, kv, queries, scale = problem.q, problem.kv, problem.queries, problem.scale
    kept = torch.full_like(queries.kv_lens, math.ceil(length / FINE.block_size * FINE.sparse_ratio))
    words = q.new_empty(1, len(kv.k), KV_HEADS, PAGE * BITS // 16, DIM, dtype=torch.int16)
    bins = q.new_empty(1, len(kv.k), KV_HEADS, 1, 2 * DIM, dtype=torch.float16)
    layers, layer = KeyCodes(words, bins, BITS, PAGE), KeyCodes(words[0], bins[0], BITS, PAGE)
    request_slots, stretches = problem.stretches(PAGE)
    ends, scales = queries.kv_lens[request_slots], _layered_scales(problem)
    return (
        partial(
            kernels.encode_keys,
            kv.k[None],
            layers,
            kv.table,
            request_slots,
            stretches,
            ends,
            scales,
        ),
        partial(kernels.score_codes, q, kv, layer, queries, scale, *LAYOUT),
        partial(kernels.top_of_buckets, q, kv, layer, queries, kept, scale, *FINE.block_layout),
    )


def _eviction(rig: Rig, rows: int, budget: int) -> Iterator[Case]:
    kernels, problem = rig.kernels, rig.problem(GROUPED, rows, budget, USUAL_WINDOW)
    kv, key_bytes = problem.kv, problem.cache_bytes // 2
    q, scales = problem.q.unflatten(0, (rows, -1)), torch.full((rows,), problem.scale)
    state = ScoreState.blank(q, scales.to(rig.device), KV_HEADS, range(budget), pools_mean=False)
    flops = 2 * HEADS * DIM * USUAL_WINDOW * rows * budget
    yield "eviction totals", [partial(kernels.total_keys, state, kv, 0)], key_bytes, flops
    yield "eviction weights", [partial(kernels.weigh_keys, state, kv, 0)], key_bytes, flops
    scores = torch.empty_like(state.attention)
    blend = partial(kernels.blend_scores, state, scores, 0.1, 21)
    yield "eviction scores", [blend], 3 * scores.nbytes, 0

    latest = torch.arange(USUAL_INTERVAL, budget, device=rig.device)
    slots = (kv.table[:, latest // PAGE] * PAGE + latest % PAGE).int()
    slots = slots[:, None].expand(-1, KV_HEADS, -1).contiguous()
    move = partial(kernels.move_entries, kv.k, slots, 0, kv.k, kv.table)
    yield "compaction of keys", [move], 2 * kv.k.nbytes * len(latest) // budget, 0


def _layer(rig: Rig, rows: int) -> Iterator[Case]:
    kernels, device, normal = rig.kernels, rig.device, rig.normal
    gated = partial(kernels.activated_linear, activation="silu", gated=True)
    for name, product, outputs, inputs in [
        ("QKV product", kernels.linear, (HEADS + 2 * KV_HEADS) * DIM, HIDDEN),
        ("output product", kernels.linear_in_parts, HIDDEN, HEADS * DIM),
        ("gated product", gated, 2 * MLP, HIDDEN),
        ("down product", kernels.linear_in_parts, HIDDEN, MLP),
    ]:
        x, layers = (
            normal(rows, inputs),
            [rig.layer(outputs, inputs) for _ in range(2 * rig.copies)],
        )
        calls = [partial(product, x, layer) for layer, _ in layers]
        yield name, calls, layers[0][1], 2 * rows * outputs * inputs

    residual, norm = normal(rows, HIDDEN), Norm(normal(HIDDEN), None, 1e-6)
    add_norm = partial(kernels.add_norm, residual, normal(1, rows, HIDDEN), norm)
    yield "residual and norm", [add_norm] * 16, 4 * residual.nbytes, 0

    problem, qkv = rig.problem(GROUPED, rows, PAGE), normal(rows, HEADS + 2 * KV_HEADS, DIM)
    slots, angles = problem.queries.request_slots * PAGE, normal(rows, DIM).float()
    rotate = partial(kernels.rotate_and_cache, qkv, problem.kv, slots, angles, None)
    yield "RoPE and cache write", [rotate] * 16, 2 * qkv.nbytes, 0

    logits, seeds = normal(rows, VOCABULARY), problem.queries.request_slots
    temperatures, top_ps = (torch.full((rows,), value, device=device) for value in (0.6, 0.9))
    draws = Draws(temperatures, top_ps, top_ps * 0, seeds * 0, seeds, seeds, seeds)
    yield "top-p sampling", [partial(kernels.sample, logits, draws)], logits.nbytes, 0
    tokens = kernels.sample(logits, draws)
    drafts = Drafts(tokens.clone(), seeds + 1, normal(rows + 1, VOCABULARY))
    verify = partial(kernels.verify, logits, draws, drafts, tokens)
    yield "top-p check of drafts", [verify], 2 * logits.nbytes, 0
