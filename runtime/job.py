"""One stream of requests through the engine: the loop that joins scheduler and runner."""

import time
from collections.abc import Callable, Iterable, Iterator

from .errors import RowError
from .execution.runner import Runner
from .jobs.generation import Generation, failed
from .jobs.rows import Request, Result
from .planning.scheduler import LOOK_AHEAD, Scheduler
from .planning.sequence import Sequence
from .stats import Stats

LOOK_AHEAD_TOKENS = 1 << 22


class Job:
    def __init__(
        self,
        requests: Iterable[Request],
        start: Callable[[Request, int], Generation],
        scheduler: Scheduler,
        runner: Runner,
        stats: Stats,
    ) -> None:
        self.scheduler = scheduler
        self._requests = enumerate(requests, 1)
        self._start = start
        self._runner = runner
        self._stats = stats
        self._generations: dict[Sequence, Generation] = {}

    @property
    def is_unfinished(self) -> bool:
        return bool(self._generations)

    def run(self) -> Iterator[Result]:
        """Yield results until no step can be planned. Step n + 1 is launched before n is read."""
        stats, scheduler = self._stats, self.scheduler
        began, replays = time.perf_counter() - stats.elapsed_s, self._runner.stream.replays
        in_flight = None
        while True:
            yield from map(self._counted, self._take_requests())
            preemptions = scheduler.tally.preemptions
            step = scheduler.next_step()
            launched = (step.samplers, self._runner.launch(step.plan)) if step.plan.spans else None
            stats.steps += launched is not None
            results = self._collect(*in_flight) if in_flight else []
            stats.elapsed_s = time.perf_counter() - began
            stats.graph_steps = self._runner.stream.replays - replays
            yield from map(self._counted, results)
            if not (launched or in_flight or scheduler.tally.preemptions > preemptions):
                return
            in_flight = launched

    def _take_requests(self) -> Iterator[Result]:
        """Top up the queue; yields the rows that need no step."""
        scheduler = self.scheduler
        while scheduler.waiting < LOOK_AHEAD and scheduler.waiting_tokens < LOOK_AHEAD_TOKENS:
            place, request = next(self._requests, (0, None))
            if request is None:
                scheduler.expects_more = False
                return
            line = request.line or place
            try:
                generation = self._start(request, line)
            except RowError as error:
                yield failed(request, line, error)
                continue
            sequence = generation.sequence
            if sequence.limit == sequence.prompt:
                yield generation.result()
                continue
            self._generations[sequence] = generation
            scheduler.add(sequence)

    def _collect(self, samplers: list[Sequence], collect: Callable[[], list[int]]) -> list[Result]:
        results = []
        for sequence, token in zip(samplers, collect(), strict=True):
            generation = self._generations.get(sequence)
            if generation is None:
                continue  # it stopped a step ago, after this step had been launched
            self._stats.output_tokens += 1
            if result := generation.take(token):
                self.scheduler.end(sequence)
                del self._generations[sequence]
                results.append(result)
        return results

    def _counted(self, result: Result) -> Result:
        self._stats.count(result)
        return result
