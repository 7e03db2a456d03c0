"""A replica without Ray: what it loads, and when it takes itself for stuck.

The watchdog's clock counts its own readings here, so no test depends on the machine's speed.
"""

import subprocess
import sys
import threading

import pytest

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.runtime import SetupError
from sparsegen.runtime.engine import loading
from sparsegen.runtime.errors import log
from sparsegen.runtime.parallel import watchdog
from sparsegen.runtime.parallel.ranks import process
from sparsegen.runtime.parallel.replicas.replica import Replica
from sparsegen.runtime.parallel.watchdog import HangError, Timeouts
from sparsegen.runtime.requests.intake import Intake
from sparsegen.runtime.worker.runner import Runner
from support.scaling import jump_the_clock, numbered, replica_config, wait_for

POLL_S, PATIENT_CHECKS = 2**-10, 20
TIMEOUTS = Timeouts(stall=PATIENT_CHECKS * POLL_S, poll=POLL_S)


class Gate:
    """Holds up the first call of a function, in native code, for as long as a test likes."""

    def __init__(self, function):
        self._function, self._is_open = function, False
        self._reached, self._onward = threading.Semaphore(0), threading.Lock()
        self._onward.acquire()

    def __call__(self, *arguments, **keywords):
        while not self._is_open:  # two lines to wait at
            self._wait()
            self._wait()
        return self._function(*arguments, **keywords)

    def _wait(self):
        if not self._is_open:
            self._reached.release()
            self._onward.acquire()

    def reach(self):
        self._reached.acquire()

    def creep(self):
        self._onward.release()
        self.reach()

    def open(self):
        if not self._is_open:
            self._is_open = True
            self._onward.release()


@pytest.fixture
def gate(monkeypatch):
    gates = []

    def put_before(owner, name):
        gates.append(new := Gate(getattr(owner, name)))
        monkeypatch.setattr(owner, name, lambda *given, **named: new(*given, **named))
        return new

    yield put_before
    for each in gates:
        each.open()


@pytest.fixture
def config(tiny):
    return replica_config(tiny("llama"))[1]._replace(timeouts=TIMEOUTS, exchange_s=0, threads=None)


@pytest.fixture
def replica(monkeypatch):
    """It ends with the test, and gives the log back."""
    jump_the_clock(monkeypatch, POLL_S)
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr("psutil.Process.children", lambda self: [])  # other tests' processes
    yield (replica := Replica())
    replica._inbox = 1  # its next look for rows fails


def loaded(replica, config):
    replica.start(config)
    replica._loaded.wait()


def keep_asking(replica, times=3 * PATIENT_CHECKS):
    return [replica.exchange([]) for _ in range(times)]


@pytest.mark.parametrize(
    ("owner", "name", "place"),
    [(Runner, "collect", "at test_replica.py:.* in _wait"), (Intake, "start", "s$")],
)
def test_an_engine_that_is_stuck_says_so(replica, config, gate, owner, name, place):
    loaded(replica, config)
    keep_asking(replica)  # being idle is no hang
    stuck = gate(owner, name)
    replica.exchange([*numbered(1)])
    stuck.reach()
    with pytest.raises(HangError, match=f"made no progress for .*{place}"):
        keep_asking(replica, 10_000)


def test_a_slow_step_is_no_hang(replica, config, gate):
    loaded(replica, config)
    slow = gate(Runner, "launch")
    replica.exchange([*numbered(1, max_tokens=2)])
    slow.reach()
    for _ in range(7):
        keep_asking(replica, PATIENT_CHECKS // 2)
        slow.creep()
    slow.open()
    wait_for(lambda: replica._outbox)
    assert [result.error for result in replica.exchange([]).results] == [None]


def test_a_slow_load_is_no_hang_but_a_stuck_one_is(replica, config, gate):
    slow = gate(loading, "load_weights")
    replica.start(config)
    slow.reach()
    for _ in range(7):
        assert not any(reply.stats for reply in keep_asking(replica, PATIENT_CHECKS // 2))
        slow.creep()
    with pytest.raises(HangError):
        keep_asking(replica, 10_000)


def test_a_replica_fetches_the_drivers_commit_for_as_long_as_it_takes(
    replica, tiny, gate, monkeypatch
):
    monkeypatch.setattr(Checkpoint, "commit", "c0ffee")
    _, config = replica_config(tiny("llama"), revision="main")
    download = gate(Checkpoint, "weight_files")
    replica.start(config._replace(timeouts=TIMEOUTS))
    download.reach()
    keep_asking(replica)
    download.open()
    replica._loaded.wait()
    assert replica._engine.model.checkpoint.revision == "c0ffee"


def test_a_replica_refuses_another_copy_of_the_model(replica, config):
    replica.start(config._replace(fingerprint="other"))
    replica._thread.join()
    with pytest.raises(SetupError, match="is not the driver's"):
        replica.exchange([])


@pytest.mark.parametrize(
    ("signal", "cause"),
    [("SIGSTOP", "rank 1 has been stopped"), ("SIGCONT", "group hung: it made no progress")],
)
def test_a_rank_that_hangs_is_the_replicas_hang(replica, tiny, monkeypatch, signal, cause):
    code = f"import signal; signal.raise_signal(signal.{signal}); signal.pause()"
    monkeypatch.setattr(process, "FOLLOWER", [sys.executable, "-c", code])
    limit = {"silence" if signal == "SIGSTOP" else "stall": TIMEOUTS.stall}
    monkeypatch.setattr(watchdog, "TIMEOUTS", Timeouts(poll=POLL_S, **limit))
    replica.start(replica_config(tiny("llama"), tensor_parallel_size=2)[1])
    replica._thread.join()
    with pytest.raises(HangError, match=cause):
        replica.exchange([])


def test_a_replica_answers_before_it_imports_torch():
    code = f"import sys, {Replica.__module__}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
