"""Gemma 4's two page sizes and borrowed caches, under everything that reads or rewinds a cache."""

import json
import shutil
from contextlib import closing

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file
from transformers.masking_utils import eager_mask
from transformers.models.gemma4.modeling_gemma4 import eager_attention_forward

from sparsegen.models.errors import CheckpointError
from sparsegen.models.families import parse_config
from sparsegen.models.model import Outline
from sparsegen.presets import shipped
from sparsegen.runtime import Request
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine import residence
from sparsegen.runtime.engine.assembly import Blueprint
from sparsegen.runtime.worker.attention import shared_prefix
from support.adapters import save_adapter
from support.checkpoints import FULL, SLIDING, oracle, oracle_logits
from support.engines import (
    LOSSLESS,
    NEWEST,
    THIN,
    every_block_kept,
    generate,
    load,
    logits_by_prompt,
    prompts,
    token_ids,
)
from support.eviction import EVICT, eviction_of, reference_scores
from support.targets import on_devices

SMALL, EXPERTS = "gemma4", "gemma4-moe-wrapped"
both_forms = pytest.mark.parametrize("name", [SMALL, EXPERTS])
DENSE = {"preset": "dense"}


def assert_logits(engine, reference, rows, max_tokens=3):
    for row, output, logits in zip(rows, *logits_by_prompt(engine, rows, max_tokens), strict=True):
        expected = oracle_logits(reference, row, output)
        torch.testing.assert_close(torch.stack(logits), expected, atol=1e-4, rtol=1e-4)


def poisoned(engine):
    """Memory may hold anything at first. Padding goes through the borrowing layers too."""
    with torch.inference_mode(), engine.runner.stream.active():
        for tensor in engine.runner.cache.memory.values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else 127)
    engine.runner.pads = True
    return engine


@on_devices
@both_forms
def test_sparse_modes_that_must_equal_dense(tiny, target, name):
    prompt, tail = prompts(134, 9)  # a GPU's longer pages hold 128 tokens
    rows, greedy = [prompt, prompt + tail], {"max_tokens": 14, "temperature": 0}
    dense = token_ids(load(tiny(name), target, **DENSE), rows, **greedy)
    sparse = poisoned(load(tiny(name), target, **THIN))
    assert token_ids(sparse, rows, **greedy) != dense
    with every_block_kept():
        assert token_ids(sparse, rows, **greedy) == dense
    assert sparse.stats.sparse_tokens > 0 < sparse.stats.cached_prompt_tokens
    lossless = poisoned(load(tiny(name), target, **LOSSLESS))
    assert token_ids(lossless, rows, **greedy) == dense
    assert 0 < lossless.stats.acceptance < 1


