"""A model is a list of `LayerSpec`s. Each has a mixer, which declares its cache, and an MLP."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self

from ..kernels.delta_layout import DeltaSizes
from ..kernels.layout import Activation, Routing
from .cache_spec import CacheSpec, CacheTensor
from .rope import Rope


@dataclass(frozen=True)
class AttentionSpec:
    """Groups of query heads share a head of keys and values."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None = None  # the latest tokens that a query sees; None for all
    logit_cap: float | None = None
    qk_norm: Literal["each_head", "all_heads"] | None = None  # what one norm spans
    interleaved: bool = False  # the checkpoint's RoPE pairs channel 2i with 2i + 1
    qkv_bias: bool = False
    out_bias: bool = False
    output_gate: bool = False  # each query head is followed by as many channels, which gate it
    norms_values: bool = False  # each head, with no weights
    values_from_keys: bool = False  # they are the keys' projection, before its norm and RoPE
    lender: int | None = None  # an earlier layer whose keys and values it reads, making none
    sinks: bool = False  # each head has a learned logit in its softmax, which has no value
    indexer: ClassVar[None] = None
    top_tokens: ClassVar[None] = None

    @property
    def cache(self) -> CacheSpec:
        keys, values = (CacheTensor(name, self.kv_heads, self.head_dim) for name in "kv")
        return CacheSpec((keys, values), self.head_dim, self.window, lender=self.lender)

    @property
    def query_dim(self) -> int:
        return self.head_dim

    @property
    def value_dim(self) -> int:
        return self.head_dim

    def of_one_rank(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks, kv_heads=max(1, self.kv_heads // ranks))


@dataclass(frozen=True)
class IndexerSpec:
    """DeepSeek sparse attention: a trained scorer picks the tokens that a query sees."""

    heads: int
    dim: int
    interleaved: bool


@dataclass(frozen=True)
class LatentAttentionSpec:
    """All heads' keys and values are made from one cached row: a latent, then a rotated key."""

    heads: int
    rank: int  # of the latent
    query_rank: int | None  # None: queries come straight from the hidden state
    nope_dim: int  # of a head's query and key, which RoPE leaves alone
    rope_dim: int
    value_dim: int
    scale: float
    rope: Rope
    interleaved: bool  # the checkpoint pairs channel 2i with 2i + 1
    bias: bool = False
    top_tokens: int | None = None  # a query sees so many, as the latest indexer picked them
    indexer: IndexerSpec | None = None
    kv_heads: ClassVar[int] = 1
    window: ClassVar[None] = None
    logit_cap: ClassVar[None] = None

    @property
    def cache(self) -> CacheSpec:
        rows = CacheTensor("k", 1, self.rank + self.rope_dim)
        index = [CacheTensor("index", 1, self.indexer.dim)] if self.indexer else []
        return CacheSpec((rows, *index), self.rank)

    @property
    def query_dim(self) -> int:
        return self.nope_dim + self.rope_dim

    def of_one_rank(self, ranks: int) -> Self:
        return replace(self, heads=self.heads // ranks)


@dataclass(frozen=True)
class DeltaNetSpec:
    """Gated DeltaNet: each value head keeps a matrix, which every token decays and corrects."""

    sizes: DeltaSizes
    window: ClassVar[int] = 1
    rope: ClassVar[None] = None
    indexer: ClassVar[None] = None
    top_tokens: ClassVar[None] = None

    @property
    def heads(self) -> int:
        return self.sizes.value_heads

    @property
    def kv_heads(self) -> int:
        return self.sizes.key_heads

    @property
    def query_dim(self) -> int:
        return self.sizes.key_dim

    @property
    def value_dim(self) -> int:
        return self.sizes.value_dim

    @property
    def cache(self) -> CacheSpec:
        matrices = (self.query_dim * self.value_dim,) * self.heads
        histories = ((self.sizes.taps - 1) * self.sizes.head_channels,) * self.kv_heads
        return CacheSpec((), self.value_dim, self.window, state=matrices + histories)

    def of_one_rank(self, ranks: int) -> Self:
        heads = {"key_heads": max(1, self.kv_heads // ranks), "value_heads": self.heads // ranks}
        return replace(self, sizes=self.sizes._replace(**heads))


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool = True
    bias: bool = False


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    width: int
    activation: Activation
    routing: Routing
    shared: MlpSpec | None = None  # that every token also goes through
    shared_gate: bool = False  # a sigmoid of the token scales the shared MLP's output


MixerSpec = AttentionSpec | LatentAttentionSpec | DeltaNetSpec


@dataclass(frozen=True)
class LayerSpec:
    mixer: MixerSpec
    mlp: MlpSpec | ExpertsSpec
    side_experts: ExpertsSpec | None = None  # beside the MLP, with norms of their own

    @property
    def mlps(self) -> list[MlpSpec | ExpertsSpec]:
        return [self.mlp, self.side_experts] if self.side_experts else [self.mlp]
