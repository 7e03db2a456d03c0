"""Timed runs of an engine. Each starts with a cold cache."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from ..engine.core import Engine
from ..engine.instruments import Instruments
from ..errors import SetupError
from ..requests.rows import Request, Result


@dataclass(frozen=True)
class Run:
    rows: list[tuple[int, int]]  # prompt tokens and decode steps
    sources: list[int]  # each row's place among the requests; a sample is a row
    output_tokens: int
    seconds: float


def longest_prompt(requests: list[Request]) -> int:
    return max(len(row.prompt_token_ids or ()) for row in requests)


def _timed(results: Iterator[Result]) -> tuple[list[Result], float]:
    began = time.perf_counter()
    finished = list(results)
    seconds = time.perf_counter() - began
    for result in finished:
        if result.error:
            raise SetupError(f"row {result.line} cannot be timed: {result.error.message}")
    return finished, seconds


def warm_up(engine: Engine, batches: list[list[Request]]) -> int:
    """Returns its rectifications. With none, it may have left sparse kernels uncompiled."""
    rectifications = 0
    for batch in batches:
        _timed(engine.generate(batch))
        rectifications += engine.stats.rectifications
    return rectifications


def run_whole(engine: Engine, requests: list[Request]) -> Run:
    """The job as `gen run` does it, from the first request to the last result."""
    Instruments(engine).clear_cache()
    results, seconds = _timed(engine.generate(requests))
    rows, sources = [], []
    for place, result in enumerate(sorted(results, key=lambda result: result.line)):
        for sample in result.samples or [result]:
            rows.append((result.prompt_tokens, max(len(sample.token_ids) - 1, 0)))
            sources.append(place)
    return Run(rows, sources, engine.stats.output_tokens, seconds)


def run_apart(
    engine: Engine,
    requests: list[Request],
    steps: int,
    random_cache: bool,
    around_decoding: AbstractContextManager[object] | None = None,
) -> tuple[float, Run]:
    """Prefill every row, then decode them together. Returns prefill's seconds, and the decoding.

    The decoding includes the rectification that falls due with its last step. A draft and its
    check are steps too, so in lossless mode the rows stay together and gain fewer tokens.
    """
    instruments = Instruments(engine)
    if random_cache and not instruments.can_skip_prefill(longest_prompt(requests)):
        raise SetupError(
            "--random-cache skips prefill, so it cannot compress a prompt or hold one on the "
            "host; use --apart"
        )
    instruments.clear_cache()
    held = (replace(row, max_tokens=steps + 2, ignore_eos=True, n=1) for row in requests)
    lockstep = instruments.lockstep(held, skips_prefill=random_cache)
    _, prefill_s = _timed(lockstep.advance_to(1))
    with around_decoding or nullcontext():
        _, decode_s = _timed(lockstep.advance_to(1 + steps))

    stats = engine.stats
    if not lockstep.has_reached(len(requests) * (1 + steps)):
        limits = stats.settings
        raise SetupError(
            f"the rows cannot all take {steps} steps together: there is room for "
            f"{limits['max_num_seqs']:,} rows of at most {limits['max_model_len']:,} tokens, and "
            f"{limits['kv_cache_tokens']:,} tokens in all; lower --num-prompts or --input-len"
        )
    decoded = stats.output_tokens - len(requests)  # shared out evenly
    rows = [
        (len(row.prompt_token_ids or ()), (decoded + index) // len(requests))
        for index, row in enumerate(requests)
    ]
    return prefill_s, Run(rows, list(range(len(rows))), stats.output_tokens, decode_s)
