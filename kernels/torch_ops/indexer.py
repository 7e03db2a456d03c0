"""The trained indexer's scores for single tokens, and their top-k."""

import torch
from torch import Tensor

from .. import fp8
from ..layout import PagedKV, Queries, Selection
from .blocks import top_blocks

MOST_LOGITS = 1 << 24  # that are held at once


def score_tokens(q: Tensor, weights: Tensor, kv: PagedKV, queries: Queries, count: int) -> Tensor:
    longest = int(queries.kv_lens.max())
    scores = q.new_zeros(len(queries), longest, dtype=torch.float32)
    choosing = queries.kv_lens > count
    for request_slot in queries.request_slots[choosing].unique().tolist():
        members = (choosing & (queries.request_slots == request_slot)).nonzero()[:, 0]
        length = int(queries.kv_lens[members].max())
        pages = kv.table[request_slot, : -(-length // kv.page_size)]
        keys = fp8.cached(kv.k, kv.k_scales, pages, torch.float32).flatten(0, 2)[:length].float()
        for some in members.split(max(1, MOST_LOGITS // (length * q.shape[1]))):
            rows = queries.first_rows[some]
            logits = (q[rows].float() @ keys.T).relu_()  # [n, Hi, length]
            scores[some, :length] = (weights[rows, None].float() @ logits)[:, 0]
    return scores


def top_tokens(
    scores: Tensor, kv: PagedKV, queries: Queries, kept: Tensor, count: int
) -> Selection:
    return top_blocks(scores[:, None], kv, queries, kept, 1, sink_blocks=0, local_blocks=0)
