"""Flash attention over an FP8 cache, for programs of 16 queries.

Matrix units load 16-bit operands, and Triton would gather bytes one by one. So rows are read as
int16, each holding an even channel and an odd one, and widened in registers. The two kinds of
channel have products of their own, and the scales apply to the logits and the weights.
"""

import triton
import triton.language as tl

from ..fp8 import decode_byte
from ..launch import dot
from .cache import capped, load_rows

# Weights times scales must be float16. This lifts them from its subnormals, and cannot overflow.
GAIN = tl.constexpr(256.0)


@triton.jit
def split_queries(queries: tl.tuple) -> tl.tuple:
    """The even and odd channels of the main ones, then of the rest."""
    main, rest = queries
    main_even, main_odd = main.reshape(main.shape[0], main.shape[1] // 2, 2).split()
    rest_even, rest_odd = rest.reshape(rest.shape[0], rest.shape[1] // 2, 2).split()
    return main_even, main_odd, rest_even, rest_odd


@triton.jit
def _key_products(
    even: tl.tensor, odd: tl.tensor, words: tl.tensor, logits: tl.tensor
) -> tl.tensor:
    logits = dot(even, decode_byte(tl.trans(words), 0).to(even.dtype), logits)
    return dot(odd, decode_byte(tl.trans(words), 1).to(odd.dtype), logits)


@triton.jit
def absorb_pairs(
    softmax: tl.tuple,
    queries: tl.tuple,
    tensors: tl.tuple,
    rows: tl.tensor,
    valid: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    geo: tl.constexpr,
) -> tl.tuple:
    """`read_tile` and `absorb` in one."""
    peak, total, even, odd = softmax
    starts = tensors[0].to(tl.pointer_type(tl.int16)) + rows * (geo.dim // 2)
    words = load_rows(starts, valid, 0, geo.main // 2, geo.dim // 2)
    logits = tl.zeros([peak.shape[0], rows.shape[0]], tl.float32)
    logits = _key_products(queries[0], queries[1], words, logits)
    if geo.rest > 0:
        rest = load_rows(starts, valid, geo.main // 2, geo.rest // 2, geo.dim // 2)
        logits = _key_products(queries[2], queries[3], rest, logits)
    scales = tl.load(tensors[1] + rows, valid, other=0.0)
    if geo.cap > 0:
        logits = capped(logits * scales[None, :], geo) * scale
    else:
        logits *= (scales * scale)[None, :]
    logits = tl.where(visible, logits, float("-inf"))
    if not geo.shares_rows:
        starts = tensors[2].to(tl.pointer_type(tl.int16)) + rows * (geo.value_stride // 2)
        words = load_rows(starts, valid, 0, geo.value_tile // 2, geo.value_dim // 2)
        scales = tl.load(tensors[3] + rows, valid, other=0.0)

    new_peak = tl.maximum(peak, tl.max(logits, 1))
    weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
    scaled = (weights * (scales * GAIN)[None, :]).to(queries[0].dtype)
    even = dot(scaled, decode_byte(words, 0).to(scaled.dtype), even * decay[:, None])
    odd = dot(scaled, decode_byte(words, 1).to(scaled.dtype), odd * decay[:, None])
    return new_peak, total * decay + tl.sum(weights, 1), even, odd


@triton.jit
def joined(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """The weighted values, as `absorb` would have left them."""
    return tl.interleave(even, odd) * (1 / GAIN)
