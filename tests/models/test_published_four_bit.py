"""4-bit checkpoints that their makers' libraries wrote, by `published_four_bit/generate.py`."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.kernels.backend import Kernels
from sparsegen.models import costs
from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.errors import CheckpointError
from sparsegen.models.model import Model, Outline
from sparsegen.models.weights.choice import stored_format
from sparsegen.models.weights.format import Shard
from sparsegen.models.weights.loader import Loader
from sparsegen.models.weights.tensors import StoredTensors
from sparsegen.runtime import SetupError
from support.checkpoints import edit_json, oracle, oracle_logits, save_byte_tokenizer
from support.digests import digest
from support.engines import generate, load, prompts
from support.targets import GPU, on_both_backends

FIXTURES, CPU = Path(__file__).parent / "published_four_bit", torch.device("cpu")
NAMES = {
    "awq": "awq",
    "gptq": "gptq",
    "gptq-act-order": "gptq",
    "compressed-tensors": "int4",
    "modelopt": "nvfp4",
}
LAYER = "model.layers.0."
QUERIES, KEYS = f"{LAYER}self_attn.q_proj", f"{LAYER}self_attn.k_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "desc_act": False, "sym": True}


def published(kind, tmp_path):
    folder = shutil.copytree(FIXTURES / kind, tmp_path / kind)
    save_byte_tokenizer(folder)
    return folder


def stored(folder):
    return {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}


def store(folder, tensors):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def outline_of(folder):
    return Outline.read(Checkpoint(str(folder)), CPU, "float32")


def loader_of(folder, backend="torch", device=CPU):
    outline = outline_of(folder)
    tensors = StoredTensors([folder / "model.safetensors"], outline.names, device)
    how = outline.stored_format, Kernels(backend), torch.float32
    return Loader(outline.config, outline.names, tensors, *how)


def makers_weights(folder):
    """Each quantised matrix, once it is seen to be what its makers unpack, in their type."""
    loader, weights = loader_of(folder), {}
    for module, own in json.loads((folder / "unpacked.json").read_text()).items():
        outputs, inputs, dtype, expected = own
        weights[module] = loader.matrix(module, outputs, inputs).value
        assert digest(weights[module].to(getattr(torch, dtype)) + 0) == expected, module
    return weights


def save_unpacked(folder, plain):
    weights, tensors = makers_weights(folder), stored(folder)
    kept = (name for name in tensors if name.rpartition(".")[0] not in weights or "bias" in name)
    tensors = {name: tensors[name] for name in kept}
    shutil.copytree(folder, plain, ignore=shutil.ignore_patterns("hf_quant_config.json"))
    store(plain, tensors | {f"{module}.weight": weight for module, weight in weights.items()})
    edit_json(plain / "config.json", remove=["quantization_config"])
    return plain


def assert_logprobs_match(engine, plain):
    [prompt] = prompts(12, vocabulary=32)
    [result] = generate(engine, [prompt], max_tokens=3, logprobs=0, ignore_eos=True)
    expected = oracle_logits(oracle(plain), prompt, result.token_ids).log_softmax(-1)
    assert result.logprobs == pytest.approx(expected[range(3), result.token_ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", NAMES)
def test_weights_are_the_makers_and_logprobs_are_transformers(tmp_path, kind, caplog):
    folder = published(kind, tmp_path)
    engine = load(folder)
    assert [record for record in caplog.records if record.levelname == "WARNING"] == []
    assert_logprobs_match(engine, save_unpacked(folder, tmp_path / "plain"))
    assert engine.stats.settings["quantization"] == NAMES[kind]
    [layer] = engine.model.decoder.layers
    sizes = [layer.mixer.sizes[0], *layer.mlp.expert_sizes, *layer.mlp.sizes[-2:]]
    assert all(size.nbytes < 1.1 * size.weights for size in sizes)  # with padding


@pytest.mark.gpu
def test_so_are_they_on_a_gpu(tmp_path):
    kind = "gptq-act-order"
    folder = published(kind, tmp_path)
    assert_logprobs_match(load(folder, GPU), save_unpacked(folder, tmp_path / "plain"))


@pytest.mark.parametrize("name", ["gpt2", "neox", "deepseek-v3", "qwen3-next"])
def test_families_that_turn_or_reorder_their_matrices(tiny, tmp_path, name):
    """GPTQ packs GPT-2's transposed matrices as it does any others."""
    folder, plain = (shutil.copytree(tiny(name), tmp_path / kind) for kind in ("gptq", "plain"))
    tensors, meant = stored(folder), stored(folder)
    turn = torch.t if name == "gpt2" else torch.clone
    for key, weight in list(meant.items()):
        module, is_layer = key.removesuffix(".weight"), ".layers." in key or ".h." in key
        if is_layer and weight.ndim == 2 and all(size % 8 == 0 for size in weight.shape):
            outputs, inputs = turn(tensors.pop(key)).shape
            groups = torch.arange(inputs) // 16
            codes = torch.randint(16, (inputs, outputs))
            scales = torch.rand(int(groups[-1]) + 1, outputs) * weight.std() / 3
            words = (codes.unflatten(0, (-1, 8)) << torch.arange(0, 32, 4)[:, None]).sum(1)
            zeros = torch.full((len(scales), outputs // 8), 0x77777777, dtype=torch.int32)
            own = {"qweight": words.int(), "scales": scales, "qzeros": zeros}
            tensors |= {f"{module}.{leaf}": tensor for leaf, tensor in own.items()}
            meant[key] = turn(((codes - 8) * scales[groups]).T).contiguous()
    store(folder, tensors)
    store(plain, meant)
    edit_json(folder / "config.json", quantization_config=GPTQ | {"group_size": 16})
    engine = load(folder)
    assert engine.model.decoder.layers[0].mlp.sizes[-1].unpacks
    assert_logprobs_match(engine, plain)


@pytest.mark.usefixtures("forked_ranks")
def test_two_ranks_cut_groups_that_are_not_runs(tmp_path):
    folder = published("gptq-act-order", tmp_path)
    with closing(load(folder, tensor_parallel_size=2)) as engine:
        assert_logprobs_match(engine, save_unpacked(folder, tmp_path / "plain"))


@pytest.mark.parametrize("kind", NAMES)
def test_a_ranks_share_is_that_part_of_the_matrix(tmp_path, kind):
    folder = published(kind, tmp_path)
    loader = loader_of(folder)
    for module, values in makers_weights(folder).items():
        whole = Shard(module, *values.shape, *map(range, values.shape))
        cuts = [{"rows": range(3, 21)}, {"columns": range(16, 32)}, {"columns": range(5, 30)}]
        for share in (whole._replace(**cut) for cut in cuts):
            weight = loader.format.read(loader.tensors, share, torch.float32)
            assert torch.equal(weight.unpacked(torch.float32), values[share.part])


@on_both_backends
@pytest.mark.parametrize("kind", ["gptq-act-order", "compressed-tensors"])
def test_uneven_shares_multiply_on_each_back_end(tmp_path, target, kind):
    folder = published(kind, tmp_path)
    loader, weights = loader_of(folder, target.backend, target.device), makers_weights(folder)
    module, x = f"{LAYER}mlp.shared_expert.up_proj", target.randn(3, 41)
    product = loader.fused(loader.projection(module, 32, 64, columns=range(7, 48)))
    expected = x.cpu() @ weights[module][:, 7:48].T
    torch.testing.assert_close(product(x).cpu(), expected, atol=1e-5, rtol=1e-5)


def test_matrices_that_cannot_be_joined_are_unpacked_with_a_warning(tmp_path, caplog):
    folder = published("gptq-act-order", tmp_path)
    tensors = stored(folder)
    store(folder, tensors | {f"{KEYS}.g_idx": tensors[f"{KEYS}.g_idx"].roll(1)})
    loader = loader_of(folder)
    parts = [(QUERIES, 64, 64), (KEYS, 32, 64)]
    product = loader.fused(*(loader.projection(*part) for part in parts))
    expected = torch.cat([loader.matrix(*part).value for part in parts])
    torch.testing.assert_close(product(torch.eye(64)).T, expected)
    loader.warn_of_unused()
    assert "held unquantised" in caplog.text
    assert f"{KEYS}.qweight" in caplog.messages[-1]


def test_compressed_tensors_once_listed_each_inputs_group(tmp_path):
    folder = published("compressed-tensors", tmp_path)
    before, tensors = makers_weights(folder)[KEYS], stored(folder)
    groups = torch.arange(64, dtype=torch.int32) % 2
    store(folder, tensors | {f"{KEYS}.weight_g_idx": groups})
    scales = tensors[f"{KEYS}.weight_scale"]
    expected = before / scales.repeat_interleave(32, 1) * scales[:, groups]
    torch.testing.assert_close(loader_of(folder).matrix(KEYS, 32, 64).value, expected)


def test_an_update_may_change_all_but_the_four_bit_matrices(tmp_path):
    folder = published("gptq", tmp_path)
    plain, right = save_unpacked(folder, tmp_path / "plain"), stored(folder)
    others = {name: x for name, x in right.items() if name.endswith((".weight", ".bias"))}
    store(folder, right | {name: x / 2 for name, x in others.items()})
    engine = load(folder)
    for tensors in (right, stored(plain), {f"{QUERIES}.scales": right[f"{QUERIES}.scales"]}):
        with pytest.raises(SetupError, match=r"4-bit matrices, which cannot be updated: .*proj"):
            engine.update_weights(tensors)
    engine.update_weights(others)
    assert_logprobs_match(engine, plain)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


def test_variants_that_cannot_be_honoured_are_refused_by_name():
    awq = {"quant_method": "awq", "bits": 4}
    for settings, words in [
        (GPTQ | {"bits": 3}, "3-bit weights"),
        (GPTQ | {"dynamic": {"+:.*down": {"bits": 8}}}, "8-bit weights"),
        (GPTQ | {"checkpoint_format": "bitblas"}, "format 'bitblas'"),
        (GPTQ | {"is_marlin_format": True}, "format 'marlin'"),
        (GPTQ | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ | {"adapter": {"rank": 8}}, "option adapter"),
        (awq | {"version": "GEMV"}, "version 'gemv'"),
        (awq | {"backend": "llm-awq"}, "'llm-awq'"),
        (awq | {"zero_point": False}, "zero_point False"),
        (compressed(num_bits=2, group_size=64), "2-bit int weights"),
        (compressed(num_bits=4), "strategy 'tensor' for 4-bit int"),
        (compressed(num_bits=4, type="float", group_size=64), "groups of 64"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "'NVFP4_AWQ'"),
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            stored_format(settings)


def test_tensors_that_cannot_be_honoured_are_refused_by_name(tmp_path):
    folders = {kind: published(kind, tmp_path) for kind in ("awq", "gptq", "modelopt")}
    for kind, leaf, change, words in [
        ("awq", "q_proj.scales", lambda x: x.repeat(2, 1), "none of the config's group sizes"),
        ("awq", "q_proj.qzeros", None, "is missing"),
        ("awq", "act.scales", lambda _: torch.ones(64), "rescales inputs"),
        ("gptq", "q_proj.qweight", lambda x: x.repeat(2, 1), r"has shape \[16, 64\]"),
        ("gptq", "q_proj.qweight", torch.Tensor.short, "is stored as int16"),
        ("gptq", "q_proj.g_idx", lambda x: x + 1, "names groups that"),
        ("modelopt", "q_proj.weight_scale_2", None, "is missing"),
        ("modelopt", "q_proj.weight_scale", lambda x: (-x.float()).to(x.dtype), "negative"),
        ("modelopt", "q_proj.pre_quant_scale", lambda _: torch.ones(64), "rescales inputs"),
    ]:
        tensors, name = stored(FIXTURES / kind), f"{LAYER}self_attn.{leaf}"
        old = tensors.pop(name, None)
        store(folders[kind], tensors | ({name: change(old)} if change else {}))
        with pytest.raises(CheckpointError, match=f"{name} .*{words}"):
            Model.load(outline_of(folders[kind]), Kernels("torch"))


@pytest.mark.parametrize(
    "settings",
    [
        GPTQ,
        {"quant_method": "awq", "bits": 4, "group_size": 64},
        {"quant_method": "mxfp4"},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    ],
)
def test_a_shape_gets_seeded_codes_as_large_as_plain_weights(settings):
    config = json.loads((FIXTURES / "modelopt" / "config.json").read_text())
    config |= {"hidden_size": 256, "moe_intermediate_size": 128}
    plain, packed, again = (
        Model.load(
            Outline.of_shape("shape", config | {"quantization_config": own}, CPU, "float32"),
            Kernels("torch"),
        ).decoder
        for own in (None, settings, settings)
    )
    x = torch.randn(5, 256)
    expected, actual, repeated = (d.layers[0].mlp.forward(x) for d in (plain, packed, again))
    assert torch.equal(actual, repeated)
    assert 0.4 < actual.std() / expected.std() < 2
    assert all(size.nbytes < 0.6 * size.weights for size in packed.layers[0].mlp.expert_sizes)
    is_attention_packed = packed.layers[0].mixer.sizes[0].unpacks
    assert is_attention_packed == (settings["quant_method"] != "mxfp4")
    assert costs.layer_bytes(packed) < costs.layer_bytes(plain) / 2
