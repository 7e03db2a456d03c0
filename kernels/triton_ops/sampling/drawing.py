"""Greedy, temperature, min-p, top-k and top-p sampling, with no sort.

A row of logits is folded into columns. A pass over it sums each column's probability mass with no
traffic between threads; one exponential race then picks a column, and another a token in it. Races
are stable: a rounding error in one logit almost never changes the winner, as it would with an
inverse CDF. Top-p is rejection sampling, as in FlashInfer (Ye et al., 2025): a token outside the
nucleus rules out itself and all below it, and the race is run again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import NO_TOKEN, SAMPLING_COLUMNS, Draws
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, launch, power_of_two

COLUMNS = tl.constexpr(SAMPLING_COLUMNS)
INFINITY = tl.constexpr(float("inf"))


def sample(logits: Tensor, draws: Draws) -> Tensor:
    """Pick a token [R] int32 from each row of logits [R, V]; NO_TOKEN if it has NaN or +inf.

    Top-p applies to what min-p and top-k leave. Ties with the last token kept are kept too.
    """
    rows, vocabulary = logits.shape
    tokens = logits.new_empty(rows, dtype=torch.int32)
    launch(
        _sample, (rows,), card_of(logits.device),
        logits, logits.stride(0), tokens, draws.temperatures, draws.top_ps, draws.min_ps,
        draws.top_ks, draws.seeds_low, draws.seeds_high, draws.positions,
        VOCABULARY=vocabulary, HEIGHT=power_of_two(ceil_div(vocabulary, SAMPLING_COLUMNS)),
        FAILED=NO_TOKEN, num_warps=16,
    )  # fmt: skip
    return tokens


@triton.jit
def _scramble(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def race(masses: tl.tensor, stream: tl.tuple, number: tl.tensor) -> tl.tensor:
    """An index drawn in proportion to its mass."""
    seed_low, seed_high, position = stream
    key = _scramble(_scramble(seed_low ^ _scramble(position)) + number.to(tl.uint32))
    runners = tl.arange(0, masses.shape[0]).to(tl.uint32)
    bits = _scramble(_scramble(runners ^ key) + _scramble(seed_high ^ position))
    uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608.0
    return tl.argmax(masses / -tl.log(uniform), 0)


@triton.jit
def load_logits(logits: tl.tensor, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.load(logits + ids, ids < VOCABULARY, other=-INFINITY).to(tl.float32)


@triton.jit
def masses_of(x: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor) -> tl.tensor:
    return tl.where(x > floor, tl.exp2((x - peak) * scale), 0.0)


@triton.jit
def column_masses(
    logits: tl.tensor, floor: tl.tensor, peak: tl.tensor, scale: tl.tensor, VOCABULARY: tl.constexpr
) -> tl.tensor:
    masses = tl.zeros([COLUMNS], tl.float32)
    for start in tl.range(0, VOCABULARY, COLUMNS, num_stages=3):
        x = load_logits(logits, start + tl.arange(0, COLUMNS), VOCABULARY)
        masses += masses_of(x, floor, peak, scale)
    return masses


@triton.jit
def load_stream(seed_low: tl.tensor, seed_high: tl.tensor, position: tl.tensor) -> tl.tuple:
    return (
        tl.load(seed_low).to(tl.uint32, bitcast=True),
        tl.load(seed_high).to(tl.uint32, bitcast=True),
        tl.load(position).to(tl.uint32, bitcast=True),
    )


@triton.jit
def mass_scale(temperature: tl.tensor) -> tl.tensor:
    return LOG2_E / tl.maximum(temperature, 1e-30)


@triton.jit
def find_peak(logits: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tuple:
    """The highest logit, with NaN as +inf, and the first token that has it."""
    peaks = tl.full([COLUMNS], -INFINITY, tl.float32)
    peak_starts = tl.zeros([COLUMNS], tl.int32)
    for start in tl.range(0, VOCABULARY, COLUMNS, num_stages=3):
        x = load_logits(logits, start + tl.arange(0, COLUMNS), VOCABULARY)
        x = tl.where(x == x, x, INFINITY)
        peak_starts = tl.where(x > peaks, start, peak_starts)
        peaks = tl.maximum(peaks, x)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, peak_starts + tl.arange(0, COLUMNS), VOCABULARY), 0)


@triton.jit
def find_floor(
    logits: tl.tensor,
    wanted: tl.tensor,
    total: tl.tensor,
    guess: tl.tensor,
    floor: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tuple:
    """Raise `floor`, above which lies `total`, as far as leaves `wanted`; returns both anew.

    Tokens weigh their mass, or 1 with no `scale`. The ends of the bisection snap to real logits.
    """
    start_floor = floor
    low, high, middle = floor, peak, guess  # the last logit that is kept lies in low..high
    while low < high:
        weights = tl.zeros([COLUMNS], tl.float32)
        above = tl.full([COLUMNS], INFINITY, tl.float32)
        below = tl.full([COLUMNS], -INFINITY, tl.float32)
        for start in tl.range(0, VOCABULARY, COLUMNS, num_stages=3):
            x = load_logits(logits, start + tl.arange(0, COLUMNS), VOCABULARY)
            weight = 1.0 if scale is None else masses_of(x, start_floor, peak, scale)
            weights += tl.where(x >= middle, weight, 0.0)
            above = tl.minimum(above, tl.where(x >= middle, x, INFINITY))
            below = tl.maximum(below, tl.where(x >= middle, -INFINITY, x))
        kept, next_up, next_down = tl.sum(weights, 0), tl.min(above, 0), tl.max(below, 0)
        floor = tl.where(kept >= wanted, tl.maximum(next_down, start_floor), floor)
        total = tl.where(kept >= wanted, kept, total)
        low = tl.where(kept >= wanted, next_up, low)
        high = tl.where(kept >= wanted, high, next_down)
        if scale is None:
            high = tl.where(kept == wanted, low, high)
        # With no lower end yet, double the distance from the peak.
        middle = tl.where(low == -INFINITY, 2 * high - peak, 0.5 * low + 0.5 * high)
        middle = tl.where(middle > low, middle, high)
    return floor, total


@triton.jit
def first_floor(
    logits: tl.tensor,
    min_p: tl.tensor,
    k: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Min-p and top-k keep the logits above this."""
    floor = tl.full([], -INFINITY, tl.float32)
    if (k > 0) & (k < VOCABULARY):
        every = tl.full([], VOCABULARY, tl.float32)
        floor, _ = find_floor(logits, k, every, peak - 8.0, floor, peak, None, VOCABULARY)
    if min_p > 0:
        # At least a rounding step below the peak, or the peak itself would be dropped.
        gap = tl.maximum(-tl.log2(min_p) / scale, tl.abs(peak) * 1.2e-7 + 1e-30)
        floor = tl.maximum(floor, peak - gap)
    return floor


