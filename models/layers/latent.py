"""Multi-head latent attention (DeepSeek-V2), and the indexer that makes it sparse (V3.2).

Outputs are reordered at load so that the channels which turn come last, each paired with the one
half their number away. The kernels then know one RoPE layout, and no dot product changes.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.layout import Linear, Norm
from ..batch import Reader
from ..config import Indexer, Latent
from ..loader import Loader

INNER_EPS = 1e-6  # of the norms in here, whatever config.json says


def _rope_last(heads: int, width: int, first: int, rope_dim: int, interleaved: bool) -> Tensor:
    """The new order of heads * width channels, of which each head turns those from `first`."""
    channels = torch.arange(heads * width).view(heads, width)
    before, turned, after = channels.tensor_split([first, first + rope_dim], 1)
    if interleaved:
        turned = torch.cat([turned[:, 0::2], turned[:, 1::2]], 1)
    return torch.cat([before, after, turned], 1).flatten()


class Forms:
    """The matrix that makes each head's keys and values of a latent, used either way round.

    Expanding takes the fewest operations for many queries. Absorbing it into the queries and the
    output lets all heads read the cache as it is.
    """

    def __init__(self, up: Tensor, heads: int, latent: Latent) -> None:
        self._up = up.view(heads, -1, latent.rank)  # [H, fixed + value, rank]
        self._rank, self._nope_dim, self.value_dim = latent.rank, latent.nope_dim, latent.value

    def expand(self, rows: Tensor, heads: slice) -> tuple[Tensor, Tensor]:
        """These heads' keys and values [pages, h, page_size, D], from [pages, 1, page_size, W]."""
        up = self._up[heads]
        both = F.linear(rows[:, 0, :, : self._rank], up.flatten(0, 1))
        both = both.unflatten(2, up.shape[:2]).transpose(1, 2)
        turned = rows[..., self._rank :].expand(-1, len(up), -1, -1)
        keys = torch.cat([both[..., : self._nope_dim], turned], 3)
        return keys.contiguous(), both[..., self._nope_dim :].contiguous()

    def absorb(self, q: Tensor) -> Tensor:
        """Queries [T, H, W] for cached rows, from [T, H, fixed + turning]."""
        out = q.new_empty(*q.shape[:2], self._rank + q.shape[2] - self._nope_dim)
        nope_dim, latents = q[..., : self._nope_dim], out[..., : self._rank]
        torch.bmm(
            nope_dim.transpose(0, 1), self._up[:, : self._nope_dim], out=latents.transpose(0, 1)
        )
        out[..., self._rank :] = q[..., self._nope_dim :]
        return out

    def emit(self, latents: Tensor) -> Tensor:
        """Values [T, H, value], from attended latents [T, H, rank]."""
        out = latents.new_empty(*latents.shape[:2], self.value_dim)
        torch.bmm(
            latents.transpose(0, 1), self._up[:, self._nope_dim :].mT, out=out.transpose(0, 1)
        )
        return out


class TokenIndexer:
    def __init__(self, load: Loader, at: str, layer: int, sizes: Indexer, latent: Latent) -> None:
        assert latent.query_rank, "the indexer's queries come from the query's low-rank step"
        self._kernels, self._dim, self.number = load.kernels, sizes.dim, sizes.layers.index(layer)
        hidden, layout = load.config.hidden, (sizes.dim, 0, latent.rope_dim, sizes.interleaved)
        order = _rope_last(1, *layout)
        queries = load.linear(at + "wq_b", sizes.heads * sizes.dim, latent.query_rank)
        self._queries = load.fused(queries, order=_rope_last(sizes.heads, *layout))
        self._key = load.fused(load.linear(at + "wk", sizes.dim, hidden), order=order)
        norm = load.norm(at + "k_norm", sizes.dim, INNER_EPS, centred=True)
        assert norm.bias is not None
        self._norm = Norm(norm.weight[order], norm.bias[order], norm.eps)
        self._weights = load.fused(Linear(load.plain(at + "weights_proj", sizes.heads, hidden)))
        self.products = [self._queries, self._key, self._weights]

    def write(
        self, x: Tensor, low_rank: Tensor, angles: Tensor, reader: Reader
    ) -> tuple[Tensor, Tensor]:
        """Cache the keys; return queries [T, Hi, di] and their heads' weights [T, Hi]."""
        linear = self._kernels.linear
        q = linear(low_rank, self._queries).view(len(x), -1, self._dim)
        reader.write_row("index", self.number, q, linear(x, self._key), self._norm, angles)
        return q, linear(x, self._weights)


