"""Block summaries, scores and top-k."""

import torch
from torch import Tensor

from .. import fp8
from ..layout import PagedKV, Queries, Selection


def summarize_blocks(
    k: Tensor,
    bounds: Tensor,
    table: Tensor,
    request_slots: Tensor,
    blocks: Tensor,
    k_scales: Tensor | None = None,
) -> None:
    per_page = bounds.shape[3]
    pages, places = table[request_slots, blocks // per_page], blocks % per_page
    size = k.shape[3] // per_page
    tokens = places[:, None] * size + torch.arange(size, device=k.device)
    for layer, layer_bounds in enumerate(bounds):
        scales = None if k_scales is None else k_scales[layer]
        index = pages[:, None], slice(None), tokens
        keys = fp8.cached(k[layer], scales, index, bounds.dtype)  # [N, block, Hkv, D]
        layer_bounds[pages, :, places] = torch.cat([keys.amin(1), keys.amax(1)], -1)


def score_blocks(q: Tensor, kv: PagedKV, bounds: Tensor, queries: Queries) -> Tensor:
    kv_heads = bounds.shape[1]
    mean = q[queries.first_rows].float().unflatten(1, (kv_heads, -1)).mean(2)
    signed = torch.cat([mean.clamp(max=0), mean.clamp(min=0)], -1)  # [B, Hkv, 2 * D]
    pages = kv.table[queries.request_slots, : -(-int(queries.kv_lens.max()) // kv.page_size)]
    return torch.einsum("bphnc,bhc->bhpn", bounds[pages].float(), signed).flatten(2)


def top_blocks(
    scores: Tensor,
    kv: PagedKV,
    queries: Queries,
    kept: Tensor,
    block_size: int,
    sink_blocks: int,
    local_blocks: int,
) -> Selection:
    width, per_page = scores.shape[2], kv.page_size // block_size
    blocks = torch.arange(width, device=scores.device)
    counts = -(-queries.kv_lens[:, None, None] // block_size)
    forced = (blocks < sink_blocks) | (blocks >= counts - local_blocks)
    keys = scores.nan_to_num().masked_fill(forced, torch.inf)
    ranked = keys.masked_fill(blocks >= counts, -torch.inf).argsort(descending=True, stable=True)
    widest = int(kept.max())
    unused = blocks[:widest] >= kept[:, None, None]
    chosen = ranked[..., :widest].masked_fill(unused, width - 1).sort().values
    pages = kv.table[queries.request_slots[:, None, None], chosen // per_page]
    return Selection((pages * per_page + chosen % per_page).int(), kept, block_size)
