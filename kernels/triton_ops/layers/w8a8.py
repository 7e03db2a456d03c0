"""Products of FP8 weights and FP8 inputs: our own kernels for decode steps, and cuBLAS for prefill.

Either way, an MLP takes three launches. Our kernels apply the activation, and another quantises
the result. After cuBLAS, that other one does both, and writes only codes.

Past a few tokens, a sum with one scale stays in the FP8 units, which keep about 14 bits of it. That
is a sixth faster, and docs/fp8.md gives the error.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import fp8
from ...layout import Activation, Fp8Rows, Linear
from ..launch import Card, card_of, ceil_div, launch
from .batches import batch_product
from .code_products import multiply_codes
from .matrix import Matrix, combine
from .pointwise import activate, quantize
from .w8a8_tiles import FEW_TOKENS, batch_tiles, code_tiles, kind_of, most_registers

BAND = 16  # tiles of tokens that go through the weights together, and so share them in L2


def parts_of(x: Tensor | Fp8Rows, layer: Linear, split: bool) -> Tensor:
    """[S, T, out], with one part unless `split`."""
    rows = quantize(x, fp8.input_group(layer))
    parts = _own_product(rows, layer, Matrix.of(layer, rows.codes.shape[1]), split)
    return _library_product(rows, layer)[None] if parts is None else parts


def activated(
    x: Tensor, layer: Linear, activation: Activation, gated: bool, reader: Linear | None
) -> Tensor | Fp8Rows:
    rows = quantize(x, fp8.input_group(layer))
    matrix = Matrix.of(layer, rows.codes.shape[1], activation, gated)
    if (parts := _own_product(rows, layer, matrix, split=False)) is not None:
        return parts[0]
    wide = _library_product(rows, layer)
    if reader is None:
        return activate(wide, activation, gated)
    return quantize(wide, fp8.input_group(reader), activation, gated)


def _suits_library(rows: Fp8Rows, layer: Linear, card: Card) -> bool:
    """What `torch._scaled_mm` takes on every card that has FP8 units."""
    is_by_row = rows.group == fp8.WHOLE_ROW and rows.dtype == torch.bfloat16
    return card.capability >= 89 and is_by_row and len(layer.weight) % 16 == 0


def _library_product(rows: Fp8Rows, layer: Linear) -> Tensor:
    assert layer.scales is not None
    x, weight = (codes.view(torch.float8_e4m3fn) for codes in (rows.codes, layer.weight))
    return torch._scaled_mm(  # pyright: ignore[reportPrivateImportUsage]
        x, weight.T, rows.scales, layer.scales.view(1, -1), layer.bias,
        out_dtype=rows.dtype, use_fast_accum=True,
    )  # fmt: skip


def _own_product(rows: Fp8Rows, layer: Linear, matrix: Matrix, split: bool) -> Tensor | None:
    """[S, T, out], or None if the product is left to cuBLAS."""
    tokens, card = len(rows.codes), card_of(rows.codes.device)
    kind = kind_of(matrix, card, split)
    if tokens > FEW_TOKENS and _suits_library(rows, layer, card):
        batch = batch_tiles(tokens, matrix, card, kind)
        return batch and batch_product(rows, layer, matrix, batch)
    tiles = code_tiles(tokens, matrix, card, kind)
    dtype = rows.dtype if tiles.parts == 1 else torch.float32
    out = rows.codes.new_empty(tiles.parts, tokens, matrix.outputs, dtype=dtype)
    count = ceil_div(tokens, tiles.tokens) * ceil_div(matrix.outputs, tiles.outputs)
    launch(
        _w8a8_product, (count, tiles.parts), card,
        rows.codes, rows.scales, layer.weight, layer.scales, layer.bias, out, tokens,
        BAND=BAND, matrix=matrix, tiles=tiles, num_warps=tiles.warps, num_stages=tiles.stages,
        maxnreg=most_registers(tiles, matrix, kind),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _w8a8_product(
    x: tl.tensor,
    x_scales: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    BAND: tl.constexpr,
    matrix: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = matrix.stride // tiles.depth
    OUTPUTS: tl.constexpr = matrix.outputs
    TOKENS: tl.constexpr = tiles.tokens
    ROWS: tl.constexpr = tiles.outputs
    IN_BAND: tl.constexpr = BAND * ((OUTPUTS + ROWS - 1) // ROWS)
    part, band, within = tl.program_id(1), tl.program_id(0) // IN_BAND, tl.program_id(0) % IN_BAND
    height = tl.minimum(tl.cdiv(token_count, TOKENS) - band * BAND, BAND)
    tokens = (band * BAND + within % height) * TOKENS + tl.arange(0, TOKENS)
    outputs = within // height * ROWS + tl.arange(0, ROWS)
    # Rows past the edge read the last real one, so that the loop needs no masks.
    rows = tl.minimum(outputs, OUTPUTS - 1).to(tl.int64)[:, None]
    sources = tl.minimum(tokens, token_count - 1).to(tl.int64)[None, :]
    first = part * STEPS // tiles.parts
    steps = (part + 1) * STEPS // tiles.parts - first
    acc, up = multiply_codes(
        weight, scales, rows, x, x_scales, sources, first * tiles.depth, steps, matrix, tiles
    )

    if bias is not None:
        acc += tl.where(part == 0, tl.load(bias + rows), 0.0)
        if matrix.gated:
            up += tl.load(bias + OUTPUTS + rows)
    places = (part * token_count + tokens).to(tl.int64)[None, :] * OUTPUTS + outputs[:, None]
    real = (tokens < token_count)[None, :] & (outputs < OUTPUTS)[:, None]
    tl.store(out + places, combine(acc, up, matrix), real)
