"""Attention over a paged cache. Decoding reads it in place; FP8 and longer spans gather a copy."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import fp8
from ..layout import Mask, PagedKV, Queries, Selection

MOST_LOGITS = 1 << 17  # that decoding works on at once
PART_QUERIES = 128  # whose logits are held at once, where PyTorch's fused attention cannot serve


def prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts: Tensor,
    lengths: Tensor,
    longest: int,
    out: Tensor,
    scale: float,
    causal: bool = True,
    sinks: Tensor | None = None,
) -> None:
    kv = PagedKV.from_packed(k, v, starts, longest)
    queries = Queries.without_prefix(starts, lengths, longest)
    extend(q, kv, queries, out, scale, causal=causal, sinks=sinks)


def extend(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    causal: bool = True,
    mask: Mask | None = None,
    sinks: Tensor | None = None,
) -> None:
    columns = (queries.first_rows, queries.counts, queries.request_slots, queries.kv_lens)
    is_fused = not cap and sinks is None
    for index, (row, count, request_slot, kv_len) in enumerate(torch.stack(columns, 1).tolist()):
        if count == 0:
            continue
        prefix = kv_len - count
        begin = max(0, prefix + 1 - window) if window else 0
        tokens = torch.arange(begin, kv_len, device=q.device)
        rows = _cache_rows(kv, kv.table[request_slot][None, None], kv.page_size, tokens[None, None])
        k, v = _gather(kv, rows, q.dtype)
        is_triangle = is_fused and causal and prefix == 0 and not (window or mask)
        visible = None
        if not is_triangle:
            visible = torch.ones(count, kv_len - begin, dtype=torch.bool, device=q.device)
            if causal or window:
                visible.tril_(prefix - begin)
            if window:
                visible.triu_(prefix - begin + 1 - window)
            if mask:
                lines = mask.visible[int(mask.starts[index]) :][: count * kv_len]
                visible &= lines.view(count, kv_len)[:, begin:]
        heads_first = q[None, row : row + count].transpose(1, 2)
        if not is_fused and visible is not None:
            attended = _unfused_attention(heads_first, k, v, visible, scale, cap, sinks)
        else:
            attended = F.scaled_dot_product_attention(
                heads_first, k, v, visible, is_causal=is_triangle, scale=scale, enable_gqa=True
            )
        out[row : row + count] = attended[0].transpose(0, 1)


def attend_in_part(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    scale: float,
    causal: bool,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    columns = (queries.first_rows, queries.counts, queries.request_slots, queries.kv_lens)
    row, count, request_slot, kv_len = map(int, columns)
    tokens = torch.arange(kv_len, device=q.device)
    rows = _cache_rows(kv, kv.table[request_slot][None, None], kv.page_size, tokens[None, None])
    k, v = (tensor.float() for tensor in _gather(kv, rows[0], q.dtype))  # [Hkv, L, D]
    grouped = q[row : row + count].float().unflatten(1, (len(k), -1)) * scale
    outputs, log_sums = [], []
    for first in range(0, count, PART_QUERIES):
        logits = torch.einsum("thgd,hld->thgl", grouped[first : first + PART_QUERIES], k)
        logits = capped(logits, cap)
        if causal:
            own = tokens[kv_len - count + first :][: len(logits), None, None, None]
            logits.masked_fill_(tokens > own, -torch.inf)
        logits = with_sinks(logits, sinks, len(k), -1, 1)
        log_sums.append(logits.logsumexp(-1) * math.log2(math.e))
        outputs.append(torch.einsum("thgl,hld->thgd", logits.softmax(-1)[..., :kv_len], v))
    return torch.cat(outputs).flatten(1, 2), torch.cat(log_sums).flatten(1, 2)


def short_pass(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    out_log_sums: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    if out_log_sums is None:
        extend(q, kv, queries, out, scale, window, cap, sinks=sinks)
        return
    # PyTorch's fused attention keeps its log-sum-exps to itself, so each token is decoded.
    owners = torch.repeat_interleave(queries.counts)
    behind = queries.counts.cumsum(0)[owners] - 1 - torch.arange(len(owners), device=q.device)
    rows = (queries.first_rows + queries.counts - 1)[owners] - behind
    slots, lengths = queries.request_slots[owners], queries.kv_lens[owners] - behind
    tokens = Queries(rows, torch.ones_like(rows), slots, lengths, longest=1)
    decode(q, kv, tokens, out, scale, window, cap, out_log_sums, sinks)


def decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    out_log_sums: Tensor | None = None,
    sinks: Tensor | None = None,
) -> None:
    ends = queries.kv_lens
    lengths = ends.clamp(max=window) if window else ends
    pages, size = kv.table[queries.request_slots, None], kv.page_size
    _decode(q, kv, queries, out, scale, cap, sinks, pages, size, ends, lengths, out_log_sums)


def sparse_decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    selection: Selection,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    size = selection.block_size
    lengths = selection.kept * size - (-queries.kv_lens) % size
    _decode(q, kv, queries, out, scale, cap, sinks, selection.blocks, size, lengths, lengths)


def _decode(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    units: Tensor,
    unit_size: int,
    ends: Tensor,
    lengths: Tensor,
    out_log_sums: Tensor | None = None,
) -> None:
    """Attend to the `lengths` [B] tokens before `ends` [B] along units [B, 1 or Hkv, W]."""
    keys, values = kv.k.flatten(0, 2), kv.v.flatten(0, 2)
    group = q.shape[1] // kv.k.shape[1]
    for members, longest in _similar_lengths(lengths, MOST_LOGITS // q.shape[1]):
        end = ends[members, None, None]
        tokens = end - lengths[members, None, None] + torch.arange(longest, device=q.device)
        # Padding repeats the last token: an unused slot may hold NaN, which no mask cancels.
        rows = _cache_rows(kv, units[members], unit_size, torch.minimum(tokens, end - 1))
        if kv.k_scales is not None:
            keys, values = _gather(kv, rows.flatten(), q.dtype)
            rows = torch.arange(len(keys), device=q.device).view_as(rows)
        rows = rows.repeat_interleave(group, 1)  # [B, Hq, L]
        own = queries.first_rows[members]
        logits = _row_products((q[own] * scale).flatten(0, 1), keys, rows.flatten(0, 1))
        logits = capped(logits.view_as(rows), cap)
        logits = with_sinks(logits.masked_fill_(tokens >= end, -torch.inf), sinks, -1, 1)
        weights = logits.softmax(-1)[..., :longest].to(q.dtype)
        sums = F.embedding_bag(
            rows.flatten(0, 1), values, mode="sum", per_sample_weights=weights.flatten(0, 1)
        )
        out[own] = sums.unflatten(0, (len(own), -1))
        if out_log_sums is not None:
            out_log_sums[own] = logits.float().logsumexp(-1) * math.log2(math.e)


def capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.div_(cap).tanh_().mul_(cap) if cap else logits


def with_sinks(logits: Tensor, sinks: Tensor | None, *shape: int) -> Tensor:
    """The logits, and any sinks as one more key's. In this shape, sinks line up with the heads."""
    if sinks is None:
        return logits
    return torch.cat([logits, sinks.view(shape).expand(*logits.shape[:-1], 1)], -1)


