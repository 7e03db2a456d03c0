"""gpt-oss as it is published, and its sinks wherever a row's attention is made of parts."""

import shutil
from contextlib import closing

import tokenizers
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.model import Outline
from sparsegen.runtime.worker import packing
from sparsegen.runtime.worker.attention import shared_prefix
from support.checkpoints import VOCABULARY, edit_json, oracle, oracle_logits
from support.engines import THIN, every_block_kept, load, logits_by_prompt, prompts
from support.eviction import EVICT
from support.targets import on_devices

DENSE = {"preset": "dense", "enforce_eager": True}


def assert_logits(engine, folder, rows, max_tokens=3):
    reference = oracle(folder)
    for row, output, logits in zip(rows, *logits_by_prompt(engine, rows, max_tokens), strict=True):
        expected = oracle_logits(reference, row, output).log_softmax(1)
        torch.testing.assert_close(torch.stack(logits).log_softmax(1), expected, atol=1e-4, rtol=0)


@on_devices
def test_sinks_count_once_with_a_shared_prefix(tiny, target, monkeypatch):
    monkeypatch.setitem(shared_prefix.LEAST_SAVED_BYTES, target.device, 0)
    monkeypatch.setattr(packing, "SHORT_PASS_PREFIX", 100)
    engine, (shared, *tails) = load(tiny("gpt-oss"), target, **DENSE), prompts(130, 2, 5, 9)
    assert_logits(engine, tiny("gpt-oss"), [shared + tail for tail in tails])
    assert engine.stats.shared_prefix_steps > 2  # the tails' short passes too


def test_sinks_count_once_with_an_offloaded_prompt(tiny):
    engine = load(tiny("gpt-oss"), **EVICT, kv_cache_tokens=96, max_num_batched_tokens=48)
    assert_logits(engine, tiny("gpt-oss"), prompts(220), max_tokens=1)
    assert engine.stats.offloaded_prompts == 1


def test_sparse_steps_and_their_scores_have_the_sinks(tiny, monkeypatch):
    engine, given = load(tiny("gpt-oss"), **THIN), []
    kernels = engine.model.decoder.kernels
    score = kernels.score_codes
    monkeypatch.setattr(kernels, "score_codes", lambda *x: given.append(x[-1]) or score(*x))
    with every_block_kept():
        assert_logits(engine, tiny("gpt-oss"), prompts(70), max_tokens=11)
    stored = load_file(tiny("gpt-oss") / "model.safetensors")["model.layers.1.self_attn.sinks"]
    assert torch.equal(torch.stack(given), stored.expand(10, -1))


def test_a_widened_fp8_cache_has_the_sinks(tiny):
    def logits(pads):
        engine = load(tiny("gpt-oss"), **DENSE, kv_cache_dtype="fp8")
        engine.runner.pads = pads  # a padded step reads the cache as it is
        return logits_by_prompt(engine, prompts(20), max_tokens=1)[1]

    torch.testing.assert_close(logits(False), logits(True), atol=1e-3, rtol=0)


def test_mxfp4_experts_equal_transformers_on_one_rank_and_on_two(tiny, tmp_path, caplog):
    packed, meant = (shutil.copytree(tiny("gpt-oss"), tmp_path / name) for name in "pm")
    values = load_file(meant / "model.safetensors")
    codes = dict(values)
    for name in (name for name in values if name.endswith("_proj")):
        experts, inputs, outputs = codes.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(121, 124, blocks.shape[:3], dtype=torch.uint8)
        values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).contiguous()
        codes |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
    for folder, tensors in ((packed, codes), (meant, values)):
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    plain = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": [*plain, "lm_head"]}
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    rope = {"rope_theta": 500, "rope_scaling": yarn | {"truncate": False}}
    published = rope | {"quantization_config": quantization, "swiglu_limit": 7.0}
    edit_json(packed / "config.json", remove=["rope_parameters"], **published)

    caplog.clear()
    engine = load(packed, **DENSE)
    assert (caplog.messages, engine.model.stored_format.name) == ([], "mxfp4")
    assert_logits(engine, meant, prompts(30))
    with closing(load(packed, **THIN, tensor_parallel_size=2)) as engine, every_block_kept():
        assert_logits(engine, meant, prompts(30))
        assert engine.stats.sparse_tokens > 0


def test_a_turn_ends_with_an_answer_or_a_call_but_not_with_a_message(tiny, tmp_path):
    folder = shutil.copytree(tiny("gpt-oss"), tmp_path / "model")
    codec = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    codec.add_special_tokens(["<|return|>", "<|end|>", "<|call|>"])
    codec.save(str(folder / "tokenizer.json"))
    outline = Outline.read(Checkpoint(str(folder)), torch.device("cpu"), "auto")
    assert outline.end_tokens == {VOCABULARY, VOCABULARY + 2}
