"""The logits that the low-bit copy of the keys predicts, summed block by block.

Masked in place, a code is a subnormal float16, which the matrix units take as it is: unpacking
costs one AND, and the bins' widths are folded into the query.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ...layout import LEAST_GROUP
from ..attention.cache import Geometry, load_rows
from ..launch import power_of_two
from .codes import FLOAT16_MAX

STAGES = 3
MOST_HEADS = 16  # that are weighed at once; a larger group is cut into slices
SUBNORMAL = tl.constexpr(2.0**24)  # one over float16's least value


def padded_group(geo: Geometry) -> int:
    return max(LEAST_GROUP, power_of_two(geo.group))


def mass_dtype(q: Tensor) -> torch.dtype:
    return torch.float16 if q.element_size() == 2 else torch.float32


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    """In one instruction, where tl.log2 takes 25."""
    if cuda_capability_geq(8, 0):
        code: tl.constexpr = "lg2.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(code, "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        return tl.log2(x)


@triton.jit
def _field(words: tl.tensor, PLACE: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """The codes at bit PLACE as float16, times their place value within their byte."""
    MASK: tl.constexpr = ((1 << BITS) - 1) << PLACE % 8
    if cuda_capability_geq(8, 0):
        # Two channels to an instruction; the compiler would take them one by one.
        code: tl.constexpr = f"shr.b32 $0, $1, {PLACE // 8 * 8}; and.b32 $0, $0, {MASK * 0x10001};"
        return tl.inline_asm_elementwise(code, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        return ((words >> PLACE // 8 * 8) & MASK).to(tl.float16, bitcast=True)


@triton.jit
def _fields(
    words: tl.tensor, PLACE: tl.constexpr, SPAN: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """The fields in SPAN bits from PLACE on, one below the other. Joins keep them in registers."""
    if SPAN == BITS:
        return _field(words, PLACE, BITS)
    else:
        lower = _fields(words, PLACE, SPAN // 2, BITS)
        upper = _fields(words, PLACE + SPAN // 2, SPAN // 2, BITS)
        return tl.join(lower, upper).permute(2, 0, 1).reshape(2 * lower.shape[0], lower.shape[1])


@triton.jit
def _load_bins(
    bins: tl.tensor, row: tl.tensor, first: tl.tensor, TILE: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """A stretch's widths and first centres, each [1, TILE]."""
    channels = first + tl.arange(0, TILE)[None, :]
    places, real = bins + row * 2 * DIM + channels, channels < DIM
    return tl.load(places, real, other=0.0), tl.load(places + DIM, real, other=0.0)


@triton.jit
def _unit_queries(
    group: tl.tuple, largest: tl.tensor, first: tl.tensor, TILE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """Scaled to at most 1, so that their products with a bin's width fit in float16."""
    queries = load_rows(group[0], group[1], first, TILE, DIM)
    return (queries * (1 / largest)[:, None]).to(tl.float16)


@triton.jit
def load_probe(
    group: tl.tuple,
    bins: tl.tensor,
    recent: tl.tensor,
    scale: tl.tensor,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Query heads as `block_masses` wants them. The first item is each one's typical logit.

    Logits may be in the thousands. Less that of a recent key, those that matter suit float16.

    group:  where each head's query starts, and which heads are real, both [HEADS]
    recent: the copy's row for one of the latest stretches
    """
    HEADS: tl.constexpr = group[0].shape[0]
    largest, typical = tl.full([HEADS], 1e-30, tl.float32), tl.zeros([HEADS], tl.float32)
    for first in range(0, DIM, TILE):
        queries = load_rows(group[0], group[1], first, TILE, DIM).to(tl.float32)
        widths, centres = _load_bins(bins, recent, first, TILE, DIM)
        middles = centres.to(tl.float32) + widths.to(tl.float32) * ((1 << BITS) - 1) / 2
        largest = tl.maximum(largest, tl.max(tl.abs(queries), 1))
        typical += tl.sum(queries * middles, 1) * scale
    return typical, group, largest, largest * scale, _unit_queries(group, largest, 0, TILE, DIM)


@triton.jit
def block_masses(
    probe: tl.tuple,
    words: tl.tensor,
    bins: tl.tensor,
    row: tl.tensor,
    BLOCK: tl.constexpr,
    STRETCH: tl.constexpr,
    BITS: tl.constexpr,
    TILE: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tensor:
    """[blocks, HEADS] of one stretch: log-sum-exps in base 2, less the typical logit."""
    typical, group, largest, gain, unit = probe
    HEADS: tl.constexpr = unit.shape[0]
    FIELDS: tl.constexpr = 16 // BITS
    WORDS: tl.constexpr = STRETCH // FIELDS
    starts, every = words + (row * WORDS + tl.arange(0, WORDS)) * DIM, tl.full([WORDS], 1, tl.int1)
    products, offset = tl.zeros([STRETCH, HEADS], tl.float32), tl.zeros([HEADS, WORDS], tl.float32)
    for first in range(0, DIM, TILE):
        part = _unit_queries(group, largest, first, TILE, DIM) if DIM > TILE else unit
        codes = _fields(load_rows(starts, every, first, TILE, DIM), 0, 16, BITS)
        widths, centres = _load_bins(bins, row, first, TILE, DIM)
        products = tl.dot(codes, tl.trans(part * widths), products)
        offset = tl.dot(part, tl.trans(tl.broadcast_to(centres, WORDS, TILE)), offset)
    field_gain = SUBNORMAL / (1 << (tl.arange(0, FIELDS) * BITS % 8)).to(tl.float32)
    gains = field_gain[:, None, None] * gain[None, None, :]
    offset = tl.trans(offset) * gain[None, :] - typical[None, :]
    by_field = products.reshape(FIELDS, WORDS, HEADS) * gains + offset[None, :, :]
    return tl.clamp(_sum_by_block(by_field, BLOCK), -FLOAT16_MAX, FLOAT16_MAX)


@triton.jit
def _sum_by_block(logits: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Log-sum-exps [blocks, HEADS], of logits [fields in a word, words, HEADS].

    Fields and words stay on axes of their own: Triton 3.6 reduces the wrong threads if an axis lies
    across threads that are not evenly spaced.
    """
    ALL_FIELDS: tl.constexpr = logits.shape[0]
    ALL_WORDS: tl.constexpr = logits.shape[1]
    HEADS: tl.constexpr = logits.shape[2]
    FIELDS: tl.constexpr = min(ALL_FIELDS, BLOCK)
    WORDS: tl.constexpr = BLOCK // FIELDS
    logits = logits.reshape(ALL_FIELDS // FIELDS, FIELDS, ALL_WORDS // WORDS, WORDS, HEADS)
    peak = tl.max(tl.max(logits, 1), 2)
    total = tl.sum(tl.sum(tl.exp2(logits - peak[:, None, :, None, :]), 1), 2)
    masses = (peak + fast_log2(total)).permute(1, 0, 2)
    return masses.reshape(ALL_FIELDS * ALL_WORDS // BLOCK, HEADS)
