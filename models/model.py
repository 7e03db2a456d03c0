"""Everything that is loaded from a checkpoint, as one object."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from ..kernels.backend import Kernels
from .checkpoint import Checkpoint
from .config import DecoderConfig
from .decoder import Decoder
from .families import Names, parse_config
from .loader import Loader
from .ranks import ALONE, Ranks
from .tensors import random_tensors, stored_tensors
from .tokenizer import Tokenizer


@dataclass(frozen=True)
class Outline:
    """All of a model but its weights. That is enough to check and tokenise a job."""

    name: str
    checkpoint: Checkpoint | None  # a shape has none, and gets seeded random weights
    config: DecoderConfig
    names: Names
    device: torch.device
    dtype: torch.dtype
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    generation_config: dict[str, Any]
    # Ids that may be sampled: embeddings are often padded past the tokenizer's last.
    vocabulary: int

    @staticmethod
    def read(checkpoint: Checkpoint, device: torch.device, dtype: str) -> "Outline":
        stored = checkpoint.read_json("config.json", required=True)
        layout = *parse_config(stored), device, _choose_dtype(dtype, stored, device)
        tokenizer = Tokenizer(checkpoint)
        generation_config = checkpoint.read_json("generation_config.json")
        ends = _token_set(
            stored.get("eos_token_id"), generation_config.get("eos_token_id"), tokenizer.end_token
        )
        ids = min(layout[0].vocabulary, tokenizer.size)
        return Outline(
            checkpoint.name, checkpoint, *layout, tokenizer, ends, generation_config, ids
        )

    @staticmethod
    def of_shape(name: str, stored: dict[str, Any], device: torch.device, dtype: str) -> "Outline":
        """`stored` stands for a config.json."""
        layout = *parse_config(stored), device, _choose_dtype(dtype, stored, device)
        return Outline(name, None, *layout, None, frozenset(), {}, layout[0].vocabulary)


@dataclass(frozen=True)
class Model(Outline):
    decoder: Decoder

    @classmethod
    def load(
        cls, outline: Outline, kernels: Kernels, quantizes: bool = False, ranks: Ranks = ALONE
    ) -> Self:
        """Of several ranks, this one's share. Its config then counts only its own heads."""
        config, names, device = outline.config, outline.names, outline.device
        if outline.checkpoint:
            source = stored_tensors(outline.checkpoint.weight_files(), names, device)
        else:
            source = random_tensors(device)
        loader = Loader(config, names, source, kernels, outline.dtype, quantizes, ranks)
        decoder = Decoder(loader)
        return cls(**vars(replace(outline, config=decoder.config)), decoder=decoder)


def _choose_dtype(asked: str, config: dict[str, Any], device: torch.device) -> torch.dtype:
    if asked != "auto":
        return getattr(torch, asked)
    if device.type == "cpu":
        return torch.float32
    saved = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if saved == "float16" else torch.bfloat16


def _token_set(*sources: int | list[int] | None) -> frozenset[int]:
    return frozenset().union(*([ids] if isinstance(ids, int) else ids or [] for ids in sources))
