"""Replicas, ranks and shards write the file that one process does."""

import gzip
import json
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from sparsegen.runtime.parallel.replicas.cluster import PRIVATE, Cluster
from support.command import gen, read_rows, write_rows
from support.engines import THIN, prompts
from support.network import assert_only_loopback

SPARSE = [word for name, value in THIN.items() for word in (f"--{name.replace('_', '-')}", value)]
COUNTS = ("rows", "failed_rows", "truncated_rows", "prompt_tokens", "output_tokens")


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

    def run_alone(self):
        folder = self.source.parent
        assert self.run("-o", folder / "one.jsonl").exit_code == 1
        self.expected = (folder / "one.jsonl").read_bytes()
        self.expected_stats = json.loads((folder / "one.stats.json").read_text())

    def run(self, *more):
        return gen(*self.arguments, *more)

    @contextmanager
    def started(self, *more):
        """In a process of its own, once a few rows are saved."""
        code = "from sparsegen.cli.app import main; main()"
        command = [sys.executable, "-c", code, *map(str, [*self.arguments, *more])]
        partial = self.output.with_suffix(".jsonl.partial")
        with psutil.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                while not partial.exists() or partial.read_bytes().count(b"\n") < 7:
                    assert process.poll() is None, process.stderr.read()
                    time.sleep(0.02)
                yield process
            finally:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def assert_same(self):
        assert self.output.read_bytes() == self.expected
        stats = json.loads(self.output.with_suffix(".stats.json").read_text())
        assert [stats[name] for name in COUNTS] == [self.expected_stats[name] for name in COUNTS]
        return stats


@pytest.fixture
def long_job(tiny, tmp_path):
    return Job(tmp_path, tiny("llama"), rows=40, longest=80)


def named(processes, part):
    return [process for process in processes if part in " ".join(process.cmdline())]


def assert_all_end(processes):
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 60
    while any(map(lives, processes)):
        assert time.monotonic() < deadline, [p for p in processes if lives(p)]
        time.sleep(0.1)


def test_two_replicas_of_which_one_is_killed(long_job):
    long_job.run_alone()
    with long_job.started("--data-parallel-size", 2) as driver:
        family = driver.children(recursive=True)
        victim, _ = named(family, "ray::Replica")
        assert_only_loopback([driver, *family])
        assert not named(family, "dashboard.py")  # it would call on the clouds' metadata services
        victim.kill()
        printed, said = driver.communicate()
    assert (driver.returncode, printed, "Traceback" in said) == (1, "", False)
    assert 0 < int(re.search(r"a replica died with (\d+) rows", said)[1]) < 30  # it did not hoard
    stats = long_job.assert_same()
    assert (stats["replica_deaths"], stats["settings"]["data_parallel_size"]) == (1, 2)
    assert_all_end(family)


def test_a_dead_rank_ends_the_job_and_replicas_of_ranks_go_on(long_job, monkeypatch):
    long_job.run_alone()
    with long_job.started("--tensor-parallel-size", 2) as leader:
        [follower] = leader.children()
        follower.kill()
        said = leader.communicate(timeout=60)[1]
    assert (leader.returncode, "rank 1 was killed" in said, "Traceback" in said) == (2, True, False)

    for name, value in PRIVATE.items():
        monkeypatch.setenv(name, value)
    with Cluster(None, 2) as cluster:
        address = cluster.ray.get_runtime_context().gcs_address
        sizes = ["--data-parallel-size", 2, "--tensor-parallel-size", 2]
        with long_job.started(*sizes, "--ray-address", address) as driver:
            assert "2 replicas, 2 ranks" in driver.communicate()[1]
    assert long_job.assert_same()["resumed_rows"] > 0


@pytest.mark.parametrize("flag", ["--data-parallel-size", "--tensor-parallel-size"])
def test_nothing_outlives_a_killed_job(long_job, flag):
    with long_job.started(flag, 2) as process:
        family = process.children(recursive=True)
        agents = named(family, "Agent")  # Ray's take a minute, trying to report the death
    assert family
    assert_all_end(set(family) - set(agents))
    for agent in agents:
        with suppress(psutil.NoSuchProcess):
            agent.kill()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--shard", "3/3"], "I from 0 to N - 1"),
        (["--shard", "1"], "takes I/N"),
        (["--data-parallel-size", 2, "--device", "cuda:1"], "CUDA_VISIBLE_DEVICES"),
        (["--data-parallel-size", 99, "--device", "cuda"], "need 99 GPUs"),
        (["--tensor-parallel-size", 3, "--dry-run"], "these sizes can"),
    ],
)
def test_what_cannot_work_is_refused(run, tmp_path, arguments, cause):
    done = run(write_rows(tmp_path / "in.jsonl", {"prompt": "a"}), *arguments)
    assert (done.exit_code, cause in done.stderr) == (2, True)


