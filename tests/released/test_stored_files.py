"""The release's progress files, results, shards, presets and reports open whole."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import msgspec
import pytest

from released.commands import JOBS
from released.stored import FIXTURES, assert_holds, read_json
from sparsegen.runtime.bench.report import Report as BenchReport
from sparsegen.runtime.compare.report import Report as CompareReport
from sparsegen.runtime.io.destination import Destination
from support.command import gen, read_rows

RESULTS, STATS = Path("rows.out.jsonl"), Path("rows.out.stats.json")
PROGRESS = Path("rows.out.jsonl.partial")
SHARDS = [Path(f"rows.out.shard-{number}-of-2.jsonl") for number in range(2)]
SOME_ROWS_FAILED = 1  # the exit status of every job here
TOTALS = ("mode", "rows", "failed_rows", "truncated_rows", "prompt_tokens", "output_tokens")


@pytest.fixture(autouse=True)
def users_folder(released_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(released_model)
    for name in ("rows.jsonl", "user.yaml", "tuned.yaml"):
        shutil.copy(FIXTURES / name, name)


def restore(job, *patterns):
    """Puts stored files where the release left them. Returns their contents by path."""
    stored = [path for pattern in patterns for path in (FIXTURES / job).glob(pattern)]
    assert len(stored) >= len(patterns)
    files = {Path(path.name.replace("results", "rows.out")): path.read_bytes() for path in stored}
    for path, content in files.items():
        path.write_bytes(content)
    return files


def run(*arguments):
    done = gen(*arguments)
    assert done.exit_code == SOME_ROWS_FAILED, done.output


def released_rows(job):
    return read_rows(FIXTURES / job / "results.jsonl")


def assert_same_rows(actual, released):
    for row in released:
        if row.get("error"):
            del row["error"]["message"]  # its wording may improve
    assert_holds(actual, released, tolerance=1e-4)


def assert_same_totals(job):
    stats, released = read_json(STATS), read_json(FIXTURES / job / "results.stats.json")
    assert stats.keys() >= released.keys()
    assert_holds(stats, {name: released[name] for name in TOTALS})


def test_the_default_job_is_one_that_sparsity_changes():
    """Else a resume in the wrong mode would pass."""
    run(*JOBS["default"], "--dense")
    long_rows = [row["line"] for row in read_rows(RESULTS) if row.get("prompt_tokens", 0) > 2048]
    pairs = zip(read_rows(RESULTS), released_rows("default"), strict=True)
    # A new job takes as options what these rows then had as data.
    pairs = [(a, b) for a, b in pairs if "thinking_token_budget" not in b.get("meta", {})]
    differing = [a["line"] for a, b in pairs if a.get("token_ids") != b.get("token_ids")]
    assert differing == long_rows == [1, 7]
    stats = read_json(FIXTURES / "default/results.stats.json")
    assert stats["blocks_skipped"] > 0 < stats["rectifications"]


@pytest.mark.parametrize("job", ["default", "dense"])
def test_a_half_finished_job_goes_on(job):
    """The stored rows are marked, so that one made again would show."""

    def marked(text):
        return text.replace('"text":"', '"text":"kept').replace('"content":"', '"content":"kept')

    restore(job, "*.partial")
    PROGRESS.write_bytes(marked(PROGRESS.read_bytes().decode()).encode())
    *records, torn = PROGRESS.read_bytes().split(b"\n")[1:]
    kept = [record["result"] for record in map(json.loads, records) if not record["failed"]]
    assert torn and len(kept) == 4 and all("kept" in json.dumps(row) for row in kept)

    run(*JOBS[job])
    kept_by_id, released = {row["id"]: row for row in kept}, released_rows(job)
    assert [row for row in kept if row not in read_rows(RESULTS)] == []
    assert_same_rows(read_rows(RESULTS), [kept_by_id.get(row["id"], row) for row in released])
    assert_same_totals(job)
    assert read_json(STATS)["resumed_rows"] == len(kept)
    assert not PROGRESS.exists()


@pytest.mark.parametrize("job", JOBS)
def test_a_finished_job_is_known_and_left_alone(job):
    files = restore(job, "results.jsonl", "*.stats.json")
    run(*JOBS[job])
    assert {path: path.read_bytes() for path in Path().glob("rows.out*")} == files


@pytest.mark.parametrize("patterns", [["*.partial"], ["results.jsonl", "*.stats.json"]])
def test_the_files_of_another_job_are_refused_and_kept(patterns):
    files = restore("default", *patterns)
    done = gen(*JOBS["default"], "--seed", 1)
    assert done.exit_code == 2
    assert "seed" in done.stderr
    assert {path: path.read_bytes() for path in Path().glob("rows.out*")} == files


def test_shards_merge_into_the_finished_job():
    files = restore("shards", "*")
    run("merge", *SHARDS)
    merged = RESULTS.read_bytes(), STATS.read_bytes()
    assert sorted(merged[0].splitlines()) == sorted(b"".join(map(files.get, SHARDS)).splitlines())
    assert_same_rows(read_rows(RESULTS), released_rows("default"))
    assert_same_totals("default")
    run(*JOBS["default"])
    assert (RESULTS.read_bytes(), STATS.read_bytes()) == merged


def test_a_released_shard_merges_with_one_made_today():
    restore("shards", "*.shard-0-*")
    run(*JOBS["default"], "--shard", "1/2")
    run("merge", *SHARDS)
    assert_same_rows(read_rows(RESULTS), released_rows("default"))
    assert_same_totals("default")


@pytest.mark.parametrize("job", ["user-preset", "tuned-preset"])
def test_a_preset_means_what_it_did(job):
    """A new job may take other fields for options, so only the long rows are run."""
    lines = Path("rows.jsonl").read_bytes().splitlines()
    Path("rows.jsonl").write_bytes(b"\n".join(x if b'"long-' in x else b"" for x in lines))
    assert gen(*JOBS[job]).exit_code == 0
    long_rows = [row for row in released_rows(job) if str(row["id"]).startswith("long-")]
    assert_same_rows(read_rows(RESULTS), long_rows)
    released = read_json(FIXTURES / job / "results.stats.json")
    assert read_json(STATS)["blocks_skipped"] == released["blocks_skipped"] > 0


@pytest.mark.parametrize(("name", "kind"), [("bench", BenchReport), ("compare", CompareReport)])
def test_a_report_opens_with_every_field(name, kind):
    path = FIXTURES / f"{name}.json"
    report = msgspec.json.decode(path.read_bytes(), type=kind)
    released = read_json(path)
    assert released.pop("format") == 1
    assert_holds(json.loads(msgspec.json.encode(report)), released)


def test_a_default_job_stays_sparse_once_its_files_are_written_anew(monkeypatch):
    restore("default", "*.partial")
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "finish", Mock(side_effect=KeyboardInterrupt))
        assert gen(*JOBS["default"]).exit_code == 130
    PROGRESS.write_bytes(bytes(9) + PROGRESS.read_bytes()[9:])
    assert gen(*JOBS["default"], "--preset", "auto").exit_code == 2
    run(*JOBS["default"])
    assert read_json(STATS)["mode"] == "sparse"
    assert "already finished" in gen(*JOBS["default"]).stderr
    run(*JOBS["default"], "--overwrite")
    assert read_json(STATS)["mode"] == "auto"


def test_another_jobs_shards_do_not_choose_the_mode():
    restore("shards", "*.shard-0-*")
    run(*JOBS["default"], "--shard", "1/2", "--seed", 1)
    assert read_json(SHARDS[1].with_suffix(".stats.json"))["mode"] == "auto"


@pytest.mark.parametrize("patterns", [["*.partial"], ["results.jsonl", "*.stats.json"]])
def test_a_job_is_extended_and_retried(patterns):
    restore("default", *patterns)
    rows = Path("rows.jsonl").read_bytes()
    Path("rows.jsonl").write_bytes(b'{"prompt":"other"}\n' + rows.partition(b"\n")[2])
    assert gen(*JOBS["default"], "--retry-failed").exit_code == 2
    Path("rows.jsonl").write_bytes(rows + b'\n{"prompt":"more"}')
    run(*JOBS["default"], "--extend", "--retry-failed")
    assert_same_rows(read_rows(RESULTS)[:-1], released_rows("default"))
    assert (read_json(STATS)["mode"], read_json(STATS)["resumed_rows"] >= 4) == ("sparse", True)
