"""Rotary position embeddings and the ways in which checkpoints stretch them."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .errors import CheckpointError

# Every option of RoPE is mathematics, so one that is not here is refused.
KNOWN_OPTIONS = {
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "llama_4_scaling_beta"),
    *("factor", "original_max_position_embeddings", "attention_factor"),
    *("low_freq_factor", "high_freq_factor", "short_factor", "long_factor"),
    *("beta_fast", "beta_slow", "truncate", "mscale", "mscale_all_dim"),
    # Published checkpoints carry these, and transformers ignores them for text.
    *("attn_factor", "extrapolation_factor", "finetuned", "max_position_embeddings"),
    *("mrope_interleaved", "mrope_section"),
}


class Rotation(NamedTuple):
    """What RoPE does at each of T positions."""

    angles: Tensor  # [T, rotated channels] float32: cosines, then sines
    query_gains: Tensor | None  # [T, 1, 1] float32

    def at(self, positions: Tensor) -> "Rotation":
        gains = None if self.query_gains is None else self.query_gains.index_select(0, positions)
        return Rotation(self.angles.index_select(0, positions), gains)


class QueryGrowth(NamedTuple):
    """Queries are scaled by 1 + beta * ln(1 + position // period), as in Llama 4."""

    beta: float
    period: int


@dataclass(frozen=True, eq=False)
class Rope:
    """Layers that hold the same object share one table."""

    frequencies: Tensor  # [rotated channels / 2] float32
    gain: float  # on cosines and sines
    context: int  # the longest text that the stretching is meant for
    query_growth: QueryGrowth | None = None
    short: "Rope | None" = None  # takes over in a job whose rows all fit its context
    spread: bool = False  # the checkpoint pairs a channel with the one half a whole head away

    @classmethod
    def from_config(cls, config: dict[str, Any], channels: int) -> Self:
        options, context = rope_options(config), config["max_position_embeddings"]
        if unknown := options.keys() - KNOWN_OPTIONS:
            raise CheckpointError(f"RoPE option {min(unknown)!r} is not supported")
        theta = options.get("rope_theta", config.get("rope_theta", 10_000.0))
        base = 1.0 / theta ** (torch.arange(0, channels, 2).float() / channels)
        key = "original_max_position_embeddings"
        trained = config.get(key) or options.get(key, context)
        match options.get("rope_type", options.get("type", "default")):
            case "default" | "dynamic":  # which stretches nothing within the stated context
                return cls(base, 1.0, context)
            case "linear":
                return cls(base / options["factor"], 1.0, context)
            case "llama3":
                return cls(_llama3(base, options, trained), 1.0, context)
            case "yarn":
                factor = options.get("factor", context / trained)
                frequencies = _yarn(base, options, trained, theta, factor)
                # Model cards tell users to turn YaRN on and leave the stated context as it is.
                return cls(
                    frequencies, _yarn_gain(options, factor), max(context, int(trained * factor))
                )
            case "longrope":
                # transformers changes factors as a text grows, which would spoil the cached keys.
                gain = _longrope_gain(options, options.get("factor", context / trained), trained)
                short = cls(_longrope(base, options["short_factor"]), gain, min(trained, context))
                return cls(_longrope(base, options["long_factor"]), gain, context, short=short)
            case other:
                raise CheckpointError(
                    f"RoPE type {other!r} is not supported; these are: default, dynamic, linear, "
                    "llama3, longrope and yarn"
                )

    def within(self, max_len: int) -> "Rope":
        return self.short if self.short and max_len <= self.short.context else self

    def table(self, positions: int, device: torch.device) -> Rotation:
        places, gains = torch.arange(positions, device=device)[:, None], None
        angles = places * self.frequencies.to(device)
        if growth := self.query_growth:
            gains = 1 + growth.beta * (places[:, None] // growth.period).log1p()
        return Rotation(torch.cat([angles.cos(), angles.sin()], 1) * self.gain, gains)


def rope_options(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 saves `rope_scaling`, and transformers 5 `rope_parameters`."""
    options = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if any(isinstance(value, dict) for value in options.values()):
        raise CheckpointError("rope_parameters that differ by layer type are not supported")
    return {name: value for name, value in options.items() if value is not None}


def _blend(base: Tensor, factor: float, unstretched: Tensor) -> Tensor:
    share = unstretched.clamp(0, 1)
    return base / factor * (1 - share) + base * share


def _llama3(base: Tensor, options: dict[str, Any], trained: int) -> Tensor:
    turns = trained * base / (2 * math.pi)
    low, high = options["low_freq_factor"], options["high_freq_factor"]
    return _blend(base, options["factor"], (turns - low) / (high - low))


def _longrope(base: Tensor, factors: list[float]) -> Tensor:
    """Ding et al., 2024: each pair of channels has a factor of its own."""
    if len(factors) != len(base):
        raise CheckpointError(f"longrope has {len(factors)} factors, for {len(base)} frequencies")
    return base / torch.tensor(factors, dtype=torch.float32)


def _longrope_gain(options: dict[str, Any], factor: float, trained: int) -> float:
    return options.get("attention_factor", math.sqrt(1 + math.log(max(factor, 1), trained)))


def _yarn(
    base: Tensor, options: dict[str, Any], trained: int, theta: float, factor: float
) -> Tensor:
    """Peng et al., 2023: stretch only the channels that turn few times in the trained context."""

    def channel_turning(turns: float) -> float:
        return len(base) * math.log(trained / (turns * 2 * math.pi), theta)

    first = channel_turning(options.get("beta_fast") or 32)
    last = channel_turning(options.get("beta_slow") or 1)
    if options.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * len(base) - 1)
    return _blend(base, factor, 1 - (torch.arange(len(base)) - first) / (last - first or 0.001))


def _yarn_gain(options: dict[str, Any], factor: float) -> float:
    if "attention_factor" in options:
        return options["attention_factor"]
    if options.get("mscale") and options.get("mscale_all_dim"):
        return _magnitude(factor, options["mscale"]) / _magnitude(factor, options["mscale_all_dim"])
    return _magnitude(factor, 1)


def yarn_logit_gain(config: dict[str, Any]) -> float:
    """DeepSeek's models turn only some channels, so they put YaRN's gain on the whole logit."""
    options = rope_options(config)
    weight = options.get("mscale_all_dim")
    return _magnitude(options.get("factor", 1), weight) ** 2 if weight else 1.0


def _magnitude(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))
