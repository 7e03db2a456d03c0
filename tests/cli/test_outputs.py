"""What a job leaves behind: its names, its date, its counts, and results that are safe to print."""

import datetime
import errno
import json
import shutil

import pytest

from sparsegen.runtime.io import progress, running
from sparsegen.runtime.io.writers import JsonlWriter
from support.command import gen, read_rows, write_rows
from support.crashes import run_apart

ROW = {"prompt": "a", "max_tokens": 2}
CONTROLS = "\x7f\x85\x9b\u2028\u2029\u202e\u2066"


def stats_of(path):
    return json.loads(path.read_text())


@pytest.fixture
def source(tmp_path):
    return write_rows(tmp_path / "in.jsonl", *[ROW] * 4)


@pytest.fixture
def set_today(monkeypatch):
    def set_today(day):
        class Clock(datetime.date):
            @classmethod
            def today(cls):
                return datetime.date.fromisoformat(day)

        for module in (progress, running):
            monkeypatch.setattr(module, "date", Clock)

    return set_today


@pytest.mark.parametrize(
    ("first", "second", "own"),
    [
        ("o.jsonl", "o.jsonl.gz", "o.jsonl.gz.stats.json"),
        ("o.jsonl.gz", "o.jsonl", "o.jsonl.stats.json"),
        ("o.jsonl", "o", "o.plain.stats.json"),
    ],
)
def test_results_of_one_stem_keep_their_own_stats(run, source, tmp_path, first, second, own):
    jobs = [(source, "-o", tmp_path / name, "--seed", n) for n, name in enumerate([first, second])]
    for more in ([], ["--overwrite"]):
        assert [run(*job, *more).exit_code for job in jobs] == [0, 0]
        assert all("already finished" in run(*job).stderr for job in jobs)
        seeds = {path.name: stats_of(path)["job"]["seed"] for path in tmp_path.glob("*.json")}
        assert seeds == {"o.stats.json": 0, own: 1}


def test_a_running_job_keeps_its_claim_on_the_stats(run, interrupted, source, tmp_path):
    interrupted(source, "-o", tmp_path / "o.jsonl")
    run(source, "-o", tmp_path / "o.jsonl.gz", "--limit", 1)
    run(source, "-o", tmp_path / "o.jsonl")
    rows = {path.name: stats_of(path)["rows"] for path in tmp_path.glob("*.json")}
    assert rows == {"o.stats.json": 4, "o.jsonl.gz.stats.json": 1}


def test_a_job_keeps_the_day_on_which_it_began(run, interrupted, set_today, source, tmp_path):
    stats, partial = tmp_path / "in.out.stats.json", tmp_path / "in.out.jsonl.partial"
    set_today("2031-01-31")
    interrupted(source)
    partial.write_bytes(partial.read_bytes().replace(b"2031-01-31", b"2031-01-32"))  # even so
    set_today("2031-02-01")
    interrupted(source)
    assert 'date (was "2031-01-31", now "2031-03-01")' in run(source, "--date", "2031-03-01").stderr
    assert run(source).exit_code == 0
    assert (stats_of(stats)["settings"]["date"], stats_of(stats)["resumed_rows"]) == (
        "2031-01-31",
        4,
    )
    assert "already finished" in run(source).stderr
    run(source, "--overwrite")
    assert stats_of(stats)["settings"]["date"] == "2031-02-01"


def test_a_resumed_row_is_rendered_with_the_recorded_day(run, interrupted, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    job = write_rows(tmp_path / "in.jsonl", ROW, ROW), "-m", model, "--chat"
    (model / "chat_template.jinja").write_text("{{ 'x' * (strftime_now('%y') | int) }}")
    interrupted(*job, "--date", "2091-01-01")
    partial = tmp_path / "in.out.jsonl.partial"
    partial.write_bytes(partial.read_bytes()[:-1])
    run(*job)
    assert [row["prompt_tokens"] for row in read_rows(tmp_path / "in.out.jsonl")] == [91, 91]


def test_a_merge_warns_of_shards_that_may_have_other_prompts(run, set_today, source, tmp_path):
    for number, day in enumerate(["2031-01-31", "2031-02-01"]):
        set_today(day)
        run(source, "--shard", f"{number}/2", "--max-model-len", 50 + number)
    done = gen("merge", *tmp_path.glob("*.shard-*"))
    assert done.exit_code == 0
    assert 'differ in --date ("2031-01-31", "2031-02-01")' in done.stderr
    assert "differ in --max-model-len (50, 51)" in done.stderr
    assert "already finished" in run(source).stderr


def test_a_merged_rate_is_of_the_runs_that_were_timed(run, interrupted, source, tmp_path):
    interrupted(source, "--shard", "0/2")
    for number in range(2):
        run(source, "--shard", f"{number}/2")
    assert "warning" not in gen("merge", *tmp_path.glob("*.shard-*")).stderr
    stats = stats_of(tmp_path / "in.out.stats.json")
    assert (stats["output_tokens"], stats["resumed_rows"]) == (8, 2)
    assert stats["output_tokens_per_s"] == pytest.approx(4 / stats["elapsed_s"])


@pytest.mark.parametrize(
    "damage", [{"input_lines": "AAAA"}, {"job": {"shard": [1]}}, {"steps": 10**400}]
)
def test_a_merge_names_damaged_stats(run, source, tmp_path, damage):
    run(source, "--shard", "0/1")
    path = tmp_path / "in.out.shard-0-of-1.stats.json"
    path.write_text(json.dumps(stats_of(path) | damage))
    done = gen("merge", *tmp_path.glob("*.shard-*"))
    assert (done.exit_code, path.name in done.stderr) == (2, True)


def test_results_hold_nothing_that_ends_a_line_or_steers_a_terminal(run, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", ROW | {"id": CONTROLS, CONTROLS: "é€"})
    run(source, "--shard", "0/1", "--stop", CONTROLS)
    shard, merged = tmp_path / "in.out.shard-0-of-1.jsonl", tmp_path / "in.out.jsonl"
    escaped = shard.read_text()
    [row] = map(json.loads, escaped.splitlines())
    assert (row["id"], row["meta"], "é€" in escaped) == (CONTROLS, {CONTROLS: "é€"}, True)
    assert not set(CONTROLS) & set(escaped + shard.with_suffix(".stats.json").read_text())

    # The first release wrote them as they are.
    shard.write_text(json.dumps(row, ensure_ascii=False, separators=(",", ":")) + "\n")
    assert (gen("merge", shard).exit_code, merged.read_text()) == (0, escaped)


def test_a_row_that_asks_for_no_tokens_is_not_cut_off(run, tmp_path):
    done = run(write_rows(tmp_path / "in.jsonl", ROW | {"max_tokens": 0, "prompt_logprobs": 0}))
    assert "cut off" not in done.stderr
    assert stats_of(tmp_path / "in.out.stats.json")["truncated_rows"] == 0


def test_a_full_standard_output_is_named(run, source, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(JsonlWriter, "write", fill)
    assert "cannot write standard output: No space left" in run(source, "-o", "-").stderr


def test_a_full_temporary_folder_is_named(tiny, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", *[ROW | {"note": "x" * 2000}] * 2)
    assert (
        run_apart([source, "-m", tiny("llama"), "-o", "-"], tmp_path / "log", most_bytes=3000) == 2
    )
    assert "cannot write a temporary file in" in (tmp_path / "log").read_text()
