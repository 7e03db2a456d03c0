"""No finished row is lost or generated twice, and no file of another's is touched."""

import json
import random
import shutil
from signal import SIGINT, SIGKILL, SIGTERM

import pytest
from safetensors.torch import load_file, save_file

from sparsegen.runtime.io import progress
from sparsegen.runtime.worker.runner import Runner
from support.checkpoints import edit_json
from support.command import gen, read_rows, write_rows
from support.crashes import run_apart
from support.engines import THIN, prompts

SPARSE = [word for name, value in THIN.items() for word in (f"--{name.replace('_', '-')}", value)]


class Job:
    """A sampled job, sparse unless a mode is given, and what an unbroken run of it writes."""

    def __init__(self, folder, model, rows, mode=SPARSE):
        draws = random.Random(0)
        lines = [
            {"prompt_token_ids": prompt, "max_tokens": draws.randint(2, 14)}
            for prompt in prompts(*(draws.randint(30, 60) for _ in range(rows)))
        ]
        lines[1] |= {"n": 2, "frequency_penalty": 1}
        self.source, self.log = write_rows(folder / "in.jsonl", *lines), folder / "log"
        self.output, self.stats = folder / "in.out.jsonl", folder / "in.out.stats.json"
        self.partial = folder / "in.out.jsonl.partial"
        self.arguments = [self.source, "-m", model, "--device", "cpu", *mode]
        self.arguments += ["--temperature", 0.9, "--max-num-seqs", 3]
        assert self.run().exit_code == 0
        self.expected, self.expected_stats = self.output.read_bytes(), self.read_stats()
        self.output.unlink()
        self.stats.unlink()

    def run(self, *more):
        return gen("run", *self.arguments, *more)

    def crash(self, signal=SIGKILL, **fault):
        return run_apart(self.arguments, self.log, signal=signal, **fault)

    def read_stats(self):
        return json.loads(self.stats.read_text())

    def records(self):
        return self.partial.read_bytes().split(b"\n")[1:-1] if self.partial.exists() else []

    def assert_goes_on(self, *more):
        saved = len(self.records())
        assert self.run(*more).exit_code == 0
        assert self.output.read_bytes() == self.expected
        stats = self.read_stats()
        assert stats["resumed_rows"] == saved
        for name in ("rows", "failed_rows", "truncated_rows", "prompt_tokens", "output_tokens"):
            assert stats[name] == self.expected_stats[name]
        left = {path for path in self.source.parent.iterdir() if path.is_file()}
        assert left - {self.log} == {self.source, self.output, self.stats}


@pytest.fixture
def job(tiny, tmp_path):
    return Job(tmp_path, tiny("llama"), rows=6)


@pytest.fixture
def unfinished(job):
    assert job.crash(of="save", at_call=4) == -SIGKILL
    assert len(job.records()) == 3
    return job


def test_twenty_kills_change_no_byte(tiny, tmp_path):
    job, draws, counts = Job(tmp_path, tiny("llama"), rows=36), random.Random(1), set()
    assert job.expected_stats["blocks_skipped"] > 0 < job.expected_stats["rectifications"]
    for after in ["run_file", "save"] * 10:  # half get on, however many calls a row takes
        before = job.records()
        assert job.crash(at_call=draws.randrange(1, 5000), after=after) == -SIGKILL
        records = job.records()
        assert records[: len(before)] == before
        assert len({json.loads(record)["line"] for record in records}) == len(records)
        assert not job.output.exists()
        counts.add(len(records))
    assert len(counts) > 6
    job.assert_goes_on()


@pytest.mark.parametrize(
    ("of", "at_call"), [("in_order", 3), ("write_json", 1), ("sync_folder", 2)]
)
def test_a_kill_while_the_results_are_put_in_order(job, of, at_call):
    assert job.crash(of=of, at_call=at_call) == -SIGKILL
    assert (len(job.records()), job.output.exists()) == (6, False)
    job.assert_goes_on()


