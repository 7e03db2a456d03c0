"""Sparse prefill, one block of queries at a time. Each head gathers the keys that it chose."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import PagedKV, Queries
from ..prefill_layout import (
    KEY_BLOCK,
    LOCAL_BLOCKS,
    QUERY_BLOCK,
    SAMPLES,
    SINK_BLOCKS,
    BlockRule,
    KeyBlocks,
    most_query_blocks,
)
from .attention import capped, with_sinks

STRIDE = QUERY_BLOCK // SAMPLES


def choose_key_blocks(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    rule: BlockRule,
    scale: float,
    cap: float | None = None,
) -> KeyBlocks:
    count, heads, kv_heads = most_query_blocks(len(q), queries), q.shape[1], kv.k.shape[1]
    chosen = KeyBlocks(
        kv.table.new_zeros(count, heads, rule.key_blocks), kv.table.new_zeros(count, heads)
    )
    keys = kv.k.view(-1, KEY_BLOCK, kv.k.shape[3])
    places = torch.arange(len(keys), dtype=torch.int32, device=q.device)
    places = places.view(len(kv.k), kv_heads, -1).transpose(0, 1)  # [Hkv, pages, blocks in a page]
    for block, (rows, request_slot, end) in enumerate(_query_blocks(queries)):
        pages = kv.table[request_slot, : -(-end // kv.page_size)]
        own = places[:, pages].flatten(1)[:, : -(-end // KEY_BLOCK)]
        every = own.repeat_interleave(heads // kv_heads, 0)  # [Hq, blocks]
        if rule.is_sparse[rows.start]:
            samples = q[rows][STRIDE - 1 :: STRIDE].float() * scale
            is_kept = _heaviest(_masses(samples, _gather(keys, own).float(), cap), rule)
            every = every.take_along_dim((~is_kept).argsort(dim=1, stable=True), 1)
            chosen.skipped[block] = (~is_kept).sum(1)
            rule.totals[0] += chosen.skipped[block].sum()
            rule.totals[1] += is_kept.numel()
        chosen.blocks[block, :, : every.shape[1]] = every
    return chosen


def sparse_extend(
    q: Tensor,
    kv: PagedKV,
    queries: Queries,
    out: Tensor,
    scale: float,
    chosen: KeyBlocks,
    cap: float | None = None,
    sinks: Tensor | None = None,
) -> None:
    keys, values = (x.view(-1, KEY_BLOCK, x.shape[3]) for x in (kv.k, kv.v))
    for block, (rows, _, end) in enumerate(_query_blocks(queries)):
        count = rows.stop - rows.start
        future = torch.ones(count, count, dtype=torch.bool, device=q.device).triu_(1)
        for head, skipped in enumerate(chosen.skipped[block].tolist()):
            length = end - skipped * KEY_BLOCK
            own = chosen.blocks[block, head, : -(-length // KEY_BLOCK)]
            k, v = _gather(keys, own)[:length], _gather(values, own)[:length]
            logits = capped(((q[rows, head] * scale) @ k.T).float(), cap)
            logits[:, -count:].masked_fill_(future, -torch.inf)
            weights = with_sinks(logits, None if sinks is None else sinks[head], 1).softmax(1)
            out[rows, head] = weights[:, :length].to(v.dtype) @ v


def _query_blocks(queries: Queries) -> Iterator[tuple[slice, int, int]]:
    """Each one's rows, its request slot, and one past its last position."""
    columns = queries.first_rows, queries.counts, queries.request_slots, queries.kv_lens
    for row, count, request_slot, kv_len in torch.stack(columns, 1).tolist():
        for start in range(0, count, QUERY_BLOCK):
            stop = min(start + QUERY_BLOCK, count)
            yield slice(row + start, row + stop), request_slot, kv_len - count + stop


def _gather(entries: Tensor, blocks: Tensor) -> Tensor:
    """[..., n * KEY_BLOCK, D], from entries [any, KEY_BLOCK, D] and blocks [..., n]."""
    return F.embedding(blocks, entries.flatten(1)).view(*blocks.shape[:-1], -1, entries.shape[2])


def _masses(samples: Tensor, keys: Tensor, cap: float | None) -> Tensor:
    """[Hq, blocks], from scaled queries [SAMPLES, Hq, D] and keys [Hkv, L, D] up to theirs."""
    logits = torch.einsum("shgd,hld->hgsl", samples.unflatten(1, (len(keys), -1)), keys)
    logits, own = capped(logits.flatten(0, 1), cap), torch.arange(QUERY_BLOCK, device=keys.device)
    logits[..., -QUERY_BLOCK:].masked_fill_(own > own[STRIDE - 1 :: STRIDE, None], -torch.inf)
    return logits.softmax(2).mean(1).unflatten(1, (-1, KEY_BLOCK)).sum(2)


def _heaviest(masses: Tensor, rule: BlockRule) -> Tensor:
    """[Hq, blocks] bool. Blocks that tie with the last one needed are kept too."""
    ranks, count = masses.nan_to_num(torch.inf), masses.shape[1]
    ranks[:, :SINK_BLOCKS] = ranks[:, -LOCAL_BLOCKS:] = torch.inf
    ordered, order = ranks.sort(1, descending=True)
    weights = torch.ones_like(masses) if rule.is_density else masses.take_along_dim(order, 1)
    goal = rule.share * (count if rule.is_density else 1)
    last = (weights.cumsum(1) < goal).sum(1, keepdim=True).clamp(max=count - 1)
    return ranks >= ordered.take_along_dim(last, 1)
