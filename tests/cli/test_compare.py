import json
import shutil
from statistics import median

import pytest
import yaml

from sparsegen.runtime.compare import comparison
from sparsegen.runtime.compare.outcome import FreeRun
from sparsegen.runtime.compare.tasks import builtin_cases
from support.checkpoints import edit_json
from support.command import gen, read_rows, write_rows
from support.engines import THIN, load, prompts

SPARSITY = THIN | {"sparse_from": 50}  # the shortest row stays dense
FLAGS = [f"--{k.replace('_', '-')}={v}" for k, v in SPARSITY.items() if k != "sparse_ratio"]
ROWS = [{"prompt_token_ids": row} for row in prompts(100, 150, 9)]


@pytest.fixture
def compare(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(comparison.SHORT_JOB_S, "cpu", 0)

    def run(rows, *arguments):
        source = [write_rows(tmp_path / "rows.jsonl", *rows)] if rows is not None else []
        usual = ["-m", tiny("llama"), "--device", "cpu", "--max-tokens", 20]
        report = tmp_path / "report.json"
        done = gen("compare", *source, *usual, "--output-json", report, *arguments)
        return done, json.loads(report.read_text()) if report.exists() else None

    return run


@pytest.fixture
def results(tiny, tmp_path):
    def run(*arguments):
        usual = ["-m", tiny("llama"), "--device", "cpu", "--max-tokens", 20, "--overwrite"]
        assert (
            gen("run", write_rows(tmp_path / "in.jsonl", *ROWS), *usual, *arguments).exit_code == 0
        )
        return read_rows(tmp_path / "in.out.jsonl")

    return run


@pytest.fixture
def long_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=700)
    return folder


def test_the_figures_are_those_of_gen_run(compare, results, tmp_path):
    dense, sparse = results("--dense"), results(*FLAGS)
    rows = [row | {"answer": result["text"]} for row, result in zip(ROWS, dense, strict=True)]
    modes = ["--dense", "--sparse", "--lossless", "--draft-tokens", 3]
    done, report = compare(rows, *modes, *FLAGS, "--score", "exact", "--plot", "plot.png")
    assert (done.exit_code, report["format"], report["scored_rows"]) == (0, 1, 3)
    assert list(report["modes"]) == ["dense", "sparse", "lossless"]

    pairs = [(a["token_ids"], b["token_ids"]) for a, b in zip(dense, sparse, strict=True)]
    splits = [next(i for i in range(20) if a[i] != b[i]) for a, b in pairs if a != b]
    arm = report["modes"]["sparse"]
    assert 0 < arm["exact_match"] == pytest.approx(1 - len(splits) / 3) == arm["score"]
    assert arm["first_divergence"] == median(splits)
    assert arm["kl_interval"][0] < arm["kl_mean"] < arm["kl_interval"][1]
    assert arm["score_change_interval"][0] < arm["score_change"] < 0
    stats = json.loads((tmp_path / "in.out.stats.json").read_text())
    assert arm["kv_read_fraction"] == stats["kv_read_fraction"] < 1
    for exact in (report["modes"]["dense"], report["modes"]["lossless"], report["noise_floor"]):
        assert exact["kl_mean"] < 1e-8 < 0.01 < arm["kl_mean"]
        assert (exact["exact_match"], exact["top1_agreement"], exact["score"]) == (1, 1, 1)
    assert report["noise_floor"]["settings"]["max_num_seqs"] == 2
    assert f"{arm['kl_mean']:.4f}" in done.stdout
    assert f"Row {arm['divergent_rows'][0]['id']} (KL" in done.stdout
    assert all(char.isprintable() or char == "\n" for char in done.stdout)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_references_are_fed_and_bad_rows_are_left_out(compare):
    rows = [
        {"prompt": "abc", "reference": "seven b"},
        "{",
        {"prompt": "a" * 500, "reference": "cut off at the context limit"},
        {"prompt": "a" * 600},
        {"prompt": "abc", "answer": {"text": "b"}},
        {"prompt": "abc", "reference": None, "answer": ""},
    ]
    done, report = compare(rows)
    assert (done.exit_code, report["rows"], report["scored_rows"]) == (1, 3, 0)
    assert [row["line"] for row in report["left_out"]] == [2, 4, 5]
    assert report["modes"]["sparse"]["fed_tokens"] == 7 + 12 + 20
    assert "sparse: sparsity never engaged" in done.stdout


