"""Everything that is loaded from a checkpoint, as one object."""

from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Self

import torch

from ..kernels.backend import Kernels
from .checkpoint import Checkpoint
from .config import DecoderConfig
from .decoder import Decoder
from .families import FAMILIES, parse_config, text_config
from .lora.adapter import Adapters
from .lora.applying import lora_for
from .names import Names
from .ranks import ALONE, Ranks
from .tokenizer import Tokenizer
from .weights.choice import running_format, with_modelopt_file
from .weights.format import WeightFormat
from .weights.loader import Loader
from .weights.tensors import RandomTensors, StoredTensors, Tensors


@dataclass(frozen=True)
class Outline:
    """All of a model but its weights. That is enough to check and tokenise a job."""

    name: str
    checkpoint: Checkpoint | None  # a shape has none, and gets seeded random weights
    config: DecoderConfig
    names: Names
    stored_format: WeightFormat
    device: torch.device
    dtype: torch.dtype
    tokenizer: Tokenizer | None
    end_tokens: frozenset[int]
    generation_config: dict[str, Any]
    # Ids that may be sampled: embeddings are often padded past the tokenizer's last.
    vocabulary: int
    adapters: Adapters = field(default=Adapters(), kw_only=True)

    @staticmethod
    def read(checkpoint: Checkpoint, device: torch.device, dtype: str) -> "Outline":
        stored = text_config(checkpoint.read_json("config.json", required=True))
        stored = with_modelopt_file(stored, checkpoint)
        outline = Outline.of_shape(checkpoint.name, stored, device, dtype)
        tokenizer = Tokenizer(checkpoint)
        generation_config = checkpoint.read_json("generation_config.json")
        ends = _token_set(
            stored.get("eos_token_id"),
            generation_config.get("eos_token_id"),
            tokenizer.end_token,
            *map(tokenizer.added_ids.get, FAMILIES[stored["model_type"]].end_tokens),
        )
        return replace(
            outline,
            checkpoint=checkpoint,
            tokenizer=tokenizer,
            end_tokens=ends,
            generation_config=generation_config,
            vocabulary=min(outline.vocabulary, tokenizer.size),
        )

    @staticmethod
    def of_shape(name: str, stored: dict[str, Any], device: torch.device, dtype: str) -> "Outline":
        """`stored` stands for a config.json."""
        stored = text_config(stored)
        config, names, weights = parse_config(stored)
        placed = device, _choose_dtype(dtype, stored, device)
        return Outline(
            name, None, config, names, weights, *placed, None, frozenset(), {}, config.vocabulary
        )


@dataclass(frozen=True)
class Model(Outline):
    decoder: Decoder
    whole: Outline  # with the heads of all ranks

    @classmethod
    def load(
        cls,
        outline: Outline,
        kernels: Kernels,
        quantization: str | None = None,
        ranks: Ranks = ALONE,
    ) -> Self:
        """Of several ranks, this one's share. Its config then counts only its own heads."""
        config, names, device = outline.config, outline.names, outline.device
        if outline.checkpoint:
            tensors = StoredTensors(outline.checkpoint.weight_files(), names, device)
            spare = _pass_over_borrowed(tensors, config, names)
        else:
            tensors, spare = RandomTensors(device), []
        weights = running_format(outline.stored_format, quantization)
        lora = lora_for(outline.adapters, config, names, weights, device)
        load = Loader(config, names, tensors, weights, kernels, outline.dtype, ranks, lora)
        decoder = Decoder(load)
        decoder.destinations.unused += spare  # so an update may have them too
        return cls(**vars(replace(outline, config=decoder.config)), decoder=decoder, whole=outline)

    def refill(
        self,
        tensors: Tensors,
        names: Container[str],
        writing: Callable[[object], AbstractContextManager[None]],
    ) -> None:
        """Load the tensors of these names again, in place. They must have been checked.

        writing: is entered for each tensor or product while it is written
        """
        decoder = self.decoder
        how = decoder.format, decoder.kernels, self.dtype, decoder.ranks, decoder.lora
        load = Loader(self.whole.config, self.names, tensors, *how)
        given = (each for each in decoder.destinations.each if each.entries[0].name in names)
        for _, run in groupby(given, lambda each: id(each.target)):
            fused = list(run)
            with writing(fused[0].target):
                for destination in fused:
                    destination.refill(load)


def _pass_over_borrowed(tensors: StoredTensors, config: DecoderConfig, names: Names) -> list[str]:
    """Layers that borrow their caches are published with the weights to make their own."""
    layers = (at for at, mixer in enumerate(config.mixers) if mixer.cache.lender is not None)
    modules = (*names.qkv[1:], *names.head_norms[1:])
    if not (idle := [f"{names.layer}.{at}.{module}." for at in layers for module in modules]):
        return []
    spare = [name for name in tensors.unused(len(config.layers)) if any(x in name for x in idle)]
    for name in spare:
        tensors.claim(name, tensors.shape_of(name))
    return spare


def _choose_dtype(asked: str, config: dict[str, Any], device: torch.device) -> torch.dtype:
    if asked != "auto":
        return getattr(torch, asked)
    if device.type == "cpu":
        return torch.float32
    saved = config.get("dtype") or config.get("torch_dtype")
    return torch.float16 if saved == "float16" else torch.bfloat16


def _token_set(*sources: int | list[int] | None) -> frozenset[int]:
    return frozenset().union(*([ids] if isinstance(ids, int) else ids or [] for ids in sources))
