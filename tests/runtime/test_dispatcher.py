"""Handing rows to replicas that may die, and an engine that is fed while it runs."""

import random

from hypothesis import given
from hypothesis import strategies as st

from sparsegen.runtime.parallel.replicas.dispatcher import Assignment, Dispatcher
from sparsegen.runtime.requests.intake import NO_ROW_YET
from sparsegen.runtime.requests.ordering import PlannedRequest
from sparsegen.runtime.requests.rows import result_of
from sparsegen.runtime.scheduler.sequence import Outlook
from support.engines import load, token_ids
from support.scaling import numbered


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
        assert len(dispatcher.dispatch(assignment, room)) <= room or assignment.is_isolated
        running = [row for row in assignment.rows.values() if draws.random() < 0.3]
        is_accident = accidents > 0 and not assignment.is_isolated and draws.random() < 0.1
        if is_accident or any(row.line in killers for row in running):
            accidents, deaths = accidents - is_accident, deaths + 1
            results += dispatcher.requeue(assignment, "it fell")
            assignments[index] = Assignment()
            continue
        for row in running:
            results.append(result_of(row))
            dispatcher.finish(assignment, results[-1])
    assert sorted(result.line for result in results) == list(range(1, rows + 1))
    assert {result.line for result in results if result.error} == killers & set(range(rows + 1))
    assert deaths <= 2 + 6 * len(killers)


def test_a_replica_gets_whole_groups_up_to_a_cap():
    groups = [0, 0, 0, 3, 4, 4, 4, 4, 4, 4, 10]
    rows = (PlannedRequest(line=n, outlook=Outlook(group=x)) for n, x in enumerate(groups, 1))
    dispatcher = Dispatcher(rows, together=4)
    dealt = [dispatcher.dispatch(Assignment(), room) for room in (0, 1, 2, 1, 9)]
    expected = [[], [0, 0, 0], [3, 4, 4, 4, 4], [4, 4], [10]]
    assert [[row.outlook.group for row in rows] for rows in dealt] == expected


def test_rows_that_come_late_join_a_running_batch(tiny):
    first, second = numbered(2, max_tokens=30)
    engine = load(tiny("llama"), preset="dense")

    def feed():
        yield first
        while engine.stats.output_tokens < 10:
            yield NO_ROW_YET
        yield second

    job, results = engine.start_loop(feed()), []
    while len(results) < 2:
        results += job.run()
    assert engine.stats.steps < 45
    assert [result.token_ids for result in results] == token_ids(engine, [first, second])