def test_a_row_that_outgrows_the_cache_is_left_out(compare):
    _, report = compare(ROWS, "--kv-cache-tokens", 160)
    assert [row["error"]["code"] for row in report["left_out"]] == ["cache_too_small"]
    assert report["modes"]["dense"]["output_tokens"] == 40


def test_all_arms_sample_alike(compare):
    done, report = compare(ROWS, "--preset", "resa", "--temperature", 0.9)
    assert "resa's top_p will not apply" in done.stderr
    assert report["modes"]["resa"]["exact_match"] == 1


@pytest.mark.parametrize(("speed", "is_said"), [(0.994, True), (0.996, False)])
def test_a_mode_is_called_slower_only_if_its_figure_shows_it(compare, monkeypatch, speed, is_said):
    rate = property(lambda run: speed if run.stats.sparse_tokens else 1)
    monkeypatch.setattr(FreeRun, "decode_rate", rate)
    done, _ = compare(ROWS[:1], "--sparse", *FLAGS)
    assert ("decoding was slower than dense" in done.stdout) == is_said
    assert "at 1.00x its speed" not in done.stdout


def test_a_sweep_saves_the_fastest_setting_within_the_bound(
    compare, results, monkeypatch, tmp_path
):
    def rate(run):  # a stand-in for the clock, by which 1 would win if it had engaged
        return {0.1: 3, 0.6: 2, 0.8: 0.5, 1: 9, None: 1}[run.stats.settings.get("sparse_ratio")]

    monkeypatch.setattr(FreeRun, "decode_rate", property(rate))
    sweep = [*FLAGS, "--sweep", "sparse-ratio=0.1, 0.6,0.8,1", "--overwrite"]
    done, report = compare(ROWS, *sweep, "--max-kl", 0)
    assert report["chosen"] == "dense"
    assert "sparse-ratio=0.8: decoding was slower than dense, at 0.50x" in done.stdout

    kls = [arm["kl_mean"] for arm in report["modes"].values()]
    assert kls[1] > kls[2] > kls[3] > kls[4]
    _, report = compare(ROWS, *sweep, "--max-kl", (kls[1] + kls[2]) / 2)
    assert report["chosen"] == "sparse sparse-ratio=0.6"
    assert yaml.safe_load((tmp_path / "tuned.yaml").read_text())["format"] == 1
    assert results("--preset", "tuned.yaml") == results(*FLAGS, "--sparse-ratio", 0.6)

    done, _ = compare(ROWS, "--max-kl", 1)
    assert (done.exit_code, "tuned.yaml exists" in done.stderr) == (2, True)


def test_what_was_measured_before_a_failure_is_kept(compare):
    lossless = ["--lossless", "--draft-tokens", 20, "--max-num-batched-tokens", 16]
    done, report = compare(ROWS, "--sparse", *lossless, *FLAGS, "--sweep", "key-bits=2,4")
    assert done.exit_code == 2
    assert list(report["modes"]) == ["dense", "sparse key-bits=2", "sparse key-bits=4"]


def test_the_built_in_tasks_run_without_a_file(compare, long_model):
    done, report = compare(None, "-m", long_model, "--limit", 3, *FLAGS)
    assert (done.exit_code, report["prompt_tokens"], report["scored_rows"]) == (0, 3 * 680, 2)
    assert report["modes"]["sparse"]["fed_sparse_tokens"] == 3 * 19


def test_the_built_in_tasks_are_seeded_and_can_be_solved(long_model):
    engine = load(long_model)
    cases = builtin_cases(engine, None, None)
    assert cases == builtin_cases(engine, None, None)
    assert cases != builtin_cases(load(long_model, seed=1), None, None)

    def text(tokens):
        return engine.model.tokenizer.continuation([], tokens)

    for retrieval, copying in zip(cases[::3], cases[1::3], strict=True):
        cue = text(retrieval.prompt).rpartition("A: ")[2]
        assert f"{cue} is {retrieval.answer.accepted[0]}." in text(retrieval.prompt)
        assert text(copying.prompt[-8:] + copying.reference) in text(copying.prompt)
        assert copying.answer.is_in(text(copying.reference))
        assert not copying.answer.is_in(text(retrieval.prompt))


