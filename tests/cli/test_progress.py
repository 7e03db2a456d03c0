"""Damage to a progress file, or another context limit, costs the rows concerned and no others."""

import json
import random
import re

import pytest

from support.command import read_rows, write_rows

CALL = {"custom_id": "c", "url": "/v1/completions"}
ROWS = [
    {"prompt": "a" * 10, "max_tokens": 3},
    "",
    {"prompt": "b" * 20, "max_tokens": 12, "note": "é\u2028"},
    CALL | {"body": {"prompt": "c" * 20, "max_tokens": 12, "n": 2, "temperature": 1}},
    {"prompt": "d" * 30, "max_tokens": 3, "truncate_prompt_tokens": -1},
    {"prompt": "e" * 5, "max_tokens": 3, "truncate_prompt_tokens": -1},
    {"prompt": "f" * 26, "max_tokens": 0},
    {"prompt": "g" * 20, "max_tokens": 4},
]
COUNTS = ("rows", "failed_rows", "truncated_rows", "prompt_tokens", "output_tokens")


def as_format_1(progress):
    header, *records = map(json.loads, progress.splitlines())
    del header["crc32"], header["job"]["date"]
    for record in records:
        del record["crc32"], record["max_model_len"]
        record["truncated"] = '"length"' in json.dumps(record["result"])
    lines = [header | {"format": 1}, *records]
    compact = (json.dumps(line, ensure_ascii=False, separators=(",", ":")) for line in lines)
    return "".join(line + "\n" for line in compact).encode()


class Stopped:
    """A job with all of its rows in the progress file."""

    def __init__(self, folder, run, interrupted, version, *flags):
        self._run, self.source = run, write_rows(folder / "in.jsonl", *ROWS)
        self.output, self.partial = folder / "in.out.jsonl", folder / "in.out.jsonl.partial"
        interrupted(self.source, *flags)
        stored = self.partial.read_bytes()
        self.stored = stored if version == 2 else as_format_1(stored)

    def unbroken(self, *flags):
        path = self.source.with_name("whole.jsonl")
        self._run(self.source, "-o", path, "--overwrite", *flags)
        return self._outcome(path)

    def resume(self, progress, *flags):
        """The results with their counts, how many rows were kept, and what was said."""
        self.output.unlink(missing_ok=True)
        self.partial.write_bytes(progress)
        done = self._run(self.source, *flags)
        assert done.exit_code in (0, 1), done.stderr
        kept = json.loads(self.output.with_suffix(".stats.json").read_text())["resumed_rows"]
        return self._outcome(self.output), kept, done.stderr

    def _outcome(self, path):
        stats = json.loads(path.with_suffix(".stats.json").read_text())
        return path.read_bytes(), [stats[name] for name in COUNTS]


@pytest.fixture
def stopped(tmp_path, run, interrupted):
    return lambda *arguments: Stopped(tmp_path, run, interrupted, *arguments)


@pytest.mark.parametrize("version", [1, 2])
def test_a_damaged_record_is_made_again(stopped, version):
    job = stopped(version)
    expected = job.unbroken()
    assert job.resume(job.stored)[:2] == (expected, 7)
    for old, new in [
        (b'\n{"line":3,', b'\n{"line":8,'),  # another row's
        (b'\n{"line":4,', b'\n{"line":1,'),
        (b'\n{"line":3,', b'\n{"line":2,'),  # a blank line's
        (b'\n{"line":3,', b'\n{"line":-1,'),
        (b'\n{"line":3,', b'\n{"line":99999999999999,'),
        (b'"id":3,"line":3,"text":"', b'"id":3,"line":3,"text":"\xff'),
        ("é".encode(), b"\xff\xa9"),
        (b'"prompt_tokens":10,"output_tokens":3', b'"prompt_tokens":10,"output_tokens":9'),
    ]:
        assert job.stored.count(old) == 1
        outcome, kept, said = job.resume(job.stored.replace(old, new))
        assert (outcome, kept) == (expected, 6), new
        assert f"damaged records in {job.partial}, which are left out: 1" in said


def test_no_changed_byte_reaches_the_results(stopped):
    job, draws = stopped(2), random.Random(0)
    expected, header = job.unbroken(), job.stored.index(b"\n")
    in_header = [0, job.stored.index(b'"format":2') + 9, job.stored.index(b'"date"') + 12, header]
    for at in [*in_header, *draws.sample(range(len(job.stored)), 16)]:
        damaged = bytearray(job.stored)
        damaged[at] ^= 3
        outcome, kept, _ = job.resume(bytes(damaged))
        lost = (at >= header) + (at > header and job.stored[at : at + 2] == b"\n{")
        assert (outcome, kept) == (expected, 7 - lost), at


def test_damage_is_told_even_if_no_record_is_left(stopped):
    job = stopped(2)
    outcome, kept, said = job.resume(job.stored.replace(b'"failed"', b'"mailed"'))
    assert (outcome, kept, "which are left out: 7" in said) == (job.unbroken(), 0, True)


def test_a_damaged_header_does_not_let_another_job_in(stopped, run):
    job = stopped(2)
    job.partial.write_bytes(damaged := bytes(40) + job.stored[40:])
    done = run(job.source, "--seed", 1)
    assert (done.exit_code, "has a damaged header" in done.stderr) == (2, True)
    assert job.partial.read_bytes() == damaged
    assert job.resume(damaged)[1] == 7


def test_another_jobs_record_is_not_taken(stopped, interrupted):
    job = stopped(2)
    interrupted(job.source, "--seed", 1, "--overwrite")
    header, theirs = job.stored.splitlines(True)[0], job.partial.read_bytes().splitlines(True)[1:]
    ours = job.stored.splitlines(True)[1]
    assert job.resume(b"".join([header, *theirs, ours]))[:2] == (job.unbroken(), 1)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("was", "now", "kept"), [(24, 24, 6), (24, 64, 3), (64, 24, 3), (64, 33, 7)]
)
def test_another_context_limit_makes_again_what_it_changes(stopped, version, was, now, kept):
    job, limit = stopped(version, "--max-model-len", was), ["--max-model-len", now]
    outcome, resumed, said = job.resume(job.stored, *limit)
    assert (outcome, resumed) == (job.unbroken(*limit), kept)
    assert (f"since --max-model-len is now {now}" in said) == (kept == 3)


def test_a_finished_job_tells_of_another_context_limit(run, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", ROWS[0])
    run(source, "--max-model-len", 12)
    assert "finished with a --max-model-len of 12, not 512" in run(source).stderr


def test_format_1_is_upgraded_for_the_next_resume(stopped, interrupted):
    job = stopped(1)
    job.partial.write_bytes(job.stored)
    interrupted(job.source)
    upgraded = job.partial.read_bytes()
    assert [row.get("format") for row in read_rows(job.partial)] == [2, *[None] * 7]
    assert len(re.findall(rb'"crc32":"\w{8}"}\n', upgraded)) == 8
    assert job.resume(upgraded)[:2] == (job.unbroken(), 7)
