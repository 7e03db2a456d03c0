import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sparsegen.models.families import parse_config
from sparsegen.runtime import Request, SetupError
from support.checkpoints import edit_json, oracle, oracle_logits, save_tiny
from support.engines import generate, load, logits_by_prompt, prompts, token_ids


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


def assert_equals_transformers(folder):
    [row] = prompts(90)
    [output], [logits] = logits_by_prompt(load(folder, preset="dense"), [row], max_tokens=3)
    expected = oracle_logits(oracle(folder), row, output)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-4, rtol=1e-4)


def rewrite_tensors(folder, change):
    tensors = change(load_file(folder / "model.safetensors"))
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("dropped", [None, "lm_head.weight", "model.embed_tokens.weight"])
def test_a_tied_config_follows_what_is_stored(folder, dropped):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    rewrite_tensors(folder, lambda tensors: {n: x for n, x in tensors.items() if n != dropped})
    assert_equals_transformers(folder)
    assert load(folder).model.decoder.vocabulary.is_tied == bool(dropped)


def test_dynamic_rope_runs_within_the_native_length(folder):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 500.0}
    edit_json(folder / "config.json", rope_parameters=dynamic)
    assert_equals_transformers(folder)
    with pytest.raises(SetupError, match="the model holds 512"):
        load(folder, max_model_len=513)


def test_a_mistral_obeys_its_layer_types(tiny, tmp_path):
    folder = shutil.copytree(tiny("ministral"), tmp_path / "model")
    edit_json(folder / "config.json", model_type="mistral")
    assert_equals_transformers(folder)


@pytest.mark.parametrize(
    ("name", "types", "named"),
    [
        ("llama", ["linear_attention"] * 2, "'linear_attention'"),
        ("llama", ["sliding_attention"] * 2, "sliding_window"),
        ("gemma3", ["full_attention"], "1 entries, for 3 layers"),
        ("deepseek-v3", ["sliding_attention"] * 3, "'sliding_attention'"),
    ],
)
def test_layer_types_that_cannot_be_followed(tiny, tmp_path, name, types, named):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_json(folder / "config.json", layer_types=types)
    with pytest.raises(SetupError, match=named):
        load(folder)


@pytest.mark.parametrize(
    ("name", "option"),
    [
        ("llama", "final_logit_softcapping"),
        ("gemma3", "attn_logit_softcapping"),
        ("gemma3", "use_bidirectional_attention"),
    ],
)
def test_an_option_of_another_family_is_refused(tiny, tmp_path, name, option):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_json(folder / "config.json", **{option: 1})
    with pytest.raises(SetupError, match=option):
        load(folder)


@pytest.mark.parametrize("root", ["language_model.model.", "model.language_model."])
def test_gemma_3_as_it_is_published(tiny, tmp_path, root):
    """Its config has the older names and leaves the defaults out, and there is a vision tower."""
    folder = shutil.copytree(tiny("gemma3-wrapped"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())["text_config"]
    kept = ["vocab_size", "hidden_size", "intermediate_size", "head_dim", "sliding_window"]
    kept += ["num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    older = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "sliding_window_pattern": 2}
    text = {name: text[name] for name in kept} | older
    edit_json(folder / "config.json", remove=["tie_word_embeddings"], text_config=text)

    def renamed(tensors):
        assert any("vision_tower" in name for name in tensors)
        return {re.sub(r"^.*language_model\.(model\.)?", root, n): x for n, x in tensors.items()}

    rewrite_tensors(folder, renamed)
    assert_equals_transformers(folder)


@pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text"])
def test_gemmas_defaults_are_those_of_transformers(model_type):
    def described(config):
        decoder = parse_config(config).config
        ropes = [mixer.rope.frequencies.tolist() for mixer in decoder.mixers]
        layers = [replace(x, mixer=replace(x.mixer, rope=None)) for x in decoder.layers]
        return replace(decoder, layers=layers), ropes

    spelled_out = transformers.AutoConfig.for_model(model_type).to_dict()
    assert described({"model_type": model_type}) == described(spelled_out)
