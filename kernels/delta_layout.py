"""The arguments of Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024), for both back ends.

A layer has Hk key heads of K channels, and each serves G adjacent value heads of V channels. The
channels that pass the convolution are ordered by key head: its query, its key, then its values.
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .layout import Norm

CHUNK = 64  # tokens of a span that are solved together
NO_STATE = 0  # as a source it holds zeros, and as a target it keeps nothing
UNIT_EPS = 1e-6  # under the root, where queries and keys are scaled to unit length


class DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution

    @property
    def group(self) -> int:
        return self.value_heads // self.key_heads

    @property
    def head_channels(self) -> int:
        """That are convolved for one key head."""
        return 2 * self.key_dim + self.group * self.value_dim

    @property
    def channels(self) -> int:
        return self.key_heads * self.head_channels


@dataclass(frozen=True, slots=True)
class DeltaWeights:
    sizes: DeltaSizes
    convolution: Tensor  # [taps, channels]; the last tap is the token's own
    rates: Tensor  # [Hv] float32: a state decays by exp(-rate * softplus(a + bias))
    biases: Tensor  # [Hv] float32
    norm: Norm  # of each head's output


class DeltaInputs(NamedTuple):
    """A layer's projections. Their rows may lie any distance apart."""

    qkv: Tensor  # [T, channels]
    ba: Tensor  # [T, 2 * Hv]: every head's b, whose sigmoid is its step size, then every head's a
    z: Tensor | None  # [T, Hv * V], the output's gate; None if only the states are wanted


class States(NamedTuple):
    """One layer's states. Their pieces may lie anywhere in the memory, at multiples of 4."""

    memory: Tensor  # [n] float32
    # [states, Hv + Hk] int64: where each value head's matrix [K, V] begins, and then each key
    # head's history, its last inputs to the convolution [taps - 1, head_channels]
    starts: Tensor


class StateSpans(NamedTuple):
    """Spans that each carry a state forward. Padding is all zeros.

    A span's target may be its source, but no other span's source or target.
    """

    spans: Tensor  # [B, 4] int32: first row, tokens, source state, target state
    # [N, 2] int32, for spans of many tokens: each chunk's span, and its number in it from 1
    chunks: Tensor | None = None
