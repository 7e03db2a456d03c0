"""The options of the decoder, in this project's own terms."""

from dataclasses import dataclass, replace

from ..kernels.layout import Activation, Routing
from .batch import CacheTensor
from .layers.rope import Rope


@dataclass(frozen=True)
class Latent:
    """Multi-head latent attention, in channels."""

    rank: int  # of the cached latent
    query_rank: int | None  # None: queries come straight from the hidden state
    nope_dim: int  # of a head's query and key, which RoPE leaves alone
    rope_dim: int  # and which it turns; all heads share these keys
    value: int
    interleaved: bool  # the checkpoint pairs channel 2i with 2i + 1


@dataclass(frozen=True)
class Indexer:
    """DeepSeek sparse attention: a trained scorer picks the tokens that a query sees."""

    heads: int
    dim: int
    tokens: int
    layers: tuple[int, ...]  # that have one; the others reuse the latest choice
    interleaved: bool


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    shared_width: int  # of the MLP that every token also goes through, or 0
    routing: Routing
    layers: tuple[int, ...]  # the others have a plain MLP


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int  # as cached: latent attention has one
    head_dim: int  # of a cached key
    context: int
    windows: tuple[int | None, ...]  # for each layer, the keys that a query sees; None for all
    scales: tuple[float, ...]  # for each layer, the factor on attention logits
    rope: Rope | None  # None: a learned table of positions
    activation: Activation
    norm_eps: float
    tied_head: bool
    gated: bool = True
    layer_norm: bool = False  # else RMSNorm
    parallel_residual: bool = False  # attention and MLP read the same input
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    latent: Latent | None = None
    indexer: Indexer | None = None
    experts: Experts | None = None
    fp8_block: tuple[int, int] | None = None  # outputs and inputs that share a stored scale

    def of_one_rank(self, ranks: int) -> "DecoderConfig":
        """With the heads that each of so many ranks computes and caches."""
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def value_dim(self) -> int:
        """Of a cached value."""
        return self.latent.rank if self.latent else self.head_dim

    @property
    def query_dim(self) -> int:
        """Of a query as it is rotated. A latent model's are then widened to meet cached rows."""
        return self.latent.nope_dim + self.latent.rope_dim if self.latent else self.head_dim

    @property
    def prefill_channels(self) -> int:
        """Multiply-adds for a query and a key, over all heads."""
        if latent := self.latent:
            return self.heads * (latent.nope_dim + latent.rope_dim + latent.value)
        return self.heads * 2 * self.head_dim

    @property
    def tensors(self) -> list[CacheTensor]:
        """A latent row is a key whose leading channels are its value."""
        tensors = [
            CacheTensor(name, self.kv_heads, self.head_dim)
            for name in ("k" if self.latent else "kv")
        ]
        if self.indexer:
            tensors.append(
                CacheTensor("index", 1, self.indexer.dim, layers=len(self.indexer.layers))
            )
        return tensors