def test_an_evicting_job_goes_on_in_a_cache_of_another_size(tiny, tmp_path):
    job = Job(tmp_path, tiny("llama"), rows=6, mode=["--evict", "--kv-budget", 32])
    assert job.expected_stats["evictions"] > 0
    assert job.crash(of="save", at_call=4) == -SIGKILL
    assert "kv_budget (was 32, now 40)" in job.run("--kv-budget", 40).stderr
    job.assert_goes_on("--kv-cache-tokens", 32)
    assert job.read_stats()["offloaded_prompts"] > 0


def test_a_finished_job_does_nothing(job):
    assert job.crash(of="sync_folder", at_call=3) == -SIGKILL
    written = job.output.stat().st_mtime_ns, job.stats.read_bytes()
    for _ in range(2):
        done = job.run()
        assert (done.exit_code, "already finished" in done.stderr) == (0, True)
        assert (job.output.stat().st_mtime_ns, job.stats.read_bytes()) == written
        assert not job.partial.exists()
    assert "seed (was 0, now 1)" in job.run("--seed", 1).stderr
    write_rows(job.output, "edited")
    assert "has been changed" in job.run().stderr
    job.output.unlink()
    job.assert_goes_on()


@pytest.mark.parametrize("signal", [SIGINT, SIGTERM])
def test_an_interruption_says_how_to_go_on(job, signal):
    assert job.crash(signal, of="save", at_call=3) == 130
    assert f"2 finished rows are in {job.partial}" in job.log.read_text()
    job.assert_goes_on()


def test_a_full_disk(unfinished):
    job, size = unfinished, unfinished.partial.stat().st_size
    assert job.crash(None, most_bytes=size + 20) == 2
    assert f"cannot write {job.partial}: File too large" in job.log.read_text()
    assert job.partial.stat().st_size == size + 20
    job.assert_goes_on()


def test_a_disk_that_fills_at_the_end(job):
    (job.output.parent / f".{job.output.name}.unfinished").symlink_to("/dev/full")
    done = job.run()
    assert f"cannot write {job.output}: No space left" in done.stderr
    assert (done.exit_code, len(job.records())) == (2, 6)
    job.assert_goes_on()


def test_a_device_error(job, monkeypatch):
    collect = Runner.collect

    def fail_later(runner, pending):
        if job.records():
            raise RuntimeError("CUDA error: unspecified launch failure\nCompile with ...")
        return collect(runner, pending)

    with monkeypatch.context() as patch:
        patch.setattr(Runner, "collect", fail_later)
        done = job.run()
    assert (done.exit_code, "unspecified launch failure" in done.stderr) == (2, True)
    job.assert_goes_on()


def test_torn_lines(unfinished):
    job, whole = unfinished, unfinished.partial.read_bytes()
    for size in (len(whole) - 1, len(whole) - 30, whole.index(b"\n"), 5, 0):
        job.output.unlink(missing_ok=True)
        job.partial.write_bytes(whole[:size])
        job.assert_goes_on()


def test_a_hole_from_a_power_cut(unfinished):
    job, record = unfinished, unfinished.records()[1]
    holed = record[:-20] + bytes(10) + record[-10:]
    job.partial.write_bytes(job.partial.read_bytes().replace(record, holed))
    assert job.run().exit_code == 0
    assert (job.output.read_bytes(), job.read_stats()["resumed_rows"]) == (job.expected, 2)


