"""`--retry-failed` and `--extend` run only the rows concerned, and can lose no other."""

import json
from signal import SIGKILL

import pytest

from sparsegen.runtime.engine.core import Engine
from sparsegen.runtime.io.names import stats_path
from sparsegen.runtime.io.writers import read_results
from support.command import gen, write_rows
from support.crashes import run_apart

CALL = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": ["d", "e"]}}
BAD = [{"prompt": "a"}, "{", "", {"prompt": "b" * 40}, {"prompt": "c", "n": 2}]
MENDED = [BAD[0], {"prompt": "m"}, *BAD[2:]]
MORE = [{"prompt": "f"}, {"prompt": "g"}]
COUNTS = ("rows", "failed_rows", "truncated_rows", "prompt_tokens", "output_tokens")


class Job:
    def __init__(self, folder, model, monkeypatch):
        self.source, self.output = folder / "in.jsonl", folder / "o.jsonl"
        self.flags = [self.source, "-m", model, "--device", "cpu", "--temperature", 1]
        self.flags += ["--max-tokens", 3, "--max-num-seqs", 1]
        self.ran, generate = [], Engine.generate

        def noted(engine, requests):
            return generate(engine, (self.ran.append(x.line % 2**48) or x for x in requests))

        monkeypatch.setattr(Engine, "generate", noted)

    def run(self, rows, *more):
        self.ran = []
        write_rows(self.source, *rows)
        return gen("run", *self.flags, "-o", self.output, *more)

    def assert_is_run_of(self, rows):
        self.run(rows, "-o", whole := self.output.with_stem("whole"), "--overwrite")
        assert list(read_results(self.output)) == list(read_results(whole))
        ours, theirs = (json.loads(stats_path(x).read_text()) for x in (self.output, whole))
        for name in (*COUNTS, "good_rows_checksum", "job"):
            assert ours[name] == theirs[name]


@pytest.fixture
def job(tmp_path, tiny, monkeypatch):
    return Job(tmp_path, tiny("llama"), monkeypatch)


@pytest.mark.parametrize("name", ["o.jsonl", "o.jsonl.gz", "o.parquet"])
def test_only_new_and_failed_rows_run(job, name):
    job.output = job.output.with_name(name)
    job.run(BAD, "--max-model-len", 20)
    assert "--extend runs added rows" in job.run(BAD + MORE).stderr
    assert (job.run(BAD + MORE, "--extend", "--limit", 5).exit_code, job.ran) == (1, [6])
    assert (job.run(BAD + MORE, "--extend").exit_code, job.ran) == (1, [7])
    assert "already finished" in job.run(BAD + MORE, "--extend").stderr
    assert (job.run(BAD + MORE, "--retry-failed").exit_code, job.ran) == (1, [4])
    assert (job.run(MENDED + MORE, "--retry-failed").exit_code, job.ran) == (0, [2])
    assert "already finished" in job.run(MENDED + MORE, "--retry-failed").stderr
    job.assert_is_run_of(MENDED + MORE)


def test_both_at_once_with_batch_lines(job):
    job.run([CALL, "{"])
    job.run(rows := [CALL, CALL, CALL], "--retry-failed", "--extend")
    assert job.ran == [2, 2, 3, 3]
    job.assert_is_run_of(rows)


def test_no_other_change_is_let_through(job):
    job.run(BAD)
    before = job.output.read_bytes(), sorted(job.output.parent.iterdir())
    for rows, flags, words in [
        ([{"prompt": "A"}, *MENDED[1:]], ["--retry-failed"], "had succeeded has changed"),
        ([BAD[0], *BAD[2:]], ["--retry-failed"], "removed or moved"),
        (MENDED + MORE, ["--retry-failed"], "add --extend"),
        (MENDED + MORE, ["--extend"], "no longer begins with its rows"),
        (BAD, ["--extend", "--limit", 2], "no longer begins with its rows"),
        (BAD + MORE, ["--extend", "--seed", 1], "changed: seed (was 0, now 1);"),
        (BAD, ["--extend", "--overwrite"], "drops them"),
        (BAD, ["--retry-failed", "-o", "-"], "name it with -o"),
    ]:
        done = job.run(rows, *flags)
        assert (done.exit_code, words in done.stderr) == (2, True), done.stderr
    assert job.run(MENDED, "--retry-failed", "--kv-cache-tokens", 2 * 10**9).exit_code == 2
    assert (job.output.read_bytes(), sorted(job.output.parent.iterdir())) == before


@pytest.mark.parametrize(
    ("of", "at_call", "left"),
    [("seal", 3, [2, 6, 7]), ("save", 2, [6, 7]), ("write_json", 1, []), ("sync_folder", 2, [])],
)
def test_a_kill_loses_no_row(job, tmp_path, of, at_call, left):
    """While rows are copied, while new ones run, and before and after the stats are replaced."""
    job.run(BAD)
    old, flags = job.output.read_bytes(), ["--retry-failed", "--extend"]
    write_rows(job.source, *MENDED, *MORE)
    fault = {"signal": SIGKILL, "of": of, "at_call": at_call, "after": "revise"}
    assert run_apart([*job.flags, "-o", job.output, *flags], tmp_path / "log", **fault) == -SIGKILL
    assert job.output.read_bytes() == old
    assert (job.run(MENDED + MORE, *flags).exit_code, job.ran) == (0, left)
    job.assert_is_run_of(MENDED + MORE)


def test_an_interrupted_job_may_be_revised_again(job, interrupted):
    job.run(BAD, "--max-model-len", 20)
    interrupted(*job.flags, "-o", job.output, "--retry-failed")
    assert (job.run(BAD).exit_code, job.ran) == (1, [])  # the retried row is kept, with no flag
    write_rows(job.source, *BAD, MORE[0])
    interrupted(*job.flags, "-o", job.output, "--extend")
    assert "line 6 had succeeded" in job.run(MENDED + MORE[1:], "--retry-failed").stderr
    job.run(MENDED + MORE, "--retry-failed", "--extend")
    assert job.ran == [2, 7]
    job.assert_is_run_of(MENDED + MORE)


def test_an_unfinished_job_is_extended(job, interrupted):
    write_rows(job.source, *MENDED)
    interrupted(*job.flags, "-o", job.output)
    job.run(MENDED + MORE, "--extend")
    assert job.ran == [6, 7]
    job.assert_is_run_of(MENDED + MORE)


def test_shards_are_revised_apart_or_merged(job, tmp_path):
    shards = [tmp_path / f"{number}.jsonl" for number in range(2)]
    for rows, flags in ((BAD, []), ([*MENDED, "{"], ["--retry-failed", "--extend"])):
        for number, shard in enumerate(shards):
            job.run(rows, "--shard", f"{number}/2", "-o", shard, *flags)
    assert job.ran == [2]
    assert gen("merge", *shards, "-o", job.output).exit_code == 1
    job.run([*MENDED, MORE[0]], "--retry-failed")
    assert job.ran == [6]
    job.assert_is_run_of([*MENDED, MORE[0]])
