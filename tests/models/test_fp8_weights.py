import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.models.costs import layer_bytes
from sparsegen.runtime import SetupError
from support.checkpoints import edit_json, oracle, oracle_logits
from support.engines import load, logits_by_prompt, prompts
from support.fp8 import fp8_layer, save_block_scaled
from support.targets import GPU, INTERPRETER, TWINS, on_both_backends, on_devices


def assert_equals_oracle(engine, plain, target):
    rows = prompts(14) if target == INTERPRETER else prompts(2, 70)
    outputs, logits = logits_by_prompt(engine, rows, max_tokens=2)
    for prompt, output, actual in zip(rows, outputs, logits, strict=True):
        expected = oracle_logits(oracle(plain), prompt, output)
        torch.testing.assert_close(torch.stack(actual), expected, atol=1e-4, rtol=1e-4)


@on_both_backends
@pytest.mark.parametrize(
    ("name", "block", "options"),
    [
        ("qwen3", [128, 128], {}),
        ("llama-biased-tied", [24, 48], {"kept_plain": ["k_proj"]}),
        ("glm-dsa", [16, 16], {"byte_scales": True}),
    ],
)
def test_a_block_scaled_checkpoint_equals_its_plain_weights(
    tiny, tmp_path, target, name, block, options
):
    """Blocks are cut short at the edges, and cross the joins of fused matrices."""
    quantized, plain = save_block_scaled(tiny(name), tmp_path, block, **options)
    weights_only = "fp8" if target == GPU else None  # its FP8 units would round the activations
    engine = load(quantized, target, enforce_eager=True, quantization=weights_only)
    assert_equals_oracle(engine, plain, target)
    assert engine.stats.settings["quantization"] == "fp8"
    held, whole = (layer_bytes(load(x).model.decoder) for x in (quantized, plain))
    assert held < 0.5 * whole


def test_blocks_cross_the_middle_of_a_stored_gate_and_up(tiny, tmp_path):
    quantized, plain = save_block_scaled(tiny("glm4"), tmp_path, [40, 32])
    assert_equals_oracle(load(quantized), plain, TWINS)


@on_both_backends
@pytest.mark.parametrize("name", ["gpt2", "neox", "qwen3-moe"])
def test_conversion_rounds_each_output_to_fp8(tiny, tmp_path, target, name):
    assert_conversion_rounds(tiny, tmp_path, target, name)


@on_devices
@pytest.mark.parametrize("name", ["glm4", "minimax-m2", "phi3", "qwen2-moe"])
def test_conversion_follows_fused_reordered_and_gated_matrices(tiny, tmp_path, target, name):
    assert_conversion_rounds(tiny, tmp_path, target, name)


def assert_conversion_rounds(tiny, tmp_path, target, name):
    plain = shutil.copytree(tiny(name), tmp_path / "plain")
    tensors = {key: x.clone() for key, x in load_file(plain / "model.safetensors").items()}
    for key, weight in tensors.items():
        if weight.ndim == 2 and any(part.isdigit() for part in key.split(".")):
            rows = weight.T if name == "gpt2" else weight
            if not key.endswith("gate.weight"):
                rows.copy_(fp8_layer(rows, rows.shape[1], largest=448)[1])
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    engine = load(tiny(name), target, quantization="fp8", enforce_eager=True)
    assert_equals_oracle(engine, plain, target)


def test_fp8_tensors_that_cannot_be_read_are_named(tiny, tmp_path):
    folder, _ = save_block_scaled(tiny("llama"), tmp_path, [32, 32])
    weights, name = folder / "model.safetensors", "model.layers.1.mlp.up_proj.weight"
    stored = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    for tensors, words in [
        ({k: v for k, v in stored.items() if k != f"{name}_scale_inv"}, "scale_inv is missing"),
        (stored | {f"{name}_scale_inv": torch.ones(1, 1)}, r"implies \[3, 2\]"),
        (stored | {name: stored[name].view(torch.float8_e5m2)}, "stored as float8_e5m2"),
        (stored | {name: stored[name].view(torch.int8)}, "stored as int8"),
    ]:
        save_file(tensors, weights)
        with pytest.raises(SetupError, match=f"up_proj.*{words}"):
            load(folder)
    edit_json(folder / "config.json", remove=["quantization_config"])
    with pytest.raises(SetupError, match=r"is FP8, but config\.json has no quantization_config"):
        load(folder)


@pytest.mark.parametrize("setting", [{"quantization": "awq"}, {"kv_cache_dtype": "fp8_e5m2"}])
def test_other_formats_are_refused_by_name(tiny, setting):
    with pytest.raises(SetupError, match=f"'{next(iter(setting.values()))}' is not supported"):
        load(tiny("llama"), **setting)
