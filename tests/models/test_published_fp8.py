"""FP8 checkpoints that their makers' libraries wrote. `published_fp8/generate.py` made them."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.kernels.backend import Kernels
from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.errors import CheckpointError
from sparsegen.models.model import Model, Outline
from sparsegen.models.ranks import ALONE, Ranks
from sparsegen.models.weights.choice import stored_format
from sparsegen.models.weights.format import Shard
from sparsegen.models.weights.fp8 import ConvertedFp8
from sparsegen.models.weights.plain import PlainWeight
from sparsegen.models.weights.tensors import StoredTensors
from sparsegen.models.weights.update import BroadcastTensors
from sparsegen.runtime import SetupError
from sparsegen.runtime.engine.updating import check_update
from support.checkpoints import edit_json, oracle, oracle_logits, save_byte_tokenizer
from support.digests import digest
from support.engines import generate, load, prompts

FIXTURES, CPU = Path(__file__).parent / "published_fp8", torch.device("cpu")
KINDS = ["fp8-tensor", "compressed-tensors", "modelopt-tensor", "modelopt-channel"]
QUERIES, EXPERT = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.1.up_proj"
FP8 = {"type": "float", "num_bits": 8}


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


def whole_matrices(folder):
    """A shard for each FP8 matrix, with the makers' digest of its values."""
    tensors = stored(folder)
    for name, expected in json.loads((folder / "unpacked.json").read_text()).items():
        shape = tensors[name].shape
        yield Shard(name.removesuffix(".weight"), *shape, *map(range, shape)), expected


def reader(folder):
    outline = outline_of(folder)
    tensors = StoredTensors([folder / "model.safetensors"], outline.names, CPU)
    return lambda shard: outline.stored_format.read(tensors, shard, torch.float32)


def save_unpacked(folder, plain):
    """The checkpoint with the very weights that its makers unpack."""
    read = reader(folder)
    tensors = {name: x for name, x in stored(folder).items() if "_scale" not in name}
    for shard, expected in whole_matrices(folder):
        tensors[f"{shard.module}.weight"] = values = read(shard).unpacked(torch.float32)
        assert digest(values) == expected, shard.module
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}
    shutil.copytree(folder, plain, ignore=shutil.ignore_patterns("hf_quant_config.json"))
    store(plain, tensors)
    edit_json(plain / "config.json", remove=["quantization_config"])
    return plain


