"""Everything that is loaded from a checkpoint, as one object."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ..kernels.backend import Kernels
from .checkpoint import Checkpoint
from .decoder import Decoder
from .families import parse_config
from .tokenizer import Tokenizer
from .weights import assemble, random_tensors, stored_tensors


@dataclass(frozen=True)
class Model:
    name: str
    decoder: Decoder
    tokenizer: Tokenizer | None  # a shape with random weights has none
    end_tokens: frozenset[int]
    generation_config: dict[str, Any]

    @property
    def vocabulary(self) -> int:
        """Ids that may be sampled: embeddings are often padded past the tokenizer's last."""
        rows = self.decoder.config.vocabulary
        return min(rows, self.tokenizer.size) if self.tokenizer else rows

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, device: torch.device, dtype: str, kernels: Kernels
    ) -> Self:
        stored = checkpoint.read_json("config.json", required=True)
        config, names = parse_config(stored)
        tokenizer = Tokenizer(checkpoint)
        generation_config = checkpoint.read_json("generation_config.json")
        source = stored_tensors(
            checkpoint.weight_files(), names, device, _choose_dtype(dtype, stored, device)
        )
        decoder = Decoder(config, assemble(config, names, source, kernels), kernels)
        end_tokens = _token_set(
            stored.get("eos_token_id"), generation_config.get("eos_token_id"), tokenizer.end_token
        )
        return cls(checkpoint.name, decoder, tokenizer, end_tokens, generation_config)

    @classmethod
    def random(
        cls, name: str, stored: dict[str, Any], device: torch.device, dtype: str, kernels: Kernels
    ) -> Self:
        """The model that a config.json describes, with seeded random weights."""
        config, names = parse_config(stored)
        source = random_tensors(device, _choose_dtype(dtype, stored, device))
        decoder = Decoder(config, assemble(config, names, source, kernels), kernels)
        return cls(name, decoder, None, frozenset(), {})


def _choose_dtype(asked: str, config: dict[str, Any], device: torch.device) -> torch.dtype:
    if asked != "auto":
        return getattr(torch, asked)
    if device.type == "cpu":
        return torch.float32
    saved = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if saved == "float16" else torch.bfloat16


def _token_set(*sources: int | list[int] | None) -> frozenset[int]:
    return frozenset().union(*([ids] if isinstance(ids, int) else ids or [] for ids in sources))
