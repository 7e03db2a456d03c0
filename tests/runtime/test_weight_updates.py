"""An engine that was given new weights, against one that was loaded with them."""

import shutil
import weakref
from contextlib import closing, nullcontext

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.kernels.backend import Kernels
from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.model import Model, Outline
from sparsegen.runtime import SetupError
from sparsegen.runtime.engine.updating import check_update
from support.checkpoints import CONFIGS, oracle
from support.engines import THIN, generate, load, prompts
from support.fp8 import save_block_scaled
from support.targets import GPU

NORM, EMBEDDING = "model.norm.weight", "model.embed_tokens.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


def stored(folder):
    return load_file(folder / "model.safetensors")


def changed(tensors):
    return {name: tensor + 0.05 * torch.randn_like(tensor) for name, tensor in tensors.items()}


def saved(tensors, like, folder):
    shutil.copytree(like, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def load_model(folder, backend="torch", quantization=None, dtype="float32"):
    outline = Outline.read(Checkpoint(str(folder)), torch.device("cpu"), dtype)
    return Model.load(outline, Kernels(backend), quantization)


def update(model, tensors):
    manifest, source = check_update(model, tensors)
    model.refill(source, manifest, lambda _: nullcontext())


def held(part):
    """Every tensor that the layers can reach, found without the loader's notes."""
    if isinstance(part, torch.Tensor):
        return [part]
    if isinstance(part, dict | list | tuple):
        values = part.values() if isinstance(part, dict) else part
    elif type(part).__module__.startswith("sparsegen.") and not isinstance(part, Kernels):
        names = getattr(part, "__dict__", None) or getattr(part, "__slots__", ())
        values = [getattr(part, name) for name in names if name != "destinations"]
    else:
        return []
    return [tensor for value in values for tensor in held(value)]


def addresses(model):
    mkldnn = torch.ops.mkldnn
    return [mkldnn.data_ptr(x) if x.is_mkldnn else x.data_ptr() for x in held(model.decoder)]


def same_weights(model, other):
    pairs = zip(held(model.decoder), held(other.decoder), strict=True)
    return all(torch.equal(own.to_dense(), theirs.to_dense()) for own, theirs in pairs)


def outputs(engine):
    rows = generate(engine, prompts(70, 9), max_tokens=4, logprobs=0)
    return [row.token_ids for row in rows], [value for row in rows for value in row.logprobs]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in CONFIGS),
        ("gemma3", {"dtype": "bfloat16"}),
        ("gpt2", {"quantization": "fp8"}),
        *(
            (name, {"quantization": "fp8", "backend": "triton"})
            for name in ("gpt2", "glm4", "deepseek-v32")
        ),
        ("llama-biased-tied", {"backend": "triton"}),
    ],
    ids=str,
)
def test_two_halves_of_a_checkpoint_give_a_fresh_load_in_place(tiny, tmp_path, name, settings):
    new = changed(stored(tiny(name)))
    fresh = load_model(saved(new, tiny(name), tmp_path / "new"), **settings)
    model, pairs = load_model(tiny(name), **settings), sorted(new.items())
    before = addresses(model)
    update(model, pairs[0::2])  # which splits the fused products
    assert not same_weights(model, fresh)
    update(model, pairs[1::2])
    assert same_weights(model, fresh)
    assert addresses(model) == before


@pytest.mark.parametrize(
    "name", ["gpt2", "neox", "gemma3-wrapped", "minimax-m2", "qwen2-moe", "glm-dsa"]
)
def test_a_state_dict_has_other_names_and_fused_experts(tiny, tmp_path, name):
    model = load_model(saved(changed(stored(tiny(name))), tiny(name), tmp_path / "old"))
    update(model, oracle(tiny(name)).state_dict())
    assert same_weights(model, load_model(tiny(name)))


@pytest.mark.parametrize("mode", [{"preset": "dense"}, THIN], ids=["dense", "sparse"])
def test_results_are_a_fresh_engines_though_their_prefixes_were_cached(tiny, tmp_path, mode):
    folder = saved(changed(stored(tiny("llama"))), tiny("llama"), tmp_path / "new")
    engine = load(tiny("llama"), **mode)
    old, _ = outputs(engine), outputs(engine)
    assert engine.stats.cached_prompt_tokens > 0
    engine.update_weights(folder)
    assert outputs(engine) == outputs(load(folder, **mode)) != old
    assert engine.stats.cached_prompt_tokens == 0


def test_either_name_of_a_tied_head_sets_both(tiny, tmp_path):
    folder = tiny("llama-biased-tied")
    model, table = load_model(folder), torch.randn(256, 64)
    with pytest.raises(SetupError, match=r"embed_tokens\.weight and lm_head\.weight differ"):
        update(model, {EMBEDDING: table, "lm_head.weight": table + 1})
    update(model, {"lm_head.weight": table})
    expected = saved(stored(folder) | {EMBEDDING: table}, folder, tmp_path / "new")
    assert same_weights(model, load_model(expected))


