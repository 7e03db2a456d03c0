"""Everything between the products and attention, where all heads share one cached row."""

import triton
import triton.language as tl
from torch import Tensor

from ...layout import Norm, PagedKV
from ..fp8 import quantize_rows
from ..launch import await_inputs, card_of, ceil_div, launch, power_of_two

HEADS_IN_A_PROGRAM = 8


def rotate_and_cache_row(
    q: Tensor, row: Tensor, norm: Norm, kv: PagedKV, slots: Tensor, angles: Tensor
) -> None:
    """Rotate the queries in place; normalise and rotate each token's row, and write it to kv.k.

    q:      [T, H, D] and row [T, W]; either may be some columns of a wider tensor
    norm:   of the row's first channels, as many as it has weights
    angles: [T, R] as for `rotate_and_cache`, but it is the last R channels that turn
    """
    tokens, heads, dim = q.shape
    width, half = row.shape[1], angles.shape[1] // 2
    launch(
        _rotate_and_cache_row, (tokens, 1 + ceil_div(heads, HEADS_IN_A_PROGRAM)), card_of(q.device),
        q, q.stride(0), row, row.stride(0), kv.k, kv.k_scales, slots, angles,
        norm.weight, norm.bias, norm.eps,
        Q_HEADS=heads, DIM=dim, WIDTH=width, NORMED=len(norm.weight), TILE=power_of_two(width),
        HALF=half, PAIRS=power_of_two(half), HEADS=HEADS_IN_A_PROGRAM, num_warps=2,
    )  # fmt: skip


@triton.jit
def _normalized(
    x: tl.tensor,
    channels: tl.tensor,
    moments: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    NORMED: tl.constexpr,
) -> tl.tensor:
    mean, inverse_deviation = moments
    y = (x - mean) * inverse_deviation * tl.load(weight + channels, channels < NORMED, other=0.0)
    if bias is not None:
        y += tl.load(bias + channels, channels < NORMED, other=0.0)
    return tl.where(channels < NORMED, y, x)


@triton.jit
def _rotate_and_cache_row(
    q: tl.tensor,
    q_stride: tl.tensor,
    row: tl.tensor,
    row_stride: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    NORMED: tl.constexpr,
    TILE: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    HEADS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    angles += token * 2 * HALF
    await_inputs()
    if tl.program_id(1) > 0:
        heads = (tl.program_id(1) - 1) * HEADS + tl.arange(0, HEADS)[:, None]
        pairs = tl.arange(0, PAIRS)[None, :]
        real = (heads < Q_HEADS) & (pairs < HALF)
        places = q + token * q_stride + (heads + 1) * DIM - 2 * HALF + pairs
        first, second = tl.load(places, real), tl.load(places + HALF, real)
        cosines = tl.load(angles + pairs, pairs < HALF)
        sines = tl.load(angles + HALF + pairs, pairs < HALF)
        tl.debug_barrier()  # in a small tile, several threads hold each entry
        tl.store(places, first * cosines - second * sines, real)
        tl.store(places + HALF, second * cosines + first * sines, real)
    else:
        row += token * row_stride
        channels = tl.arange(0, TILE)
        x = tl.load(row + channels, channels < WIDTH, other=0.0).to(tl.float32)
        mean = 0.0 if bias is None else tl.sum(tl.where(channels < NORMED, x, 0.0), 0) / NORMED
        centred = tl.where(channels < NORMED, x - mean, 0.0)
        moments = mean, tl.rsqrt(tl.sum(centred * centred, 0) / NORMED + eps)

        turned = channels - (WIDTH - 2 * HALF)
        rotated = (turned >= 0) & (channels < WIDTH)
        partners = tl.where(rotated, channels + tl.where(turned < HALF, HALF, -HALF), 0)
        partner = tl.load(row + partners).to(tl.float32)
        partner = _normalized(partner, partners, moments, weight, bias, NORMED)
        cos = tl.load(angles + turned % HALF, rotated, other=1.0)
        sin = tl.load(angles + HALF + turned % HALF, rotated, other=0.0)
        x = _normalized(x, channels, moments, weight, bias, NORMED) * cos
        x += partner * tl.where(turned < HALF, -sin, sin)

        slot = tl.load(slots + token).to(tl.int64)
        if k_scales is not None:
            codes, scale = quantize_rows(x, tl.max(tl.abs(x), 0))
            tl.store(k + slot * WIDTH + channels, codes, channels < WIDTH)
            tl.store(k_scales + slot, scale)
        else:
            tl.store(k + slot * WIDTH + channels, x, channels < WIDTH)
