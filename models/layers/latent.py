"""Multi-head latent attention (DeepSeek-V2), and the indexer that makes it sparse (V3.2).

Outputs are reordered at load so that the rope channels come last, each paired with the one half
their number away. The kernels then know one RoPE layout, and no dot product changes.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.layout import Norm
from ..batch import CacheAccess, Query
from ..rope import Rotation
from ..spec import IndexerSpec, LatentAttentionSpec
from ..weights.format import Product
from ..weights.loader import Loader
from .attention import Attention

INNER_EPS = 1e-6  # of the norms in here, whatever config.json says


def _rope_last(heads: int, width: int, first: int, rope_dim: int, interleaved: bool) -> Tensor:
    """The new order of heads * width channels, of which each head rotates those from `first`."""
    channels = torch.arange(heads * width).view(heads, width)
    before, rotated, after = channels.tensor_split([first, first + rope_dim], 1)
    if interleaved:
        rotated = torch.cat([rotated[:, 0::2], rotated[:, 1::2]], 1)
    return torch.cat([before, after, rotated], 1).flatten()


class Indexer:
    def __init__(
        self, load: Loader, at: str, spec: IndexerSpec, owner: LatentAttentionSpec, index: int
    ) -> None:
        assert owner.query_rank, "the indexer's queries come from the query's low-rank step"
        self._kernels, self._dim, self._index = load.kernels, spec.dim, index
        hidden, layout = load.config.hidden, (spec.dim, 0, owner.rope_dim, spec.interleaved)
        order = _rope_last(1, *layout)
        queries = load.projection(at + "wq_b", spec.heads * spec.dim, owner.query_rank)
        self._queries = load.fused(queries, order=_rope_last(spec.heads, *layout))
        self._key = load.fused(load.projection(at + "wk", spec.dim, hidden), order=order)
        self._norm = load.norm(at + "k_norm", spec.dim, INNER_EPS, centred=True, order=order)
        self._weights = load.product(load.matrix(at + "weights_proj", spec.heads, hidden))
        self.sizes = [self._queries.size, self._key.size, self._weights.size]

    def write(
        self, x: Tensor, low_rank: Tensor, angles: Tensor, cache: CacheAccess
    ) -> tuple[Tensor, Tensor]:
        """Cache the keys; return queries [T, Hi, di] and their heads' weights [T, Hi]."""
        q = self._queries(low_rank).view(len(x), -1, self._dim)
        kv, slots = cache.destination(self._index, "index")
        self._kernels.rotate_and_cache_row(q, self._key(x), self._norm, kv, slots, angles)
        return q, self._weights(x)


class LatentAttention(Attention):
    """One matrix makes each head's keys and values of a latent, and is used either way round.

    Expanding takes the fewest operations for many queries. Absorbing it into the queries and the
    output lets all heads read the cache as it is.
    """

    def __init__(self, load: Loader, at: str, spec: LatentAttentionSpec, index: int) -> None:
        super().__init__(load, spec, index)
        self._rank, self._nope_dim, self.value_dim = spec.rank, spec.nope_dim, spec.value_dim
        self._heads, self._row_width = spec.heads // load.ranks.size, spec.cache.keys.width
        at, heads, hidden, dim = at + "self_attn.", spec.heads, load.config.hidden, spec.query_dim
        q_order = _rope_last(self._heads, dim, spec.nope_dim, spec.rope_dim, spec.interleaved)
        row_order = _rope_last(1, self._row_width, spec.rank, spec.rope_dim, spec.interleaved)
        # A rank has some of the heads. What all heads share, the indexer too, every rank computes.
        own = partial(load.ranks.heads, heads)

        self._query_step: tuple[Norm, Product] | None = None
        if rank := spec.query_rank:
            second = load.projection(at + "q_b_proj", heads * dim, rank, rows=own(dim))
            second = load.fused(second, order=q_order)
            self._query_step = load.norm(at + "q_a_layernorm", rank, INNER_EPS), second
            first = load.projection(at + "q_a_proj", rank, hidden, spec.bias)
            q_order = torch.arange(rank)
        else:
            first = load.projection(at + "q_proj", heads * dim, hidden, rows=own(dim))
        row = load.projection(at + "kv_a_proj_with_mqa", self._row_width, hidden, spec.bias)
        self._down = load.fused(first, row, order=torch.cat([q_order, len(q_order) + row_order]))
        self._row_norm = load.norm(at + "kv_a_layernorm", spec.rank, INNER_EPS)
        both, value = spec.nope_dim + spec.value_dim, spec.value_dim
        up = load.plain(at + "kv_b_proj", heads * both, spec.rank, rows=own(both))
        self._up = up.values.view(self._heads, both, spec.rank)
        out = load.projection(at + "o_proj", hidden, heads * value, spec.bias, columns=own(value))
        self.out = load.fused(out)

        self.sizes = [self._down.size, up.size, self.out.size]
        if self._query_step:
            self.sizes.append(self._query_step[1].size)
        self._indexer = None
        if spec.indexer:
            self._indexer = Indexer(load, at + "indexer.", spec.indexer, spec, index)
            self.sizes += self._indexer.sizes

    def write(self, x: Tensor, rotation: Rotation | None, cache: CacheAccess) -> Query:
        assert rotation, "latent attention has RoPE"
        (q, row), index = self._down(x).tensor_split([-self._row_width], 1), None
        if self._query_step:
            norm, second = self._query_step
            low_rank = self._kernels.add_norm(q.contiguous(), None, norm)
            q = second(low_rank)
            if self._indexer:
                index = self._indexer.write(x, low_rank, rotation.angles, cache)
        q, (kv, slots) = q.unflatten(1, (self._heads, -1)), cache.destination(self.index)
        self._kernels.rotate_and_cache_row(q, row, self._row_norm, kv, slots, rotation.angles)
        return Query(q, index)

    def expand(self, rows: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        """These heads' keys and values [pages, h, page_size, D], from [pages, 1, page_size, W]."""
        up = self._up[heads]
        both = F.linear(rows[:, 0, :, : self._rank], up.flatten(0, 1))
        both = both.unflatten(2, up.shape[:2]).transpose(1, 2)
        rotated = rows[..., self._rank :].expand(-1, len(up), -1, -1)
        keys = torch.cat([both[..., : self._nope_dim], rotated], 3)
        return keys.contiguous(), both[..., self._nope_dim :].contiguous()

    def absorb(self, q: Tensor) -> Tensor:
        out, up = q.new_empty(*q.shape[:2], self._row_width), self._up[:, : self._nope_dim]
        nope, latents = q[..., : self._nope_dim], out[..., : self._rank]
        torch.bmm(nope.transpose(0, 1), up, out=latents.transpose(0, 1))
        out[..., self._rank :] = q[..., self._nope_dim :]
        return out

    def emit(self, attended: Tensor) -> Tensor:
        out = attended.new_empty(*attended.shape[:2], self.value_dim)
        up = self._up[:, self._nope_dim :]
        torch.bmm(attended.transpose(0, 1), up.mT, out=out.transpose(0, 1))
        return out