def test_another_job_is_refused_with_what_changed(unfinished, tiny, tmp_path):
    job, stored = unfinished, unfinished.partial.read_bytes()
    tuned, configured = (shutil.copytree(tiny("llama"), tmp_path / name) for name in "ab")
    tensors = load_file(tuned / "model.safetensors")
    tensors["model.norm.weight"][3] += 1
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    edit_json(configured / "generation_config.json", eos_token_id=5)
    for change, words in [
        (["--temperature", 1], "temperature (was 0.9, now 1.0)"),
        (["--sparse-ratio", 0.5], "sparse_ratio"),
        (["--lossless"], "mode"),
        (["--dtype", "bfloat16"], "dtype"),
        (["--quantization", "fp8"], 'quantization (was null, now "fp8")'),
        (["--kv-cache-dtype", "fp8"], "kv_cache_dtype"),
        (["--limit", 5], "limit"),
        (["--system", "Be brief."], "system"),
        (["-m", tuned], "the model's files"),
        (["-m", configured], "the model's files"),
    ]:
        done = job.run(*change)
        assert (done.exit_code, words in done.stderr) == (2, True)
    job.source.write_text(job.source.read_text().replace('"n": 2', '"n": 3'))
    assert "the input's rows" in job.run().stderr
    assert job.run("--overwrite", "--kv-cache-tokens", 2_000_000_000).exit_code == 2
    assert job.partial.read_bytes() == stored
    assert job.run("--overwrite").exit_code == 0
    assert (job.read_stats()["resumed_rows"], len(read_rows(job.output)[1]["samples"])) == (0, 3)


def test_capacity_places_and_line_ends_may_change(unfinished, tiny, tmp_path):
    job, moved = unfinished, shutil.copytree(tiny("llama"), tmp_path / "moved")
    job.source.write_text(job.source.read_text(), "utf-8-sig", newline="\r\n")
    job.assert_goes_on("-m", moved, "--kv-cache-tokens", 96, "--no-prefix-caching")


def test_overwrite_keeps_the_same_jobs_rows(unfinished):
    write_rows(unfinished.output, "older")
    assert unfinished.run().exit_code == 2
    unfinished.assert_goes_on("--overwrite")


def test_rows_that_failed_are_tried_again(job):
    job.arguments += ["--kv-cache-tokens", 48]
    assert job.crash(of="in_order", at_call=1) == -SIGKILL
    assert 0 < sum(json.loads(record)["failed"] for record in job.records()) < 6
    assert job.run("--kv-cache-tokens", 999).exit_code == 0
    assert job.output.read_bytes() == job.expected


def test_standard_input_resumes_too(unfinished):
    _, *flags = unfinished.arguments
    gen("run", "-", "-o", unfinished.output, *flags, stdin=unfinished.source.read_bytes())
    assert unfinished.output.read_bytes() == unfinished.expected
    assert unfinished.read_stats()["resumed_rows"] == 3


def test_two_runs_on_one_output(job, monkeypatch):
    append, statuses = progress.Progress.append, []

    def append_and_race(*arguments):
        append(*arguments)
        if not statuses:
            statuses.append(run_apart([*job.arguments, "--overwrite"], job.log))

    monkeypatch.setattr(progress.Progress, "append", append_and_race)
    job.assert_goes_on()
    assert (statuses, "another run is writing" in job.log.read_text()) == ([2], True)


@pytest.mark.parametrize("kind", ["output", "stats", "partial"])
@pytest.mark.parametrize("content", ['{"id":1}', '{"kind":"sparsegen progress","format":2}'])
def test_a_file_that_is_not_ours_is_left_alone(job, kind, content):
    path = write_rows(getattr(job, kind), content)
    done = job.run("-m", "/no/such/model")
    assert (done.exit_code, path.name in done.stderr, path.read_text()) == (2, True, content + "\n")
    job.assert_goes_on("--overwrite")


def test_an_input_that_changes_under_the_job(job, monkeypatch):
    begin = progress.Progress.begin

    def begin_and_edit(*arguments):
        begin(*arguments)
        job.source.write_text(job.source.read_text().replace('"a"', '"b"'))

    job.source.write_text(job.source.read_text() + "\n" * (1 << 18) + '{"prompt":"a"}')
    monkeypatch.setattr(progress.Progress, "begin", begin_and_edit)
    done = job.run()
    assert (done.exit_code, "was changed while the job ran" in done.stderr) == (2, True)


def test_a_progress_file_that_was_not_read_is_kept(unfinished):
    progress.Progress(unfinished.partial).close()
    unfinished.assert_goes_on()
