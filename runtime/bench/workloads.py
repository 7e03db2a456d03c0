"""What a benchmark runs: a model or a shape, and its requests."""

import random
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from ...models.model import Outline
from ...presets import shipped
from ..config.settings import Placement, Positive, Settings
from ..config.yaml_files import read_yaml
from ..engine.loading import read_outline
from ..errors import SetupError
from ..requests.rows import Request

# Fixed, or drawn evenly between two. As a tuple, the pair would crash msgspec 0.23.
Length = Positive | Annotated[list[Positive], Meta(min_length=2, max_length=2)]


class Workload(Settings, frozen=True):
    model: str | None = None
    shape: str | None = None  # random weights; used if there is no model
    num_prompts: Positive = 32
    input_len: Length = 512
    output_len: Length = 128
    apart: bool = False  # prefill every row, then time `output_len` decode steps
    sampling: dict[str, Any] = {}
    kv_cache_tokens: Positive | None = None  # holds the cache to this, whatever would fit
    warm_up_len: Positive | None = None  # of outputs in the warm-up run; None: as long as they are
    repeats: Positive = 3

    def lengths(self) -> list[tuple[int, int]]:
        """Each request's input and output tokens."""
        draws = random.Random(0)

        def draw(length: Length) -> int:
            return length if isinstance(length, int) else draws.randint(*sorted(length))

        return [(draw(self.input_len), draw(self.output_len)) for _ in range(self.num_prompts)]


def read_workload(name: str) -> Workload:
    return read_yaml(name, shipped("workloads"), "workload", Workload)


def random_requests(lengths: list[tuple[int, int]], vocabulary: int) -> list[Request]:
    """Prompts of random tokens, which share no prefix."""
    draws = np.random.default_rng(0)
    return [
        Request(
            prompt_token_ids=draws.integers(vocabulary, size=prompt).tolist(),
            max_tokens=output,
            ignore_eos=True,
        )
        for prompt, output in lengths
    ]


def read_subject(workload: Workload, placement: Placement, context: int) -> Outline:
    """The workload's model, or its shape with the context limit raised to `context` if need be."""
    if workload.model:
        return read_outline(workload.model, placement)
    if not workload.shape:
        raise SetupError("a workload needs a model or a shape")
    config = read_yaml(workload.shape, shipped("shapes"), "shape", dict[str, Any])
    config["max_position_embeddings"] = max(config.get("max_position_embeddings", 0), context)
    return read_outline(workload.shape, placement, config)
