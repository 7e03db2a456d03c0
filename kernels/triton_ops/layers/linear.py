"""Matrix products. With few tokens, reading the weights is the whole cost, and a kernel of our
own reads them faster than cuBLAS; `product_tiles` says where each one is used.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Activation, Linear
from ..launch import await_inputs, card_of, ceil_div, dot, launch
from .gated import gated_product
from .pointwise import activate, activated
from .tiles import ProductTiles, gated_tiles, product_tiles


def prepare_linear(layer: Linear) -> Linear:
    """The layer as this back end wants it stored. Called once, at load."""
    return layer


def linear(x: Tensor, layer: Linear) -> Tensor:
    """x [T, in], contiguous, times the layer's weight, plus its bias: [T, out]."""
    if tiles := _tiles(x, layer):
        return _multiply(x, layer, tiles)[0]
    return F.linear(x, layer.weight, layer.bias)


def linear_in_parts(x: Tensor, layer: Linear) -> Tensor:
    """Parts [S, T, out] whose sum is `linear`: `add_norm` adds them up on its way."""
    if tiles := _tiles(x, layer, split=True):
        return _multiply(x, layer, tiles)
    return F.linear(x, layer.weight, layer.bias)[None]


def activated_linear(x: Tensor, layer: Linear, activation: Activation, gated: bool) -> Tensor:
    """`activate` of `linear`. A gated layer stacks the gate's weights on the up projection's."""
    if tiles := _tiles(x, layer, gated=gated):
        return _multiply(x, layer, tiles, activation, gated)[0]
    outputs, depth = layer.weight.shape
    can_fuse = gated and layer.bias is None and x.element_size() == 2
    if can_fuse and (tiles := gated_tiles(len(x), outputs, depth, card_of(x.device))):
        return gated_product(x, layer.weight, activation, tiles)
    return activate(F.linear(x, layer.weight, layer.bias), activation, gated)


def _tiles(
    x: Tensor, layer: Linear, gated: bool = False, split: bool = False
) -> ProductTiles | None:
    if x.element_size() != 2:
        return None
    outputs, depth = layer.weight.shape
    return product_tiles(len(x), outputs, depth, card_of(x.device), gated=gated, split=split)


def _multiply(
    x: Tensor,
    layer: Linear,
    tiles: ProductTiles,
    activation: Activation | None = None,
    gated: bool = False,
) -> Tensor:
    tokens, depth = x.shape
    outputs = layer.weight.shape[0] // (2 if gated else 1)
    dtype = x.dtype if tiles.parts == 1 else torch.float32
    out = x.new_empty(tiles.parts, tokens, outputs, dtype=dtype)
    grid = (ceil_div(tokens, tiles.tokens), ceil_div(outputs, tiles.outputs), tiles.parts)
    launch(
        _product, grid, card_of(x.device),
        x, layer.weight, layer.bias, out, tokens,
        OUTPUTS=outputs, DEPTH=depth, ACTIVATION=activation, GATED=gated, tiles=tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = DEPTH // tiles.depth
    SHARE: tl.constexpr = (STEPS + tiles.parts - 1) // tiles.parts
    TOKENS: tl.constexpr = tiles.tokens
    ROWS: tl.constexpr = tiles.outputs
    part = tl.program_id(2)
    tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    outputs = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    inner = part * SHARE * tiles.depth + tl.arange(0, tiles.depth)
    # Rows past the edge read the last real one, so that the loop needs no masks.
    weight_rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)[:, None]
    weights = weight + weight_rows * DEPTH + inner[None, :]
    inputs = x + tl.minimum(tokens, token_count - 1)[None, :] * DEPTH + inner[:, None]
    # The weights are the left operand: matrix units want 64 rows there, and take 16 columns.
    acc = tl.zeros([ROWS, TOKENS], tl.float32)
    up = tl.zeros([ROWS, TOKENS], tl.float32)
    await_inputs()
    for _ in range(tl.minimum(SHARE, STEPS - part * SHARE)):
        columns = tl.load(inputs)
        acc = dot(tl.load(weights), columns, acc)
        if GATED:
            up = dot(tl.load(weights + OUTPUTS * DEPTH), columns, up)
        weights += tiles.depth
        inputs += tiles.depth

    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + weight_rows), 0.0)
        if GATED:
            up += tl.load(bias + OUTPUTS + weight_rows)
    if ACTIVATION is not None:
        acc = activated(acc, ACTIVATION)
    if GATED:
        acc *= up
    places = (part * token_count + tokens)[None, :] * OUTPUTS + outputs[:, None]
    tl.store(out + places, acc, (tokens < token_count)[None, :] & (outputs < OUTPUTS)[:, None])
