"""Lossless decoding against dense: the same greedy tokens, and the same distribution."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM

from sparsegen.kernels.torch_ops import sampling
from sparsegen.runtime import Request, SetupError
from sparsegen.runtime.modes.lossless import mode as modes
from support.engines import LOSSLESS, load, prompts, rows_that_share_a_prefix, token_ids
from support.targets import TWINS, on_devices, on_triton


@on_devices
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {}),
        ("llama", {"draft_tokens": 7, "max_num_batched_tokens": 9}),
        ("llama", {"draft_tokens": 1, "sparse_from": 80, "selector": "minmax"}),
        ("llama", {"kv_cache_tokens": 384}),
        ("qwen2-half-sliding", {}),
        ("gpt2", {}),
        ("deepseek-v3", {}),
    ],
)
def test_greedy_output_equals_dense(tiny, target, name, changes):
    rows = rows_that_share_a_prefix()
    engine = load(tiny(name), target, **LOSSLESS | changes)
    assert token_ids(engine, rows) == token_ids(load(tiny(name), target, preset="dense"), rows)
    stats = engine.stats
    assert 0 < stats.acceptance < 1
    assert 1 < stats.tokens_per_round < 1 + stats.settings["draft_tokens"]
    assert stats.cached_prompt_tokens > 0
    assert (stats.preemptions > 0) == ("kv_cache_tokens" in changes)


@on_devices
def test_an_adaptive_length_drafts_only_where_that_pays(tiny, target, monkeypatch):
    rows, adaptive = rows_that_share_a_prefix(), LOSSLESS | {"draft_tokens": 0}
    engine = load(tiny("llama"), target, **adaptive)
    dense = token_ids(engine, rows)
    assert engine.stats.draft_rounds == engine.stats.sparse_tokens == 0

    no_overheads = modes.Pace(0, 0, scoring=1, free_tokens=256, free_queries=128)
    monkeypatch.setitem(modes.PACES, target.device, no_overheads)
    engine = load(tiny("llama"), target, **adaptive)
    assert token_ids(engine, rows) == dense
    assert engine.stats.draft_rounds > 0


@on_devices
def test_a_stop_among_accepted_drafts_ends_the_row(tiny, target):
    dense, lossless = (load(tiny("llama"), target, **m) for m in ({"preset": "dense"}, LOSSLESS))
    [prompt] = prompts(50)
    [output] = token_ids(dense, [prompt], max_tokens=12)
    rows = [Request(prompt_token_ids=prompt, stop_token_ids=[token]) for token in output]
    assert token_ids(lossless, rows) == token_ids(dense, rows)
    assert lossless.cache.pool.available == lossless.cache.pool.capacity


@on_devices
def test_a_fixed_length_draws_the_same_tokens_in_any_batch(tiny, target):
    rows = rows_that_share_a_prefix(temperature=0.8, top_p=0.9)
    alone = token_ids(load(tiny("llama"), target, max_num_seqs=1, **LOSSLESS), rows)
    assert token_ids(load(tiny("llama"), target, **LOSSLESS), rows) == alone


@on_triton
def test_triton_drafts_and_checks_as_the_twins_do(tiny, target):
    settings = LOSSLESS | {"draft_tokens": 2, "temperature": 0.7, "top_p": 0.9, "max_tokens": 4}
    engine, rows = load(tiny("qwen3"), target, **settings), prompts(40)
    assert token_ids(engine, rows) == token_ids(load(tiny("qwen3"), **settings), rows)
    assert engine.stats.draft_rounds > 0


def test_drafts_that_no_step_could_check_are_refused(tiny):
    with pytest.raises(SetupError, match="--max-num-batched-tokens"):
        load(tiny("llama"), max_num_batched_tokens=3, **LOSSLESS)


TOP_K, TEMPERATURE, LENGTH = 3, 2.0, 4


@torch.inference_mode()
def exact_chances(folder, prompt):
    """Of every output, by transformers."""
    model, chances = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {(): 1.0}
    for _ in range(LENGTH):
        top = model(torch.tensor([[*prompt, *output] for output in chances])).logits[:, -1]
        logits, tokens = top.topk(TOP_K)
        branches = zip(chances, (logits / TEMPERATURE).softmax(1), tokens, strict=True)
        chances = {
            (*output, int(token)): chances[output] * float(chance)
            for output, own_chances, own_tokens in branches
            for chance, token in zip(own_chances, own_tokens, strict=True)
        }
    return chances


def fits_the_dense_distribution(folder, target, draws):
    """Pearson's test over whole outputs, at the 0.1% level."""
    [prompt] = prompts(40)
    changes = {"draft_tokens": 2, "sparse_ratio": 0.8, "kv_cache_tokens": 16_384}
    engine = load(folder, target, **LOSSLESS | changes)
    settings = {"temperature": TEMPERATURE, "top_k": TOP_K, "max_tokens": LENGTH}
    seen = Counter(map(tuple, token_ids(engine, [prompt] * draws, ignore_eos=True, **settings)))
    assert 0.2 < engine.stats.acceptance < 0.9
    expected = {output: draws * p for output, p in exact_chances(folder, prompt).items()}
    assert seen.keys() <= expected.keys()
    chi_square = sum((seen[output] - count) ** 2 / count for output, count in expected.items())
    return chi_square < 124.8  # at 80 degrees of freedom


@on_devices
def test_sampled_output_has_the_dense_distribution(tiny, target):
    assert fits_the_dense_distribution(tiny("llama"), target, draws=1500)


def test_it_would_not_without_the_residual_step(tiny, monkeypatch):
    monkeypatch.setattr(sampling, "_residual", lambda p, q: p)
    assert not fits_the_dense_distribution(tiny("llama"), TWINS, draws=700)