@pytest.mark.parametrize(
    ("rows", "arguments", "words"),
    [
        (ROWS, ["--sweep", "temperature=1"], "sparse-ratio"),
        (ROWS, ["--sweep", "sparse-ratio=0.1,2"], "sparse_ratio"),
        (ROWS, ["--sweep", "min-blocks=1,2", "--min-blocks", 3], "given twice"),
        (ROWS, ["--sweep", "min-blocks=" + ",".join(map(str, range(65)))], "fewer values"),
        (ROWS, ["--score", "bleu"], "exact, contains, number"),
        (ROWS, ["--score", "exact"], "no row has"),
        (ROWS, ["--max-kl", "nan"], "0 or more"),
        (ROWS, ["--save-preset", "a.yaml"], "needs --max-kl"),
        (ROWS, ["--max-kl", 1, "--save-preset", "report.json"], "same name"),
        (ROWS, ["--output-json", "rows.jsonl"], "it is the input"),
        (ROWS, ["--max-tokens", 0], "no tokens"),
        ([{"question": "a"}], [], "--prompt-field"),
        ([], [], "no row"),
        (None, [], "give a file"),
        (None, ["--chat"], "need a file"),
    ],
)
def test_mistakes(compare, rows, arguments, words):
    done, report = compare(rows, *arguments)
    assert (done.exit_code, words in done.stderr, report) == (2, True, None)


def test_budgets_are_swept_beside_other_modes(compare, tmp_path):
    sweeps = ["--sweep", "kv-budget=40,400", "--sweep", "evict-by=score,age"]
    done, report = compare(ROWS, "--sparse", "--evict", *sweeps, "--compress-prompts")
    modes = report["modes"]
    names = [f"evict kv-budget={n} evict-by={by}" for n in (40, 400) for by in ("score", "age")]
    assert (done.exit_code, list(modes)) == (0, ["dense", "sparse", *names])
    assert [arm["peak_row_tokens"] for arm in modes.values()] == [169, 169, 40, 40, 169, 169]
    by_score, by_age, roomy, _ = (modes[name] for name in names)
    assert by_age["kl_mean"] != by_score["kl_mean"] > 0.01 > 1e-8 > roomy["kl_mean"]
    assert done.stdout.count("nothing was evicted") == 2


def test_an_evicting_arm_is_saved_as_a_preset(compare, results, monkeypatch):
    monkeypatch.setattr(FreeRun, "decode_rate", property(lambda run: 1 + run.stats.evictions))
    done, report = compare(ROWS, "--sweep", "kv-budget=40,400", "--max-kl", 100)
    assert (done.exit_code, report["chosen"]) == (0, "evict kv-budget=40")
    assert results("--preset", "tuned.yaml") == results("--evict", "--kv-budget", 40)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--kv-budget", 40], "add --evict"),
        (["--sparse", "--sweep", "kv-budget=40,50"], "add --evict"),
        (["--evict", "--sweep", "sparse-ratio=0.1,0.2"], "has a use for sparse-ratio"),
    ],
)
def test_a_setting_that_no_arm_uses_is_refused(compare, arguments, cause):
    done, _ = compare(ROWS, *arguments)
    assert (done.exit_code, cause in " ".join(done.stderr.split())) == (2, True)


@pytest.mark.usefixtures("forked_ranks")
def test_ranks_are_compared_as_one_is(compare):
    flags = [*FLAGS, "--max-tokens", 11]  # past one rectification
    alone, several = (compare(ROWS[::2], *flags, "--tensor-parallel-size", n)[1] for n in (1, 2))
    expected = alone["modes"]["sparse"]["kl_mean"]
    assert several["modes"]["sparse"]["kl_mean"] == pytest.approx(expected, rel=1e-3)
    assert several["modes"]["sparse"]["settings"]["tensor_parallel_size"] == 2
