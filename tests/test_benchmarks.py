"""The scripts that write benchmarks/results, and those that read it."""

import gc
import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from sparsegen.runtime.bench.workloads import read_shape
from sparsegen.runtime.config.settings import Placement
from sparsegen.runtime.engine.loading import read_outline
from support.checkpoints import GROUPED


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    monkeypatch.setattr("records.wait_for_device", lambda: None)
    monkeypatch.setattr("whole_jobs.CAPACITY", {"max_model_len": 256})
    monkeypatch.chdir(tmp_path)
    Path("tiny.yaml").write_text(yaml.safe_dump(GROUPED | {"model_type": "llama"}))
    sizes = {"num_prompts": 4, "num_prefixes": 2, "prefix_len": 64, "input_len": 4, "output_len": 5}
    workload = sizes | {"shape": "tiny.yaml", "warm_up_prompts": 1, "sampling": {"top_p": 0.9}}
    Path("qa-tiny.yaml").write_text(yaml.safe_dump(workload))

    def run(name, words):
        output = Path(f"{name.replace('_', '-')}.json")
        arguments = [name, *words.split(), "--commit", "abc", "--output", str(output)]
        monkeypatch.setattr(sys, "argv", arguments)
        import_module(name).main()
        return json.loads(output.read_text())["results"]

    yield run
    gc.unfreeze()


@pytest.fixture
def vllm_batches(monkeypatch):
    """What a stand-in for vLLM is asked to generate."""
    batches = []

    class LLM:
        def __init__(self, folder, **settings):
            config = json.loads(Path(folder, "config.json").read_text())
            assert (config["architectures"], config["dtype"]) == (["LlamaForCausalLM"], "bfloat16")

        def generate(self, prompts, settings, use_tqdm):
            rows = list(zip(prompts, settings, strict=True))
            batches.append(
                [(p["prompt_token_ids"], s.max_tokens, s.top_p, s.logprobs) for p, s in rows]
            )
            samples = (SimpleNamespace(token_ids=[0] * row.max_tokens) for row in settings)
            return [SimpleNamespace(outputs=[one], num_cached_tokens=None) for one in samples]

    module = SimpleNamespace(LLM=LLM, SamplingParams=SimpleNamespace, __version__="0.26.0")
    monkeypatch.setitem(sys.modules, "vllm", module)
    return batches


def test_both_engines_get_the_same_rows(script, vllm_batches, monkeypatch):
    engine, our_batches = import_module("whole_jobs").Engine, []
    generate = engine.generate

    def noted(self, rows):
        our_batches.append([(r.prompt_token_ids, r.max_tokens, r.top_p, r.logprobs) for r in rows])
        return generate(self, rows)

    monkeypatch.setattr(engine, "generate", noted)
    script("whole_jobs", "sparsegen qa-tiny.yaml --modes dense,sparse --logprobs 2")
    results = script("whole_jobs", "vllm qa-tiny.yaml --logprobs 2")
    assert our_batches == 2 * vllm_batches
    assert [len(batch) for batch in vllm_batches] == [1, 4, 4]
    assert [(row["workload"], row["mode"], row["output_tokens"]) for row in results] == [
        ("qa-tiny", mode, 20) for mode in ("dense", "sparse", "vllm")
    ]
    assert results[0]["stats"]["cached_prompt_tokens"] == 2 * 64
    assert results[2]["versions"]["vllm"] == "0.26.0"


@pytest.mark.parametrize("name", ["qwen3.5-9b", "gemma3-12b", "30b-a3b", "gpt-oss-20b"])
def test_vllm_is_given_the_model_that_we_time(script, name):
    shape = read_shape(name, 131_072)
    import_module("vllm_shapes").save_for_vllm(shape, None, ".")
    saved = json.loads(Path("config.json").read_text())
    ours, theirs = (read_outline(name, Placement(), each).config for each in (shape, saved))
    assert repr(theirs.layers) == repr(ours.layers)  # a Rope equals only itself


def test_rows_take_turns_among_the_adapters(script, monkeypatch):
    engine, names = import_module("whole_jobs").Engine, []
    generate = engine.generate

    def noted(self, rows):
        names.append([self.model.adapters.numbers[row.lora_name] for row in rows])
        return generate(self, rows)

    monkeypatch.setattr(engine, "generate", noted)
    [result] = script("whole_jobs", "sparsegen qa-tiny.yaml --adapters 3")
    assert (names[-1], result["adapters"]) == ([1, 2, 3, 1], 3)


def test_a_fixed_density_gets_a_column_of_its_own(script, capsys):
    script("whole_jobs", "sparsegen qa-tiny.yaml --modes fast --prefill-density 0.3")
    script("whole_jobs", "sparsegen qa-tiny.yaml --modes fast")
    import_module("tables").main(Path())
    heading = "| Job | `--preset fast`, at a density of 30% | `--preset fast` |"
    assert heading in capsys.readouterr().out


def test_step_times_and_their_table(script, capsys):
    words = "tiny.yaml --modes sparse,dense --contexts 32 --rows 2,9000"
    script("step_times", words)
    results = script("step_times", words)
    assert [(row["mode"], row["rows"]) for row in results] == [("sparse", 2), ("dense", 2)] * 2
    import_module("tables").main(Path())
    sparse, dense = (row["ms_per_step"] for row in results[2:])
    printed = capsys.readouterr().out
    assert "9000 x 32: does not fit" in printed
    assert f"| tiny, 2 x 32 | {dense:.2f} | {sparse:.2f} ({dense / sparse:.2f}x) |" in printed
