"""Replicas that act as one engine: requests in, results out as they finish."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ....models.model import Outline
from ...engine.stats import Stats, merge_stats
from ...errors import SetupError, log
from ...requests.rows import Request, Result, output_tokens
from ..watchdog import AwakeTimer, HangError
from .cluster import Cluster
from .dispatcher import MOST_TOGETHER, Assignment, Dispatcher
from .messages import ReplicaConfig, Reply
from .replica import Replica

# Allowed with no row finished between them, besides one for each replica, since all may fail at
# once. Finding the one row of thousands that kills takes about 7.
SPARE_DEATHS = 16


@dataclass
class ReplicaHandle:
    """The driver's side of one actor. A replacement gets a new one."""

    actor: Any
    silence: AwakeTimer  # since its last reply
    is_placed: bool  # else it may be waiting for the cluster's resources
    assignment: Assignment = field(default_factory=Assignment)
    stats: Stats | None = None  # None until it has loaded
    delivered_tokens: int = 0


class ReplicaPool:
    def __init__(
        self, cluster: Cluster, outline: Outline, config: ReplicaConfig, replica: type = Replica
    ) -> None:
        """Returns when all the replicas have loaded. Leaving the cluster ends them."""
        began, placement = time.perf_counter(), config.options.placement
        gpus = placement.tensor_parallel_size if placement.device == "cuda" else 0
        cluster.check_room(gpus)
        self.model, self._cluster, self._ray, self._config = outline, cluster, cluster.ray, config
        self._actor_class = self._ray.remote(num_cpus=1, num_gpus=gpus)(replica)
        self._deaths = self._deaths_in_a_row = 0
        self._handles: list[ReplicaHandle] = []  # of the dead too, for their stats
        self._calls: dict[Any, ReplicaHandle] = {}  # each living replica has one under way
        self._warnings = set[str]()
        self._totals = Stats(model="", mode="", settings={}, device="", backend="")  # of results
        for _ in range(cluster.replicas):
            self._start_replica()
        self._wait_until_loaded()
        self._load_s, self._elapsed_s = time.perf_counter() - began, 0.0

    def generate(self, requests: Iterable[Request]) -> Iterator[Result]:
        shares = self._config.options.capacity.prefix_caching
        # No group may be more than a replica's part of a small job.
        dispatcher = Dispatcher(requests, min(MOST_TOGETHER, self._config.rows) if shares else 1)
        began, replies = time.perf_counter(), self._replies()
        while any(handle.assignment.rows for handle in self._calls.values()) or dispatcher.has_rows:
            handle, reply = next(replies)
            if isinstance(reply, Reply):
                results = self._exchange(handle, reply, dispatcher)
            else:
                self._replace(handle, reply)
                results = dispatcher.requeue(handle.assignment, str(reply))
            self._elapsed_s = time.perf_counter() - began
            for result in results:
                self._totals.count(result)
                yield result

    @property
    def stats(self) -> Stats:
        stats = merge_stats([handle.stats for handle in self._handles if handle.stats])
        stats.model, stats.load_s, stats.elapsed_s = self.model.name, self._load_s, self._elapsed_s
        stats.settings = stats.settings | {"data_parallel_size": self._cluster.replicas}
        stats.output_tokens_per_s = stats.output_tokens / (self._elapsed_s or 1)
        stats.replica_deaths = self._deaths
        # A replica may have finished rows that it never delivered.
        for name in ("rows", "failed_rows", "truncated_rows", "prompt_tokens"):
            setattr(stats, name, getattr(self._totals, name))
        return stats

    def _start_replica(self) -> None:
        silence = AwakeTimer(self._config.timeouts.poll)
        handle = ReplicaHandle(self._actor_class.remote(), silence, self._cluster.is_private)
        self._handles.append(handle)
        self._calls[handle.actor.start.remote(self._config)] = handle

    def _wait_until_loaded(self) -> None:
        """A first load that fails would fail again, unlike one that hangs."""
        no_rows, replies = Dispatcher([]), self._replies()
        while not all(handle.stats for handle in self._calls.values()):
            handle, reply = next(replies)
            if isinstance(reply, Reply):
                self._exchange(handle, reply, no_rows)
            elif isinstance(reply, HangError):
                self._replace(handle, reply)
            else:
                raise SetupError(f"a replica could not start: {reply}")

    def _replies(self) -> Iterator[tuple[ReplicaHandle, Reply | SetupError]]:
        """Each replica's next reply, or why it will give none."""
        poll_s, next_poll = self._config.timeouts.poll, 0.0
        while True:
            for call in self._ray.wait(list(self._calls), timeout=poll_s)[0]:
                yield self._calls.pop(call), self._result_of(call)
            if time.monotonic() >= next_poll:
                next_poll, calls = time.monotonic() + poll_s, list(self._calls)
                _, unanswered = self._ray.wait(
                    calls, num_returns=len(calls), timeout=0, fetch_local=False
                )
                for call in unanswered:
                    if error := self._check_silence(self._calls[call]):
                        yield self._calls.pop(call), error

    def _result_of(self, call: Any) -> Reply | SetupError:
        errors = self._ray.exceptions
        try:
            return self._ray.get(call)
        except errors.RayTaskError as error:
            cause = error.cause
            return cause if isinstance(cause, SetupError) else SetupError(repr(cause))
        except errors.OutOfMemoryError:
            return SetupError("its machine ran out of memory")
        except errors.RayError:
            return SetupError("its process ended")

    def _check_silence(self, handle: ReplicaHandle) -> HangError | None:
        timeouts, seconds = self._config.timeouts, handle.silence.read()
        # Loading a library, or starting CUDA, can hold the GIL for long.
        limit = timeouts.silence if handle.stats else timeouts.stall
        if handle.is_placed and seconds >= limit:
            return HangError(f"it did not answer for {limit:g} s")
        if seconds >= timeouts.silence:
            what = "a loading replica to answer" if handle.is_placed else "Ray to place a replica"
            self._warn_once(f"still waiting for {what}, after {timeouts.silence:g} s")
        return None

    def _exchange(
        self, handle: ReplicaHandle, reply: Reply, dispatcher: Dispatcher
    ) -> list[Result]:
        handle.stats, handle.is_placed = reply.stats, True
        for warning in reply.warnings:
            self._warn_once(warning)
        for result in reply.results:
            dispatcher.finish(handle.assignment, result)
            handle.delivered_tokens += output_tokens(result)
            self._deaths_in_a_row = 0
        requests = dispatcher.dispatch(handle.assignment, reply.room) if handle.stats else []
        self._calls[handle.actor.exchange.remote(requests)] = handle
        handle.silence.reset()
        return reply.results

    def _replace(self, handle: ReplicaHandle, cause: SetupError) -> None:
        self._ray.kill(handle.actor)
        self._deaths, self._deaths_in_a_row = self._deaths + 1, self._deaths_in_a_row + 1
        if self._deaths_in_a_row >= (most := self._cluster.replicas + SPARE_DEATHS):
            raise SetupError(f"{most} replicas died with no row finished; the last: {cause}")
        fate = "hung" if isinstance(cause, HangError) else "died"
        when = f"with {len(handle.assignment.rows)} rows" if handle.stats else "while loading"
        log.warning("a replica %s %s, and is replaced: %s", fate, when, cause)
        if handle.stats:
            handle.stats.output_tokens = handle.delivered_tokens
        self._start_replica()

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s", warning)