class LatentAttention:
    def __init__(self, load: Loader, at: str, layer: int) -> None:
        config, latent, at = load.config, load.config.latent, at + "self_attn."
        assert latent, "this model has latent attention"
        self._kernels, self._layer, self._scale = load.kernels, layer, config.scales[layer]
        self._heads, self._row_width = config.heads // load.ranks.size, config.head_dim
        heads, hidden, dim = config.heads, config.hidden, latent.nope_dim + latent.rope_dim
        q_order = _rope_last(self._heads, dim, latent.nope_dim, latent.rope_dim, latent.interleaved)
        row_order = _rope_last(1, config.head_dim, latent.rank, latent.rope_dim, latent.interleaved)
        # A rank has some of the heads. What all heads share, the indexer too, every rank computes.
        own = partial(load.ranks.heads, heads)

        self._query_step: tuple[Norm, Linear] | None = None
        if rank := latent.query_rank:
            second = load.linear(at + "q_b_proj", heads * dim, rank, rows=own(dim))
            second = load.fused(second, order=q_order)
            self._query_step = load.norm(at + "q_a_layernorm", rank, INNER_EPS), second
            first = load.linear(at + "q_a_proj", rank, hidden, config.qkv_bias)
            q_order = torch.arange(rank)
        else:
            first = load.linear(at + "q_proj", heads * dim, hidden, rows=own(dim))
        row = load.linear(at + "kv_a_proj_with_mqa", config.head_dim, hidden, config.qkv_bias)
        self._down = load.fused(first, row, order=torch.cat([q_order, len(q_order) + row_order]))
        self._row_norm = load.norm(at + "kv_a_layernorm", latent.rank, INNER_EPS)
        both, value = latent.nope_dim + latent.value, latent.value
        up = load.plain(at + "kv_b_proj", heads * both, latent.rank, rows=own(both))
        self.forms = Forms(up, self._heads, latent)
        out = load.linear(at + "o_proj", hidden, heads * value, config.out_bias, columns=own(value))
        self.out = load.fused(out)

        self.products = [self._down, Linear(up), self.out]
        if self._query_step:
            self.products.append(self._query_step[1])
        self._indexer = None
        if config.indexer and layer in config.indexer.layers:
            self._indexer = TokenIndexer(load, at + "indexer.", layer, config.indexer, latent)
            self.products += self._indexer.products

    def write(self, x: Tensor, angles: Tensor | None, reader: Reader) -> tuple[Tensor, ...]:
        """Cache the rows of x [T, hidden]; return its queries, then those of any indexer."""
        assert angles is not None, "latent attention has RoPE"
        kernels, indexing = self._kernels, ()
        q, row = kernels.linear(x, self._down).tensor_split([-self._row_width], 1)
        if self._query_step:
            norm, second = self._query_step
            low_rank = kernels.add_norm(q.contiguous(), None, norm)
            q = kernels.linear(low_rank, second)
            if self._indexer:
                indexing = self._indexer.write(x, low_rank, angles, reader)
        q = q.unflatten(1, (self._heads, -1))
        reader.write_row("k", self._layer, q, row, self._row_norm, angles)
        return q, *indexing

    def attend(self, queries: tuple[Tensor, ...], reader: Reader, is_last: bool) -> Tensor:
        """[T, H, value]"""
        if self._indexer:
            reader.choose_tokens(self._indexer.number, queries[1], queries[2])
        return reader.attend_latent(self._layer, queries[0], self.forms, self._scale, is_last)
