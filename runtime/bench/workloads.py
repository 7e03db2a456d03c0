"""What a benchmark runs: a model or a shape, and its requests."""

import random
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from ...models.model import Outline
from ...presets import shipped
from ..config.settings import Count, Placement, Positive, Settings
from ..config.yaml_files import read_yaml
from ..engine.loading import read_outline
from ..errors import SetupError
from ..requests.rows import Request

# Fixed, or drawn evenly between two. As a tuple, the pair would crash msgspec 0.23.
Length = Positive | Annotated[list[Positive], Meta(min_length=2, max_length=2)]
# The batch that a short warm-up drains: as many rows as a GPU runs at once, and their own tokens.
DRAINED_ROWS, DRAINED_INPUT_LEN = 512, 16


class Workload(Settings, frozen=True):
    model: str | None = None
    shape: str | None = None  # random weights; used if there is no model
    num_prompts: Positive = 32
    num_prefixes: Positive = 1  # each starts an equal run of the prompts
    prefix_len: Count = 0
    shuffled: bool = False  # else the prompts of a prefix follow each other
    input_len: Length = 512  # after the prefix
    output_len: Length = 128
    apart: bool = False  # prefill every row, then time `output_len` decode steps
    sampling: dict[str, Any] = {}
    kv_cache_tokens: Positive | None = None  # holds the cache to this, whatever would fit
    warm_up_prompts: Positive | None = None  # in a whole job's warm-up run; None: all
    warm_up_len: Positive | None = None  # of outputs in the warm-up run; None: as long as they are
    repeats: Positive = 3

    def lengths(self) -> list[tuple[int, int]]:
        """Each request's prompt and output tokens, before any shuffling."""
        draws = random.Random(0)

        def draw(length: Length) -> int:
            return length if isinstance(length, int) else draws.randint(*sorted(length))

        return [
            (self.prefix_len + draw(self.input_len), draw(self.output_len))
            for _ in range(self.num_prompts)
        ]

    def requests(self, vocabulary: int, seed: int = 0) -> list[Request]:
        """Of random tokens. The seed changes those, and no length or order."""
        draws = np.random.default_rng([seed, 1])
        prefixes = draws.integers(vocabulary, size=(self.num_prefixes, self.prefix_len)).tolist()
        own = [(prompt - self.prefix_len, output) for prompt, output in self.lengths()]
        requests = random_requests(own, vocabulary, seed)
        for place, request in enumerate(requests):
            prefix = prefixes[place * self.num_prefixes // self.num_prompts]
            request.prompt_token_ids = prefix + request.prompt_token_ids
        return random.Random(0).sample(requests, len(requests)) if self.shuffled else requests

    def warm_ups(self, vocabulary: int, seed: int = 1) -> list[list[Request]]:
        """Batches to run before the whole job, so that it compiles and captures little.

        A part of the rows does not fill a batch. So short rows follow, which start with the first
        prefix, fill the batch, and drain it through every size of graph.
        """
        rows = replace(self, shuffled=False).requests(vocabulary, seed)
        part = cut_short(rows[: self.warm_up_prompts], self.warm_up_len)
        if len(part) == len(rows):
            return [part]
        prefix = (rows[0].prompt_token_ids or [])[: self.prefix_len]
        drained = []
        for place, row in enumerate(rows[:DRAINED_ROWS]):
            own = (row.prompt_token_ids or [])[self.prefix_len :][:DRAINED_INPUT_LEN]
            most = min(2 + place // 8, row.max_tokens or 1)  # no two sizes of graph are closer
            drained.append(replace(row, prompt_token_ids=prefix + own, max_tokens=most))
        return [part, drained]


def read_workload(name: str) -> Workload:
    return read_yaml(name, shipped("workloads"), "workload", Workload)


def random_requests(
    lengths: list[tuple[int, int]], vocabulary: int, seed: int = 0
) -> list[Request]:
    """Prompts of random tokens, which share no prefix."""
    draws = np.random.default_rng(seed)
    return [
        Request(
            prompt_token_ids=draws.integers(vocabulary, size=prompt).tolist(),
            max_tokens=output,
            ignore_eos=True,
        )
        for prompt, output in lengths
    ]


def cut_short(requests: list[Request], most_tokens: int | None) -> list[Request]:
    if not most_tokens:
        return requests
    return [
        replace(row, max_tokens=min(most_tokens, row.max_tokens or most_tokens), min_tokens=0)
        for row in requests
    ]


def read_shape(name: str, context: int = 0) -> dict[str, Any]:
    """In the terms of config.json, with the context limit raised to `context` if need be."""
    config = read_yaml(name, shipped("shapes"), "shape", dict[str, Any])
    config["max_position_embeddings"] = max(config.get("max_position_embeddings", 0), context)
    return config


def read_subject(workload: Workload, placement: Placement, context: int) -> Outline:
    """The workload's model, or its shape with room for `context` tokens."""
    if workload.model:
        return read_outline(workload.model, placement)
    if not workload.shape:
        raise SetupError("a workload needs a model or a shape")
    return read_outline(workload.shape, placement, read_shape(workload.shape, context))
