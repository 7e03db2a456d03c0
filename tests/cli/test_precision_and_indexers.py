"""What the commands make of FP8 flags, and of a model that has an indexer."""

import json

import pytest

from sparsegen.runtime.bench import suite
from sparsegen.runtime.bench.report import Ceilings
from sparsegen.runtime.compare import comparison
from sparsegen.runtime.io.identity import changed_settings
from support.command import gen, write_rows
from support.engines import prompts

FP8 = ["--quantization", "fp8", "--kv-cache-dtype", "fp8"]
SPARSE = ["--sparse-from", 0, "--min-blocks", 4, "--block-size", 4]


@pytest.fixture
def command(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(comparison.SHORT_JOB_S, "cpu", 0)
    monkeypatch.setattr(suite, "measure_ceilings", lambda device: Ceilings(1e9, 1e9))
    source = write_rows(tmp_path / "in.jsonl", *({"prompt_token_ids": x} for x in prompts(60, 90)))

    def run(name, model, *arguments):
        report = tmp_path / ("in.out.stats.json" if name == "run" else "report.json")
        usual = ["-m", tiny(model), "--device", "cpu", "--max-tokens", 10]
        usual += ["--overwrite"] if name == "run" else ["--output-json", report]
        done = gen(name, source, *usual, *arguments)
        return done, json.loads(report.read_text()) if done.exit_code == 0 else None

    return run


def test_compare_keeps_its_reference_unquantised(command):
    done, report = command("compare", "llama", "--dense", "--sparse", *FP8, *SPARSE)
    arms = report["modes"] | {"floor": report["noise_floor"]}
    precisions = {
        name: (arm["settings"]["quantization"], arm["settings"]["kv_cache_dtype"])
        for name, arm in arms.items()
    }
    plain, quantized = (None, "auto"), ("fp8", "fp8")
    assert precisions == {
        "dense": plain,
        "dense-fp8": quantized,
        "sparse": quantized,
        "floor": plain,
    }
    assert arms["floor"]["kl_mean"] < 1e-8 < 1e-4 < arms["dense-fp8"]["kl_mean"]
    assert arms["dense-fp8"]["kl_mean"] < arms["sparse"]["kl_mean"]
    assert "Every arm but dense has --quantization fp8 and --kv-cache-dtype fp8" in done.stdout


def test_a_tuned_preset_comes_with_its_fp8_flags(command, monkeypatch):
    monkeypatch.setattr("sparsegen.runtime.compare.session.fastest_within", lambda *_: "dense-fp8")
    done, _ = command("compare", "llama", "--dense", "--kv-cache-dtype", "fp8", "--max-kl", 1)
    assert "--preset tuned.yaml --kv-cache-dtype fp8" in " ".join(done.stderr.split())


def test_results_say_that_they_are_of_fp8(command):
    done, stats = command("run", "llama", *FP8)
    assert stats["settings"]["quantization"] == stats["settings"]["kv_cache_dtype"] == "fp8"
    assert "fp8" in done.stderr
    done, _ = command("bench", "llama", "--dense", "--repeats", 1, *FP8)
    assert "With --kv-cache-dtype fp8" in done.stdout


def test_a_job_stored_without_fp8_settings_is_not_resumed_with_them():
    stored = {"dtype": "float32"}
    assert changed_settings(stored, stored | {"quantization": None, "kv_cache_dtype": "auto"}) == {}
    assert changed_settings(stored, stored | {"quantization": "fp8"}) == {"quantization": None}


def test_with_an_indexer_the_default_mode_is_dense(command):
    assert command("run", "glm-dsa")[1]["mode"] == "dense"
    assert command("run", "glm-dsa", "--dry-run")[0].exit_code == 0
    _, report = command("bench", "glm-dsa", "--repeats", 1)
    assert [result["mode"] for result in report["results"]] == ["dense"]
    assert list(command("compare", "glm-dsa", *FP8)[1]["modes"]) == ["dense", "dense-fp8"]


@pytest.mark.parametrize("name", ["run", "bench", "compare"])
@pytest.mark.parametrize("mode", ["--sparse", "--lossless"])
def test_with_an_indexer_another_mode_is_refused(command, name, mode):
    done, _ = command(name, "deepseek-v32", mode)
    assert (done.exit_code, "indexer" in done.stderr) == (2, True)