def assert_logprobs_match(engine, plain):
    [prompt] = prompts(12, vocabulary=16)
    [result] = generate(engine, [prompt], max_tokens=3, logprobs=0, ignore_eos=True)
    expected = oracle_logits(oracle(plain), prompt, result.token_ids).log_softmax(-1)
    assert result.logprobs == pytest.approx(expected[range(3), result.token_ids].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_the_makers_and_logprobs_are_transformers(tmp_path, kind):
    folder = published(kind, tmp_path)
    engine = load(folder)
    assert_logprobs_match(engine, save_unpacked(folder, tmp_path / "plain"))
    assert engine.stats.settings["quantization"] == "fp8"
    assert engine.model.decoder.destinations.unused == []


@pytest.mark.parametrize("kind", KINDS)
def test_a_ranks_share_is_that_part_of_the_matrix(tmp_path, kind):
    folder = published(kind, tmp_path)
    read = reader(folder)
    for whole, _ in whole_matrices(folder):
        values = read(whole).unpacked(torch.float32)
        for share in (whole._replace(rows=range(3, 7)), whole._replace(columns=range(4, 14))):
            assert torch.equal(read(share).unpacked(torch.float32), values[share.part])


@pytest.mark.parametrize("kind", ["fp8-tensor", "modelopt-channel"])
def test_tensor_and_channel_scales_are_held_as_a_conversion_holds_them(tmp_path, kind):
    folder = published(kind, tmp_path)
    shard, _ = next(whole_matrices(folder))
    weight = reader(folder)(shard)
    converted = ConvertedFp8().converted(PlainWeight(weight.unpacked(torch.float32)), shard, ALONE)
    assert weight.layout == converted.layout
    for own, usual in zip(weight.tensors, converted.tensors, strict=True):
        assert (own.dtype, own.shape, own.stride()) == (usual.dtype, usual.shape, usual.stride())


def test_autofp8_names_its_scales_otherwise(tmp_path):
    folder = published("fp8-tensor", tmp_path)
    store(folder, {name.removesuffix("_inv"): x for name, x in stored(folder).items()})
    read = reader(folder)
    for shard, expected in whole_matrices(folder):
        assert digest(read(shard).unpacked(torch.float32)) == expected


@pytest.mark.parametrize("in_config", [None, {"quant_method": "modelopt"}])
def test_modelopt_may_name_its_algorithm_in_its_own_file(tmp_path, in_config):
    folder = published("modelopt-tensor", tmp_path)
    expected = outline_of(folder).stored_format
    edit_json(folder / "config.json", quantization_config=in_config)
    assert outline_of(folder).stored_format == expected
    edit_json(folder / "hf_quant_config.json", quantization={"quant_algo": "INT8"})
    with pytest.raises(CheckpointError, match="'INT8', which is not supported"):
        outline_of(folder)


def test_an_update_takes_codes_with_scales_of_the_same_shape(tmp_path):
    folder = published("compressed-tensors", tmp_path)
    plain, right = save_unpacked(folder, tmp_path / "plain"), stored(folder)
    store(folder, {name: x.float().roll(1).mul(0.5).to(x.dtype) for name, x in right.items()})
    engine, codes, scale = load(folder), f"{QUERIES}.weight", f"{QUERIES}.weight_scale"
    for tensors, words in [
        ({codes: right[codes]}, f"must come with {scale}"),
        (right | {scale: torch.ones(16, 1)}, r"weight_scale has shape \[16, 1\]"),
        (stored(plain), "is float32, but the model was loaded from float8"),
    ]:
        with pytest.raises(SetupError, match=words):
            engine.update_weights(tensors)
    engine.update_weights(right)
    assert_logprobs_match(engine, plain)


def test_another_rank_reads_an_update_from_what_is_broadcast(tmp_path):
    class Wire(Ranks):
        def broadcast(self, values):
            if self.rank == 0:
                sent.append(values.clone())
            else:
                values.copy_(sent.pop(0))

    folder, sent = published("compressed-tensors", tmp_path), []
    outline = outline_of(folder)
    manifest, source = check_update(Model.load(outline, Kernels("torch")), folder)
    for shard, expected in whole_matrices(folder):
        for rank, own in enumerate([source, None]):
            tensors = BroadcastTensors(manifest, own, Wire(rank, 2), CPU)
            weight = outline.stored_format.read(tensors, shard, torch.float32)
            assert digest(weight.unpacked(torch.float32)) == expected


def compressed(weights, **options):
    groups = {"good": {"weights": FP8}, "other": {"weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | options


def mixed(*algorithms):
    layers = {f"layer{n}": {"quant_algo": name} for n, name in enumerate(algorithms)}
    return {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


def test_variants_that_cannot_be_honoured_are_refused_by_name():
    for settings, words in [
        (compressed({"type": "int", "num_bits": 8}), "8-bit int weights"),
        (compressed(FP8 | {"num_bits": 4}), "4-bit float weights"),
        (compressed(FP8 | {"strategy": "group", "group_size": 32}), "strategy 'group'"),
        (compressed(FP8 | {"symmetric": False}), "asymmetric weights"),
        (compressed(FP8 | {"dynamic": True}), "dynamic weights"),
        (compressed(FP8, format="marlin-24"), "format 'marlin-24'"),
        (compressed(FP8, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config"),
        (compressed(FP8, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}, "'FP8_PB_WO'"),
        ({"quant_method": "modelopt"}, "has ModelOpt's quant_algo"),
        (mixed("FP8", "W4A8_AWQ"), "'W4A8_AWQ'"),
    ]:
        with pytest.raises(CheckpointError, match=words):
            stored_format(settings)


def test_a_config_is_fp8_only_if_it_quantises_weights():
    assert stored_format(mixed("FP8", "FP8_PER_CHANNEL_PER_TOKEN")).name == "fp8"
    assert stored_format({"quant_algo": None, "kv_cache_quant_algo": "FP8"}).name is None
    assert stored_format(compressed(None, config_groups={}, kv_cache_scheme=FP8)).name is None


def test_tensors_that_cannot_be_honoured_are_refused_by_name(tmp_path):
    folder = published("compressed-tensors", tmp_path)
    outline, right = outline_of(folder), stored(folder)
    codes, scale = f"{EXPERT}.weight", f"{EXPERT}.weight_scale"
    for tensors, words in [
        ({name: x for name, x in right.items() if name != scale}, "has no weight_scale"),
        (right | {scale: torch.ones(1, 16)}, r"shape \[1, 16\], which fits no"),
        (right | {codes: right[codes].view(torch.float8_e5m2)}, "stored as float8_e5m2"),
        (right | {codes: right[codes].float()}, "not stored in FP8"),
        (right | {f"{EXPERT}.pre_quant_scale": torch.ones(16)}, "pre_quant_scale rescales"),
    ]:
        store(folder, tensors)
        with pytest.raises(CheckpointError, match=f"{EXPERT}.*{words}"):
            Model.load(outline, Kernels("torch"))
    store(folder, right)
    blocks = ({"weights": FP8 | {"strategy": "block", "block_structure": [n, 8]}} for n in (8, 12))
    twofold = stored_format(compressed(None, config_groups=dict(enumerate(blocks))))
    with pytest.raises(CheckpointError, match="fits several of the config's blocks"):
        Model.load(replace(outline, stored_format=twofold), Kernels("torch"))
