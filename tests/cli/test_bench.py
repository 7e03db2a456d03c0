import json

import pytest
import yaml

from sparsegen.runtime.bench import measure, suite
from sparsegen.runtime.bench.kernel_times import grouped
from sparsegen.runtime.bench.report import Ceilings
from support.checkpoints import GROUPED
from support.command import gen, write_rows


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(suite, "measure_ceilings", lambda device: Ceilings(1e10, 1e11))

    def run(*arguments):
        report = tmp_path / "report.json"
        done = gen("bench", *arguments, "--device", "cpu", "--output-json", report)
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.fixture
def shape(tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_text(yaml.safe_dump(GROUPED | {"model_type": "llama"}))
    return path


def test_modes_side_by_side_with_a_profile_and_a_plot(bench, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "PROBE_STEPS", 32)
    sizes = ["--input-len", 900, "--output-len", 32, "--num-prompts", 2, "--repeats", 2]
    extras = ["--apart", "--profile", "--plot", tmp_path / "plot.png"]
    done, report = bench("--shape", shape, *sizes, *extras, "--dense", "--preset", "resa")
    assert (done.exit_code, report["format"]) == (0, 1)
    dense, resa = report["results"]
    assert (dense["mode"], resa["mode"]) == ("dense", "resa")
    assert resa["kv_read_fraction"] < 0.5 < dense["kv_read_fraction"]
    for result in (dense, resa):
        assert (result["prompt_tokens"], result["output_tokens"]) == (1800, 66)
        assert result["decode_ms_per_step"] == pytest.approx(1000 * sum(result["seconds"]) / 2 / 32)
        assert f"{result['prefill_tokens_per_s']:,.0f}" in done.stdout
        assert list(result["step_ms_by_context"])[-2:] == ["450", "900"]
        for kind in ("selection", "rectification"):
            assert (result["profile_ms"][kind] > 0) == (result is resa)
    assert resa["speedup"] == pytest.approx(sum(dense["seconds"]) / sum(resa["seconds"]))
    assert f"{resa['speedup']:.2f}x" in done.stdout
    told = [(result["flag"], result["changes_outputs"]) for result in (dense, resa)]
    assert (told, report["advice"]) == ([("--dense", False), ("--preset resa", True)], None)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_random_cache_claims_no_prefill(bench, shape):
    sizes = ["--shape", shape, "--input-len", 50, "--output-len", 4]
    done, report = bench("--workload", "long-7b", *sizes, "--random-cache", "--dense")
    [result] = report["results"]
    assert (result["workload"], result["random_cache"]) == ("long-7b*", True)
    assert result["prefill_tokens_per_s"] is result["output_tokens_per_s"] is None
    assert "nothing was prefilled" in done.stdout


def test_a_file_of_prompts(bench, tiny, tmp_path):
    source = write_rows(tmp_path / "mine.jsonl", {"q": "abc"}, {"q": "de", "max_tokens": 2})
    done, report = bench(source, "-m", tiny("llama"), "--prompt-field", "q", "--max-tokens", 5)
    rows = [
        (r["workload"], r["mode"], r["prompt_tokens"], r["output_tokens"])
        for r in report["results"]
    ]
    assert rows == [("mine.jsonl", mode, 5, 7) for mode in ("dense", "sparse", "auto")]
    assert [result["flag"] for result in report["results"]] == ["--dense", "--sparse", ""]
    assert report["results"][0]["speedup"] == 1
    assert done.stdout.splitlines()[-1] == report["advice"]
    assert report["advice"].startswith("For mine.jsonl, use ")


def test_the_floor_of_a_file_counts_a_repeated_prompt_once(bench, tiny, tmp_path):
    def floor_s(*rows):
        source = write_rows(tmp_path / "mine.jsonl", *rows)
        _, report = bench(source, "-m", tiny("llama"), "--dense", "--max-tokens", 1, "--repeats", 1)
        [result] = report["results"]
        return result["seconds"][0] / result["floor_ratio"]

    one, other = {"prompt": "abcdef"}, {"prompt": "uvwxyz"}
    assert floor_s(one, other | {"n": 3}, one) == pytest.approx(2 * floor_s(one))


def test_kernels_alone(bench, monkeypatch):
    for name, size in {"HIDDEN": 64, "MLP": 64, "VOCABULARY": 100}.items():
        monkeypatch.setattr(grouped, name, size)
    monkeypatch.setitem(grouped.DECODE_SIZES, "cpu", [(2, 512)])
    _, report = bench("--kernels")
    decode = report["kernels"][0]
    assert (decode["kernel"], report["results"]) == ("dense decode", [])
    assert decode["bytes_per_s"] * decode["microseconds"] / 1e6 == pytest.approx(
        2 * 512 * 4 * 128 * 2 * 4
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--workload", "chat"], "chat-0.6b"),
        (["--apart", "--kv-cache-tokens", 1024], "lower --num-prompts"),
        (["--workload", "fewshot-7b", "--random-cache"], "shares no prefixes"),
        (["--max-tokens", 5], "--output-len"),
        (["--plot", "plot.gif"], ".png"),
        (["-m", "gpt2"], "not both"),
    ],
)
def test_mistakes(bench, shape, arguments, words):
    done, report = bench("--shape", shape, *arguments)
    assert (done.exit_code, words in done.stderr, report) == (2, True, None)


def test_eviction_shows_its_cache_and_its_cost(bench, shape):
    sizes = ["--shape", shape, "--input-len", 100, "--output-len", 60, "--num-prompts", 3]
    budget = ["--evict", "--kv-budget", 64, "--repeats", 1]
    done, report = bench(*sizes, *budget, "--dense", "--compress-prompts", "--profile")
    dense, evict = report["results"]
    assert (dense["peak_row_tokens"], evict["peak_row_tokens"]) == (159, 64)
    assert (dense["eviction_share"], dense["profile_ms"]["eviction"]) == (None, 0)
    assert 0 < evict["eviction_share"] < 1
    assert evict["profile_ms"]["eviction"] > 0 == evict["profile_ms"]["selection"]
    assert "scoring and compaction took" in done.stdout

    assert bench(*sizes, *budget, "--random-cache")[0].exit_code == 0
    assert bench(*sizes, *budget, "--apart", "--compress-prompts")[0].exit_code == 0
    done, _ = bench(*sizes, *budget, "--random-cache", "--compress-prompts")
    assert (done.exit_code, "skips prefill" in done.stderr) == (2, True)


@pytest.mark.usefixtures("forked_ranks")
def test_ranks_are_timed_over_a_random_cache(bench, shape):
    sizes = ["--shape", shape, "--input-len", 100, "--output-len", 4, "--num-prompts", 2]
    _, report = bench(*sizes, "--dense", "--random-cache", "--tensor-parallel-size", 2)
    [result] = report["results"]
    assert (result["settings"]["tensor_parallel_size"], result["output_tokens"]) == (2, 10)
