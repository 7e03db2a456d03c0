"""Replicas behind the face of one engine: requests in, results out as they finish."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ...models.model import Outline
from ..errors import SetupError, log
from ..jobs.rows import Request, Result, output_tokens
from ..stats import Stats, merge_stats
from .cluster import Cluster
from .dealer import Dealer, Hand
from .messages import Orders, Report
from .replica import Replica

# With no row finished between them. Finding the one row of thousands that kills takes about 7.
MOST_DEATHS = 16


@dataclass
class Post:
    """One life of a replica."""

    actor: Any
    hand: Hand = field(default_factory=Hand)
    stats: Stats | None = None
    delivered_tokens: int = 0


class Fleet:
    def __init__(
        self, cluster: Cluster, outline: Outline, orders: Orders, replica: type = Replica
    ) -> None:
        """Returns when all the replicas have loaded. Leaving the cluster ends them."""
        began, placement = time.perf_counter(), orders.options.placement
        gpus = placement.tensor_parallel_size if placement.device == "cuda" else 0
        cluster.check_room(gpus)
        self.model, self._ray, self._orders = outline, cluster.ray, orders
        self._actors = self._ray.remote(num_cpus=1, num_gpus=gpus)(replica)
        self._replicas, self._deaths, self._deaths_in_a_row = cluster.replicas, 0, 0
        self._posts: list[Post] = []
        self._calls: dict[Any, Post] = {}  # each living replica has one under way
        self._totals = Stats(model="", mode="", settings={}, device="", backend="")  # of results
        for _ in range(cluster.replicas):
            self._hire()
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
        began, dealer = time.perf_counter(), Dealer(requests)
        while any(post.hand.rows for post in self._calls.values()) or dealer.has_rows:
            [call], _ = self._ray.wait(list(self._calls))
            post = self._calls.pop(call)
            if isinstance(report := self._answer(call), str):
                results = self._replace(post, dealer, report)
            else:
                results = self._exchange(post, dealer, report)
            self._elapsed_s = time.perf_counter() - began
            for result in results:
                self._totals.count(result)
                yield result

    @property
    def stats(self) -> Stats:
        stats = merge_stats([post.stats for post in self._posts if post.stats])
        stats.model, stats.load_s, stats.elapsed_s = self.model.name, self._load_s, self._elapsed_s
        stats.settings = stats.settings | {"data_parallel_size": self._replicas}
        stats.output_tokens_per_s = stats.output_tokens / (self._elapsed_s or 1)
        stats.replica_deaths = self._deaths
        # A replica may have finished rows that it never delivered.
        for name in ("rows", "failed_rows", "truncated_rows", "prompt_tokens"):
            setattr(stats, name, getattr(self._totals, name))
        return stats

    def _hire(self) -> None:
        self._posts.append(post := Post(self._actors.remote()))
        self._calls[post.actor.start.remote(self._orders)] = post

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

    def _exchange(self, post: Post, dealer: Dealer, report: Report) -> list[Result]:
        post.stats = report.stats
        for result in report.results:
            dealer.settle(post.hand, result)
            post.delivered_tokens += output_tokens(result)
            self._deaths_in_a_row = 0
        self._calls[post.actor.exchange.remote(dealer.deal(post.hand, report.room))] = post
        return report.results

    def _replace(self, post: Post, dealer: Dealer, cause: str) -> list[Result]:
        self._ray.kill(post.actor)
        self._deaths, self._deaths_in_a_row = self._deaths + 1, self._deaths_in_a_row + 1
        if self._deaths_in_a_row == MOST_DEATHS:
            raise SetupError(f"{MOST_DEATHS} replicas died with no row finished; the last: {cause}")
        log.warning("a replica died with %d rows, and is replaced: %s", len(post.hand.rows), cause)
        if post.stats:
            post.stats.output_tokens = post.delivered_tokens
        self._hire()
        return dealer.take_back(post.hand, cause)