@on_devices
@both_forms
def test_the_rectified_cache_equals_a_dense_prefills(tiny, target, name):
    def latest_entries(row, max_tokens, mode):
        engine = load(tiny(name), target, **mode)
        [output], held = token_ids(engine, [row], max_tokens=max_tokens), []
        for group in engine.runner.cache.groups:
            for tensor in (group.tensors[name][:, group.table[1]] for name in "kv"):
                held.append(tensor.transpose(1, 2).flatten(2, 3)[:, :, 62:70])
        return output, held

    [prompt] = prompts(62)
    output, rectified = latest_entries(prompt, 10, THIN)  # one step past a rectification
    _, expected = latest_entries(prompt + output[:8], 1, DENSE)
    torch.testing.assert_close(rectified, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(latest_entries(prompt, 9, THIN)[1], expected, atol=0.01, rtol=0)


@on_devices
@pytest.mark.parametrize(
    ("name", "settings"),
    [(SMALL, NEWEST), (EXPERTS, THIN | {"kv_cache_dtype": "fp8", "quantization": "fp8"})],
)
def test_preemption_changes_nothing(tiny, target, name, settings):
    ample = load(tiny(name), target, **settings)
    size = ample.cache.page_size
    # There is room for all the rows to start, but not for all to take their second pages.
    rows, drawn = prompts(*[size - 6] * 3), {"max_tokens": 16, "temperature": 0.8}
    room = {"kv_cache_tokens": 5 * size, "max_num_batched_tokens": 2 * size}
    tight = poisoned(load(tiny(name), target, **settings, **room))
    assert token_ids(tight, rows, **drawn) == token_ids(ample, rows, **drawn)
    assert tight.stats.preemptions > 0
    assert tight.cache.pool.available == tight.cache.pool.capacity


@both_forms
def test_an_fp8_cache_equals_transformers_on_rounded_entries(tiny, name):
    """Both sizes of page keep their codes in one memory, and their scales apart."""

    def rounded(x):
        scales = x.abs().amax(-1, keepdim=True) / 448
        return (x / scales).to(torch.float8_e4m3fn).float() * scales

    def attend(module, q, k, v, mask, **options):
        return eager_attention_forward(module, q, rounded(k), rounded(v), mask, **options)

    transformers.AttentionInterface.register("rounding", attend)
    transformers.AttentionMaskInterface.register("rounding", eager_mask)
    reference = oracle(tiny(name))
    reference.set_attn_implementation("rounding")
    engine = poisoned(load(tiny(name), **DENSE, kv_cache_dtype="fp8"))
    rows = prompts(*range(31, 38))
    errors = [
        (torch.stack(logits) - oracle_logits(reference, row, output)).abs().max()
        for row, output, logits in zip(rows, *logits_by_prompt(engine, rows, 2), strict=True)
    ]
    assert torch.stack(errors).median() < 1e-4  # noise tips a value to the next code in some rows


def evicting_reference(folder, eviction, first):
    """transformers, where the layers that read one cache hide what they would together evict.

    A borrower's queries depend on earlier evictions, so each pause takes a pass of its own.
    """
    model, hidden, seen = oracle(folder), {}, {}
    layers = model.model.layers
    types = [layer.self_attn.layer_type for layer in layers]
    owners = [at for at, layer in enumerate(layers) if not layer.self_attn.is_kv_shared_layer]
    lender = max(at for at in owners if types[at] == FULL)

    def attend(module, q, k, v, _, sliding_window=None, **__):
        visible = torch.ones(k.shape[1], k.shape[2], k.shape[2], dtype=torch.bool).tril()
        if sliding_window:
            visible = visible.triu(1 - sliding_window)
        else:
            owner = min(module.layer_idx, lender)
            for pause, stays in hidden.get(owner, ()):
                visible[:, pause:, :pause] = stays[:, None]
            seen.setdefault(owner, (k[0], visible[:, -1], []))[2].append(q[0])
        k, v, visible = (
            x.repeat_interleave(q.shape[1] // len(visible), -3) for x in (k, v, visible)
        )
        return ((q @ k.mT).masked_fill(~visible, -torch.inf).softmax(-1) @ v).transpose(1, 2), None

    def logits(tokens):
        for pause in range(first, len(tokens), eviction.interval):
            seen.clear()
            model(torch.tensor([tokens[:pause]]))
            for owner, (k, visible, readers) in seen.items():
                held = visible.nonzero()[:, 1].view(len(k), -1)
                keys = k.take_along_dim(held[..., None], 1).transpose(0, 1)
                latest = (q[:, -eviction.window :].transpose(0, 1) for q in readers)
                scores = sum(reference_scores(q, keys, 1.0, eviction) for q in latest)
                edges = eviction.protected_tokens, eviction.window
                scores = torch.nn.functional.pad(scores, edges, value=torch.inf)
                best = scores.argsort(descending=True, stable=True)[:, : eviction.survivors]
                stays = torch.zeros_like(visible).scatter(1, held.gather(1, best), True)
                hidden.setdefault(owner, []).append((pause, stays))
        return model(torch.tensor([tokens])).logits[0]

    transformers.AttentionInterface.register("evicting-together", attend)
    model.set_attn_implementation("evicting-together")
    return torch.no_grad()(logits)


@pytest.mark.parametrize("tokens", [4096, 128], ids=["held", "offloaded"])
def test_every_reader_of_a_cache_has_a_say_in_its_eviction(tiny, tokens):
    engine, [row] = load(tiny(SMALL), **EVICT, kv_cache_tokens=tokens), prompts(200)
    [output], [logits] = logits_by_prompt(engine, [row], max_tokens=16)
    expected = evicting_reference(tiny(SMALL), eviction_of(), len(row))(row + output[:-1])
    torch.testing.assert_close(torch.stack(logits), expected[len(row) - 1 :], atol=5e-4, rtol=0)
    assert (engine.stats.evictions, engine.stats.offloaded_prompts) == (2, tokens == 128)


def test_borrowing_layers_skip_a_prompt_unless_it_is_scored(tiny, monkeypatch):
    engine, [row], counts = load(tiny(SMALL), **DENSE), prompts(40), []
    kernels = engine.model.decoder.kernels
    rotate = kernels.rotate_queries
    monkeypatch.setattr(
        kernels, "rotate_queries", lambda q, *rest: counts.append(len(q)) or rotate(q, *rest)
    )
    token_ids(engine, [row], max_tokens=1)
    assert counts == [1, 1, 1]
    [result] = generate(engine, [row], max_tokens=1, prompt_logprobs=0)
    logprobs = oracle_logits(oracle(tiny(SMALL)), row[:1], row[1:]).log_softmax(1)
    expected = logprobs[range(39), row[1:]].tolist()
    assert result.prompt_logprobs[1:] == pytest.approx(expected, abs=1e-4)


def test_borrowers_read_a_shared_prefix_once(tiny, monkeypatch):
    monkeypatch.setitem(shared_prefix.LEAST_SAVED_BYTES, "cpu", 0)
    engine, (shared, *tails) = load(tiny(SMALL), **DENSE), prompts(130, 2, 5)
    assert_logits(engine, oracle(tiny(SMALL)), [shared + tail for tail in tails])
    assert engine.stats.shared_prefix_steps > 0


def test_reads_count_by_their_size_and_borrowers_rectify_nothing(tiny):
    engine = load(tiny(SMALL), **THIN | {"selector": "minmax"})
    with every_block_kept():
        token_ids(engine, prompts(62), max_tokens=10)
    # Four full layers, whose entries are twice the size of the two window layers'.
    dense = sum(4 * 2 * length + 2 * 21 for length in range(63, 72))
    summaries = sum(4 * 2 * (start // 4) for start in range(62, 71))  # each as large as a token
    rectifying = 2 * 2 * 70 + (21 + 7)
    assert engine.stats.dense_reads == dense
    assert engine.stats.kv_read_fraction == pytest.approx(1 + (summaries + rectifying) / dense)


@both_forms
@pytest.mark.usefixtures("forked_ranks")
def test_two_ranks_equal_transformers(tiny, name):
    with closing(load(tiny(name), **DENSE, tensor_parallel_size=2)) as engine:
        assert_logits(engine, oracle(tiny(name)), prompts(40))


@both_forms
def test_adapters_reach_every_product_asleep_or_awake(tiny, tmp_path, name, monkeypatch):
    monkeypatch.setattr(residence, "PARKING_DEVICES", ("cpu",))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    modules = r"(?!.*vision).*(_proj|per_layer_input_gate|per_layer(_model)?_projection)"
    models = {"a": save_adapter(tiny(name), tmp_path, target_modules=modules)}
    models[None], engine = oracle(tiny(name)), load(tiny(name), lora=f"a={tmp_path}")
    engine.sleep()
    engine.wake()
    rows = list(zip(models, prompts(30, 20), strict=True))
    requests = [
        Request(prompt_token_ids=x, lora_name=own, max_tokens=2, logprobs=0) for own, x in rows
    ]
    for (own, row), result in zip(rows, generate(engine, requests), strict=True):
        logprobs = oracle_logits(models[own], row, result.token_ids).log_softmax(1)
        assert result.logprobs == pytest.approx(
            logprobs[[0, 1], result.token_ids].tolist(), abs=1e-4
        )


@both_forms
def test_a_checkpoint_as_published(tiny, tmp_path, name, caplog):
    """It is wrapped and tied, names its full layers' sizes itself, and stores idle tensors."""
    folder = shutil.copytree(tiny(name), tmp_path / "model")
    saved = json.loads((folder / "config.json").read_text())
    left_out = "per_layer_config", "rope_parameters", "hidden_activation", "tie_word_embeddings"
    text = {key: x for key, x in saved.get("text_config", saved).items() if key not in left_out}
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    root, stored = "model.language_model.", load_file(folder / "model.safetensors")
    kept = (key for key in stored if "vision" not in key and "lm_head" not in key)
    tensors = {root + key.removeprefix(root).removeprefix("model."): stored[key] for key in kept}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    reference = oracle(folder)

    idle = [f"model.{half}.weight" for half in ("audio_tower", "embed_audio", "embed_vision")]
    if name == SMALL:
        idle += [f"{root}layers.3.self_attn.{x}.weight" for x in ("k_proj", "v_proj", "k_norm")]
    tensors |= {key: torch.ones(2) for key in idle}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    caplog.clear()
    engine = load(folder, **DENSE)
    assert caplog.messages == []
    engine.update_weights(tensors)
    assert_logits(engine, reference, prompts(30))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention 'all'"),
        ({"num_kv_shared_layers": 26}, "leaves no full_attention layer"),
        ({"num_kv_shared_layers": 30}, "num_kv_shared_layers 30"),
        ({"per_layer_config": {"05": {"head_dim": 512}}}, "the same for every full_attention"),
        ({"num_hidden_layers": 6, "per_layer_config": {"5": {"skip": ["mlp"]}}}, "'skip'"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input 9"),
        ({"rope_parameters": {SLIDING: {}}}, "rope_parameters must be given"),
        ({"enable_moe_block": True}, "lacks 'num_experts'"),
    ],
)
def test_what_cannot_run_is_refused(changes, message):
    with pytest.raises(CheckpointError, match=message):
        parse_config({"model_type": "gemma4_text"} | changes)


E2B = {"num_hidden_layers": 35, "num_kv_shared_layers": 20, "num_key_value_heads": 1}
E2B |= {"attention_k_eq_v": False, "layer_types": ([SLIDING] * 4 + [FULL]) * 7}


@pytest.mark.parametrize(
    ("changes", "channels"), [({}, 25 * 8 * 256 + 5 * 2 * 512), (E2B, 12 * 256 + 3 * 512)]
)
def test_heads_of_two_sizes_waste_no_memory(changes, channels):
    shape = yaml.safe_load(shipped("shapes")["gemma4-26b-a4b"].read_text()) | changes
    outline = Outline.of_shape("shape", shape, torch.device("cuda"), "auto")
    blueprint = Blueprint(outline, Options.for_job("dense", {}), max_len=4096)
    assert blueprint.token_bytes == channels * 2 * 2
    assert {group.page_size for group in blueprint.layout.groups} == {64, 128}
