"""Matrix products. With few tokens, reading the weights is the whole cost, and a kernel of our
own reads them faster than cuBLAS; `product_tiles` says where each one is used.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Activation, Fp8Rows, Linear
from ..launch import card_of, ceil_div, launch, prefetch_rows
from . import w8a8
from .batches import batch_product
from .four_bit import prefetch_slabs, reordered
from .gated import gated_product
from .matrix import Matrix, combine, multiply, operands, plain_weight
from .pointwise import activate
from .tiles import LONG_PREFILL, BatchTiles, gated_tiles, product_tiles


def linear(x: Tensor, layer: Linear) -> Tensor:
    """x [T, in], contiguous, times a prepared layer's weight, plus its bias: [T, out]."""
    if layer.fp8_inputs:
        return w8a8.parts_of(x, layer, split=False)[0]
    x = reordered(x, layer)
    parts = _own_product(x, layer, Matrix.of(layer, x.shape[1]))
    return F.linear(x, plain_weight(layer, x), layer.bias) if parts is None else parts[0]


def linear_in_parts(x: Tensor | Fp8Rows, layer: Linear, onto: Tensor | None = None) -> Tensor:
    """Parts [S, T, out] whose sum is `linear`: `add_norm` adds them up on its way.

    onto: the residual [T, out] that they are for. The product may go straight into it, and then
          there are no parts: in a long prefill, that halves the traffic of `add_norm`.
    """
    if layer.fp8_inputs or isinstance(x, Fp8Rows):
        return w8a8.parts_of(x, layer, split=True)
    x = reordered(x, layer)
    if (parts := _own_product(x, layer, Matrix.of(layer, x.shape[1]), split=True)) is not None:
        return parts
    weight = plain_weight(layer, x)
    if onto is None or layer.bias is not None or len(x) < LONG_PREFILL:
        return F.linear(x, weight, layer.bias)[None]
    return onto.addmm_(x, weight.T)[None][:0]


def activated_linear(
    x: Tensor, layer: Linear, activation: Activation, gated: bool, reader: Linear | None = None
) -> Any:
    """`activate` of `linear`. A gated layer stacks the gate's weights on the up projection's.

    reader: a layer with `fp8_inputs`, whose `linear_in_parts` alone will get the result. That may
            then be `Fp8Rows`, and not a tensor.
    """
    if layer.fp8_inputs:
        return w8a8.activated(x, layer, activation, gated, reader)
    x = reordered(x, layer)
    parts = _own_product(x, layer, Matrix.of(layer, x.shape[1], activation, gated))
    if parts is not None:
        return parts[0]
    weight = plain_weight(layer, x)
    outputs, depth = weight.shape
    can_fuse = gated and layer.bias is None and x.element_size() == 2
    if can_fuse and (tiles := gated_tiles(len(x), outputs, depth, card_of(x.device))):
        return gated_product(x, weight, activation, tiles)
    return activate(F.linear(x, weight, layer.bias), activation, gated)


def _own_product(x: Tensor, layer: Linear, matrix: Matrix, split: bool = False) -> Tensor | None:
    """[S, T, out], or None if the product is left to cuBLAS."""
    tokens, card = len(x), card_of(x.device)
    tiles = product_tiles(tokens, matrix, card, split) if x.element_size() == 2 else None
    if tiles is None:
        return None
    if isinstance(tiles, BatchTiles):
        return batch_product(x, layer, matrix, tiles)
    dtype = x.dtype if tiles.parts == 1 else torch.float32
    out = x.new_empty(tiles.parts, tokens, matrix.outputs, dtype=dtype)
    grid = (ceil_div(tokens, tiles.tokens), ceil_div(matrix.outputs, tiles.outputs), tiles.parts)
    launch(
        _product, grid, card,
        x, *operands(layer), layer.bias, out, tokens, matrix=matrix, tiles=tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    matrix: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = matrix.stride // tiles.depth
    OUTPUTS: tl.constexpr = matrix.outputs
    TOKENS: tl.constexpr = tiles.tokens
    ROWS: tl.constexpr = tiles.outputs
    part = tl.program_id(2)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    # Rows past the edge read the last real one, so that the loop needs no masks.
    rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)[:, None]
    inputs = x + tl.minimum(tokens, token_count - 1)[None, :] * matrix.depth
    first = part * STEPS // tiles.parts
    steps = (part + 1) * STEPS // tiles.parts - first
    if tiles.prefetched:
        _prefetch(weight, rows, first * tiles.depth, tiles.prefetched, matrix)
    acc, up = multiply(
        weight, scales, factors, rows, inputs, first * tiles.depth, steps, tiles.depth, matrix
    )

    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + rows), 0.0)
        if matrix.gated:
            up += tl.load(bias + OUTPUTS + rows)
    places = (part * token_count + tokens)[None, :] * OUTPUTS + outputs[:, None]
    real = (tokens < token_count)[None, :] & (outputs < OUTPUTS)[:, None]
    tl.store(out + places, combine(acc, up, matrix), real)


@triton.jit
def _prefetch(
    weight: tl.tensor, rows: tl.tensor, first: tl.tensor, AMOUNT: tl.constexpr, matrix: tl.constexpr
) -> None:
    if matrix.kind is not None:
        prefetch_slabs(weight, rows, first, AMOUNT, matrix)
    else:
        for half in tl.static_range(1 + matrix.gated):
            starts = weight + (rows + half * matrix.outputs) * matrix.stride
            prefetch_rows(starts, first, AMOUNT, matrix.stride)
