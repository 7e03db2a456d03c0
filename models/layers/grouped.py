"""Attention in which groups of query heads share a head of keys and values."""

from itertools import accumulate

import torch
from torch import Tensor

from ..batch import Reader
from ..loader import Loader


class GroupedAttention:
    def __init__(self, load: Loader, at: str, layer: int) -> None:
        config, names = load.config, load.names
        self._kernels, self._layer, self._dim = load.kernels, layer, config.head_dim
        self._scale, self._window = config.scales[layer], config.windows[layer]
        counts = config.heads, config.kv_heads, config.kv_heads
        widths = [heads * self._dim for heads in counts]
        own = [load.ranks.heads(heads, self._dim) for heads in counts]
        order, joint = None, at + names.qkv[0]
        if len(names.qkv) > 1:
            parts = list(zip((at + name for name in names.qkv), widths, own, strict=True))
        elif names.qkv_by_head:
            rows = load.ranks.heads(config.heads, 3 * self._dim)
            parts = [(joint, sum(widths), rows)]
            order = torch.arange(len(rows)).view(-1, 3, self._dim).transpose(0, 1).flatten()
        else:
            starts = zip(accumulate(widths, initial=0), own, strict=False)
            parts = [(joint, sum(widths), range(n + r.start, n + r.stop)) for n, r in starts]
        qkv = (load.linear(name, n, config.hidden, config.qkv_bias, r) for name, n, r in parts)
        self._qkv = load.fused(*qkv, order=order)  # all query heads, then keys, then values
        self._head_norms = None
        if config.qk_norm:
            q_norm, k_norm = (load.norm(at + name, self._dim) for name in names.head_norms)
            self._head_norms = q_norm, k_norm
        self.out = load.fused(
            load.linear(at + names.out, config.hidden, widths[0], config.out_bias, columns=own[0])
        )
        self.products = [self._qkv, self.out]

    def write(self, x: Tensor, angles: Tensor | None, reader: Reader) -> tuple[Tensor, ...]:
        """Cache the entries of x [T, hidden]; return what `attend` needs of it."""
        qkv = self._kernels.linear(x, self._qkv).view(len(x), -1, self._dim)
        return (reader.write(self._layer, qkv, angles, self._head_norms),)

    def attend(self, queries: tuple[Tensor, ...], reader: Reader, is_last: bool) -> Tensor:
        """[T, Hq, Dv]"""
        return reader.attend(self._layer, queries[0], self._scale, self._window, is_last)
