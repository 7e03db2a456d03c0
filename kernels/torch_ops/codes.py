"""A low-bit copy of the keys, and the share of attention that it predicts for each block."""

import torch
from torch import Tensor

from .. import fp8, layout
from ..layout import KeyCodes, PagedKV, Queries, Selection
from .attention import with_sinks
from .blocks import top_blocks

FLOAT16_MAX = torch.finfo(torch.float16).max


def encode_keys(
    k: Tensor,
    copy: KeyCodes,
    table: Tensor,
    request_slots: Tensor,
    stretches: Tensor,
    ends: Tensor,
    k_scales: Tensor | None = None,
) -> None:
    per_page, levels = k.shape[3] // copy.stretch, 1 << copy.bits
    pages, places = table[request_slots, stretches // per_page], stretches % per_page
    last = (ends - stretches * copy.stretch - 1)[:, None]
    tokens = places[:, None] * copy.stretch + torch.arange(copy.stretch, device=k.device).minimum(
        last
    )
    shifts = _shifts(copy)
    for layer, (words, bins) in enumerate(zip(copy.words, copy.bins, strict=True)):
        scales = None if k_scales is None else k_scales[layer]
        keys = fp8.cached(k[layer], scales, (pages[:, None], slice(None), tokens), torch.float32)
        keys = keys.transpose(1, 2).float()  # [N, Hkv, stretch, D]
        keys.clamp_(-FLOAT16_MAX, FLOAT16_MAX)
        low = keys.amin(2, keepdim=True)
        width = (keys.amax(2, keepdim=True) - low) / levels
        codes = keys.sub_(low).mul_(1 / width.clamp(min=1e-30)).short().clamp_(max=levels - 1)
        packed = (codes.unflatten(2, (-1, len(shifts))) << shifts).sum(3, dtype=torch.int16)
        words.unflatten(2, (per_page, -1))[pages, :, places] = packed
        bins[pages, :, places] = torch.cat([width, low + width / 2], 3)[:, :, 0].half()


def score_codes(
    q: Tensor,
    kv: PagedKV,
    copy: KeyCodes,
    queries: Queries,
    scale: float,
    block_size: int,
    sink_blocks: int,
    local_blocks: int,
    sinks: Tensor | None = None,
) -> Tensor:
    kv_heads, page_size = kv.k.shape[1:3]
    width = -(-int(queries.kv_lens.max()) // block_size)
    scores = q.new_zeros(len(queries), kv_heads, width, dtype=torch.float32)
    columns = torch.stack([queries.first_rows, queries.request_slots, queries.kv_lens], 1).tolist()
    for index, (row, request_slot, kv_len) in enumerate(columns):
        scored = -(-kv_len // block_size) - local_blocks
        if scored <= sink_blocks:
            continue
        group = (q[row].float() * scale).unflatten(0, (kv_heads, -1))  # [Hkv, G, D]
        pages, begin, end = kv.table[request_slot], sink_blocks * block_size, scored * block_size
        estimated = _estimated_logits(group, copy, pages[: -(-end // page_size)])[..., begin:end]
        forced = torch.tensor([*range(begin), *range(end, kv_len)], device=q.device)
        slots = pages[forced // page_size], slice(None), forced % page_size
        keys = fp8.cached(kv.k, kv.k_scales, slots, torch.float32).float()  # [L, Hkv, D]
        logits = torch.cat([estimated, group @ keys.permute(1, 2, 0)], 2)
        shares = with_sinks(logits, sinks, kv_heads, -1, 1).softmax(2).sum(1)
        by_block = shares[:, : end - begin].unflatten(1, (-1, block_size))
        scores[index, :, sink_blocks:scored] = by_block.sum(2)
    return scores


def top_of_buckets(
    q: Tensor,
    kv: PagedKV,
    copy: KeyCodes,
    queries: Queries,
    kept: Tensor,
    scale: float,
    block_size: int,
    sink_blocks: int,
    local_blocks: int,
) -> Selection:
    kv_heads, page_size = kv.k.shape[1:3]
    width = -(-int(queries.kv_lens.max()) // block_size)
    is_chosen = q.new_zeros(len(queries), kv_heads, width, dtype=torch.float32)
    columns = torch.stack([queries.first_rows, queries.request_slots, queries.kv_lens, kept], 1)
    for index, (row, request_slot, kv_len, budget) in enumerate(columns.tolist()):
        end = -(-kv_len // block_size) - local_blocks
        if end <= sink_blocks:
            continue
        group = (q[row].float() * scale).unflatten(0, (kv_heads, -1))  # [Hkv, G, D]
        pages = kv.table[request_slot, : -(-end * block_size // page_size)]
        logits = _estimated_logits(group, copy, pages).unflatten(2, (-1, block_size))
        blocks = torch.arange(sink_blocks, end, device=q.device)
        buckets = -(-end // layout.BUCKET_BLOCKS)
        owners = blocks * block_size // copy.stretch % buckets
        wanted, before = budget - sink_blocks - local_blocks, 0
        for bucket in range(buckets):
            own = blocks[owners == bucket]
            quota = wanted * (before + len(own)) // len(blocks) - wanted * before // len(blocks)
            shares = logits.index_select(2, own).flatten(2).softmax(2).sum(1)
            scores = shares.view(kv_heads, len(own), block_size).sum(2)
            best = scores.argsort(descending=True, stable=True)[:, :quota]
            is_chosen[index].scatter_(1, own[best], 1)
            before += len(own)
    return top_blocks(is_chosen, kv, queries, kept, block_size, sink_blocks, local_blocks)


def _estimated_logits(group: Tensor, copy: KeyCodes, pages: Tensor) -> Tensor:
    """[Hkv, G, tokens], of queries [Hkv, G, D] against the copy of the keys in these pages."""
    # [pages, Hkv, stretches in a page, 1, D]
    width, centre = copy.bins.index_select(0, pages).float()[:, :, :, None].chunk(2, -1)
    words = copy.words.index_select(0, pages)[:, :, :, None]
    codes = (words >> _shifts(copy)).bitwise_and_((1 << copy.bits) - 1).float()
    codes = codes.view(*width.shape[:3], copy.stretch, -1)
    group = group[:, None]
    logits = ((group * width) @ codes.mT).add_((group * centre).sum(-1, keepdim=True))
    return logits.permute(1, 3, 0, 2, 4).flatten(2)


def _shifts(copy: KeyCodes) -> Tensor:
    """[codes in a word, 1]"""
    return torch.arange(0, 16, copy.bits, dtype=torch.int16, device=copy.words.device)[:, None]
