"""`--evict` through the whole engine."""

import shutil

import pytest
import torch
import transformers

from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.modes.evict import evictor, offloading
from support.checkpoints import edit_json
from support.engines import (
    generate,
    load,
    logits_by_prompt,
    prompts,
    rows_that_share_a_prefix,
    token_ids,
)
from support.eviction import EVICT, eviction_of, reference_survivors
from support.targets import GPU, on_devices, on_triton

FAMILIES = [
    ("llama", {}),
    ("gpt2", {"evict_pooling": "mean"}),
    ("deepseek-v3", {}),
    ("qwen3", {"kv_cache_dtype": "fp8"}),
]


def masked_oracle_logits(folder, prompt, output, eviction):
    """transformers over the whole text, where each head hides what it would have evicted."""
    first = (
        eviction.kv_budget if eviction.compress_prompts else max(eviction.kv_budget, len(prompt))
    )

    def attend(module, q, k, v, _, scaling, sliding_window=None, softcap=None, **__):
        group, length = q.shape[1] // k.shape[1], k.shape[2]
        visible = torch.ones(k.shape[1], length, length, dtype=torch.bool).tril()
        if sliding_window:
            visible = visible.triu(1 - sliding_window)
        for pause in range(length if sliding_window else first, length, eviction.interval):
            held = visible[:, pause - 1].nonzero()[:, 1].view(k.shape[1], -1)
            keys = k[0].take_along_dim(held[..., None], 1).transpose(0, 1)
            latest = q[0, :, pause - eviction.window : pause].transpose(0, 1)
            kept = held.gather(1, reference_survivors(latest, keys, scaling, eviction))
            stays = torch.zeros(k.shape[1], pause, dtype=torch.bool).scatter(1, kept, True)
            visible[:, pause:, :pause] = stays[:, None]
        k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        logits = q @ k.mT * scaling
        logits = softcap * (logits / softcap).tanh() if softcap else logits
        weights = logits.masked_fill(~visible.repeat_interleave(group, 0), -torch.inf).softmax(-1)
        return (weights @ v).transpose(1, 2), None

    transformers.AttentionInterface.register("evicting", attend)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="evicting"
    )
    with torch.no_grad():
        return model.eval()(torch.tensor([prompt + output[:-1]])).logits[0, len(prompt) - 1 :]


@on_devices
@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
@pytest.mark.parametrize(
    "settings", [{}, {"compress_prompts": True}, {"kv_cache_tokens": 64}], ids=str
)
def test_logits_are_those_of_attention_to_the_survivors(tiny, target, name, settings):
    if name == "gemma2" and "kv_cache_tokens" in settings:
        settings = {"kv_cache_tokens": 128}  # its windows need room too
    rows = prompts(20, 230 if name == "gemma2" else 150)
    engine = load(tiny(name), target, **EVICT | settings, enforce_eager=True)
    eviction = eviction_of(**settings)
    for row, output, logits in zip(rows, *logits_by_prompt(engine, rows, 60), strict=True):
        expected = masked_oracle_logits(tiny(name), row, output, eviction)
        torch.testing.assert_close(torch.stack(logits), expected, atol=5e-4, rtol=0)
    assert engine.stats.offloaded_prompts == ("kv_cache_tokens" in settings)
    assert engine.stats.compressed_prompts == ("compress_prompts" in settings)


@on_devices
def test_a_budget_above_the_length_is_dense(tiny, target):
    rows = rows_that_share_a_prefix(temperature=0.8)
    dense = token_ids(load(tiny("llama"), target, preset="dense"), rows)
    longest = max(len(row.prompt_token_ids) + row.max_tokens - 1 for row in rows)
    for budget in (longest, 10**6):
        engine = load(tiny("llama"), target, **EVICT | {"kv_budget": budget})
        assert token_ids(engine, rows) == dense
        assert (engine.stats.evictions, engine.stats.peak_row_tokens) == (0, longest)
    assert token_ids(load(tiny("llama"), target, **EVICT), rows) != dense


