"""Attention in which groups of query heads share a head of keys and values."""

from itertools import accumulate
from operator import itemgetter

import torch
from torch import Tensor

from ..batch import CacheAccess, Query
from ..rope import Rotation
from ..spec import AttentionSpec
from ..weights.loader import Loader
from .attention import Attention


class AllHeadsNorm:
    """One RMSNorm over all query heads and one over all key heads, whichever ranks hold them."""

    def __init__(self, load: Loader, at: str, spec: AttentionSpec) -> None:
        self._ranks, self._eps, dim = load.ranks, load.config.norm_eps, spec.head_dim
        weights = []
        for name, heads in zip(load.names.head_norms, (spec.heads, spec.kv_heads), strict=True):
            own = load.ranks.heads(heads, dim)
            gains = load.gains(at + name, heads * dim)
            weights.append(gains.then(itemgetter(slice(own.start, own.stop))))
        self._weights = load.hold(*weights).view(-1, dim)  # [Hq + Hkv, D]
        # From each head's sum of squares to this rank's part of its norm's mean. That holds for
        # ranks that share a key head too, since every head has equally many copies.
        widths = (len(own.value) for own in weights)
        blocks = (torch.full((n // dim,) * 2, 1 / (n * load.ranks.size)) for n in widths)
        self._pooling = torch.block_diag(*blocks).to(self._weights.device)

    def apply(self, qkv: Tensor) -> None:
        """In place, to [T, Hq + 2 * Hkv, D]."""
        heads = qkv[:, : len(self._weights)]
        squares = torch.linalg.vector_norm(heads, dim=2, dtype=torch.float32).square_()
        means = self._ranks.summed((squares @ self._pooling)[None], torch.float32)[0]
        heads.mul_(means.add_(self._eps).rsqrt_()[..., None]).mul_(self._weights)


def _paired_by_halves(spec: AttentionSpec) -> Tensor:
    """The order of QKV's outputs that turns interleaved RoPE into the kernels' kind."""
    assert spec.rope and not spec.qk_norm, "a norm's weights would have to follow"
    order = torch.arange((spec.heads + 2 * spec.kv_heads) * spec.head_dim).view(-1, spec.head_dim)
    rotated = order[: -spec.kv_heads, : 2 * len(spec.rope.frequencies)]
    rotated.copy_(torch.cat([rotated[:, 0::2], rotated[:, 1::2]], 1))
    return order.flatten()


def _turning_first(spec: AttentionSpec) -> Tensor | None:
    """The order of a head's channels that gathers the pairs of a spread RoPE, as kernels want."""
    if not (spec.rope and spec.rope.spread):
        return None
    halves = torch.arange(spec.head_dim).view(2, -1)
    return torch.cat([x.flatten() for x in halves.tensor_split([len(spec.rope.frequencies)], 1)])


def _in_first_heads(channels: Tensor, heads: int, all_heads: int) -> Tensor:
    """The order of a product's outputs in which its first heads have these channels."""
    order = torch.arange(all_heads * len(channels)).view(all_heads, -1)
    return torch.cat([order[:heads, channels], order[heads:]]).flatten()


def _gates_last(spec: AttentionSpec) -> Tensor:
    """The order of QKV's outputs that takes each head's gate from behind its query."""
    assert not spec.interleaved, "the two orders would have to be combined"
    order = torch.arange(2 * (spec.heads + spec.kv_heads) * spec.head_dim).view(-1, spec.head_dim)
    gated = order[: 2 * spec.heads]
    return torch.cat([gated[0::2], order[len(gated) :], gated[1::2]]).flatten()


class GroupedAttention(Attention):
    def __init__(self, load: Loader, at: str, spec: AttentionSpec, index: int) -> None:
        super().__init__(load, spec, index)
        hidden, names, self._dim = load.config.hidden, load.names, spec.head_dim
        counts = spec.heads, spec.kv_heads, spec.kv_heads
        widths = [heads * self._dim for heads in counts]
        own = [load.ranks.heads(heads, self._dim) for heads in counts]
        order, joint = None, at + names.qkv[0]
        if len(names.qkv) > 1:
            modules = (*names.qkv[:2], names.qkv[1]) if spec.values_from_keys else names.qkv
            parts = list(zip((at + name for name in modules), widths, own, strict=True))
        elif names.qkv_by_head:
            rows = load.ranks.heads(spec.heads, 3 * self._dim)
            parts = [(joint, sum(widths), rows)]
            order = torch.arange(len(rows)).view(-1, 3, self._dim).transpose(0, 1).flatten()
        else:
            starts = zip(accumulate(widths, initial=0), own, strict=False)
            parts = [(joint, sum(widths), range(n + r.start, n + r.stop)) for n, r in starts]
        self._gate_channels = len(own[0]) * spec.output_gate
        if spec.output_gate:
            parts[0] = joint, 2 * widths[0], load.ranks.heads(spec.heads, 2 * self._dim)
            order = _gates_last(spec.of_one_rank(load.ranks.size))
        if spec.interleaved:
            paired = _paired_by_halves(spec.of_one_rank(load.ranks.size))
            order = paired if order is None else order[paired]
        if (channels := _turning_first(spec)) is not None:
            assert order is None, "the two orders would have to be combined"
            queries, keys, values = (len(rows) // self._dim for rows in own)
            order = _in_first_heads(channels, queries + keys, queries + keys + values)
        qkv = (load.projection(name, n, hidden, spec.qkv_bias, rows) for name, n, rows in parts)
        self._qkv = load.fused(*qkv, order=order)  # all query heads, then keys, then values
        self._head_norms, self._norms_values = None, spec.norms_values
        self._all_heads_norm = AllHeadsNorm(load, at, spec) if spec.qk_norm == "all_heads" else None
        if spec.qk_norm == "each_head":
            q_norm, k_norm = (
                load.norm(at + name, self._dim, order=channels) for name in names.head_norms
            )
            self._head_norms = q_norm, k_norm
        if spec.sinks:
            self._hold_sinks(load, at + "self_attn.sinks", spec)
        self.out = load.fused(
            load.projection(at + names.out, hidden, widths[0], spec.out_bias, columns=own[0])
        )
        self.sizes = [self._qkv.size, self.out.size]

    def write(self, x: Tensor, rotation: Rotation | None, cache: CacheAccess) -> Query:
        qkv, gates = self._qkv(x), None
        if self._gate_channels:
            qkv, gates = qkv.tensor_split([-self._gate_channels], 1)
        qkv = qkv.view(len(x), -1, self._dim)
        if self._all_heads_norm:
            self._all_heads_norm.apply(qkv)
        (kv, slots), (angles, gains) = cache.destination(self.index), rotation or (None, None)
        norms = self._head_norms, self._norms_values
        q = self._kernels.rotate_and_cache(qkv, kv, slots, angles, *norms)
        return Query(q if gains is None else q.mul_(gains), gates=gates)

    def _hold_sinks(self, load: Loader, name: str, spec: AttentionSpec) -> None:
        sinks = load.hold(load.vector(name, spec.heads, torch.float32))
        own = load.ranks.heads(spec.heads, 1)
        groups = load.ranks.heads(spec.kv_heads, spec.heads // spec.kv_heads)
        self.softmax["sinks"] = sinks[own.start : own.stop]
        self.group_sinks = sinks[groups.start : groups.stop]


class BorrowingAttention(Attention):
    """It makes only queries, and reads the keys and values of an earlier layer (Gemma 4)."""

    def __init__(self, load: Loader, at: str, spec: AttentionSpec, index: int) -> None:
        super().__init__(load, spec, index)
        hidden, names, self._dim = load.config.hidden, load.names, spec.head_dim
        width, own = spec.heads * self._dim, load.ranks.heads(spec.heads, self._dim)
        channels, heads = _turning_first(spec), len(own) // self._dim
        self._queries = load.fused(
            load.projection(at + names.qkv[0], width, hidden, spec.qkv_bias, own),
            order=None if channels is None else _in_first_heads(channels, heads, heads),
        )
        self._norm = load.norm(at + names.head_norms[0], self._dim, order=channels)
        self.out = load.fused(
            load.projection(at + names.out, hidden, width, spec.out_bias, columns=own)
        )
        self.sizes = [self._queries.size, self.out.size]

    def write(self, x: Tensor, rotation: Rotation | None, cache: CacheAccess) -> Query:
        assert rotation, "a layer that borrows its cache has RoPE"
        q = self._queries(x).view(len(x), -1, self._dim)
        return Query(self._kernels.rotate_queries(q, rotation.angles, self._norm))
