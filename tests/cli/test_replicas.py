"""Every test that needs Ray. All share one, but for the job that is killed along with its own."""

import os
import re
import signal
import time
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.engine.stats import Stats
from sparsegen.runtime.parallel.replicas import pool
from sparsegen.runtime.parallel.replicas.cluster import PRIVATE_ENV, Cluster
from sparsegen.runtime.parallel.replicas.messages import Reply
from sparsegen.runtime.parallel.watchdog import HangError, Timeouts
from sparsegen.runtime.requests.rows import result_of
from support.network import assert_only_loopback
from support.scaling import (
    Job,
    assert_all_end,
    descendants,
    jump_the_clock,
    numbered,
    replica_config,
    wait_for,
)


def raylet():
    [found] = [child for child in psutil.Process().children() if child.name() == "raylet"]
    return found


@pytest.fixture(scope="module")
def cluster():
    before = set(descendants(psutil.Process()))
    with Cluster(None, 2) as cluster:
        assert cluster.ray.is_initialized()
        family = set(descendants(psutil.Process())) - before
        yield cluster
        family |= set(descendants(raylet()))
    assert_all_end(family)


@pytest.fixture
def said(monkeypatch):
    warnings = []
    monkeypatch.setattr(pool.log, "warning", lambda text, *values: warnings.append(text % values))
    return warnings


@pytest.fixture
def start_pool(cluster, tiny):
    """A pool of stand-ins, each of which calls `meet` with every row, and with None as it loads."""
    pools = []

    def start(meet, **timeouts):
        class StandIn:
            def start(self, config):
                return Reply([], 0, None)

            def exchange(self, requests):
                for row in requests or ([] if vars(self) else [None]):
                    meet(row)
                self.stats = Stats(model="", mode="", settings={}, device="", backend="")
                time.sleep(0.01)
                return Reply([result_of(row) for row in requests], 4, self.stats, ("mind",))

        outline, config = replica_config(tiny("llama"))
        config = config._replace(timeouts=Timeouts(poll=0.02, **timeouts))
        pools.append(pool.ReplicaPool(cluster, outline, config, StandIn))
        return pools[-1]

    yield start
    for replicas in pools:
        for handle in replicas._handles:
            cluster.ray.kill(handle.actor)


def test_a_row_that_kills_replicas_becomes_an_error(start_pool, said, monkeypatch):
    def meet(row):
        if row and row.line == 5:
            os._exit(1)

    replicas = start_pool(meet)
    codes = Counter(row.error and row.error.code for row in replicas.generate(numbered(20)))
    assert codes == {None: 19, "replica_died": 1}
    stats = replicas.stats
    assert (stats.rows, stats.failed_rows, stats.replica_deaths) == (20, 1, 3)
    assert said[-1] == "a replica died with 1 rows, and is replaced: its process ended"
    assert said.count("mind") == 1

    monkeypatch.setattr(pool, "SPARE_DEATHS", 0)
    with pytest.raises(SetupError, match="2 replicas died with no row finished"):
        list(replicas.generate([Request(line=5)]))


def test_replicas_that_hang_while_loading_are_replaced(start_pool, said, tmp_path, monkeypatch):
    def meet(row):
        with suppress(FileExistsError):
            (tmp_path / "stopped").symlink_to(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)
        with suppress(FileExistsError):
            (tmp_path / "stuck").mkdir()
            raise HangError("it made no progress")

    monkeypatch.setattr(Cluster, "is_private", False)  # so that Ray may take its time
    replicas = start_pool(meet, stall=1)
    assert "a replica hung while loading, and is replaced: it did not answer for 1 s" in said
    assert "a replica hung while loading, and is replaced: it made no progress" in said
    assert [row.error for row in replicas.generate(numbered(9))] == [None] * 9
    wait_for(lambda: not psutil.pid_exists(int(os.readlink(tmp_path / "stopped"))))


def test_a_suspended_driver_and_a_slow_start_blame_no_replica(start_pool, said, monkeypatch):
    jump_the_clock(monkeypatch, 86_400)
    replicas = start_pool(lambda row: time.sleep(0.05))  # so that polls find it silent
    assert len(list(replicas.generate(numbered(8)))) == 8
    assert replicas.stats.replica_deaths == 0

    def hangs(seconds, **state):
        silence = SimpleNamespace(read=lambda: seconds)
        return replicas._check_silence(pool.ReplicaHandle(None, silence, **state)) is not None

    assert not hangs(86_400, is_placed=False)
    assert "waiting for Ray to place a replica" in said[-1]
    assert [hangs(seconds, is_placed=True) for seconds in (60, 300)] == [False, True]
    assert "waiting for a loading replica" in said[-1]
    assert [hangs(s, is_placed=True, stats=replicas.stats) for s in (59, 60)] == [False, True]


def test_a_stopped_replica_of_ranks_is_replaced_on_a_cluster(cluster, tiny, tmp_path, monkeypatch):
    job = Job(tmp_path, tiny("llama"), rows=36, longest=4)
    for name, value in PRIVATE_ENV.items():
        monkeypatch.setenv(name, value)
    address = cluster.ray.get_runtime_context().gcs_address
    flags = ["--data-parallel-size", 2, "--tensor-parallel-size", 2, "--ray-address", address]
    with job.started(*flags, timeouts=Timeouts(silence=2, poll=0.1)) as driver:
        driver.wait_until_suspended()
        victim, other = descendants(raylet(), "ray::Replica")
        victim.suspend()
        replicas = [victim, other, *victim.children(), *other.children()]
        assert_only_loopback([driver.process, raylet(), *descendants(raylet())])
        status, said = driver.finish()
    assert (status, "2 replicas, 2 ranks" in said, len(replicas)) == (1, True, 4)
    held = re.search(r"a replica hung with (\d+) rows, and is replaced: it did not answer", said)
    assert 0 < int(held[1]) < 30  # it did not hoard
    assert job.assert_same()["replica_deaths"] >= 1
    assert_all_end(replicas)


def test_a_private_ray_stays_on_this_machine_and_ends_with_a_killed_job(tiny, tmp_path):
    job = Job(tmp_path, tiny("llama"), rows=8, longest=2)
    with job.started("--data-parallel-size", 2) as driver:
        driver.wait_for(lambda: len(descendants(driver.process, "ray::Replica")) == 2)
        family, agents = descendants(driver.process), descendants(driver.process, "Agent")
        assert_only_loopback([driver.process, *family])
        # It would call on the clouds' metadata services.
        assert not descendants(driver.process, "dashboard.py")
    assert_all_end(set(family) - set(agents))
    for agent in agents:  # they take a minute, trying to report the death
        with suppress(psutil.NoSuchProcess):
            agent.kill()