@triton.jit
def _sample(
    logits: tl.tensor,
    stride: tl.tensor,
    tokens: tl.tensor,
    temperatures: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    top_ks: tl.tensor,
    seeds_low: tl.tensor,
    seeds_high: tl.tensor,
    positions: tl.tensor,
    VOCABULARY: tl.constexpr,
    HEIGHT: tl.constexpr,
    FAILED: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    await_inputs()
    temperature, top_p = tl.load(temperatures + row), tl.load(top_ps + row)
    peak, token = find_peak(logits, VOCABULARY)
    if tl.abs(peak) == INFINITY:
        token = tl.full([], FAILED, tl.int32)
    elif temperature > 0:
        scale = mass_scale(temperature)
        stream = load_stream(seeds_low + row, seeds_high + row, positions + row)
        min_p, top_k = tl.load(min_ps + row), tl.load(top_ks + row)
        floor = first_floor(logits, min_p, top_k, peak, scale, VOCABULARY)
        masses = column_masses(logits, floor, peak, scale, VOCABULARY)
        nucleus = top_p * tl.sum(masses, 0)
        number = tl.zeros([], tl.int32)
        rejected = tl.full([], True, tl.int1)
        while rejected:
            column = race(masses, stream, number)
            members = load_logits(logits, column + tl.arange(0, HEIGHT) * COLUMNS, VOCABULARY)
            token = (
                column + race(masses_of(members, floor, peak, scale), stream, number + 1) * COLUMNS
            )
            number += 2
            rejected = top_p < 1
            if rejected:
                floor = tl.load(logits + token).to(tl.float32)
                masses = column_masses(logits, floor, peak, scale, VOCABULARY)
                likelier = tl.sum(masses, 0)
                rejected = (likelier >= nucleus) & (likelier > 0)
    tl.store(tokens + row, token)
