"""Models with FP8 activations, against transformers with each layer's inputs rounded."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from sparsegen.models.weights.choice import stored_format
from sparsegen.runtime import SetupError
from support.adapters import save_adapter
from support.checkpoints import oracle, oracle_logits
from support.e4m3 import LARGEST, codes_of, values_of
from support.engines import load, logits_by_prompt, prompts
from support.fp8 import rounded_inputs, save_block_scaled
from support.targets import GPU, INTERPRETER, TWINS, on_both_backends, on_triton

W8A8 = {"quantization": "fp8-w8a8", "enforce_eager": True}
HERE = Path(__file__).parent


def with_rounding(model, converts=True, group=None):
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name and "lora_" not in name:
            if converts:
                scales = module.weight.abs().amax(1, keepdim=True) / LARGEST
                module.weight.data = values_of(codes_of(module.weight / scales)) * scales
            module.register_forward_pre_hook(lambda _, x: rounded_inputs(x[0], group))
    return model


def assert_follows(engine, reference, target=TWINS):
    """A near tie may fall the other way and change the rest of its row, so most rows must agree."""
    rows = prompts(3, 4, 5) if target == INTERPRETER else prompts(2, 3, 4, 5, 9)
    outputs, logits = logits_by_prompt(engine, rows, max_tokens=1 if target == INTERPRETER else 2)
    errors = []
    for prompt, output, actual in zip(rows, outputs, logits, strict=True):
        expected = oracle_logits(reference, prompt, output)
        errors.append((torch.stack(actual) - expected).norm() / expected.norm())
    # Hopper's FP8 sums have few bits, so there many ties fall otherwise.
    assert torch.stack(errors).median() < (0.15 if target == GPU else 1e-4)


@on_both_backends
def test_a_plain_checkpoint_is_converted(tiny, target, caplog):
    engine = load(tiny("llama-biased-tied"), target, **W8A8)
    assert_follows(engine, with_rounding(oracle(tiny("llama-biased-tied"))), target)
    assert engine.stats.settings["quantization"] == "fp8-w8a8"
    assert ("fp8-w8a8 is emulated" in caplog.text) != engine.stats.fp8_units


@on_triton
def test_norms_and_activations_quantise_on_their_way(tiny, target, monkeypatch):
    """In a large step, only attention's output takes a launch to be quantised."""
    from sparsegen.kernels.triton_ops.layers import pointwise, w8a8

    def note(kernel, *arguments, **options):
        launched.append((kernel.__name__, options.get("ACTIVATION")))
        launch(kernel, *arguments, **options)

    launched, launch = [], pointwise.launch
    engine = load(tiny("llama"), target, **W8A8)
    monkeypatch.setattr(pointwise, "launch", note)
    monkeypatch.setattr(w8a8, "_own_product", lambda *_, **__: None)
    monkeypatch.setattr(w8a8, "_library_product", zeros_of_product)
    logits_by_prompt(engine, prompts(3), max_tokens=1)
    norm = "_add_norm", None
    assert launched == [norm, ("_quantize", None), norm, ("_quantize", "silu")] * 2 + [norm]


def zeros_of_product(rows, layer):
    return rows.codes.new_zeros(len(rows.codes), len(layer.weight), dtype=rows.dtype)


def test_inputs_follow_a_checkpoints_blocks(tiny, tmp_path):
    quantized, plain = save_block_scaled(tiny("qwen3"), tmp_path, [24, 32])
    assert_follows(load(quantized, **W8A8), with_rounding(oracle(plain), converts=False, group=32))


@on_both_backends
def test_adapters_read_the_unquantised_inputs(tiny, tmp_path, target):
    modules = ["q_proj", "down_proj"]
    adapted = save_adapter(tiny("llama"), tmp_path, target_modules=modules)
    engine = load(tiny("llama"), target, lora=tmp_path, **W8A8)
    assert_follows(engine, with_rounding(adapted), target)


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_new_weights_are_converted_in_place(tiny, name):
    def logits():
        return logits_by_prompt(engine, prompts(5), max_tokens=1)[1][0][0]

    engine, stored = load(tiny(name), **W8A8), load_file(tiny(name) / "model.safetensors")
    before = logits()
    engine.update_weights({key: x * 2 for key, x in stored.items() if "down_proj" in key})
    assert not torch.equal(logits(), before)
    engine.sleep()
    engine.update_weights(stored)
    engine.wake()
    assert torch.equal(logits(), before)


def test_a_config_says_whether_activations_are_fp8():
    def declares(settings):
        return stored_format(settings).declares_fp8_activations

    def published(name):
        return json.loads((HERE / name / "config.json").read_text())["quantization_config"]

    assert declares(published("published_fp8/fp8-tensor"))  # with static scales
    assert declares(published("published_fp8/modelopt-channel"))
    assert not declares({"quant_method": "fp8", "weight_block_size": [128, 128]})
    mixed = published("published_fp8/compressed-tensors")
    assert not declares(mixed)
    groups = {key: own for key, own in mixed["config_groups"].items() if own["input_activations"]}
    assert declares(mixed | {"config_groups": groups})
    assert not declares(published("published_four_bit/modelopt"))


def test_a_four_bit_checkpoint_is_refused(tiny):
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    with pytest.raises(SetupError, match=r"4-bit weights \(awq\), and --quantization fp8-w8a8"):
        load(tiny("llama"), hf_overrides=awq, **W8A8)