def test_a_block_scaled_checkpoint_takes_codes_with_their_scales(tiny, tmp_path):
    source, kept = tiny("deepseek-v3"), ["q_a_proj"]  # it is fused with a quantised matrix
    other = saved(changed(stored(source)), source, tmp_path / "other")
    old, _ = save_block_scaled(source, tmp_path / "old", (16, 16), kept)
    new, _ = save_block_scaled(other, tmp_path / "new", (16, 16), kept)
    model, name = load_model(old), "model.layers.0.self_attn.o_proj.weight"
    with pytest.raises(SetupError, match=f"{name} must come with {name}_scale_inv"):
        update(model, {name: stored(new)[name]})
    with pytest.raises(SetupError, match="is float32, but the model was loaded from float8"):
        update(model, stored(other))
    assert same_weights(model, load_model(old))
    update(model, new)
    assert same_weights(model, load_model(new))


def test_a_refused_update_changes_nothing(tiny, tmp_path):
    folder = tiny("qwen3-moe")
    engine, good = load(folder), (EMBEDDING, torch.randn(256, 64))
    experts = "model.layers.1.mlp.experts.down_proj"
    refusals = [
        (("model.nrom.weight", torch.ones(64)), "no tensor named model.nrom.weight"),
        (("model.layers.2.input_layernorm.weight", torch.ones(64)), "no tensor named"),
        ((NORM, torch.ones(1, 64)), r"has shape \[1, 64\], but config.json implies \[64\]"),
        ((NORM, torch.ones(64, dtype=torch.int8)), "is int8"),
        ((KEYS, torch.ones(32, 64).to(torch.float8_e4m3fn)), "is float8_e4m3fn"),
        ((NORM, torch.ones(64, device="meta")), "has no values"),
        ((NORM, [1.0] * 64), "must be a plain tensor, not list"),
        ((experts, torch.ones(5, 64, 24)), "down_proj holds fewer experts"),
        ((experts, torch.ones(7, 64, 24)), f"no tensor named {experts}"),
        (("embed_tokens.weight", good[1]), "given twice"),
        ((f"base_model.model.{NORM}", torch.ones(64)), "PEFT adapter; merge it"),
        ((KEYS.replace("weight", "lora_A.default.weight"), torch.ones(4, 64)), "PEFT adapter"),
        ((KEYS.replace("weight", "base_layer.weight"), torch.ones(32, 64)), "PEFT adapter"),
        (torch.ones(64), r"expected a \(name, tensor\) pair, got Tensor"),
    ]
    expected = outputs(engine)
    for bad, message in refusals:
        with pytest.raises(SetupError, match=message):
            engine.update_weights(iter([good, bad]))
    for bad, message in [(tmp_path / "no", "not a folder"), (tmp_path, "neither"), (3, "got int")]:
        with pytest.raises(SetupError, match=message):
            engine.update_weights(bad)
    for file, message in [
        ("notes.txt", "index of shards$"),
        ("pytorch_model.bin", "pickled weights"),
        ("adapter_config.json", "it is a PEFT adapter.*merge_and_unload"),
    ]:
        (tmp_path / file).touch()
        with pytest.raises(SetupError, match=message):
            engine.update_weights(tmp_path)
    running = engine.generate(["a", "b"])
    next(running)
    with pytest.raises(SetupError, match="still generating"):
        engine.update_weights([good])
    running.close()
    assert same_weights(engine.model, load_model(folder))
    assert outputs(engine)[0] == expected[0]


def test_an_iterators_tensors_are_not_kept(tiny, tmp_path):
    model, new, made = load_model(tiny("llama")), changed(stored(tiny("llama"))), []

    def gathered():
        for name, tensor in new.items():
            assert sum(storage() is not None for storage in made) <= 1
            made.append(weakref.ref((whole := tensor.clone()).untyped_storage()))
            yield name, whole

    update(model, gathered())
    assert same_weights(model, load_model(saved(new, tiny("llama"), tmp_path / "new")))


@pytest.mark.usefixtures("forked_ranks")
def test_ranks_take_their_shares(tiny, tmp_path):
    source, settings = tiny("deepseek-v3"), {"preset": "dense", "quantization": "fp8"}
    new = changed(stored(source))
    tokens, logprobs = outputs(load(saved(new, source, tmp_path / "new"), **settings))
    with closing(load(source, **settings, tensor_parallel_size=2)) as engine:
        old, before = outputs(engine), addresses(engine.model)
        with pytest.raises(SetupError, match="no tensor named"):
            engine.update_weights(new | {"extra": torch.ones(1)})
        engine.update_weights(new)
        assert outputs(engine) == (tokens, pytest.approx(logprobs, abs=1e-4))
        engine.update_weights(source)
        assert outputs(engine) == old
        assert addresses(engine.model) == before


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"), [("llama-biased-tied", {}), ("deepseek-v3", {"quantization": "fp8"})]
)
def test_graphs_stay_valid(tiny, tmp_path, name, settings):
    new = changed(stored(tiny(name)))
    fresh = load(saved(new, tiny(name), tmp_path / "new"), GPU, preset="dense", **settings)
    engine = load(tiny(name), GPU, preset="dense", **settings)
    old, before = outputs(engine), addresses(engine.model)
    graphs = dict(engine.runner.stream._graphs)
    engine.update_weights({key: tensor.cuda() for key, tensor in new.items()})
    tokens, logprobs = outputs(fresh)
    assert outputs(engine) == (tokens, pytest.approx(logprobs, abs=1e-4)) != old
    assert engine.stats.graph_steps > 0
    assert engine.runner.stream._graphs == graphs
    assert addresses(engine.model) == before
