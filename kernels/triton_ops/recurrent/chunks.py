"""Spans of many tokens, on the matrix units.

Within a chunk, the updates that the tokens make to the state solve a triangular system: the UT
transform of Yang et al., "Parallelizing Linear Transformers with the Delta Rule over Sequence
Length" (2024), with the decays of "Gated Delta Networks" (2024). All chunks invert their systems at
once. One pass then carries each state from chunk to chunk in registers, and makes the outputs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...delta_layout import CHUNK, DeltaInputs, DeltaWeights, States, StateSpans
from ..launch import await_inputs, card_of, dot, launch
from .convolution import convolve, find_chunk
from .gates import constants, gated_norm, log_decay, piece

# A state's columns are independent. With this many in a program, one span of 32 heads fills a card.
COLUMNS = 32


def delta_extend(
    inputs: DeltaInputs, weights: DeltaWeights, states: States, spans: StateSpans, out: Tensor
) -> None:
    """Carry each state past its span, and fill the spans' rows of out [T, Hv, V]."""
    assert spans.chunks is not None, "spans of many tokens come with their chunks"
    (_, ba, z), sizes, card = inputs, weights.sizes, card_of(out.device)
    qkv = convolve(inputs.qkv, weights, states, spans)
    tokens, heads, is_wide = len(qkv), sizes.value_heads, qkv.dtype == torch.float32
    solvers, scores = (qkv.new_empty(tokens, heads, CHUNK) for _ in range(2))
    decays = qkv.new_empty(tokens, heads, 2, dtype=torch.float32)
    each_chunk, columns = (heads, len(spans.chunks)), min(COLUMNS, sizes.value_dim)
    launch(
        _solve_chunks, each_chunk, card,
        qkv, ba, ba.stride(0), weights.rates, weights.biases, solvers, scores, decays,
        spans.spans, spans.chunks,
        **constants(sizes), CHUNK=CHUNK, LEVELS=CHUNK.bit_length() - 1,
        num_warps=8 if is_wide else 4, num_stages=1,
    )  # fmt: skip
    launch(
        _scan_chunks, (heads * sizes.value_dim // columns, len(spans.spans)), card,
        qkv, solvers, scores, decays, out,
        states.memory, states.starts, states.starts.stride(0), spans.spans,
        **constants(sizes), CHUNK=CHUNK, COLUMNS=columns,
        num_warps=8 if is_wide else 4, num_stages=1 if is_wide else 3 if card.is_hopper else 2,
    )  # fmt: skip
    if z is not None:
        launch(
            _gate_chunks, each_chunk, card,
            out, z, z.stride(0), weights.norm.weight, weights.norm.eps, spans.spans, spans.chunks,
            HV=heads, V=sizes.value_dim, CHUNK=CHUNK, num_warps=8,
        )  # fmt: skip


@triton.jit
def _solve_chunks(
    qkv: tl.tensor,
    ba: tl.tensor,
    ba_stride: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    solvers: tl.tensor,  # from the tokens' errors against the chunk's first state, their updates
    scores: tl.tensor,  # how much of each update each token's query reads
    decays: tl.tensor,  # from the chunk's start to each token, and from there to its end
    spans: tl.tensor,
    chunks: tl.tensor,
    HK: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    LEVELS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * K + G * V
    head, order = tl.program_id(0), tl.arange(0, CHUNK)
    await_inputs()
    span, place, tokens = find_chunk(spans, chunks, CHUNK)
    if tokens == 0:
        return
    rows, real = (tl.load(span) + place).to(tl.int64) + order, order < tokens
    queries = qkv + (rows[:, None] * HK + head // G) * WIDTH + tl.arange(0, K)[None, :]
    q = tl.load(queries, real[:, None], other=0.0)
    k = tl.load(queries + K, real[:, None], other=0.0)
    beta = tl.sigmoid(tl.load(ba + rows * ba_stride + head, real, other=0.0).to(tl.float32))
    a = tl.load(ba + rows * ba_stride + HK * G + head, real, other=0.0)
    logs = tl.where(real, log_decay(a, tl.load(rates + head), tl.load(biases + head)), 0.0)
    since_start, entries = tl.cumsum(logs, 0), rows * (HK * G) + head
    tl.store(decays + 2 * entries, tl.exp(since_start), real)
    tl.store(decays + 2 * entries + 1, tl.exp(tl.min(since_start, 0) - since_start), real)

    later, earlier = order[:, None], order[None, :]
    gaps = since_start[:, None] - since_start[None, :]
    between = tl.exp(tl.where(later >= earlier, gaps, float("-inf")))
    cells = entries[:, None] * CHUNK + earlier
    tl.store(scores + cells, dot(q, tl.trans(k), None) * between, real[:, None])
    overlaps = tl.where(later > earlier, dot(k, tl.trans(k), None) * between * beta[:, None], 0.0)

    # Invert 1 + overlaps by blocks that double: [[A, 0], [C, B]] has -B' C A' below A' and B'.
    # Keys have unit length, so no entry is above 1, and float16 serves better than bfloat16.
    SHORT: tl.constexpr = tl.float32 if k.dtype == tl.float32 else tl.float16
    parted = later ^ earlier  # its highest bit is the level at which two tokens' blocks are joined
    inverse = tl.where(parted == 0, 1.0, tl.where(parted == 1, -overlaps, 0.0)).to(SHORT)
    negated = (-overlaps).to(SHORT)
    for level in range(1, LEVELS):
        corners = tl.where(parted >> level == 1, negated, 0.0).to(SHORT)
        inverse += dot(dot(inverse, corners, None).to(SHORT), inverse, None).to(SHORT)
    tl.store(solvers + cells, inverse * beta[None, :], real[:, None])


@triton.jit
def _scan_chunks(
    qkv: tl.tensor,
    solvers: tl.tensor,
    scores: tl.tensor,
    decays: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    spans: tl.tensor,
    HK: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * K + G * V
    HV: tl.constexpr = HK * G
    head, span = tl.program_id(0) // (V // COLUMNS), spans + 4 * tl.program_id(1)
    columns = tl.program_id(0) % (V // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    await_inputs()
    first, count = tl.load(span).to(tl.int64), tl.load(span + 1)
    source, target = tl.load(span + 2), tl.load(span + 3)
    if count == 0:
        return
    order, keys = tl.arange(0, CHUNK), tl.arange(0, K)
    cells = keys[:, None] * V + columns
    old = piece(memory, starts + source * starts_stride + head)
    matrix = tl.load(old + cells, source > 0, other=0.0)
    lines, squares = order[:, None] * (HK * WIDTH), order[:, None] * (HV * CHUNK) + order[None, :]

    for place in range(0, count, CHUNK):
        real, entry = place + order < count, (first + place) * HV + head
        own = qkv + ((first + place) * HK + head // G) * WIDTH
        k = tl.load(own + K + (lines + keys[None, :]), real[:, None], other=0.0)
        v = tl.load(own + 2 * K + head % G * V + (lines + columns), real[:, None], other=0.0)
        entering = tl.load(decays + 2 * entry + order * (2 * HV), real, other=0.0)[:, None]
        leaving = tl.load(decays + 2 * entry + 1 + order * (2 * HV), real, other=0.0)[:, None]
        whole = tl.load(decays + 2 * (entry + (tl.minimum(count - place, CHUNK) - 1) * HV))

        rounded = matrix.to(k.dtype)
        errors = v - entering * dot(k, rounded, None)
        q = tl.load(own + (lines + keys[None, :]), real[:, None], other=0.0)
        y = entering * dot(q, rounded, None)
        solver = tl.load(solvers + entry * CHUNK + squares, real[:, None], other=0.0)
        updates = dot(solver, errors.to(k.dtype), None)
        score = tl.load(scores + entry * CHUNK + squares, real[:, None], other=0.0)
        y = dot(score, updates.to(k.dtype), y)
        tl.store(out + entry * V + (order[:, None] * (HV * V) + columns), y, real[:, None])
        matrix = dot(tl.trans(k), (updates * leaving).to(k.dtype), matrix * whole)
    tl.store(piece(memory, starts + target * starts_stride + head) + cells, matrix, target > 0)


@triton.jit
def _gate_chunks(
    out: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    spans: tl.tensor,
    chunks: tl.tensor,
    HV: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    order, values = tl.arange(0, CHUNK)[:, None], tl.arange(0, V)[None, :]
    await_inputs()
    span, place, tokens = find_chunk(spans, chunks, CHUNK)
    rows, real = (tl.load(span) + place).to(tl.int64) + order, order < tokens
    channels = tl.program_id(0) * V + values
    own = out + rows * (HV * V) + channels
    y = tl.load(own, real, other=0.0).to(tl.float32)
    gate = tl.load(z + rows * z_stride + channels, real, other=0.0)
    tl.store(own, gated_norm(y, gate, tl.load(norm_weight + values), eps, V), real)
