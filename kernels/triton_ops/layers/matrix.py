"""How weights are stored, and the inner loop of every product with them.

FP8 weights are paired: an int16 holds input c in its low byte and input c + half the row in its
high one. So a tile reaches the matrix units as any 16-bit one does, and is widened in registers.
4-bit weights follow the same idea in `four_bit`. FP8 weights for FP8 inputs are only padded, and
have their loop in `code_products`.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ... import fp8
from ...layout import Activation, FourBitKind, Linear
from ..fp8 import widen_byte
from ..launch import await_inputs, card_of, ceil_div, dot, launch
from .four_bit import SLAB_WORDS, multiply_packed, repacked, widen_slab
from .pointwise import activated, gated_by

LEAST_WORDS = 64  # a paired row is a multiple of this long
WIDENING_ROWS = 64


@dataclass(frozen=True)
class Matrix:
    """A product's sizes, known to the compiler."""

    outputs: int  # a gated matrix has twice as many rows, the gate's first
    depth: int
    stride: int  # elements in a stored row
    group: int  # inputs that share a scale; 0 for plain weights
    scales: int  # in a row; of 4-bit weights, the words of them in a slab
    gated: bool
    activation: Activation | None
    kind: FourBitKind | None = None
    all_rows: int = 0  # of 4-bit weights, in all experts
    input_group: int | None = None  # with FP8 inputs

    @classmethod
    def of(
        cls, layer: Linear, depth: int, activation: Activation | None = None, gated: bool = False
    ) -> Self:
        rows, stride = layer.weight.shape[-2:]
        scales = 0 if layer.scales is None else layer.scales.shape[-1]
        coded = (None, 0, fp8.input_group(layer)) if layer.fp8_inputs else ()
        if layer.packing:
            stride *= len(layer.weight)
            coded = layer.packing.kind, layer.weight.shape[1:-1].numel()
        outputs = rows // (1 + gated)
        return cls(outputs, depth, stride, layer.group, scales, gated, activation, *coded)


def operands(layer: Linear) -> tuple[Tensor | None, ...]:
    """The weight, scales and factors that `multiply` takes."""
    return layer.weight, layer.scales, layer.packing and layer.packing.factors


def prepare_linear(layer: Linear) -> Linear:
    """The layer, or stack of experts, as this back end wants it stored. Called once, at load."""
    if layer.scales is None:
        return layer
    if layer.packing:
        return repacked(layer)
    codes = F.pad(layer.weight, (0, -layer.weight.shape[-1] % (2 * LEAST_WORDS)))
    if layer.fp8_inputs:
        return replace(layer, weight=codes.contiguous(), scales=layer.scales.contiguous())
    words = torch.stack(codes.chunk(2, -1), -1).view(torch.int16)[..., 0]
    return replace(layer, weight=words, scales=layer.scales.contiguous())


