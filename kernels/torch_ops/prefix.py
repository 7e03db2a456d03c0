"""Attention to a prefix that many rows share, as one matrix product for all of them."""

import math

import torch
from torch import Tensor

from .. import fp8
from ..layout import PagedKV, PrefixWork, Tiling
from .attention import capped

PAIRS = 512  # of one KV head, whose logits are held at once


def prefix_tiling(q: Tensor, kv: PagedKV) -> Tiling:
    group = q.shape[1] // kv.k.shape[1]
    return Tiling(pairs=max(1, PAIRS // group) * group, programs=1)


def add_prefixes(
    q: Tensor,
    kv: PagedKV,
    work: PrefixWork,
    out: Tensor,
    log_sums: Tensor,
    scale: float,
    cap: float | None = None,
) -> None:
    kv_heads, size = kv.k.shape[1:3]
    group, log_sums = q.shape[1] // kv_heads, log_sums * math.log(2)
    for first_pair, end_pair, slot, begin, end, _ in work.items[: int(work.count)].tolist():
        rows = work.member_rows[first_pair // group : end_pair // group]
        pages = kv.table[slot, begin // size : end // size]
        k, v = (
            fp8.cached(tensor, scales, pages, q.dtype).transpose(0, 1).flatten(1, 2)
            for tensor, scales in ((kv.k, kv.k_scales), (kv.v, kv.v_scales))
        )  # [Hkv, L, D]
        grouped = (q[rows] * scale).unflatten(1, (kv_heads, group)).transpose(0, 1).flatten(1, 2)
        logits = capped((grouped @ k.mT).float(), cap)
        peaks = logits.amax(-1, keepdim=True)
        totals = logits.sub_(peaks).exp_().sum(-1, keepdim=True)
        shared, shared_sums = (
            x.unflatten(1, (len(rows), group)).transpose(0, 1).flatten(1, 2)
            for x in ((logits.to(v.dtype) @ v) / totals, peaks + totals.log())
        )
        log_sums[rows] = whole = torch.logaddexp(log_sums[rows], shared_sums[..., 0])
        share = (shared_sums - whole[..., None]).exp()
        out[rows] = out[rows].float().lerp(shared, share).to(out.dtype)
