"""Shards write the file that one process does, and ways of scaling that cannot work are refused."""

import gzip
import socket
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sparsegen.runtime.parallel.replicas import cluster
from support.command import gen, read_rows, write_rows
from support.scaling import Job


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


def test_a_private_ray_must_be_the_release_that_was_checked(run, tmp_path, monkeypatch):
    with (Path(__file__).parents[2] / "pyproject.toml").open("rb") as file:
        [extra] = tomllib.load(file)["project"]["optional-dependencies"]["ray"]
    releases = [f"{major}.{minor}" for major in (2, 3) for minor in range(100)]
    assert list(Requirement(extra).specifier.filter(releases)) == [cluster.CHECKED_RAY]

    monkeypatch.setattr(cluster, "version", lambda package: "2.610.0")
    done = run(write_rows(tmp_path / "in.jsonl", {"prompt": "a"}), "--data-parallel-size", 2)
    assert (done.exit_code, f"install 'ray=={cluster.CHECKED_RAY}.*'" in done.stderr) == (2, True)


@pytest.fixture
def sharded(tiny, tmp_path):
    job = Job(tmp_path, tiny("llama"), rows=8, longest=12)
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