def plain_weight(layer: Linear, x: Tensor) -> Tensor:
    """[out, in] in the type of x. Of codes that is a copy, which pays over thousands of tokens."""
    if layer.scales is None:
        return layer.weight
    matrix = Matrix.of(layer, x.shape[1])
    out = x.new_empty(matrix.outputs, matrix.depth)
    step = SLAB_WORDS.value if layer.packing else LEAST_WORDS
    launch(
        _widen, (matrix.stride // step, ceil_div(matrix.outputs, WIDENING_ROWS)),
        card_of(x.device), *operands(layer), out, ROWS=WIDENING_ROWS, STEP=step, matrix=matrix,
    )  # fmt: skip
    return out


@triton.jit
def _load_scales(
    scales: tl.tensor, rows: tl.tensor, first: tl.tensor, STEP: tl.constexpr, matrix: tl.constexpr
) -> tl.tensor:
    """For STEP inputs from `first` on, of rows [ROWS, 1]."""
    inputs = first if matrix.group % STEP == 0 else first + tl.arange(0, STEP)[None, :]
    groups = 0 if matrix.scales == 1 else tl.minimum(inputs // matrix.group, matrix.scales - 1)
    return tl.load(scales + rows * matrix.scales + groups)


@triton.jit
def _load_step(
    places: tl.tensor, inner: tl.tensor, IS_WHOLE: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    return tl.load(places) if IS_WHOLE else tl.load(places, inner < DEPTH, other=0.0)


@triton.jit
def multiply(
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    STEP: tl.constexpr,
    matrix: tl.constexpr,
) -> tl.tuple:
    """Products [ROWS, TOKENS] with `rows` [ROWS, 1] and, if gated, with the up projection's.

    inputs: [1, TOKENS], where each token's row begins
    first:  the stored element at which the steps begin; there is at least one
    """
    if matrix.kind is None:
        return _multiply_rows(weight, scales, rows, inputs, first, steps, STEP, matrix)
    else:
        return multiply_packed(weight, scales, factors, rows, inputs, first, steps, STEP, matrix)


@triton.jit
def _multiply_rows(
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    inputs: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    STEP: tl.constexpr,
    matrix: tl.constexpr,
) -> tl.tuple:
    BYTES: tl.constexpr = 1 if scales is None else 2
    IS_WHOLE: tl.constexpr = matrix.depth == BYTES * matrix.stride and matrix.stride % STEP == 0
    dtype: tl.constexpr = inputs.dtype.element_ty
    inner = tl.arange(0, STEP)
    weights = weight + rows * matrix.stride + first + inner[None, :]
    inputs += first + inner[:, None]
    # The weights are the left operand: matrix units want 64 rows there, and take 16 columns.
    acc = tl.zeros([rows.shape[0], inputs.shape[1]], tl.float32)
    up = tl.zeros([rows.shape[0], inputs.shape[1]], tl.float32)
    if matrix.scales == 1:
        gains = _load_scales(scales, rows, first, STEP, matrix)
        up_gains = _load_scales(scales, rows + matrix.gated * matrix.outputs, first, STEP, matrix)
    await_inputs()
    tl.assume(steps > 0)  # or ptxas waits for each matrix instruction in turn
    for step in range(steps):
        start = first + step * STEP
        IS_READ: tl.constexpr = matrix.stride % STEP == 0
        stored = _load_step(weights, start + inner[None, :], IS_READ, matrix.stride)
        if matrix.gated:
            ups = weights + matrix.outputs * matrix.stride
            up_stored = _load_step(ups, start + inner[None, :], IS_READ, matrix.stride)
        for byte in tl.static_range(BYTES):
            at = start + byte * matrix.stride
            places = inputs + byte * matrix.stride
            columns = _load_step(places, at + inner[:, None], IS_WHOLE, matrix.depth)
            if matrix.scales > 1:
                gains = _load_scales(scales, rows, at, STEP, matrix)
            tile = stored if scales is None else widen_byte(stored, gains, byte, dtype)
            acc = dot(tile, columns, acc)
            if matrix.gated:
                if matrix.scales > 1:
                    up_gains = _load_scales(scales, rows + matrix.outputs, at, STEP, matrix)
                tile = up_stored if scales is None else widen_byte(up_stored, up_gains, byte, dtype)
                up = dot(tile, columns, up)
        weights += STEP
        inputs += STEP
    return acc, up


@triton.jit
def combine(acc: tl.tensor, up: tl.tensor, matrix: tl.constexpr) -> tl.tensor:
    ACTIVATION: tl.constexpr = matrix.activation
    if matrix.gated:
        acc = gated_by(acc, up, ACTIVATION)
    elif ACTIVATION is not None:
        acc = activated(acc, ACTIVATION)
    return acc


@triton.jit
def _widen(
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    matrix: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(rows, matrix.outputs - 1).to(tl.int64)
    if matrix.kind is None:
        first, inner = tl.program_id(0) * STEP, tl.arange(0, STEP)[None, :]
        words = tl.load(weight + rows * matrix.stride + first + inner)
        await_inputs()
        for byte in tl.static_range(2):
            at = first + byte * matrix.stride
            gains = _load_scales(scales, rows, at, STEP, matrix)
            tile = widen_byte(words, gains, byte, out.dtype.element_ty)
            tl.store(out + rows * matrix.depth + at + inner, tile, at + inner < matrix.depth)
    else:
        widen_slab(weight, scales, factors, out, rows, tl.program_id(0), matrix)
