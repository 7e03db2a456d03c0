"""Checking sampled drafts, so that what comes out has the dense distribution.

This is speculative sampling (Leviathan et al., 2023; Chen et al., 2023). Every draft is checked on
its own, all at once; the host keeps a sequence's tokens up to its first rejection.
"""

import triton
import triton.language as tl
from torch import Tensor

from ...layout import CHECKING_RACE, SAMPLING_COLUMNS, Drafts, Draws
from ..launch import await_inputs, card_of, ceil_div, launch, power_of_two
from .drawing import (
    COLUMNS,
    INFINITY,
    column_masses,
    find_floor,
    find_peak,
    first_floor,
    load_logits,
    load_stream,
    mass_scale,
    masses_of,
    race,
)


def verify(logits: Tensor, draws: Draws, drafts: Drafts, tokens: Tensor) -> None:
    """Keep draft x with probability min(1, p(x) / q(x)), or else draw from max(p - q, 0).

    logits: [R, V] of the dense pass. `draws` turns them into p, and the draft's logits into q
    tokens: [R] int32, what `sample` made of them. A greedy row and a row with no draft keep that
    """
    rows, vocabulary = logits.shape
    launch(
        _verify, (rows,), card_of(logits.device),
        logits, logits.stride(0), drafts.logits, drafts.logits.stride(0), drafts.slots,
        drafts.tokens, tokens, draws.temperatures, draws.top_ps, draws.min_ps, draws.top_ks,
        draws.seeds_low, draws.seeds_high, draws.positions,
        VOCABULARY=vocabulary, HEIGHT=power_of_two(ceil_div(vocabulary, SAMPLING_COLUMNS)),
        RACE=CHECKING_RACE, num_warps=16,
    )  # fmt: skip


@triton.jit
def _distribution(
    logits: tl.tensor,
    peak: tl.tensor,
    scale: tl.tensor,
    cuts: tl.tuple,
    VOCABULARY: tl.constexpr,
) -> tl.tuple:
    """What `_probabilities` needs. Unlike a draw, it needs the edge of the nucleus itself."""
    top_p, min_p, top_k = cuts
    floor = first_floor(logits, min_p, top_k, peak, scale, VOCABULARY)
    total = tl.sum(column_masses(logits, floor, peak, scale, VOCABULARY), 0)
    if top_p < 1:
        guess = peak - 4.0 / scale
        floor, total = find_floor(
            logits, top_p * total, total, guess, floor, peak, scale, VOCABULARY
        )
    return logits, floor, peak, scale, 1 / total


@triton.jit
def _probabilities(distribution: tl.tuple, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    logits, floor, peak, scale, per_mass = distribution
    return masses_of(load_logits(logits, ids, VOCABULARY), floor, peak, scale) * per_mass


@triton.jit
def _residual(p: tl.tuple, q: tl.tuple, ids: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    return tl.maximum(_probabilities(p, ids, VOCABULARY) - _probabilities(q, ids, VOCABULARY), 0.0)


@triton.jit
def _verify(
    logits: tl.tensor,
    stride: tl.tensor,
    draft_logits: tl.tensor,
    draft_stride: tl.tensor,
    slots: tl.tensor,
    drafts: tl.tensor,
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
    RACE: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    await_inputs()
    slot, temperature = tl.load(slots + row), tl.load(temperatures + row)
    if (slot == 0) | (temperature == 0) | (tl.load(tokens + row) < 0):
        return
    logits += row.to(tl.int64) * stride
    draft_logits += slot.to(tl.int64) * draft_stride
    draft_peak, _ = find_peak(draft_logits, VOCABULARY)
    if tl.abs(draft_peak) == INFINITY:  # nothing was drafted, so the plain draw stands
        return
    peak, _ = find_peak(logits, VOCABULARY)
    scale = mass_scale(temperature)
    cuts = tl.load(top_ps + row), tl.load(min_ps + row), tl.load(top_ks + row)
    p = _distribution(logits, peak, scale, cuts, VOCABULARY)
    q = _distribution(draft_logits, draft_peak, scale, cuts, VOCABULARY)
    stream = load_stream(seeds_low + row, seeds_high + row, positions + row)
    first = tl.full([], RACE, tl.int32)

    token = tl.load(drafts + row)
    p_draft, q_draft = _probabilities(p, token, VOCABULARY), _probabilities(q, token, VOCABULARY)
    odds = tl.where(tl.arange(0, 2) == 0, p_draft, tl.maximum(q_draft - p_draft, 0.0))
    if (race(odds, stream, first) == 1) | (p_draft == 0):
        masses = tl.zeros([COLUMNS], tl.float32)
        for start in tl.range(0, VOCABULARY, COLUMNS, num_stages=2):
            masses += _residual(p, q, start + tl.arange(0, COLUMNS), VOCABULARY)
        if tl.max(masses, 0) > 0:  # else p and q differ by rounding alone
            column = race(masses, stream, first + 1)
            members = _residual(p, q, column + tl.arange(0, HEIGHT) * COLUMNS, VOCABULARY)
            token = column + race(members, stream, first + 2) * COLUMNS
    tl.store(tokens + row, token)
