"""Replicas behind the face of one engine: requests in, results out as they finish."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ....models.model import Outline
from ...engine.stats import Stats, merge_stats
from ...errors import SetupError, log
from ...requests.rows import Request, Result, output_tokens
from .cluster import Cluster
from .dispatcher import Assignment, Dispatcher
from .messages import ReplicaConfig, Report
from .replica import Replica

# With no row finished between them. Finding the one row of thousands that kills takes about 7.
MOST_DEATHS = 16


@dataclass
class ReplicaHandle:
    """One life of a replica."""

    actor: Any
    assignment: Assignment = field(default_factory=Assignment)
    stats: Stats | None = None
    delivered_tokens: int = 0


class ReplicaPool:
    def __init__(
        self, cluster: Cluster, outline: Outline, config: ReplicaConfig, replica: type = Replica
    ) -> None:
        """Returns when all the replicas have loaded. Leaving the cluster ends them."""
        began, placement = time.perf_counter(), config.options.placement
        gpus = placement.tensor_parallel_size if placement.device == "cuda" else 0
        cluster.check_room(gpus)
        self.model, self._ray, self._orders = outline, cluster.ray, config
        self._actors = self._ray.remote(num_cpus=1, num_gpus=gpus)(replica)
        self._replicas, self._deaths, self._deaths_in_a_row = cluster.replicas, 0, 0
        self._handles: list[ReplicaHandle] = []
        self._calls: dict[Any, ReplicaHandle] = {}  # each living replica has one under way
        self._totals = Stats(model="", mode="", settings={}, device="", backend="")  # of results
        for _ in range(cluster.replicas):
            self._start_replica()
        loading, warnings = list(self._calls), {}
        while loading:
            [call], loading = self._ray.wait(loading)
            if isinstance(report := self._answer(call), str):
                raise SetupError(f"a replica could not start: {report}")
            self._calls[call].stats = report.stats
            warnings |= dict.fromkeys(report.warnings)
        for warning in warnings:
            log.warning("%s", warning)
        self._load_s, self._elapsed_s = time.perf_counter() - began, 0.0

    def generate(self, requests: Iterable[Request]) -> Iterator[Result]:
        began, dispatcher = time.perf_counter(), Dispatcher(requests)
        while any(handle.assignment.rows for handle in self._calls.values()) or dispatcher.has_rows:
            [call], _ = self._ray.wait(list(self._calls))
            handle = self._calls.pop(call)
            if isinstance(report := self._answer(call), str):
                results = self._replace(handle, dispatcher, report)
            else:
                results = self._exchange(handle, dispatcher, report)
            self._elapsed_s = time.perf_counter() - began
            for result in results:
                self._totals.count(result)
                yield result

    @property
    def stats(self) -> Stats:
        stats = merge_stats([handle.stats for handle in self._handles if handle.stats])
        stats.model, stats.load_s, stats.elapsed_s = self.model.name, self._load_s, self._elapsed_s
        stats.settings = stats.settings | {"data_parallel_size": self._replicas}
        stats.output_tokens_per_s = stats.output_tokens / (self._elapsed_s or 1)
        stats.replica_deaths = self._deaths
        # A replica may have finished rows that it never delivered.
        for name in ("rows", "failed_rows", "truncated_rows", "prompt_tokens"):
            setattr(stats, name, getattr(self._totals, name))
        return stats

    def _start_replica(self) -> None:
        self._handles.append(handle := ReplicaHandle(self._actors.remote()))
        self._calls[handle.actor.start.remote(self._orders)] = handle

    def _answer(self, call: Any) -> Report | str:
        """The report, or why there is none."""
        errors = self._ray.exceptions
        try:
            return self._ray.get(call)
        except errors.RayTaskError as error:
            return str(error.cause) if isinstance(error.cause, SetupError) else repr(error.cause)
        except errors.OutOfMemoryError:
            return "its machine ran out of memory"
        except errors.RayError:
            return "its process ended"

    def _exchange(
        self, handle: ReplicaHandle, dispatcher: Dispatcher, report: Report
    ) -> list[Result]:
        handle.stats = report.stats
        for result in report.results:
            dispatcher.settle(handle.assignment, result)
            handle.delivered_tokens += output_tokens(result)
            self._deaths_in_a_row = 0
        self._calls[
            handle.actor.exchange.remote(dispatcher.dispatch(handle.assignment, report.room))
        ] = handle
        return report.results

    def _replace(self, handle: ReplicaHandle, dispatcher: Dispatcher, cause: str) -> list[Result]:
        self._ray.kill(handle.actor)
        self._deaths, self._deaths_in_a_row = self._deaths + 1, self._deaths_in_a_row + 1
        if self._deaths_in_a_row == MOST_DEATHS:
            raise SetupError(f"{MOST_DEATHS} replicas died with no row finished; the last: {cause}")
        log.warning(
            "a replica died with %d rows, and is replaced: %s", len(handle.assignment.rows), cause
        )
        if handle.stats:
            handle.stats.output_tokens = handle.delivered_tokens
        self._start_replica()
        return dispatcher.take_back(handle.assignment, cause)
