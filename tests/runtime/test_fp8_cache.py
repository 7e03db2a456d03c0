"""An FP8 cache, through the whole engine."""

import shutil

import pytest
import torch

from support.checkpoints import edit_json, oracle, oracle_logits
from support.engines import (
    LOSSLESS,
    THIN,
    every_block_kept,
    generate,
    load,
    logits_by_prompt,
    prompts,
    token_ids,
)
from support.fp8 import fp8_cache_oracle
from support.targets import on_devices, on_triton

FP8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


def distance(reference, prompt, result):
    """The largest difference between a reported logprob and the reference's."""
    rows = oracle_logits(reference, prompt, result.token_ids).log_softmax(1).tolist()
    steps = zip(rows, result.top_logprobs, strict=True)
    return max(abs(top.logprob - row[top.token_id]) for row, tops in steps for top in tops)


@on_devices
@pytest.mark.parametrize("name", ["llama", "qwen2-half-sliding", "deepseek-v2", "deepseek-v32"])
def test_it_is_transformers_with_its_cache_rounded(tiny, target, name):
    """Float32's noise tips a value to the next code in a row out of five or so."""
    rows = prompts(*range(2, 120, 7))
    engine = load(tiny(name), target, preset="dense", kv_cache_dtype="fp8")
    results = generate(engine, rows, max_tokens=6, logprobs=5)
    from_rounded, from_plain = (
        torch.tensor([distance(reference, *pair) for pair in zip(rows, results, strict=True)])
        for reference in (fp8_cache_oracle(tiny(name)), oracle(tiny(name)))
    )
    assert from_rounded.median() < 1e-4
    assert from_rounded.quantile(0.8) < 0.02 < from_plain.min()


def first_logits(engine, rows):
    return torch.stack([logits[0] for logits in logits_by_prompt(engine, rows, max_tokens=1)[1]])


@on_devices
@pytest.mark.parametrize("name", ["llama", "deepseek-v2", "deepseek-v32"])
def test_an_fp8_cache_is_smaller_and_close(tiny, tmp_path, target, name):
    """All experts and tokens are chosen, since a changed choice can move a row by any amount."""
    model = shutil.copytree(tiny(name), tmp_path / name)
    if name != "llama":
        edit_json(model / "config.json", num_experts_per_tok=8, topk_group=2)
    if name == "deepseek-v32":
        edit_json(model / "config.json", index_topk=64)
    rows, settings = prompts(*range(2, 60, 3)), {"enforce_eager": True}
    plain, small = (load(model, target, kv_cache_dtype=x, **settings) for x in ("auto", "fp8"))
    expected = first_logits(plain, rows)
    errors = (first_logits(small, rows) - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.min() > 1e-3
    assert errors.median() < 0.1
    assert errors.max() < 0.4  # unrelated logits would be at 1.4
    sizes = (
        sum(p.nbytes for p in e.runner.cache.groups[0].tensors.values()) for e in (plain, small)
    )
    assert next(sizes) > 3 * next(sizes)


@on_devices
@pytest.mark.parametrize("name", ["llama", "deepseek-v3"])
def test_fp8_works_in_every_mode(tiny, target, name):
    """Rounding to FP8 magnifies float32's own noise, so a rare row may go another way."""

    def agreeing(engine):
        return sum(
            a == b for a, b in zip(token_ids(engine, rows, max_tokens=12), dense, strict=True)
        )

    rows = prompts(*range(70, 80))
    dense = token_ids(load(tiny(name), target, preset="dense", **FP8), rows, max_tokens=12)
    lossless = load(tiny(name), target, **LOSSLESS | FP8)
    assert agreeing(lossless) >= 8
    assert lossless.stats.draft_rounds > 0
    sparse = load(tiny(name), target, **THIN | FP8)
    assert agreeing(sparse) < 8
    with every_block_kept():
        assert agreeing(sparse) >= 8


@on_triton
@pytest.mark.parametrize(
    ("name", "mode"), [("llama", THIN), ("deepseek-v2", THIN), ("glm-dsa", {})]
)
def test_triton_reads_fp8_as_the_twins_do(tiny, target, name, mode):
    settings = mode | FP8 | {"enforce_eager": True}
    engines = load(tiny(name), target, **settings), load(tiny(name), **settings)
    actual, expected = (logits_by_prompt(engine, prompts(22), 3)[1][0] for engine in engines)
    torch.testing.assert_close(actual, expected, atol=0.05, rtol=0)
