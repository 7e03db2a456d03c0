"""What docs/training.md promises a trainer: `complete`, the logprobs and the example."""

import runpy
from pathlib import Path

import pytest
import torch

from sparsegen.runtime import Request, SetupError
from support.checkpoints import oracle, oracle_logits
from support.engines import LOSSLESS, THIN, generate, load, prompts
from support.eviction import EVICT

EXAMPLE = Path(__file__).parents[2] / "examples/grpo.py"


def drawn(engine, **sampling):
    results = engine.complete(["same", "same"], temperature=1, max_tokens=6, **sampling)
    return [result.token_ids for result in results]


def test_results_come_in_order_and_a_requests_own_fields_win(tiny):
    engine = load(tiny("llama"), max_tokens=2)
    requests = [Request(prompt="a", max_tokens=6, line=9), "b", None, {"prompt": "c", "line": 1}]
    results = engine.complete(iter(requests), max_tokens=3)
    assert [len(result.token_ids) for result in results] == [6, 3, 0, 3]
    assert results[2].error.code == "invalid_request"
    assert [len(result.token_ids) for result in engine.complete("alone")] == [2]
    for bad, message in [({"top_p": 2}, "top_p"), ({"dtype": "half"}, "option named 'dtype'")]:
        with pytest.raises(SetupError, match=message):
            engine.complete(["a"], **bad)


def test_each_call_draws_anew_unless_it_has_a_seed(tiny):
    engine, seeded, twin = load(tiny("llama")), *(load(tiny("llama"), seed=5) for _ in range(2))
    assert drawn(engine) != drawn(engine)
    first, second = drawn(engine, seed=5)
    assert first != second
    rows = [Request(prompt="same", temperature=1, max_tokens=6)] * 2
    assert [result.token_ids for result in generate(seeded, rows)] == [first, second]
    calls = drawn(seeded), drawn(seeded)
    assert calls[0] != calls[1]
    assert (drawn(twin), drawn(twin)) == calls


@pytest.mark.parametrize(
    ("mode", "sampling", "is_dense"),
    [
        ({"preset": "dense"}, {"top_p": 0.8, "repetition_penalty": 1.5}, True),
        (LOSSLESS, {"top_p": 0.8}, True),
        (THIN, {}, False),
        (EVICT, {}, False),
    ],
    ids=["dense", "lossless", "sparse", "evict"],
)
def test_logprobs_are_the_unprocessed_ones_of_the_step_that_decides(tiny, mode, sampling, is_dense):
    engine, [prompt] = load(tiny("llama"), **mode), prompts(80)
    sampling = sampling | {"temperature": 0.6, "max_tokens": 12, "logprobs": 0, "seed": 0}
    [result] = engine.complete({"prompt_token_ids": prompt}, **sampling)
    logprobs = oracle_logits(oracle(tiny("llama")), prompt, result.token_ids).log_softmax(1)
    expected = logprobs[range(12), result.token_ids].tolist()
    assert (result.logprobs == pytest.approx(expected, abs=1e-4)) == is_dense
    assert result.logprobs[0] == pytest.approx(expected[0], abs=1e-4)
    assert (engine.stats.sparse_tokens > 0) == (mode != {"preset": "dense"})


@pytest.mark.parametrize("updates", [True, False])
def test_the_engine_follows_the_grpo_examples_trainer(tiny, monkeypatch, updates):
    engine, policy = load(tiny("llama"), preset="lossless", seed=0), oracle(tiny("llama"))
    if not updates:
        monkeypatch.setattr(engine, "update_weights", lambda _: None)
    before = policy.lm_head.weight.clone()
    first, second = runpy.run_path(str(EXAMPLE))["train"](engine, policy, 2, 1e-2)
    assert not torch.equal(policy.lm_head.weight, before)
    assert first.logprob_gap < 1e-4
    assert second.logprob_gap < 1e-4 if updates else second.logprob_gap > 0.1