@on_devices
@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_output_depends_on_neither_batch_nor_cache(tiny, target, name, settings, monkeypatch):
    rows, settings = rows_that_share_a_prefix(temperature=0.8), EVICT | settings
    alone = load(tiny(name), target, **settings, max_num_seqs=1, prefix_caching=False)
    expected = token_ids(alone, rows)
    together = load(tiny(name), target, **settings)
    together.runner.pads = True
    assert token_ids(together, rows) == expected
    assert together.stats.cached_prompt_tokens > 0
    assert (together.stats.graph_steps > 0) == (target == GPU)

    monkeypatch.setattr(evictor, "MOST_SCORES", 300)
    tight = load(tiny(name), target, **settings, kv_cache_tokens=64, max_num_batched_tokens=25)
    assert token_ids(tight, rows) == expected
    assert (tight.stats.offloaded_prompts, tight.cache.pool.available) == (
        3,
        tight.cache.pool.capacity,
    )


@on_devices
def test_samples_share_a_prompt_and_preemption_changes_nothing(tiny, target):
    def samples(**capacity):
        engine = load(tiny("llama"), target, **EVICT | {"kv_budget": 192}, **capacity)
        short = [{"prompt_token_ids": row, "max_tokens": 180} for row in prompts(3, 4, 5)]
        rows = [*short, {"prompt_token_ids": prompts(200)[0], "max_tokens": 170, "n": 3}]
        results = generate(engine, [Request(**row, temperature=1.0) for row in rows])
        return [s.token_ids for row in results for s in row.samples or [row]], engine.stats

    expected, _ = samples(max_num_seqs=1)
    actual, stats = samples(kv_cache_tokens=1024)
    assert actual == expected
    assert len(set(map(tuple, actual))) == 6
    assert stats.preemptions > 0


@on_triton
def test_the_kernels_evict_as_the_twins_do(tiny, target):
    rows, settings = prompts(70, 46), EVICT | {"kv_cache_tokens": 64}
    expected = token_ids(load(tiny("llama"), **settings), rows, max_tokens=5)
    engine = load(tiny("llama"), target, **settings)
    assert token_ids(engine, rows, max_tokens=5) == expected
    assert (engine.stats.evictions, engine.stats.offloaded_prompts) == (2, 1)


@pytest.fixture
def long_model(tiny, tmp_path):
    folder = shutil.copytree(tiny("llama"), tmp_path / "long")
    edit_json(folder / "config.json", max_position_embeddings=8192)
    return folder


@on_devices
def test_an_output_four_times_as_long_as_the_cache(long_model, target):
    length, cache, evictions = (4000, 1024, 24) if target == GPU else (1000, 256, 13)
    engine = load(long_model, target, preset="evict", kv_budget=cache, kv_cache_tokens=cache)
    [output] = token_ids(engine, prompts(30), max_tokens=length)
    stats = engine.stats
    assert (len(output), stats.peak_row_tokens, stats.evictions) == (length, cache, evictions)


@on_devices
@pytest.mark.parametrize("compress", [False, True])
def test_a_prompt_of_6000_in_a_cache_of_2048(long_model, target, compress):
    def run(cache):
        settings = {"kv_budget": 1024, "compress_prompts": compress, "kv_cache_tokens": cache}
        engine = load(long_model, target, preset="evict", **settings)
        [result] = generate(engine, prompts(6000), max_tokens=20, prompt_logprobs=0)
        return result, engine.stats

    (result, stats), (roomy, _) = run(2048), run(8192)
    assert (result.token_ids, len(result.token_ids)) == (roomy.token_ids, 20)
    assert result.prompt_logprobs[1:] == pytest.approx(roomy.prompt_logprobs[1:], abs=1e-3)
    assert (stats.compressed_prompts, stats.offloaded_prompts) == (compress, not compress)


def test_a_prompt_that_the_host_cannot_hold_fails_alone(tiny, monkeypatch):
    monkeypatch.setattr(offloading, "HOST_MEMORY_SHARE", 0)
    long, short = generate(load(tiny("llama"), **EVICT, kv_cache_tokens=64), prompts(65, 64))
    assert (long.error.code, short.error) == ("cache_too_small", None)
    assert "--compress-prompts" in long.error.message


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("glm-dsa", {}, "its own trained indexer"),
        ("llama", {"kv_budget": 13}, "leaves nothing to choose"),
        ("llama", {"evict_every": 48}, "leaves nothing to choose"),
        ("llama", {"kv_cache_tokens": 32}, "the whole cache holds 32"),
        ("llama", {"evict_smoothing": 4}, "must be odd"),
        ("llama", {"preset": "lossless"}, "add --evict"),
    ],
)
def test_what_cannot_work_is_refused(tiny, name, changes, cause):
    with pytest.raises(SetupError, match=cause):
        load(tiny(name), **EVICT | changes)
