"""One stream of requests through the engine: the loop that joins scheduler and runner."""

import time
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from ..errors import RowError
from ..requests.continuation import Continuation
from ..requests.generation import Generation
from ..requests.intake import Intake, NoRow
from ..requests.rows import Request, Result, failed
from ..requests.scoring import Scoring
from ..scheduler.cache_manager import RowRoom
from ..scheduler.scheduler import LOOK_AHEAD, Scheduler, Step
from ..scheduler.sequence import Sequence
from ..worker.attention.shared_prefix import SHARED_PREFIX
from ..worker.runner import PendingStep, Runner
from .stats import Stats

LOOK_AHEAD_TOKENS = 1 << 22
TOP_UP_TOKENS = (
    1 << 19
)  # between two steps, so that the device works while long prompts are taken in
LEAST_SHARED = 0.25  # of a row that the stats count as shared


class EngineLoop:
    def __init__(
        self,
        requests: Iterable[Request | Result | NoRow],
        intake: Intake,
        room: RowRoom,
        scheduler: Scheduler,
        runner: Runner,
        stats: Stats,
    ) -> None:
        """After NO_ROW_YET among the requests, `run` may be called again for more."""
        self.scheduler = scheduler
        self.rows_taken = 0
        self._rows = intake.stream(requests, room)
        self._intake = intake
        self._runner = runner
        self._stats = stats
        self._live: dict[Sequence, tuple[Generation, Continuation]] = {}
        self._scoring: dict[Sequence, Scoring] = {}
        self._last_finish = 0.0  # of a step

    @property
    def is_unfinished(self) -> bool:
        return bool(self._live or self._scoring)

    def run(self) -> Iterator[Result]:
        """Yield results until no step can be planned. Step n + 1 is launched before n is read."""
        stats, scheduler = self._stats, self.scheduler
        began = time.perf_counter() - stats.elapsed_s
        replays = self._runner.stream.replays - stats.graph_steps
        in_flight, self._last_finish = None, time.perf_counter()
        while True:
            yield from map(self._counted, self._take_requests())
            preemptions = scheduler.tally.preemptions
            step = scheduler.next_step()
            launched = (step, self._runner.launch(step.plan)) if step.plan.spans else None
            stats.steps += launched is not None
            stats.shared_prefix_steps += (
                launched is not None and SHARED_PREFIX in launched[1].variants
            )
            results = self._collect(*in_flight) if in_flight else []
            if launched and launched[1].awaits_masks:
                self._guide(*launched)
            stats.elapsed_s = time.perf_counter() - began
            stats.graph_steps = self._runner.stream.replays - replays
            yield from map(self._counted, results)
            if not (launched or in_flight or scheduler.tally.preemptions > preemptions):
                return
            in_flight = launched

    def _take_requests(self) -> Iterator[Result]:
        """Top up the queue; yields the rows that need no step."""
        scheduler = self.scheduler
        most_tokens = min(scheduler.waiting_tokens + TOP_UP_TOKENS, LOOK_AHEAD_TOKENS)
        while scheduler.waiting < LOOK_AHEAD and scheduler.waiting_tokens < most_tokens:
            try:
                row = next(self._rows)
            except StopIteration:
                scheduler.expects_more = False
                return
            if row is None:
                return
            self.rows_taken += 1
            if isinstance(row, Result):
                yield row
            elif isinstance(row, Scoring):
                for sequence in row.sequences:
                    self._scoring[sequence] = row
                    scheduler.add(sequence)
            elif not row.unfinished:
                yield row.result()
            else:
                for continuation in row.unfinished:
                    self._live[continuation.sequence] = row, continuation
                    scheduler.add(continuation.sequence)
                has_rules = row.unfinished[0].sequence.logit_rules is not None
                self._stats.dense_rows += has_rules and scheduler.policy.most_drafts > 0

    def _guide(self, step: Step, pending: PendingStep) -> None:
        live = ((span.slot, self._live.get(sequence)) for sequence, span in step.samplers)
        guides = {slot: row[1].guide for slot, row in live if row and row[1].guide}
        self._runner.guide(pending, list(guides), self._intake.guides.masks([*guides.values()]))

    def _collect(self, step: Step, pending: PendingStep) -> list[Result]:
        results, stats, sampled = [], self._stats, self._runner.collect(pending)
        tokens_before = stats.output_tokens
        stats.eviction_s += sampled.upkeep_s
        if step.sparse_pairs:
            self.scheduler.tally.count_sparse_prefill(step.sparse_pairs, *sampled.skipped_blocks)
        for sequence, report in zip(step.scorers, sampled.prompt_reports, strict=True):
            if (live := self._live.get(sequence)) and (scores := live[0].prompt_logprobs):
                scores.add(report)
            elif sequence in self._scoring and (result := self._score(sequence, report)):
                results.append(result)
        for sequence, row in self.scheduler.receive(step, sampled.tokens):
            if sequence not in self._live:
                continue  # it stopped at an earlier token, after this step had been launched
            generation, continuation = self._live[sequence]
            try:
                if generation.generates:
                    stats.output_tokens += 1
                    if continuation.logprobs:
                        continuation.logprobs.add(sampled.reports[row])
                    if not continuation.take(sampled.tokens[row]):
                        continue
                if result := generation.finish(continuation):
                    results.append(result)
                    self._count_reading([each.sequence for each in generation.continuations])
                self._end([continuation])
            except RowError as error:
                results.append(failed(generation.request, error))
                self._end(generation.unfinished)
        if not step.prefills:
            stats.decode_s += sampled.finished_at - self._last_finish
            stats.decode_tokens += stats.output_tokens - tokens_before
        self._last_finish = sampled.finished_at
        return results

    def _score(self, sequence: Sequence, report: NDArray[np.float32]) -> Result | None:
        """Returns the row's result, if the report was the last that it needed."""
        scoring, result = self._scoring[sequence], None
        try:
            ended = [sequence] if scoring.take(sequence, report) else []
        except RowError as error:
            ended, result = scoring.unfinished, failed(scoring.request, error)
        for each in ended:
            self.scheduler.end(each)
            del self._scoring[each]
        if scoring.is_finished:
            self._count_reading(scoring.sequences)
            return scoring.result()
        return result

    def _count_reading(self, sequences: list[Sequence]) -> None:
        stats = self._stats
        if any(sequence.reads_sparsely for sequence in sequences):
            stats.rows_read_sparse += 1
        elif sequences[0].outlook.shared >= LEAST_SHARED and self.scheduler.cache.prefix_caching:
            stats.rows_read_shared += 1
        else:
            stats.rows_read_dense += 1

    def _end(self, continuations: list[Continuation]) -> None:
        for continuation in continuations:
            self.scheduler.end(continuation.sequence)
            del self._live[continuation.sequence]

    def _counted(self, result: Result) -> Result:
        self._stats.count(result)
        return result
