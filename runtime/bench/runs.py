"""Timed runs of an engine. Each starts with a cold cache."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from msgspec.structs import replace

from ..engine.core import Engine
from ..errors import SetupError
from ..parallel.ranks.group import together
from ..requests.rows import Request, Result
from ..scheduler.plan import Read, Span
from ..scheduler.policies import Policy
from ..scheduler.sequence import Sequence
from ..scheduler.tally import Tally


@dataclass(frozen=True)
class Run:
    rows: list[tuple[int, int]]  # prompt tokens and decode steps
    output_tokens: int
    seconds: float


class _SkippedPrefill(Policy):
    """A policy that takes whatever is in the cache for the prompt's keys and values."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self.block_size = policy.block_size

    def adapt(self, running: Iterable[Sequence], tally: Tally) -> None:
        self._policy.adapt(running, tally)
        self.period = self._policy.period

    def frontier(self, sequence: Sequence) -> int:
        return self._policy.frontier(sequence)

    def next_span(self, sequence: Sequence, request_slot: int, budget: int) -> Span:
        if sequence.known > sequence.prompt:
            return self._policy.next_span(sequence, request_slot, budget)
        return Span(request_slot, sequence.prompt - 1, 1, Read.FULL, 0, samples=True)


def _timed(results: Iterator[Result]) -> tuple[list[Result], float]:
    began = time.perf_counter()
    finished = list(results)
    seconds = time.perf_counter() - began
    for result in finished:
        if result.error:
            raise SetupError(f"row {result.line} cannot be timed: {result.error.message}")
    return finished, seconds


def run_whole(engine: Engine, requests: list[Request], most_tokens: int | None = None) -> Run:
    """The job as `gen run` does it, from the first request to the last result."""
    if most_tokens:
        requests = [
            replace(row, max_tokens=min(most_tokens, row.max_tokens or most_tokens), min_tokens=0)
            for row in requests
        ]
    engine.pool.clear()
    results, seconds = _timed(engine.generate(requests))
    rows = [
        (row.prompt_tokens, max(len(sample.token_ids) - 1, 0))
        for row in results
        for sample in row.samples or [row]
    ]
    return Run(rows, engine.stats.output_tokens, seconds)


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
    engine.pool.clear()
    held = (replace(row, max_tokens=steps + 2, ignore_eos=True, n=1) for row in requests)
    job = engine.start_job(held)
    scheduler = job.scheduler
    if random_cache:
        longest = max(len(row.prompt_token_ids or ()) for row in requests)
        if engine.budget and scheduler.first_chunk(longest) < longest:
            raise SetupError(
                "--random-cache skips prefill, so it cannot compress a prompt or hold one on the "
                "host; use --apart"
            )
        scheduler.policy = _SkippedPrefill(scheduler.policy)
        with together(engine.model.decoder.ranks, "fill_cache"):
            engine.runner.fill_cache()
    scheduler.hold_at = 1
    _, prefill_s = _timed(job.run())
    scheduler.hold_at = 1 + steps
    with around_decoding or nullcontext():
        _, decode_s = _timed(job.run())

    stats = engine.stats
    is_short = scheduler.tally.passes < len(requests) * (1 + steps)
    if scheduler.waiting or stats.preemptions or is_short:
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
    return prefill_s, Run(rows, stats.output_tokens, decode_s)
