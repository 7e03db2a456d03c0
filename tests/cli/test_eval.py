"""`gen eval` and its model class, against the harness's own `hf` back end."""

import json
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest

from sparsegen.runtime import SetupError
from support.checkpoints import edit_json, oracle, save_tiny
from support.command import gen
from support.engines import load

TASKS = CHOICE, GENERATION, PERPLEXITY = "shop_choice", "shop_generation", "shop_perplexity"
CONTEXT = 160  # prompts are cut to fit, and the longer text takes three windows


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny("llama", tmp_path_factory.mktemp("evaluated"))
    settings = {"eos_token": "~", "tokenizer_class": "PreTrainedTokenizerFast"}
    edit_json(folder / "tokenizer_config.json", **settings)
    return folder


@pytest.fixture
def tasks(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    import_module("harness_tasks").write_tasks(tmp_path, questions=3, stories=8)
    return tmp_path


def test_scores_are_those_of_the_hf_back_end_in_modes_side_by_side(model, tasks, monkeypatch):
    from lm_eval.evaluator import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda _: None)  # it runs pip
    flags = f"--dense --evict --kv-budget 64 --max-model-len {CONTEXT} --limit 2 --num-fewshot 2"
    files = ["--include-path", tasks, "--output-json", tasks / "out.json", "--log-samples"]
    done = gen("eval", "-m", model, "--tasks", ",".join(TASKS), *flags.split(), *files)
    assert done.exit_code == 0, done.output
    ours = json.loads((tasks / "out.json").read_text())
    theirs = simple_evaluate(
        model=HFLM(oracle(model), tokenizer=str(model), max_length=CONTEXT),
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=tasks, include_defaults=False),
        limit=2,
        num_fewshot=2,
    )

    def answers(output, task):
        return [answer for sample in output["samples"][task] for [answer] in sample["resps"]]

    for task in TASKS:
        scores = {key: x for key, x in theirs["results"][task].items() if not isinstance(x, str)}
        assert {key: ours["results"][task][key] for key in scores} == pytest.approx(scores, 1e-4)
        for own, other in zip(answers(ours, task), answers(theirs, task), strict=True):
            assert own == pytest.approx(other, abs=1e-3)
    assert all(answers(ours, GENERATION))

    dense, evict = ours["modes"]["dense"], ours["modes"]["evict"]
    assert (ours["format"], dense["results"]) == (1, ours["results"])
    assert (dense["sparse_tokens"], evict["sparse_tokens"] > 0) == (0, True)
    assert answers(evict, GENERATION) != answers(dense, GENERATION)
    figures = [ours["results"][CHOICE][f"acc{kind},none"] for kind in ("", "_stderr")]
    line = "{} acc {:.4f} ± {:.4f} {:.4f} ± {:.4f}".format(CHOICE, *figures, *figures)
    assert line in " ".join(done.stdout.split())


def test_the_model_class_on_unusual_requests(model):
    from sparsegen.runtime.eval import EngineLM

    def asking(*arguments):
        return [SimpleNamespace(args=arguments)]

    harness = EngineLM(load(model, max_model_len=CONTEXT, temperature=1.0))
    [(whole, _)] = harness.loglikelihood(asking("", "A text"))
    rolling = harness.loglikelihood_rolling(asking("") + asking("A text"))
    assert rolling == [0.0, pytest.approx(whole)]
    greedy, sampled = {"max_gen_toks": 9}, {"max_gen_toks": 9, "temperature": 2.0}
    texts = harness.generate_until(asking("A", greedy) * 2 + asking("A", sampled) * 2)
    assert (texts[0] == texts[1], texts[2] == texts[3]) == (True, False)
    assert harness.apply_chat_template([{"role": "user", "content": "Hi"}]) == "user: Hi|"
    for settings, cause in [
        (greedy | {"num_beams": 2}, "beam search"),
        (greedy | {"top_p": 2}, "top_p"),
        ({}, "no room for a prompt"),
    ]:
        with pytest.raises(SetupError, match=cause):
            harness.generate_until(asking("A", settings))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tasks", ","], "names no task"),
        (["--include-path", "nowhere"], "nowhere is none"),
        (["--limit", "2.5"], "--limit takes"),
        (["--log-samples"], "needs --output-json"),
        (["--output-json", "nowhere/out.json"], "cannot write"),
        (["--dense", "--sparse", "--kv-budget", "64"], "add --evict"),
    ],
)
def test_bad_flags_are_refused_before_the_model_loads(flags, cause):
    done = gen("eval", "-m", "no/model", "--tasks", CHOICE, *flags)
    assert (done.exit_code, cause in done.stderr) == (2, True)


def test_two_modes_of_one_name_are_refused(tiny, tmp_path):
    (preset := tmp_path / "sparse.yaml").write_text("mode: lossless")
    flags = "-m", tiny("llama"), "--sparse", "--preset", preset
    assert "two modes are named sparse;" in gen("eval", "--tasks", "any", *flags).stderr
    assert "two arms are named sparse;" in gen("compare", *flags).stderr
