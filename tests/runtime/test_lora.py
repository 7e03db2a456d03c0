"""LoRA adapters, against PEFT."""

import copy
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.models.lora.applying import BatchedLora, MergedLora
from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.engine.forcing import Script, forced_states
from support.adapters import save_adapter
from support.checkpoints import edit_json, oracle, oracle_logits
from support.engines import THIN, generate, load, prompts
from support.fp8 import fp8_layer
from support.targets import GPU, TRITON, TWINS

PATTERNS = {
    "rank_pattern": {r"1\.mlp\.up_proj": 20, "up_proj": 2},
    "alpha_pattern": {"[qv]_proj": 11.5},
    "use_rslora": True,
}
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture(scope="module")
def llama(tiny, tmp_path_factory):
    """Its adapters' folders, and PEFT's models. Both are by name."""
    folder = tmp_path_factory.mktemp("adapters")
    options = {"all": {}, "patterns": PATTERNS, "few": {"target_modules": ["v_proj", "up_proj"]}}
    models = {
        name: save_adapter(tiny("llama"), folder / name, seed, **own)
        for seed, (name, own) in enumerate(options.items())
    }
    return {name: folder / name for name in options}, models | {None: oracle(tiny("llama"))}


def assert_as_peft(engine, models, lengths=(37, 21), max_tokens=3):
    """Every prompt runs with every adapter, so a page of another would be found if it could be."""
    rows = [(name, prompt) for prompt in prompts(*lengths) for name in models]
    settings = {"max_tokens": max_tokens, "logprobs": 0, "ignore_eos": True}
    requests = [Request(prompt_token_ids=ids, lora_name=name, **settings) for name, ids in rows]
    for (name, prompt), result in zip(rows, generate(engine, requests), strict=True):
        logprobs = oracle_logits(models[name], prompt, result.token_ids).log_softmax(1)
        expected = logprobs[range(max_tokens), result.token_ids].tolist()
        assert result.logprobs == pytest.approx(expected, abs=1e-4), name


@pytest.mark.parametrize("target", [TWINS, TRITON])
def test_rows_of_different_adapters_run_in_one_batch(tiny, llama, target):
    folders, models = llama
    engine = load(tiny("llama"), target, lora=folders)
    lengths = (70, 21) if target == GPU else (18,)
    assert_as_peft(engine, models, lengths, max_tokens=2)
    assert engine.stats.peak_running_rows == len(models) * len(lengths)
    assert engine.stats.cached_prompt_tokens == 0
    if target.backend == "torch" or target == GPU:
        assert_as_peft(engine, models, lengths, max_tokens=6)
        assert engine.stats.cached_prompt_tokens > 0
        assert (engine.stats.graph_steps > 0) == (target == GPU)


def test_adapters_differ_by_far_more_than_the_tolerance(llama):
    [prompt] = prompts(18)
    logits = [oracle_logits(model, prompt, [0]) for model in llama[1].values()]
    assert torch.pdist(torch.cat(logits), torch.inf).min() > 0.05


