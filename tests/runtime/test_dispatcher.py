"""Handing rows to replicas that may die, and an engine that is fed while it runs."""

import os
import random
import time
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.loading import read_outline
from sparsegen.runtime.engine.stats import Stats
from sparsegen.runtime.parallel.replicas import pool
from sparsegen.runtime.parallel.replicas.cluster import Cluster
from sparsegen.runtime.parallel.replicas.dispatcher import Assignment, Dispatcher
from sparsegen.runtime.parallel.replicas.messages import ReplicaConfig, Report
from sparsegen.runtime.parallel.replicas.replica import Replica
from sparsegen.runtime.requests.rows import result_of
from support.engines import load, token_ids


def numbered(rows, **fields):
    return (Request(line=line, prompt="a", **fields) for line in range(1, rows + 1))


@given(
    rows=st.integers(0, 300),
    killers=st.sets(st.integers(1, 300), max_size=3),
    replicas=st.integers(1, 4),
    accidents=st.integers(0, 2),
    seed=st.integers(0, 99),
)
def test_every_row_ends_once_and_only_killers_fail(rows, killers, replicas, accidents, seed):
    draws, dispatcher = random.Random(seed), Dispatcher(numbered(rows))
    assignments, results, deaths = [Assignment() for _ in range(replicas)], [], 0
    while dispatcher.has_rows or any(assignment.rows for assignment in assignments):
        assignment = assignments[index := draws.randrange(replicas)]
        room = draws.randrange(40)
        assert len(dispatcher.dispatch(assignment, room)) <= room or assignment.is_apart
        running = [row for row in assignment.rows.values() if draws.random() < 0.3]
        is_accident = accidents > 0 and not assignment.is_apart and draws.random() < 0.1
        if is_accident or any(row.line in killers for row in running):
            accidents, deaths = accidents - is_accident, deaths + 1
            results += dispatcher.take_back(assignment, "it fell")
            assignments[index] = Assignment()
            continue
        for row in running:
            results.append(result_of(row))
            dispatcher.settle(assignment, results[-1])
    assert sorted(result.line for result in results) == list(range(1, rows + 1))
    assert {result.line for result in results if result.error} == killers & set(range(rows + 1))
    assert deaths <= 2 + 6 * len(killers)


def config_for(folder, **settings):
    options = Options.resolve("dense", {"device": "cpu", **settings})
    outline = read_outline(str(folder), options.placement)
    return outline, ReplicaConfig.of(
        outline, outline.checkpoint.fingerprint(), options, 0, Cluster(None, 1)
    )


def test_rows_that_come_late_join_a_running_batch(tiny):
    first, second = numbered(2, max_tokens=30)
    engine = load(tiny("llama"), preset="dense")

    def feed():
        yield first
        while engine.stats.output_tokens < 10:
            yield None
        yield second

    job, results = engine.start_job(feed()), []
    while len(results) < 2:
        results += job.run()
    assert engine.stats.steps < 45
    assert [result.token_ids for result in results] == token_ids(engine, [first, second])


def test_a_replica_refuses_another_copy_of_the_model(tiny):
    with pytest.raises(SetupError, match="is not the driver's"):
        Replica().start(config_for(tiny("llama"))[1]._replace(fingerprint="other"))


def test_a_row_that_kills_ray_actors_becomes_an_error(tiny, monkeypatch):
    class Fragile:
        def start(self, config):
            return self.exchange([])

        def exchange(self, requests):
            if any(row.line == 5 for row in requests):
                os._exit(1)
            time.sleep(0.01)
            stats = Stats(model="", mode="", settings={}, device="", backend="")
            return Report([result_of(row) for row in requests], 4, stats)

    with Cluster(None, 2) as cluster:
        replicas = pool.ReplicaPool(cluster, *config_for(tiny("llama")), Fragile)
        codes = Counter(row.error and row.error.code for row in replicas.generate(numbered(20)))
        assert codes == {None: 19, "replica_died": 1}
        stats = replicas.stats
        assert (stats.rows, stats.failed_rows, stats.replica_deaths) == (20, 1, 3)

        monkeypatch.setattr(pool, "MOST_DEATHS", 2)
        with pytest.raises(SetupError, match="died with no row finished"):
            list(replicas.generate([Request(line=5)]))
