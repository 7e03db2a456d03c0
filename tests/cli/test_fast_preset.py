"""Sparse prefill in `gen run`, `gen bench` and `gen compare`."""

import json

import pytest

from sparsegen.runtime.compare.arms import build_arms
from sparsegen.runtime.compare.report import Report
from sparsegen.runtime.config.options import Options
from support.command import gen, write_rows
from support.engines import prompts

HALF, SWEEP = {"sparse_prefill": 0.5}, "sparse-prefill=0.5"


@pytest.fixture
def job(long_model, tmp_path):
    rows = ({"prompt_token_ids": row} for row in prompts(1100, 1200))
    flags = "-m", long_model("llama"), "--max-tokens", 3, "--device", "cpu"
    return write_rows(tmp_path / "in.jsonl", *rows), *flags


def test_a_job_keeps_its_prefill_and_says_what_it_read(job, run, interrupted, tmp_path):
    fast = "--preset", "fast", "--sparse-prefill-from", 1000
    interrupted(*job)
    assert "sparse_prefill" in run(*job, *fast).stderr
    done = run(*job, *fast, "--overwrite")
    stats = json.loads((tmp_path / "in.out.stats.json").read_text())
    assert (stats["mode"], stats["settings"]["sparse_prefill"]) == ("auto", 0.9)
    assert 0.8 < (read := stats["prefill_read_fraction"]) < 1
    assert f"Sparse prefill read {read:.0%}" in done.stderr and "--dense" not in done.stderr
    interrupted(*job, *fast, "--overwrite")
    assert "sparse_prefill" in run(*job).stderr
    assert "starts at prompts of 4,096" in run(*job, "--preset", "fast", "--overwrite").stderr


def test_a_density_is_for_the_modes_that_prefill_sparsely(job, tmp_path):
    flags = "--dense", "--preset", "fast", "--prefill-density", 0.5, "--sparse-prefill-from", 0
    done = gen("bench", *job, *flags, "--repeats", 1, "--output-json", tmp_path / "bench.json")
    dense, fast = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert (dense["prefill_read_fraction"], dense["changes_outputs"]) == (1, False)
    assert 0.6 < fast["prefill_read_fraction"] < 0.8  # with the starts and ends, which are whole
    assert (fast["flag"], fast["changes_outputs"]) == ("--preset fast", True)
    assert "as --prefill-density fixed it" in done.stdout


@pytest.mark.parametrize(
    ("presets", "settings", "sweeps", "others"),
    [
        (["dense"], HALF, [], {"dense-sparse-prefill": 0.5}),
        (["dense", "sparse"], HALF, [], {"dense-sparse-prefill": 0.5, "sparse": 0.5}),
        (["fast", "auto"], {"sparse_prefill_from": 9}, [], {"fast": 0.9, "auto": 1}),
        ([], {}, [SWEEP], {f"auto {SWEEP}": 0.5}),
        ([], {}, [SWEEP, "key-bits=4"], {f"sparse {SWEEP} key-bits=4": 0.5}),
    ],
)
def test_the_reference_is_never_prefilled_sparsely(presets, settings, sweeps, others):
    arms = build_arms(presets, settings, sweeps)
    assert {arm.name: arm.prefill.sparse_prefill for arm in arms} == {"dense": 1} | others


def test_compare_prices_a_share_and_saves_it(job, tmp_path, monkeypatch):
    monkeypatch.setattr(Report, "speed_of", lambda _, arm: 1 / arm.prefill_read_fraction)
    flags = "--dense", "--sweep", "sparse-prefill=0.3,0.95", "--sparse-prefill-from", 0
    files = "--output-json", tmp_path / "report.json", "--save-preset", tmp_path / "tuned.yaml"
    done = gen("compare", *job, *flags, *files, "--max-kl", 100)
    dense, thin, thick = json.loads((tmp_path / "report.json").read_text())["modes"].values()
    assert thin["kl_mean"] > thick["kl_mean"] > dense["kl_mean"] == 0
    assert thin["prefill_read_fraction"] < thick["prefill_read_fraction"] < 1
    assert f"{thin['prefill_read_fraction']:.0%}" in done.stdout
    tuned = Options.resolve(tmp_path / "tuned.yaml", {})
    assert tuned.tuning == {"sparse_prefill": 0.3, "sparse_prefill_from": 0}
    assert "the whole job at" in " ".join((tmp_path / "tuned.yaml").read_text().split())
