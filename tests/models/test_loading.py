import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from sparsegen.runtime import Request, SetupError
from support.checkpoints import edit_json, save_tiny
from support.engines import generate, load, prompts, token_ids


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


def answers(folder, **settings):
    return token_ids(load(folder, **settings), prompts(200), max_tokens=12)


def test_sharded_weights(tiny, tmp_path):
    save_tiny("llama", tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert answers(tmp_path) == answers(tiny("llama"))


@pytest.mark.parametrize(
    "name", ["llama3", "llama-linear", "qwen2-yarn", "qwen2-half-sliding", "neox", "deepseek-v3"]
)
def test_configs_saved_by_transformers_4(tiny, tmp_path, name):
    config = shutil.copytree(tiny(name), tmp_path / name) / "config.json"
    rope = json.loads(config.read_text())["rope_parameters"]
    older = {"rotary_emb_base" if name == "neox" else "rope_theta": rope.pop("rope_theta")}
    if name == "neox":
        older["rotary_pct"] = rope["partial_rotary_factor"]
    rope["type"] = rope.pop("rope_type")
    older["rope_scaling"] = None if rope["type"] == "default" else rope
    edit_json(config, remove=("rope_parameters", "layer_types", "dtype"), **older)
    assert answers(config.parent) == answers(tiny(name))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "mamba"}, "'mamba'"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config is for 'awq'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "without a weight_block_size"),
        ({"remove": ["hidden_size"]}, "hidden_size"),
        ({"intermediate_size": 7}, r"gate_proj.weight has shape \[96, 64\]"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(folder, change, named):
    edit_json(folder / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        load(folder)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("deepseek-v2", {"topk_method": "noaux_tc"}, "'noaux_tc'"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "'softmax'"),
        ("deepseek-v3", {"n_group": 3}, "1 of 3 equal groups"),
        ("deepseek-v3", {"num_experts_per_tok": 5}, "5 of 8 experts"),
        ("deepseek-v3", {"n_routed_experts": 10}, r"gate.weight has shape \[8, 64\]"),
        ("deepseek-v32", {"q_lora_rank": None}, "needs a q_lora_rank"),
        ("glm-dsa", {"indexer_types": ["shared", "full", "full"]}, "first layer"),
        ("glm-lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
    ],
)
def test_experts_and_indexers_that_cannot_be_followed(tiny, tmp_path, name, change, named):
    folder = shutil.copytree(tiny(name), tmp_path / name)
    edit_json(folder / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        load(folder)


@pytest.mark.parametrize(
    "schedule", [{"index_topk_pattern": "FSF"}, {"index_topk_freq": 2, "index_skip_topk_offset": 1}]
)
def test_shared_indexers_however_the_config_names_them(tiny, tmp_path, schedule):
    folder = shutil.copytree(tiny("glm-dsa"), tmp_path / "model")
    edit_json(folder / "config.json", remove=["indexer_types", "index_topk_pattern"], **schedule)
    assert answers(folder) == answers(tiny("glm-dsa"))


def test_a_missing_tensor_is_named(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_proj.weight"]
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    with pytest.raises(SetupError, match=r"layers\.1\.self_attn\.k_proj\.weight is missing"):
        load(folder)


@pytest.mark.parametrize("filename", ["config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_or_missing_file_is_named(folder, filename):
    path = folder / filename
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SetupError, match=filename):
        load(folder)
    path.unlink()
    with pytest.raises(SetupError, match=filename):
        load(folder)


def test_the_tokenizers_end_token_counts_too(folder):
    edit_json(folder / "tokenizer_config.json", eos_token="!")
    edit_json(folder / "generation_config.json", eos_token_id=[7, 9])
    assert load(folder).model.end_tokens == {0, 7, 9}


def test_row_over_flag_over_preset_over_checkpoint(folder):
    edit_json(
        folder / "generation_config.json", do_sample=True, top_k=5, top_p=0.5, max_new_tokens=3
    )
    engine = load(folder, preset="resa", temperature=2.0)
    settings = engine.stats.settings
    assert (settings["temperature"], settings["top_p"], settings["top_k"]) == (2.0, 0.9, 5)
    results = generate(engine, [Request(prompt="a"), Request(prompt="a", max_tokens=5)])
    assert [len(result.token_ids) for result in results] == [3, 5]
    assert load(folder).stats.settings["temperature"] == 1.0
    edit_json(folder / "generation_config.json", do_sample=False, temperature=0.7)
    assert load(folder).stats.settings["temperature"] == 0.0
    edit_json(folder / "generation_config.json", repetition_penalty=1.1, min_p=0.2)
    settings = load(folder).stats.settings
    assert (settings["repetition_penalty"], settings["min_p"]) == (1.1, 0.0)
