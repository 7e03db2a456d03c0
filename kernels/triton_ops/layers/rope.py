"""Everything between the QKV product and attention, in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from ...layout import Norm, PagedKV
from ..fp8 import quantize_rows
from ..launch import await_inputs, card_of, ceil_div, launch, power_of_two

HEADS_IN_A_PROGRAM = 8


def rotate_and_cache(
    qkv: Tensor,
    kv: PagedKV,
    slots: Tensor,
    angles: Tensor | None,
    head_norms: tuple[Norm, Norm] | None,
    norms_values: bool = False,
) -> Tensor:
    """Normalise and rotate queries and keys, write keys and values, and return the queries.

    qkv:          [T, Hq + 2 * Hkv, D], contiguous within a token
    slots:        [T] int32, page * page_size + place in the page
    angles:       [T, R] float32, R / 2 cosines then their sines; channel c pairs with c + R / 2
    head_norms:   RMSNorm over each query head and each key head
    norms_values: with `head_norms`, each value head too, by no weights
    returns:      [T, Hq, D]
    """
    tokens, all_heads, dim = qkv.shape
    kv_heads = kv.k.shape[1]
    q = qkv.new_empty(tokens, all_heads - 2 * kv_heads, dim)
    q_weight, k_weight = (norm.weight for norm in head_norms) if head_norms else (None, None)
    launch(
        _rotate_and_cache, (tokens, ceil_div(all_heads, HEADS_IN_A_PROGRAM)), card_of(qkv.device),
        qkv, q, kv.k, kv.k_scales, kv.v, kv.v_scales, slots, angles, q_weight, k_weight,
        head_norms[0].eps if head_norms else 0.0,
        Q_HEADS=q.shape[1], KV_HEADS=kv_heads, PAGE=kv.page_size, DIM=dim, TILE=power_of_two(dim),
        HALF=0 if angles is None else angles.shape[1] // 2, HEADS=HEADS_IN_A_PROGRAM,
        STRIDE=qkv.stride(0), NORMS_VALUES=norms_values, num_warps=_warps(dim),
    )  # fmt: skip
    return q


def rotate_queries(q: Tensor, angles: Tensor, norm: Norm) -> Tensor:
    """`rotate_and_cache` for a layer that has only queries, [T, Hq, D]."""
    tokens, heads, dim = q.shape
    out = q.new_empty(q.shape)
    launch(
        _rotate_and_cache, (tokens, ceil_div(heads, HEADS_IN_A_PROGRAM)), card_of(q.device),
        q, out, None, None, None, None, None, angles, norm.weight, norm.weight, norm.eps,
        Q_HEADS=heads, KV_HEADS=0, PAGE=0, DIM=dim, TILE=power_of_two(dim),
        HALF=angles.shape[1] // 2, HEADS=HEADS_IN_A_PROGRAM,
        STRIDE=q.stride(0), NORMS_VALUES=False, num_warps=_warps(dim),
    )  # fmt: skip
    return out


def _warps(dim: int) -> int:
    return 2 if dim <= 256 else 4


@triton.jit
def _rotate_and_cache(
    qkv: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    k_scales: tl.tensor,
    v: tl.tensor,
    v_scales: tl.tensor,
    slots: tl.tensor,
    angles: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    eps: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAGE: tl.constexpr,
    DIM: tl.constexpr,
    TILE: tl.constexpr,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    STRIDE: tl.constexpr,
    NORMS_VALUES: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channels = tl.arange(0, TILE)[None, :]
    real = channels < DIM
    is_query, is_value = heads < Q_HEADS, heads >= Q_HEADS + KV_HEADS
    present = (heads < Q_HEADS + 2 * KV_HEADS) & real
    source = qkv + token * STRIDE + heads * DIM
    await_inputs()
    if KV_HEADS > 0:
        slot = tl.load(slots + token).to(tl.int64)
    raw = tl.load(source + channels, present, other=0.0)
    x = raw.to(tl.float32)

    if q_weight is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / DIM + eps)
        if NORMS_VALUES:
            raw = x * inverse_rms
        x *= inverse_rms * _head_weights(q_weight, k_weight, is_query, channels, real)
    if HALF > 0:
        rotated = channels < 2 * HALF
        partners = (channels + HALF) % (2 * HALF)
        partner = tl.load(source + partners, present & rotated, other=0.0).to(tl.float32)
        if q_weight is not None:
            partner *= inverse_rms * _head_weights(q_weight, k_weight, is_query, partners, real)
        cosines = angles + token * 2 * HALF + channels % HALF
        cos = tl.load(cosines, rotated, other=1.0)
        sin = tl.load(cosines + HALF, rotated, other=0.0)
        x = x * cos + partner * tl.where(channels < HALF, -sin, sin)

    tl.store(q + (token * Q_HEADS + heads) * DIM + channels, x, is_query & real)
    if KV_HEADS > 0:
        kv_head = tl.where(is_value, heads - KV_HEADS, heads) - Q_HEADS
        rows = ((slot // PAGE) * KV_HEADS + kv_head) * PAGE + slot % PAGE
        is_key, entries = ~is_query & ~is_value, tl.where(is_value, raw, x)
        if k_scales is not None:
            entries, scales = quantize_rows(entries, tl.max(tl.abs(entries), 1, keep_dims=True))
            tl.store(k_scales + rows, scales, is_key)
            tl.store(v_scales + rows, scales, is_value & (kv_head < KV_HEADS))
        tl.store(k + rows * DIM + channels, entries, is_key & real)
        tl.store(v + rows * DIM + channels, entries, is_value & present)


@triton.jit
def _head_weights(
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    is_query: tl.tensor,
    channels: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    for_queries = tl.load(q_weight + channels, real, other=0.0)
    for_keys = tl.load(k_weight + channels, real, other=0.0)
    return tl.where(is_query, for_queries, for_keys).to(tl.float32)
