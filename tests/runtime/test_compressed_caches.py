"""Latent rows and the indexer's keys, through the whole engine."""

import pytest
import torch
import transformers
import yaml

from sparsegen.presets import shipped
from sparsegen.runtime import SetupError
from sparsegen.runtime.worker import packing
from sparsegen.runtime.worker.attention import bundles, indexed, latent
from support.checkpoints import oracle_logits, save_byte_tokenizer
from support.engines import (
    THIN,
    load,
    logits_by_prompt,
    prompts,
    rows_that_share_a_prefix,
    token_ids,
)
from support.targets import GPU, on_devices


@on_devices
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("deepseek-v2", {"preset": "dense"}),
        ("deepseek-v3", THIN),
        ("glm-lite", THIN | {"selector": "minmax"}),
        ("glm-dsa", {}),
        ("qwen3-moe", THIN),
    ],
)
def test_output_does_not_depend_on_the_form_or_the_batch(tiny, target, name, mode, monkeypatch):
    """Exact steps expand their long spans; padded ones, which graphs replay, absorb them."""
    rows = rows_that_share_a_prefix(temperature=0.8)
    alone = load(tiny(name), target, **mode, max_num_seqs=1, enforce_eager=True)
    expected = token_ids(alone, rows)
    assert (alone.stats.blocks_skipped > 0) == ("block_size" in mode)
    monkeypatch.setattr(packing, "SHORT_PASS_PREFIX", 100)
    monkeypatch.setattr(bundles, "BUNDLE_TOKENS", 90)
    monkeypatch.setattr(latent, "MOST_HEADS", 3)
    monkeypatch.setattr(indexed, "SCORED_QUERIES", 32)
    for pads in (False, True):
        engine = load(tiny(name), target, **mode, kv_cache_tokens=384, max_num_batched_tokens=100)
        engine.runner.pads = pads
        assert token_ids(engine, rows) == expected
        assert engine.stats.preemptions > 0 < engine.stats.cached_prompt_tokens
        assert (engine.stats.graph_steps > 0) == (pads and target == GPU)


def test_the_cache_holds_one_row_and_the_keys_of_each_indexer(tiny):
    tensors = load(tiny("glm-dsa")).runner.cache.groups[0].tensors
    sizes = {name: (len(tensor), *tensor.shape[2::2]) for name, tensor in tensors.items()}
    assert sizes == {"k": (3, 1, 32 + 8), "index": (2, 1, 16)}


@pytest.mark.parametrize("preset", ["sparse", "resa", "lossless"])
def test_a_model_with_an_indexer_refuses_other_modes(tiny, preset):
    assert load(tiny("deepseek-v32")).stats.mode == "dense"
    with pytest.raises(SetupError, match="its own trained indexer already picks the 8 tokens"):
        load(tiny("deepseek-v32"), preset=preset)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "changes"),
    [
        ("v2-lite", {"num_experts_per_tok": 8, "n_routed_experts": 8}),
        ("v3.2-layers", {"intermediate_size": 1024, "index_topk": 2048}),
    ],
)
def test_bfloat16_at_real_widths_is_as_close_as_transformers(tmp_path, shape, changes):
    sizes = yaml.safe_load(shipped("shapes")[shape].read_text()) | changes
    config = transformers.AutoConfig.for_model(
        **sizes | {"num_hidden_layers": 2, "vocab_size": 256}
    )
    with torch.device("cuda"):
        reference = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    reference.eval().save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    rows, settings = prompts(5, 300, 2600), {"dtype": "bfloat16", "max_num_batched_tokens": 1200}
    engine = load(tmp_path, GPU, preset="dense", enforce_eager=True, **settings)
    outputs, logits = logits_by_prompt(engine, rows, max_tokens=6)

    def reference_logits():
        pairs = zip(rows, outputs, strict=True)
        return torch.cat([oracle_logits(reference, *pair) for pair in pairs])

    rounded = reference_logits()
    reference.float()
    exact, ours = reference_logits(), torch.cat([torch.stack(row) for row in logits])
    assert (ours - exact).norm() < 1.5 * (rounded - exact).norm()
