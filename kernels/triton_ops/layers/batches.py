"""A product for a step of a few hundred tokens on Hopper, in whole waves of programs.

At this size reading the weights and multiplying take about as long as each other, and each
multiprocessor gets only one or two tiles. So a tile's width need not be a power of two: it may be
a main piece and a narrow one, which together share the outputs evenly among the multiprocessors.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...layout import Fp8Rows, Linear
from ..launch import await_inputs, card_of, ceil_div, launch
from .matrix import Matrix, combine
from .tiles import BatchTiles

STEP_BYTES = 128


def batch_product(x: Tensor | Fp8Rows, layer: Linear, matrix: Matrix, tiles: BatchTiles) -> Tensor:
    """[parts, T, out], in half precision, or in FP8 with a scale for each token and each output."""
    dtype, x_scales = x.dtype if tiles.parts == 1 else torch.float32, None
    if isinstance(x, Fp8Rows):
        x, x_scales = x.codes.view(torch.float8_e4m3fn), x.scales
    tokens, halves, step = len(x), 1 + matrix.gated, STEP_BYTES // x.element_size()
    out = x.new_empty(tiles.parts, tokens, matrix.outputs, dtype=dtype)
    weight = layer.weight.view(x.dtype).view(halves, matrix.outputs, -1)
    main, rest = (
        TensorDescriptor.from_tensor(weight, [halves, width, step]) if width else None
        for width in (tiles.main, tiles.rest)
    )
    columns = ceil_div(matrix.outputs, tiles.main + tiles.rest)
    launch(
        _batch_product, (ceil_div(tokens, tiles.tokens), columns, tiles.parts), card_of(x.device),
        TensorDescriptor.from_tensor(x, [tiles.tokens, step]), x_scales,
        main, rest, layer.scales, layer.bias, out, tokens,
        TOKENS=tiles.tokens, MAIN=tiles.main, REST=tiles.rest, STEP=step, PARTS=tiles.parts,
        matrix=matrix, num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _batch_product(
    x: tl.tensor_descriptor,
    x_scales: tl.tensor,
    main_weights: tl.tensor_descriptor,
    rest_weights: tl.tensor_descriptor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    TOKENS: tl.constexpr,
    MAIN: tl.constexpr,
    REST: tl.constexpr,
    STEP: tl.constexpr,
    PARTS: tl.constexpr,
    matrix: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = matrix.stride // STEP
    HALVES: tl.constexpr = 1 + matrix.gated
    token, output = tl.program_id(0) * TOKENS, tl.program_id(1) * (MAIN + REST)
    part = tl.program_id(2)
    first, last = part * STEPS // PARTS, (part + 1) * STEPS // PARTS
    main = tl.zeros([TOKENS, HALVES * MAIN], tl.float32)
    if REST:
        rest = tl.zeros([TOKENS, HALVES * REST], tl.float32)
    await_inputs()
    tl.assume(last > first)  # or ptxas waits for each matrix instruction in turn
    for step in range(first, last):
        inputs = x.load([token, step * STEP])
        weights = main_weights.load([0, output, step * STEP]).reshape(HALVES * MAIN, STEP)
        main = tl.dot(inputs, weights.T, main)
        if REST:
            more = rest_weights.load([0, output + MAIN, step * STEP]).reshape(HALVES * REST, STEP)
            rest = tl.dot(inputs, more.T, rest)

    tokens = token + tl.arange(0, TOKENS)[:, None]
    x_gains = 1.0 if x_scales is None else tl.load(x_scales + tokens, tokens < token_count)
    rows = out + (part * token_count + tokens) * matrix.outputs
    _store(main * x_gains, rows, tokens < token_count, output, scales, bias, matrix)
    if REST:
        _store(rest * x_gains, rows, tokens < token_count, output + MAIN, scales, bias, matrix)


@triton.jit
def _store(
    acc: tl.tensor,
    rows: tl.tensor,
    real: tl.tensor,
    first: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    matrix: tl.constexpr,
) -> None:
    """A piece [TOKENS, width], or with a gate [TOKENS, 2 * width], from output `first` on."""
    WIDTH: tl.constexpr = acc.shape[1] // (1 + matrix.gated)
    columns = tl.arange(0, acc.shape[1])[None, :]
    owners = columns // WIDTH * matrix.outputs + first + columns % WIDTH
    is_owned = first + columns % WIDTH < matrix.outputs
    if scales is not None:
        acc *= tl.load(scales + owners, is_owned)
    if bias is not None:
        acc += tl.load(bias + owners, is_owned & (tl.program_id(2) == 0), other=0.0)
    up = acc
    if matrix.gated:
        acc, up = acc.reshape(acc.shape[0], 2, WIDTH).permute(0, 2, 1).split()
    outputs = first + tl.arange(0, WIDTH)[None, :]
    tl.store(rows + outputs, combine(acc, up, matrix), real & (outputs < matrix.outputs))
