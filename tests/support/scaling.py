"""Jobs for replicas, ranks and shards, and ways to look at their processes."""

import json
import os
import random
import signal
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count
from types import SimpleNamespace

import psutil

from sparsegen.cli.app import app
from sparsegen.runtime import Request
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.loading import read_outline
from sparsegen.runtime.engine.stats import Stats
from sparsegen.runtime.parallel import watchdog
from sparsegen.runtime.parallel.replicas.cluster import Cluster
from sparsegen.runtime.parallel.replicas.messages import ReplicaConfig

from .command import gen, write_rows
from .crashes import CONTEXT
from .engines import THIN, prompts

SPARSE = [word for name, value in THIN.items() for word in (f"--{name.replace('_', '-')}", value)]
COUNTS = ("rows", "failed_rows", "truncated_rows", "prompt_tokens", "output_tokens")
GIVE_UP_S = 120  # only so that a failing test ends


class Job:
    """Sampled rows of every kind, with blank lines among them, and what one process writes."""

    def __init__(self, folder, model, rows, longest):
        draws = random.Random(0)
        lines = [
            {"prompt_token_ids": prompt, "max_tokens": draws.randint(2, longest)}
            for prompt in prompts(*(draws.randint(30, 60) for _ in range(rows)))
        ]
        call = {"custom_id": "c", "url": "/v1/completions", "method": "POST"}
        lines[1:1] = ["", {"prompt": "x", "n": 2, "max_tokens": 3, "big": 2**70}, "{broken", ""]
        lines.insert(7, call | {"body": {"prompt": "y", "max_tokens": 2}})
        self.source, self.output = write_rows(folder / "in.jsonl", *lines), folder / "in.out.jsonl"
        self.arguments = ["run", self.source, "-m", model, "--device", "cpu", *SPARSE]
        self.arguments += ["--temperature", 0.9, "--max-num-seqs", 3]

        assert self.run("-o", folder / "one.jsonl").exit_code == 1
        self.expected = (folder / "one.jsonl").read_bytes()
        self.expected_stats = json.loads((folder / "one.stats.json").read_text())

    def run(self, *more):
        return gen(*self.arguments, *more)

    @contextmanager
    def started(self, *more, timeouts=watchdog.TIMEOUTS):
        """In a process of its own, which suspends itself at its third result, as by Ctrl-Z."""
        log = self.source.with_name("log")
        arguments = [*self.arguments, *more], log, timeouts, dict(os.environ)
        child = CONTEXT.Process(target=_main, args=arguments)
        child.start()
        try:
            yield Driver(child, log)
        finally:
            child.kill()
            child.join()

    def assert_same(self):
        assert self.output.read_bytes() == self.expected
        stats = json.loads(self.output.with_suffix(".stats.json").read_text())
        assert [stats[name] for name in COUNTS] == [self.expected_stats[name] for name in COUNTS]
        return stats


class Driver:
    def __init__(self, child, log):
        self._child, self._log = child, log
        self.process = psutil.Process(child.pid)

    def wait_for(self, condition):
        wait_for(lambda: condition() or not self._child.is_alive())
        assert self._child.is_alive(), self._log.read_text()

    def wait_until_suspended(self):
        self.wait_for(lambda: is_stopped(self.process))

    def finish(self):
        """Resume it. Returns its exit status and standard error."""
        self.process.resume()
        self._child.join(GIVE_UP_S)
        said = self._log.read_text()
        assert (self._log.with_suffix(".out").read_text(), "Traceback" in said) == ("", False), said
        return self._child.exitcode, said


def _main(arguments, log, timeouts, environment):
    os.environ.update(environment)  # the fork server has that of the test that started it
    results, count_result = count(1), Stats.count

    def count_and_suspend(stats, result):
        if next(results) == 3:
            signal.raise_signal(signal.SIGSTOP)
        count_result(stats, result)

    watchdog.TIMEOUTS, Stats.count = timeouts, count_and_suspend
    for stream, path in ((sys.stdout, log.with_suffix(".out")), (sys.stderr, log)):
        with path.open("w") as file:
            os.dup2(file.fileno(), stream.fileno())
    app(list(map(str, arguments)))


def wait_for(condition):
    deadline = time.monotonic() + GIVE_UP_S
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def is_stopped(process):
    return is_alive(process) and process.status() == psutil.STATUS_STOPPED


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(processes):
    assert processes
    wait_for(lambda: not any(map(is_alive, processes)))


def descendants(process, named=""):
    found = []
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [child] * (named in " ".join(child.cmdline()))
    return found


def numbered(rows, **fields):
    return (Request(line=line, prompt="a", **fields) for line in range(1, rows + 1))


def replica_config(model, **settings):
    """With the outline that it was made from."""
    options = Options.resolve("dense", {"device": "cpu", "kv_cache_tokens": 1024, **settings})
    outline = read_outline(str(model), options.placement)
    fingerprint = outline.checkpoint.fingerprint()
    return outline, ReplicaConfig.of(outline, fingerprint, options, 0, Cluster(None, 1))


def jump_the_clock(monkeypatch, seconds):
    """So much time passes between any two readings of the watchdog's clock."""
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=count(0, seconds).__next__))
