import json
import re
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from sparsegen.models.errors import CheckpointError
from sparsegen.models.families import parse_config, text_config
from sparsegen.runtime import Request, SetupError
from support.checkpoints import CONFIGS, SIZES, edit_json, oracle, oracle_logits, save_tiny
from support.command import gen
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
        ({"rope_parameters": {"rope_type": "proportional"}}, "'proportional'"),
        ({"rope_parameters": {"rope_type": "dynamic", "alpha": 1000.0}}, "RoPE option 'alpha'"),
        ({"hidden_act": "mish"}, "'mish'"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config is for 'awq'"),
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
        ("minimax-m2", {"qk_norm_type": "per_head"}, "qk_norm_type 'per_head'"),
        ("minimax-m2", {"shared_intermediate_size": 8}, "shared_intermediate_size 8"),
        ("olmo3", {"rope_parameters": {"rope_theta": 9.0}}, "sliding_attention apart"),
        ("phi4-longrope", {"head_dim": 24}, "6 factors, for 9 frequencies"),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("mistral", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "llama_4_scaling_beta"),
    ],
)
def test_a_familys_own_options_that_cannot_be_followed(tiny, tmp_path, name, change, named):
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
        ("llama", "residual_multiplier"),
        ("llama", "dual_chunk_attention_config"),
        ("olmo2", "clip_qkv"),
    ],
)
def test_an_option_of_another_family_is_refused(tiny, tmp_path, name, option):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_json(folder / "config.json", **{option: 2})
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


def described(config):
    """What a config.json is taken to mean, in a form that can be compared."""

    def without_tensors(mixer):
        rope = mixer.rope and replace(mixer.rope, frequencies=mixer.rope.frequencies.tolist())
        return replace(mixer, rope=vars(rope)) if rope else mixer

    decoder = parse_config(text_config(config)).config
    return replace(decoder, layers=[(without_tensors(x.mixer), x.mlps) for x in decoder.layers])


@pytest.mark.parametrize(
    "model_type",
    [
        *("gemma2", "gemma3_text", "gemma4_text", "gpt_oss", "mistral", "ministral3"),
        *("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"),
    ],
)
def test_a_wrapped_familys_defaults_are_those_of_transformers(model_type):
    spelled_out = transformers.AutoConfig.for_model(model_type).to_dict()
    assert described({"model_type": model_type}) == described(spelled_out)


@pytest.mark.parametrize(
    "model_type",
    [
        *("glm", "glm4", "glm4_moe", "granite", "minimax_m2", "mixtral"),
        *("olmo2", "olmo3", "phi3", "qwen2_moe", "smollm3"),
    ],
)
def test_a_config_of_sizes_alone_has_the_defaults_of_transformers(model_type):
    sizes = {name: size for name, size in SIZES.items() if name != "max_position_embeddings"}
    sizes |= {"model_type": model_type, "num_hidden_layers": 5}
    assert described(sizes) == described(transformers.AutoConfig.for_model(**sizes).to_dict())


def copied(tiny, name, tmp_path, **changes):
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    edit_json(folder / "config.json", **changes)
    return folder


OLDER = {"remove": ["rope_parameters", "partial_rotary_factor", "layer_types"]}
LONGROPE = CONFIGS["phi4-longrope"][1]["rope_parameters"]
OLDER_LONGROPE = {name: LONGROPE[name] for name in ("short_factor", "long_factor")}
OLDER_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("deepseek-v3", {"model_type": "kimi_k2"}),
        ("minimax-m2", OLDER | {"rotary_dim": 12, "qk_norm_type": "per_layer"}),
        ("olmo3", OLDER | {"rope_theta": 500_000, "rope_scaling": OLDER_YARN}),
        (
            "phi4-longrope",
            OLDER
            | {"partial_rotary_factor": 0.75, "rope_scaling": OLDER_LONGROPE | {"type": "su"}},
        ),
        ("smollm3", {"remove": ["no_rope_layers", "layer_types", "tie_word_embeddings"]}),
        ("qwen2-moe", {"remove": ["layer_types", "qkv_bias", "mlp_only_layers"]}),
        ("qwen3-next", OLDER | {"full_attention_interval": 2, "rope_scaling": None}),
        ("llama", {"partial_rotary_factor": 1.0, "clip_qkv": None, "is_causal": True}),
    ],
)
def test_configs_as_they_are_published(tiny, tmp_path, name, published):
    assert answers(copied(tiny, name, tmp_path, **published)) == answers(tiny(name))


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("glm4", ["mlp.gate_up_proj.weight", "post_mlp_layernorm.weight"]),
        ("glm4-moe", ["mlp.experts.7.up_proj.weight", "mlp.gate.e_score_correction_bias"]),
        ("minimax-m2", ["block_sparse_moe.e_score_correction_bias"]),
        ("ministral3-wrapped", ["language_model.model.layers.1.mlp.up_proj.weight"]),
        ("mixtral", ["block_sparse_moe.experts.7.w3.weight", "block_sparse_moe.gate.weight"]),
        ("qwen2-moe", ["mlp.experts.5.up_proj.weight", "mlp.shared_expert_gate.weight"]),
    ],
)
def test_the_tiny_checkpoints_have_the_published_names(tiny, name, tensors):
    """transformers holds them under other names, and converts as it saves."""
    stored = load_file(tiny(name) / "model.safetensors")
    assert all(any(key.endswith(tensor) for key in stored) for tensor in tensors)


@pytest.mark.parametrize("name", ["minimax-m2", "qwen2-moe"])
def test_fused_experts(tiny, tmp_path, caplog, name):
    save_tiny(name, tmp_path, save_original_format=False)
    assert "model.layers.1.mlp.experts.gate_up_proj" in load_file(tmp_path / "model.safetensors")
    assert answers(tmp_path) == answers(tiny(name))
    assert "tensors" not in caplog.text


