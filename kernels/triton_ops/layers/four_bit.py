"""How 4-bit weights are stored, and the inner loop of every product with them.

A row is cut into *slabs* of 128 inputs. All rows' first slabs are stored together, then all their
second ones, and the scales likewise. So a step of a tile reads one run of memory, though it takes
only 64 bytes of each row. `nibbles` says what lies within a slab.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ... import four_bit, fp8
from ...layout import Linear
from ..launch import await_inputs, card_of, ceil_div, dot, launch
from .nibbles import FP4_MAGNITUDES, FP4_SIGNS, SHORTFALL, inputs_of, unpack

SLAB_INPUTS = 128
SLAB_WORDS = tl.constexpr(SLAB_INPUTS // 4)
REPACKED_ROWS = 4096  # at a time, since they take several bytes a weight on the way
REORDERED_INPUTS = 1024


def repacked(layer: Linear) -> Linear:
    """With int16 words [slabs, ..., out, 32] and int32 scales [slabs, ..., out, spans]."""
    assert layer.packing and layer.scales is not None
    packing, (*leading, pairs) = layer.packing, layer.weight.shape
    slabs, is_float = ceil_div(2 * pairs, SLAB_INPUTS), packing.kind.endswith("fp4")
    span = layer.group * (4 if is_float else 1)
    codes, scales = layer.weight.flatten(0, -2), layer.scales.flatten(0, -2)
    words = codes.new_empty(slabs, len(codes), SLAB_WORDS.value, dtype=torch.int16)
    for first in range(0, len(codes), REPACKED_ROWS):
        rows = slice(first, first + REPACKED_ROWS)
        own = four_bit.nibbles(codes[rows])
        if packing.kind == "nvfp4":  # e5m3 has no zero
            own *= (scales[rows] != 0).repeat_interleave(layer.group, 1)
        own = F.pad(own, (0, -2 * pairs % SLAB_INPUTS)).view(len(own), -1, 4, span // 4)
        words[:, rows] = _words(own.short(), is_float).view(len(own), slabs, -1).transpose(0, 1)

    if packing.kind == "nvfp4":
        scales = (fp8.decode(scales).view(torch.int16) >> 7).byte()
    elif not is_float:
        scales = scales.float().view(torch.int32)
        scales = scales if packing.zeros is None else scales & -16 | packing.zeros.flatten(0, -2)
    scales = F.pad(scales, (0, -scales.shape[1] % (SLAB_INPUTS // layer.group))).view(torch.int32)
    scales = scales.view(*leading, slabs, -1).movedim(-2, 0).contiguous()
    words = words.view(slabs, *leading, -1)
    return replace(layer, weight=words, scales=scales, packing=replace(packing, zeros=None))


def _words(codes: Tensor, is_float: bool) -> Tensor:
    """From int16 codes [..., 4, W], words [..., W]."""
    words = torch.zeros_like(codes[..., 0, :])
    for n, code in enumerate(codes.unbind(-2)):
        if is_float:
            words |= code >> 3 << FP4_SIGNS.value[n] | (code & 7) << FP4_MAGNITUDES.value[n]
        else:
            words |= code << 4 * n
    return words


def is_reordered(layer: Linear) -> bool:
    return layer.packing is not None and layer.packing.order is not None


def reordered(
    x: Tensor,
    layer: Linear,
    experts: Tensor | None = None,
    listed: Tensor | None = None,
    by_token: bool = False,
) -> Tensor:
    """x [T, in], with its inputs in the order of the layer's columns.

    experts: [T, chosen], for a stack. The result then has a row for each `listed` pair, and x has
             one too, or with `by_token` one for each token.
    """
    if not layer.packing or (order := layer.packing.order) is None:
        return x
    out = x.new_empty(len(x if listed is None else listed), order.shape[-1])
    launch(
        _reorder, (len(out), ceil_div(out.shape[1], REORDERED_INPUTS)), card_of(x.device),
        x, order, experts, listed, out, CHOSEN=len(out) // len(x) if by_token else 0,
        DEPTH=x.shape[1], WIDTH=out.shape[1], TILE=REORDERED_INPUTS,
    )  # fmt: skip
    return out


@triton.jit
def _reorder(
    x: tl.tensor,
    order: tl.tensor,
    experts: tl.tensor,
    listed: tl.tensor,
    out: tl.tensor,
    CHOSEN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    source, real = row, columns < WIDTH
    await_inputs()
    if experts is not None:
        pair = tl.load(listed + row).to(tl.int64)
        order += tl.load(experts + pair) * WIDTH
        if CHOSEN:
            source = pair // CHOSEN
    inputs = tl.load(order + columns, real, other=0)
    tl.store(out + row * WIDTH + columns, tl.load(x + source * DEPTH + inputs), real)


@triton.jit
def slab_places(
    base: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    SLABS: tl.constexpr,
    WIDTH: tl.constexpr,
    matrix: tl.constexpr,
) -> tl.tensor:
    """[R, SLABS * WIDTH]: the words or scales of rows [R, 1], from slab `first` on."""
    inner = tl.arange(0, SLABS * WIDTH)[None, :]
    slabs = (inner // WIDTH + first).to(tl.int64)
    return base + (slabs * matrix.all_rows + rows) * WIDTH + inner % WIDTH


@triton.jit
def prefetch_slabs(
    weight: tl.tensor, rows: tl.tensor, first: tl.tensor, SLABS: tl.constexpr, matrix: tl.constexpr
) -> None:
    """Fetch so many slabs of rows [R, 1] into L2, from word `first` on. It waits for nothing."""
    if cuda_capability_geq(9, 0):
        sectors = tl.arange(0, 2 * SLABS)[None, :]  # of 32 bytes
        slabs = tl.minimum(sectors // 2 + first // SLAB_WORDS, matrix.stride // SLAB_WORDS - 1)
        places = (slabs.to(tl.int64) * matrix.all_rows + rows) * SLAB_WORDS + sectors % 2 * 16
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        for half in tl.static_range(1 + matrix.gated):
            own = weight + places + half * matrix.outputs * SLAB_WORDS
            tl.inline_asm_elementwise(code, "=r,l", [own], tl.int32, is_pure=False, pack=1)


@triton.jit
def multiply_packed(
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
    """As `multiply`. A step is whole slabs."""
    ROWS: tl.constexpr = rows.shape[0]
    TOKENS: tl.constexpr = inputs.shape[1]
    SLABS: tl.constexpr = STEP // SLAB_WORDS
    KIND: tl.constexpr = matrix.kind
    dtype: tl.constexpr = inputs.dtype.element_ty
    if matrix.gated:
        # One tile holds both. A thread has rows r and r + 8, so a gate meets its up projection.
        rows = tl.join(rows, rows + matrix.outputs).reshape(ROWS // 8, 8, 2)
        rows = rows.permute(0, 2, 1).reshape(2 * ROWS, 1)
    weight = slab_places(weight, rows, first // SLAB_WORDS, SLABS, SLAB_WORDS, matrix)
    scales = slab_places(scales, rows, first // SLAB_WORDS, SLABS, matrix.scales, matrix)
    HALF_SPAN: tl.constexpr = 2 * SLAB_WORDS // matrix.scales
    inner = 4 * first + inputs_of(0, STEP, SLABS * matrix.scales)[:, None]
    inputs += inner
    acc = tl.zeros([rows.shape[0], TOKENS], tl.float32)
    await_inputs()
    tl.assume(steps > 0)  # or ptxas waits for each matrix instruction in turn
    for step in range(steps):
        words, spans = tl.load(weight), tl.load(scales)
        # With a single product, Triton 3.6 would unpack the next step into registers that the
        # matrix units are still reading. With two, it waits after the first.
        for half in tl.static_range(2):
            if matrix.depth == 4 * matrix.stride:
                columns = tl.load(inputs + half * HALF_SPAN)
            else:
                real = inner < matrix.depth - step * (4 * STEP) - half * HALF_SPAN
                columns = tl.load(inputs + half * HALF_SPAN, real, other=0.0)
            acc = dot(unpack(words, spans, half, KIND, dtype), columns, acc)
        weight += matrix.all_rows * STEP
        scales += matrix.all_rows * SLABS * matrix.scales
        inputs += 4 * STEP
    if dtype == tl.bfloat16:
        acc *= 2.0**SHORTFALL
    if factors is not None:
        acc *= tl.load(factors + rows)
    if matrix.gated:
        both = acc.reshape(ROWS // 8, 2, 8, TOKENS).permute(0, 2, 3, 1)
        return both.reshape(ROWS, TOKENS, 2).split()
    else:
        return acc, acc


@triton.jit
def widen_slab(
    weight: tl.tensor,
    scales: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    slab: tl.tensor,
    matrix: tl.constexpr,
) -> None:
    """Write one slab of rows [R, 1] as plain weights."""
    KIND: tl.constexpr = matrix.kind
    words = tl.load(slab_places(weight, rows, slab, 1, SLAB_WORDS, matrix))
    spans = tl.load(slab_places(scales, rows, slab, 1, matrix.scales, matrix))
    await_inputs()
    for half in tl.static_range(2):
        tile = unpack(words, spans, half, KIND, tl.float32)
        if factors is not None:
            tile *= tl.load(factors + rows)
        columns = slab * (4 * SLAB_WORDS) + inputs_of(half, SLAB_WORDS, matrix.scales)[None, :]
        tl.store(out + rows * matrix.depth + columns, tile, columns < matrix.depth)
