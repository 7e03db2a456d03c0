"""A decoder, in this project's own terms."""

from dataclasses import dataclass, replace
from typing import Literal

from .spec import LayerSpec, MixerSpec, MlpSpec


@dataclass(frozen=True)
class DecoderConfig:
    layers: tuple[LayerSpec, ...]
    vocabulary: int
    hidden: int
    context: int
    tied_head: bool
    norm_eps: float
    norm: Literal["rms", "rms_offset", "layer"] = "rms"  # "rms_offset" scales by 1 + w
    parallel_residual: bool = False  # the mixer and the MLP read the same input
    embedding_scale: float | None = None
    rounds_embedding_scale: bool = False  # to the model's type, as it was in training
    logit_divisor: float | None = None
    logit_cap: float | None = None
    layer_inputs: MlpSpec | None = None  # each layer gates in its own embedding of the token

    @property
    def mixers(self) -> list[MixerSpec]:
        return [layer.mixer for layer in self.layers]

    @property
    def top_tokens(self) -> int | None:
        """That a query reads, in a model that was trained with an indexer."""
        return self.layers[0].mixer.top_tokens

    @property
    def caching_layers(self) -> int:
        """The first so many. The rest only read caches, so they matter only to rows with logits."""
        return 1 + max(at for at, mixer in enumerate(self.mixers) if mixer.cache.lender is None)

    @property
    def can_evict(self) -> bool:
        return not self.top_tokens and not any(mixer.cache.state for mixer in self.mixers)

    def longrope_factors(self, max_len: int) -> Literal["short", "long"] | None:
        """Those that a job with this limit gets, in a model that has both."""
        for mixer in self.mixers:
            if mixer.rope and mixer.rope.short:
                return "long" if mixer.rope.within(max_len) is mixer.rope else "short"
        return None

    def of_one_rank(self, ranks: int) -> "DecoderConfig":
        """With the heads that each of so many ranks computes and caches."""
        layers = (replace(layer, mixer=layer.mixer.of_one_rank(ranks)) for layer in self.layers)
        return replace(self, layers=tuple(layers))