def _unfused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """[1, Hq, T, Dv], from q [1, Hq, T, D], k and v [1, Hkv, L, D], and visible [T, L]."""
    grouped, parts = q.unflatten(1, (k.shape[1], -1)), []
    for some, seen in zip(grouped.split(PART_QUERIES, 3), visible.split(PART_QUERIES), strict=True):
        logits = capped((some @ k[:, :, None].mT).float().mul_(scale), cap)
        logits = with_sinks(logits.masked_fill_(~seen, -torch.inf), sinks, k.shape[1], -1, 1, 1)
        weights = logits.softmax(-1)[..., : k.shape[2]].masked_fill_(~seen, 0)
        parts.append(weights.to(v.dtype) @ v[:, :, None])
    return torch.cat(parts, 3).flatten(1, 2)


def _gather(kv: PagedKV, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The keys and values in these rows of the flattened cache tensors."""

    def read(tensor: Tensor, scales: Tensor | None) -> Tensor:
        entries = F.embedding(rows, tensor.flatten(0, 2))
        if scales is None:
            return entries
        return fp8.decode(entries).to(dtype).mul_(scales.flatten(0, 2)[rows])

    k = read(kv.k, kv.k_scales)
    return k, k[..., : kv.v.shape[3]] if kv.shares_rows else read(kv.v, kv.v_scales)


def _row_products(q: Tensor, keys: Tensor, rows: Tensor) -> Tensor:
    """q[n] . keys[rows[n, l]] for rows [N, L], flat, with no copy of the keys.

    PyTorch has this operation only as the gradient of an embedding bag's weights.
    """
    bags = torch.arange(len(rows), device=rows.device)
    starts, owners = bags * rows.shape[1], bags[:, None].expand_as(rows).contiguous().view(-1)
    products = torch.ops.aten._embedding_bag_per_sample_weights_backward
    return products(q, keys, rows.flatten(), starts, owners, 0)


def _similar_lengths(lengths: Tensor, most_tokens: int) -> Iterator[tuple[Tensor, int]]:
    """Batches of sequences that need little padding, each with its longest length."""
    ordered, order = lengths.sort(descending=True)
    sizes = [size for size in ordered.tolist() if size > 0]
    first = 0
    while first < len(sizes):
        stop = min(len(sizes), first + max(1, most_tokens // sizes[first]))
        yield order[first:stop], sizes[first]
        first = stop


def _cache_rows(kv: PagedKV, units: Tensor, unit_size: int, tokens: Tensor) -> Tensor:
    """Rows [B, Hkv, L] of a flattened cache: tokens [B, 1, L] along units [B, 1 or Hkv, W]."""
    kv_heads, page_size = kv.k.shape[1:3]
    slots = units.take_along_dim(tokens // unit_size, 2).long() * unit_size + tokens % unit_size
    heads = torch.arange(kv_heads, device=units.device)[:, None]
    return slots // page_size * (kv_heads * page_size) + slots % page_size + heads * page_size
