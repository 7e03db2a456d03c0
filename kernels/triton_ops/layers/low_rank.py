"""LoRA adapters, chosen for each token: one kernel down to their rank, and one back up.

Tokens are not sorted by adapter. A tile of them meets each of its adapters with the other rows
masked, so x and y are read once, and any mix of adapters replays the same graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Activation, LowRank
from ..launch import await_inputs, card_of, ceil_div, dot, launch
from .pointwise import activated

TOKENS, MOST_RANKS = 64, 64  # in a tile
STEP_BYTES = 256
# Up to this many tokens are too few to fill the card, so the inputs are cut into parts.
FEW_TOKENS, PART_INPUTS, MOST_PARTS = 4096, 1024, 16


def add_low_rank(
    y: Tensor,
    x: Tensor,
    stack: LowRank,
    adapters: Tensor,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    """Add to y [T, out] what each token's adapter makes of x [T, in]. Both are contiguous.

    adapters: [T] int32, counted from 1; 0 adds nothing
    returns:  y, changed in place; or with an activation, `activate` of the sum
    """
    (tokens, inputs), card = x.shape, card_of(x.device)
    (count, rank, outputs), sections = stack.up.shape, stack.sections
    parts = min(ceil_div(inputs, PART_INPUTS), MOST_PARTS) if tokens <= FEW_TOKENS else 1
    low = x.new_empty(parts, tokens, sections * rank, dtype=torch.float32)
    token_tiles, ranks = ceil_div(tokens, TOKENS), min(sections * rank, MOST_RANKS)
    launch(
        _shrink, (parts * sections * rank // ranks, count, token_tiles), card,
        x, stack.down, adapters, low, tokens,
        INPUTS=inputs, WIDTH=sections * rank, PARTS=parts, TOKENS=TOKENS, RANKS=ranks,
        STEP=STEP_BYTES // x.element_size(), num_stages=4 if card.is_hopper else 3,
    )  # fmt: skip

    width, apart = outputs // sections, 1 if gated else sections
    out = y.new_empty(tokens, width) if gated else y
    columns = 128 if width > 8192 and x.element_size() == 2 else 64
    launch(
        _expand, (ceil_div(width, columns), token_tiles, apart), card,
        y, low, stack.up, adapters, out, tokens,
        OUTPUTS=width, SECTIONS=sections, RANK=rank, PARTS=parts, TOKENS=TOKENS, COLUMNS=columns,
        RANKS=min(rank, MOST_RANKS), ACTIVATION=activation, GATED=gated,
        num_warps=columns // 16, num_stages=4 if card.is_hopper else 3,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _shrink(
    x: tl.tensor,
    down: tl.tensor,
    adapters: tl.tensor,
    low: tl.tensor,
    token_count: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Writes one adapter's rows of a tile of `low`. Rows with no adapter stay unwritten."""
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    part, adapter = tl.program_id(0) % PARTS, tl.program_id(1)
    ranks = tl.program_id(0) // PARTS * RANKS + tl.arange(0, RANKS)[None, :]
    tokens = tl.program_id(2).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)
    await_inputs()
    is_own = tl.load(adapters + tokens, tokens < token_count, other=0) == adapter + 1
    if tl.max(is_own.to(tl.int32), 0) == 0:
        return
    rows, weights = x + tokens[:, None] * INPUTS, down + (adapter * WIDTH + ranks) * INPUTS
    acc = tl.zeros([TOKENS, RANKS], tl.float32)
    for step in range(part * STEPS // PARTS, (part + 1) * STEPS // PARTS):
        inner = step * STEP + tl.arange(0, STEP)
        real = inner < INPUTS
        own = tl.load(rows + inner[None, :], is_own[:, None] & real[None, :], other=0.0)
        acc = dot(own, tl.load(weights + inner[:, None], real[:, None], other=0.0), acc)
    tl.store(low + (part * token_count + tokens[:, None]) * WIDTH + ranks, acc, is_own[:, None])


@triton.jit
def _sum_of_parts(
    places: tl.tensor, stride: tl.tensor, is_adapted: tl.tensor, PARTS: tl.constexpr
) -> tl.tensor:
    total = tl.load(places, is_adapted, other=0.0)
    for part in tl.static_range(1, PARTS):
        total += tl.load(places + part * stride, is_adapted, other=0.0)
    return total


@triton.jit(do_not_specialize=["token_count"])
def _expand(
    y: tl.tensor,
    low: tl.tensor,
    up: tl.tensor,
    adapters: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    SECTIONS: tl.constexpr,
    RANK: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANKS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """OUTPUTS are those of one section. A gated program takes its columns of both sections."""
    STRIDE: tl.constexpr = SECTIONS * OUTPUTS
    WIDTH: tl.constexpr = SECTIONS * RANK
    dtype: tl.constexpr = up.dtype.element_ty
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tokens = tl.program_id(1).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    section, is_column = tl.program_id(2), columns < OUTPUTS
    real, outputs = (tokens < token_count) & is_column, section * OUTPUTS + columns
    await_inputs()
    own = tl.load(adapters + tokens, tokens < token_count, other=0)
    acc = tl.load(y + tokens * STRIDE + outputs, real, other=0.0).to(tl.float32)
    if GATED:
        other = tl.load(y + tokens * STRIDE + OUTPUTS + outputs, real, other=0.0).to(tl.float32)
    last = tl.max(own)
    first = tl.min(tl.where(own > 0, own, last + 1))
    for start in range(0, RANK, RANKS):
        ranks = start + tl.arange(0, RANKS)
        places, apart = low + tokens * WIDTH + section * RANK + ranks[None, :], token_count * WIDTH
        lows = _sum_of_parts(places, apart, own > 0, PARTS).to(dtype)
        if GATED:
            other_lows = _sum_of_parts(places + RANK, apart, own > 0, PARTS).to(dtype)
        for adapter in range(first, last + 1):
            weights = up + ((adapter - 1) * RANK + ranks[:, None]) * STRIDE + outputs
            tile = tl.load(weights, is_column, other=0.0)
            acc = dot(tl.where(own == adapter, lows, 0.0).to(dtype), tile, acc)
            if GATED:
                tile = tl.load(weights + OUTPUTS, is_column, other=0.0)
                other = dot(tl.where(own == adapter, other_lows, 0.0).to(dtype), tile, other)
    if ACTIVATION is not None:
        acc = activated(acc, ACTIVATION)
    if GATED:
        tl.store(out + tokens * OUTPUTS + columns, acc * other, real)
    else:
        tl.store(out + tokens * STRIDE + outputs, acc, real)