@pytest.mark.parametrize("name", ["gpt2", "neox", "glm4", "phi3", "gemma3", "qwen3.5"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_fused_reordered_and_transposed_matrices(tiny, tmp_path, name):
    model = save_adapter(tiny(name), tmp_path)
    merged, batched = load(tiny(name), lora=tmp_path), load(tiny(name), lora=f"a={tmp_path}")
    assert isinstance(merged.model.decoder.lora, MergedLora)
    assert_as_peft(merged, {None: model})
    assert isinstance(batched.model.decoder.lora, BatchedLora)
    assert_as_peft(batched, {"a": model, None: oracle(tiny(name))})


def test_only_a_merged_adapter_reaches_the_latent_expansion_and_the_head(tiny, tmp_path):
    targets = ["q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "lm_head"]
    model = save_adapter(tiny("deepseek-v3"), tmp_path, target_modules=targets)
    assert_as_peft(load(tiny("deepseek-v3"), lora=tmp_path), {None: model})
    with pytest.raises(SetupError, match=r"cannot be used: lm_head.*kv_b_proj.*beside other"):
        load(tiny("deepseek-v3"), lora={"a": tmp_path})


@pytest.mark.usefixtures("forked_ranks")
def test_an_adapter_without_a_name_serves_the_rows_that_choose_none(tiny, llama):
    folders, models = llama
    settings = {"lora": [folders["all"], f"few={folders['few']}"], "tensor_parallel_size": 2}
    with closing(load(tiny("llama"), **settings)) as engine:
        assert_as_peft(engine, {None: models["all"], "few": models["few"]})


def test_an_adapter_is_not_quantised_with_the_weights(tiny, llama):
    model = copy.deepcopy(llama[1]["all"])
    for name, weight in model.state_dict().items():
        if name.endswith("base_layer.weight"):
            weight.copy_(fp8_layer(weight, weight.shape[1], largest=448)[1])
    assert_as_peft(load(tiny("llama"), lora=llama[0]["all"], quantization="fp8"), {None: model})


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_an_adapter_reaches_the_gates_that_stay_unquantised(tiny, tmp_path, name):
    model = save_adapter(tiny(name), tmp_path, target_modules=r".*\.in_proj_(a|b|ba)")
    engine = load(tiny(name), lora=tmp_path, quantization="fp8")
    merged = load(tiny(name), quantization="fp8")
    merged.update_weights(model.merge_and_unload().state_dict())
    [ours], [expected] = (
        each.complete(["The same prompt"], max_tokens=3, logprobs=0) for each in (engine, merged)
    )
    assert ours.logprobs == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_comparison_feeds_each_row_to_its_own_adapter(tiny, llama):
    (prompt, fed), engine = prompts(20, 1), load(tiny("llama"), lora=llama[0])
    [(_, states)] = forced_states(engine, [Script(1, prompt, fed, "few")])
    [logits] = engine.runner.logits(states)
    torch.testing.assert_close(
        logits, oracle_logits(llama[1]["few"], prompt, fed), atol=1e-4, rtol=0
    )


def test_preemption_and_rectification_keep_a_rows_adapter(tiny, llama):
    rows = [
        Request(prompt_token_ids=prompt, lora_name=name, max_tokens=30, ignore_eos=True)
        for prompt, name in zip(prompts(40, 41, 42), llama[0], strict=True)
    ]
    tight = load(tiny("llama"), lora=llama[0], kv_cache_tokens=190, **THIN)
    together = [row.token_ids for row in generate(tight, rows)]
    assert tight.stats.preemptions > 0 < tight.stats.rectifications
    for row, tokens in zip(rows, together, strict=True):
        merged = load(tiny("llama"), lora=llama[0][row.lora_name], **THIN)
        row.lora_name = None
        assert generate(merged, [row])[0].token_ids == tokens


def test_continuations_are_scored_with_the_rows_adapter(tiny, llama):
    (prompt, ending), engine = prompts(20, 3), load(tiny("llama"), lora=llama[0])
    row = Request(prompt_token_ids=prompt, score_continuations=[ending], lora_name="few")
    logprobs = oracle_logits(llama[1]["few"], prompt, ending).log_softmax(1)[range(3), ending]
    [result] = engine.generate([row])
    assert result.continuations[0].logprob == pytest.approx(logprobs.sum().item(), abs=1e-4)


def test_a_merged_adapter_stays_through_an_update(tiny, llama, tmp_path):
    folder = shutil.copytree(llama[0]["all"], tmp_path / "lr=0.1")
    engine = load(tiny("llama"), lora=str(folder))
    (folder / WEIGHTS).write_bytes(b"")
    engine.update_weights(tiny("llama"))
    assert_as_peft(engine, {None: llama[1]["all"]})


def test_an_unknown_name_fails_only_its_row(tiny, llama):
    rows = [{"prompt": "a", "lora_name": name, "max_tokens": 1} for name in ("fwe", "few", 3, "")]
    errors = [row.error for row in load(tiny("llama"), lora=llama[0]).complete(rows)]
    assert [bool(error) for error in errors] == [True, False, True, False]
    assert "'fwe', but the job's named adapters are: all, patterns, few" in errors[0].message
    assert "are: none" in load(tiny("llama")).complete(rows[1:2])[0].error.message


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("bias", "lora_only"),
        ("modules_to_save", ["lm_head"]),
        ("target_parameters", ["experts.down_proj"]),
        ("alora_invocation_tokens", [1]),
        ("init_lora_weights", "pissa_niter_4"),
        ("peft_type", "IA3"),
        ("lora_alpha", "high"),
        ("r", 0),
    ],
)
def test_other_mathematics_is_refused_by_name(tiny, llama, tmp_path, option, value):
    folder = shutil.copytree(llama[0]["few"], tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", **{option: value})
    with pytest.raises(SetupError, match=f"cannot load the adapter .*{option}"):
        load(tiny("llama"), lora=folder)


def test_tensors_that_do_not_fit_are_refused_by_name(tiny, llama, tmp_path):
    folder = shutil.copytree(llama[0]["few"], tmp_path / "adapter")
    good = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    down, up = sorted(good)[:2]
    for tensors, cause in [
        (good | {"model.embed_tokens.lora_embedding_A": torch.ones(2)}, "lora_embedding_A"),
        (good | {down: good[down][:, 1:].contiguous()}, r"lora_A.weight has shape \[4, "),
        (good | {up: good[up].repeat(1, 2)}, "but its rank is 4"),
        ({down: good[down]}, "lora_B.weight is missing"),
        ({}, "it has no tensors"),
    ]:
        save_file(tensors, folder / WEIGHTS)
        with pytest.raises(SetupError, match=f"the adapter {folder}: .*{cause}"):
            load(tiny("llama"), lora=folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(SetupError, match="pickled weights are never loaded"):
        load(tiny("llama"), lora=folder)
    with pytest.raises(SetupError, match="two adapters have no name"):
        load(tiny("llama"), lora=[folder, folder])


def test_a_tied_head_takes_no_adapter(tiny, tmp_path):
    with pytest.warns(UserWarning, match="tie"):
        save_adapter(tiny("llama-biased-tied"), tmp_path, target_modules=["lm_head"])
    with pytest.raises(SetupError, match="cannot be used: lm_head"):
        load(tiny("llama-biased-tied"), lora=tmp_path)
