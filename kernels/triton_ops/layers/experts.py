"""The chosen experts' MLPs, as two grouped products.

The (token, choice) pairs are listed by expert, and each expert's run is cut into tiles. The grid
has room for the most tiles that any routing could need, so a CUDA graph serves them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import fp8
from ...layout import Activation, Linear, Routes
from ..attention.cache import find_owner
from ..launch import await_inputs, card_of, ceil_div, launch, power_of_two
from .code_products import multiply_codes
from .four_bit import is_reordered, reordered
from .matrix import Matrix, combine, multiply, operands
from .pointwise import quantize
from .tiles import expert_tiles
from .w8a8_tiles import code_tiles

SCANNED_PAIRS = 2048


def mix_experts(
    x: Tensor, up: Linear, down: Linear, routes: Routes, activation: Activation
) -> Tensor:
    """Parts [K, T, hidden]: the output of each token's K experts, times their weights.

    x:    [T, hidden] contiguous
    up:   a prepared stack [E, 2 * width, hidden], each expert's gate first
    down: a prepared stack [E, hidden, width]
    """
    card, (tokens, chosen), experts = card_of(x.device), routes.experts.shape, up.weight.shape[-3]
    pairs = tokens * chosen
    order = x.new_empty(pairs, dtype=torch.int32)
    counts = x.new_empty(experts, dtype=torch.int32)
    launch(_list_pairs, (experts,), card, routes.experts, order, counts, pairs, TILE=SCANNED_PAIRS)

    def product(inputs: Tensor, stack: Linear, activation: Activation | None) -> Tensor:
        gated = by_token = activation is not None
        if is_reordered(stack):
            inputs, by_token = reordered(inputs, stack, routes.experts, order, by_token), False
        matrix, input_scales = Matrix.of(stack, inputs.shape[1], activation, gated), None
        if stack.fp8_inputs:
            inputs, input_scales, *_ = quantize(inputs, fp8.input_group(stack))
            tiles = code_tiles(pairs / experts, matrix, card, "experts")
        else:
            tiles = expert_tiles(pairs / experts, matrix, x.element_size(), card)
        out = x.new_empty(pairs, matrix.outputs)
        # Outputs vary fastest, so that programs which run together share their tokens in L2.
        grid = ceil_div(matrix.outputs, tiles.outputs), min(pairs, pairs // tiles.tokens + experts)
        launch(
            _expert_product, grid, card,
            inputs, input_scales, *operands(stack), stack.bias, out,
            order, counts, routes.weights, tokens,
            EXPERTS=experts, SCAN=power_of_two(experts), CHOSEN=chosen, BY_TOKEN=by_token,
            matrix=matrix, tiles=tiles, num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
        return out

    return product(product(x, up, activation), down, None).view(chosen, tokens, -1)


@triton.jit(do_not_specialize=["pair_count"])
def _list_pairs(
    experts: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    pair_count: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """A counting sort in which each program places one expert's pairs."""
    expert = tl.program_id(0)
    await_inputs()
    earlier = tl.zeros([TILE], tl.int32)
    for start in range(0, pair_count, TILE):
        pairs = start + tl.arange(0, TILE)
        earlier += (tl.load(experts + pairs, pairs < pair_count, expert) < expert).to(tl.int32)
    first, count = tl.sum(earlier, 0), 0
    for start in range(0, pair_count, TILE):
        pairs = start + tl.arange(0, TILE)
        own = (tl.load(experts + pairs, pairs < pair_count, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(own, 0) - 1, pairs, own != 0)
        count += tl.sum(own, 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["token_count"])
def _expert_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    counts: tl.tensor,
    route_weights: tl.tensor,
    token_count: tl.tensor,
    EXPERTS: tl.constexpr,
    SCAN: tl.constexpr,
    CHOSEN: tl.constexpr,
    BY_TOKEN: tl.constexpr,
    matrix: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    """The gated product writes a row for each listed pair, and the other writes parts.

    BY_TOKEN: x has a row for each token, and otherwise for each listed pair
    """
    TOKENS: tl.constexpr = tiles.tokens
    ROWS: tl.constexpr = tiles.outputs
    STEPS: tl.constexpr = (matrix.stride + tiles.depth - 1) // tiles.depth
    experts = tl.arange(0, SCAN)
    await_inputs()
    sizes = tl.load(counts + experts, experts < EXPERTS, other=0)
    expert, first_tile = find_owner(tl.cdiv(sizes, TOKENS), tl.program_id(1))
    if expert >= EXPERTS:
        return
    begin = tl.sum(tl.where(experts < expert, sizes, 0), 0)
    end = begin + tl.load(counts + expert)
    listed = begin + (tl.program_id(1) - first_tile) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    real = (listed < end)[None, :] & (outputs < matrix.outputs)[:, None]

    # Entries past an edge read the last real one, so that the loop needs no masks.
    listed = tl.minimum(listed, end - 1)
    pairs = tl.load(order + listed)
    rows = expert * (1 + matrix.gated) * matrix.outputs + tl.minimum(outputs, matrix.outputs - 1)
    sources = (pairs // CHOSEN if BY_TOKEN else listed).to(tl.int64)[None, :]
    rows = rows.to(tl.int64)[:, None]
    if x_scales is None:
        inputs = x + sources * matrix.depth
        acc, up = multiply(weight, scales, factors, rows, inputs, 0, STEPS, tiles.depth, matrix)
    else:
        acc, up = multiply_codes(
            weight, scales, rows, x, x_scales, sources, 0, STEPS, matrix, tiles
        )
    if bias is not None:
        acc += tl.load(bias + rows)
        if matrix.gated:
            up += tl.load(bias + matrix.outputs + rows)
    acc, targets = combine(acc, up, matrix), listed
    if not matrix.gated:
        acc *= tl.load(route_weights + pairs)[None, :]
        targets = pairs % CHOSEN * token_count + pairs // CHOSEN
    tl.store(out + targets.to(tl.int64)[None, :] * matrix.outputs + outputs[:, None], acc, real)