def test_a_dead_address_is_refused(run, tmp_path):
    with socket.socket() as reserved:  # ours, and not listening
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        done = run(write_rows(tmp_path / "in.jsonl", {"prompt": "a"}), "--ray-address", address)
    assert (done.exit_code, "no Ray cluster answers" in done.stderr) == (2, True)


@pytest.fixture
def sharded(tiny, tmp_path):
    job = Job(tmp_path, tiny("llama"), rows=8, longest=12)
    job.run_alone()
    assert [job.run("--shard", f"{index}/3").exit_code for index in range(3)] == [0, 0, 1]
    return job, sorted(tmp_path.glob("in.out.shard-*.jsonl"))


def test_three_shards_merge_into_the_whole(sharded, tmp_path):
    job, shards = sharded
    assert [len(read_rows(shard)) for shard in shards] == [4, 4, 3]
    assert gen("merge", *sorted(tmp_path.glob("in.out.shard-*"), reverse=True)).exit_code == 1
    stats = job.assert_same()
    assert stats["kv_read_fraction"] == pytest.approx(job.expected_stats["kv_read_fraction"])
    assert "already finished" in job.run().stderr
    assert "shard (was null" in job.run("--shard", "0/3", "-o", job.output).stderr

    assert job.run("--shard", "1/3", "-o", tmp_path / "b.jsonl.gz").exit_code == 0
    gen("merge", shards[0], tmp_path / "b.jsonl.gz", shards[2], "-o", tmp_path / "all.jsonl.gz")
    assert gzip.decompress((tmp_path / "all.jsonl.gz").read_bytes()) == job.expected


def test_a_merge_names_the_rows_that_are_missing(sharded):
    job, (first, second, third) = sharded
    first.write_bytes(first.read_bytes()[:-9])
    done = gen("merge", first, third)
    assert (done.exit_code, job.output.exists()) == (2, False)
    assert "5 in all: input lines 3, 7, 10, 12, 13, of --shard 0/3, --shard 1/3" in done.stderr

    assert gen("merge", first, third, "--allow-missing").exit_code == 1
    assert len(read_rows(job.output)) == 6
    assert "of another job" in job.run().stderr
    job.run("--shard", "0/3", "--overwrite")
    gen("merge", first, second, third, "--overwrite")
    job.assert_same()


def test_a_second_merge_neither_drops_rows_nor_passes_old_ones_off(sharded):
    job, shards = sharded
    assert [gen("merge", *shards).exit_code for _ in range(2)] == [1, 1]
    shards[0].write_bytes(shards[0].read_bytes().replace(b'"text":"', b'"text":"mended'))
    done = gen("merge", *shards)
    assert (done.exit_code, "other results than these shards" in done.stderr) == (2, True)
    job.assert_same()

    gen("merge", *shards[:2], "--allow-missing", "--overwrite")
    assert gen("merge", shards[0], "--allow-missing").exit_code == 2
    assert (len(read_rows(job.output)), b"mended" in job.output.read_bytes()) == (8, True)


def test_a_merge_refuses_what_does_not_belong(sharded, tmp_path):
    job, shards = sharded
    job.run("--shard", "2/3", "--seed", 1, "-o", tmp_path / "seed.jsonl")
    job.run("--shard", "2/4", "-o", tmp_path / "four.jsonl")
    for arguments, cause in [
        ([tmp_path / "seed.jsonl"], "differ in: seed"),
        ([tmp_path / "four.jsonl"], "differ in: number of shards"),
        ([shards[1]], "are both shard 1/3"),
        ([tmp_path / "one.jsonl"], "not generated with --shard"),
        ([job.source], "needs its stats"),
        ([shards[2], "-o", shards[0], "--overwrite"], "one of the shards"),
        ([shards[2], "-o", job.source], "exists"),
    ]:
        done = gen("merge", *shards[:2], *arguments)
        assert (done.exit_code, cause in done.stderr) == (2, True), cause
