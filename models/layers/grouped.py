"""Attention in which groups of query heads share a head of keys and values."""

from itertools import accumulate

import torch
from torch import Tensor

from ..batch import CacheAccess, Query
from ..spec import AttentionSpec
from ..weights.loader import Loader
from .attention import Attention


class GroupedAttention(Attention):
    def __init__(self, load: Loader, at: str, spec: AttentionSpec, index: int) -> None:
        super().__init__(load, spec, index)
        hidden, names, self._dim = load.config.hidden, load.names, spec.head_dim
        counts = spec.heads, spec.kv_heads, spec.kv_heads
        widths = [heads * self._dim for heads in counts]
        own = [load.ranks.heads(heads, self._dim) for heads in counts]
        order, joint = None, at + names.qkv[0]
        if len(names.qkv) > 1:
            parts = list(zip((at + name for name in names.qkv), widths, own, strict=True))
        elif names.qkv_by_head:
            rows = load.ranks.heads(spec.heads, 3 * self._dim)
            parts = [(joint, sum(widths), rows)]
            order = torch.arange(len(rows)).view(-1, 3, self._dim).transpose(0, 1).flatten()
        else:
            starts = zip(accumulate(widths, initial=0), own, strict=False)
            parts = [(joint, sum(widths), range(n + r.start, n + r.stop)) for n, r in starts]
        qkv = (load.projection(name, n, hidden, spec.qkv_bias, rows) for name, n, rows in parts)
        self._qkv = load.fused(*qkv, order=order)  # all query heads, then keys, then values
        self._head_norms = None
        if spec.qk_norm:
            q_norm, k_norm = (load.norm(at + name, self._dim) for name in names.head_norms)
            self._head_norms = q_norm, k_norm
        self.out = load.fused(
            load.projection(at + names.out, hidden, widths[0], spec.out_bias, columns=own[0])
        )
        self.sizes = [self._qkv.size, self.out.size]

    def write(self, x: Tensor, angles: Tensor | None, cache: CacheAccess) -> Query:
        qkv = self._qkv(x).view(len(x), -1, self._dim)
        kv, slots = cache.destination(self.index)
        return Query(self._kernels.rotate_and_cache(qkv, kv, slots, angles, self._head_norms))