def test_qwen_3_5_as_it_is_published(tiny, tmp_path, caplog):
    """Fused experts, a draft layer, and an end token that only the tokenizer names."""
    name, weights = "qwen3.5-moe-wrapped", tmp_path / "model.safetensors"
    save_tiny(name, tmp_path, save_original_format=False)
    stored = load_file(weights)
    assert {"lm_head.weight", "model.language_model.layers.0.mlp.experts.down_proj"} < set(stored)
    assert any(key.startswith("model.visual.") for key in stored)
    drafting = ("mtp.fc.weight", "mtp.layers.0.input_layernorm.weight", "mtp.norm.weight")
    save_file(stored | {key: torch.ones(64) for key in drafting}, weights)
    text = json.loads((tmp_path / "config.json").read_text())["text_config"]
    del text["layer_types"], text["partial_rotary_factor"], text["tie_word_embeddings"]
    text["rope_parameters"] |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text |= {"attn_output_gate": True, "output_gate_type": "swish", "mtp_num_hidden_layers": 1}
    edit_json(tmp_path / "config.json", text_config=text)
    caplog.clear()
    assert answers(tmp_path) == answers(tiny(name))
    assert caplog.messages == []

    ending = {"content": "<|im_end|>", "special": True}
    tokens = {"eos_token": "<|im_end|>", "added_tokens_decoder": {"256": ending}}
    edit_json(tmp_path / "tokenizer_config.json", **tokens)
    assert load(tmp_path).model.end_tokens == {256}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ({"attn_output_gate": False}, "attn_output_gate False"),
        ({"linear_key_head_dim": 96}, "linear_key_head_dim must be"),
        ({"linear_num_value_heads": 24}, "linear_num_value_heads must be"),
        ({"layer_types": ["linear_attention"] * 32}, "no full_attention layer"),
        ({"layer_types": ["sliding_attention"] * 32}, "'sliding_attention'"),
    ],
)
def test_recurrent_layers_that_cannot_be_followed(change, named):
    with pytest.raises(CheckpointError, match=named):
        parse_config(text_config({"model_type": "qwen3_5", "text_config": change}))


def test_a_mistral_3_wrapper_may_hold_a_plain_mistral(tiny):
    text = json.loads((tiny("mistral") / "config.json").read_text())
    assert described({"model_type": "mistral3", "text_config": text}) == described(text)
    with pytest.raises(CheckpointError, match="'mistral4' is not supported"):
        described({"model_type": "mistral3", "text_config": text | {"model_type": "mistral4"}})


def test_longrope_takes_its_short_factors_within_the_original_length(tiny, tmp_path):
    assert_equals_transformers(
        copied(tiny, "phi4-longrope", tmp_path, original_max_position_embeddings=512)
    )


def test_longrope_follows_the_jobs_limit(tiny):
    folder = tiny("phi4-longrope")
    for limit, length in [(32, 29), (33, 29), (None, 40)]:
        [row], engine = prompts(length), load(folder, preset="dense", max_model_len=limit)
        [output], [logits] = logits_by_prompt(engine, [row], max_tokens=3)
        expected = oracle_logits(oracle(folder), row, output)
        assert torch.allclose(torch.stack(logits), expected, atol=1e-4) == (limit != 33)


def test_a_job_keeps_its_longrope_factors(tiny, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "max_tokens": 2}\n')
    command = "run", rows, "-m", tiny("phi4-longrope"), "--device", "cpu", "--max-model-len"
    assert gen(*command, 32).exit_code == 0
    assert "longrope" in gen(*command, 33).stderr


def test_phis_window_past_its_context_is_no_window(tiny):
    assert {mixer.window for mixer in load(tiny("phi4-longrope")).model.config.mixers} == {None}


def test_dual_chunk_attention_runs_within_the_native_length(tiny, tmp_path):
    chunks = {"chunk_size": 256, "local_size": 16, "original_max_position_embeddings": 256}
    folder = copied(tiny, "qwen2-half-sliding", tmp_path, dual_chunk_attention_config=chunks)
    assert_equals_transformers(folder)
    with pytest.raises(SetupError, match="the model holds 256"):
        load(folder, max_model_len=257)


@pytest.mark.parametrize(
    ("name", "tensor", "is_reported"),
    [
        ("llama", "model.layers.0.self_attn.q_proj.bias", True),
        ("llama", "model.layers.2.input_layernorm.weight", True),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", False),
        ("glm4-moe", "model.layers.1.self_attn.sinks", True),
        ("glm4-moe", "model.layers.2.eh_proj.weight", False),
        ("neox", "gpt_neox.layers.0.attention.masked_bias", False),
        ("neox-sequential", "gpt_neox.layers.0.attention.dense.bias", True),
    ],
)
def test_an_unused_tensor_is_reported(tiny, tmp_path, caplog, name, tensor, is_reported):
    folder = copied(tiny, name, tmp_path)
    rewrite_tensors(folder, lambda tensors: tensors | {tensor: torch.ones(64)})
    caplog.clear()
    load(folder)
    assert [text.rpartition(": ")[2] for text in caplog.messages] == [tensor] * is_reported


def test_an_image_fails_its_row_alone(tiny):
    parts = [{"type": "text", "text": "a"}, {"type": "image_url", "image_url": {"url": "a.png"}}]
    rows = [
        Request(messages=[{"role": "user", "content": content}], max_tokens=2)
        for content in (parts, parts[:1])
    ]
    with_image, without = generate(load(tiny("ministral3-wrapped")), rows)
    assert "not text" in with_image.error.message
    assert (without.error, len(without.token_ids)) == (None, 2)
