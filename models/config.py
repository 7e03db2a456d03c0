"""The options of the decoder, in this project's own terms."""

from dataclasses import dataclass

from ..kernels.layout import Activation
from .batch import Plane
from .rope import Rope


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_dim: int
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

    @property
    def layers(self) -> int:
        return len(self.windows)

    @property
    def planes(self) -> list[Plane]:
        return [Plane(name, self.kv_heads, self.head_dim) for name in ("k", "v")]
