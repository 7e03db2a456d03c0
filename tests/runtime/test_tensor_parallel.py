"""Several ranks against one. Each engine here starts real processes, which talk through gloo."""

import os
import signal
import threading
from contextlib import closing

import psutil
import pytest
import torch

from sparsegen.runtime import Engine, Request, SetupError
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine import loading
from sparsegen.runtime.parallel.ranks import process
from support.engines import (
    LOSSLESS,
    THIN,
    generate,
    load,
    logits_by_prompt,
    prompts,
    rows_that_share_a_prefix,
    token_ids,
)
from support.eviction import EVICT
from support.fp8 import save_block_scaled
from support.network import assert_only_loopback
from support.targets import GPU

THINNING = [THIN, THIN | {"selector": "minmax"}, LOSSLESS, EVICT | {"kv_cache_tokens": 64}]


def in_mode(engine, mode):
    """Another engine on the same weights and ranks."""
    flags = {"kv_cache_tokens": 4096} | mode
    return Engine(engine.model, Options.resolve(flags.pop("preset", "sparse"), flags))


def assert_same_logits(one, several):
    rows = prompts(1, 23, 90)
    (tokens, expected), (own_tokens, actual) = (
        logits_by_prompt(e, rows, 6) for e in (one, several)
    )
    assert own_tokens == tokens
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "ranks", "modes"),
    [
        ("llama-biased-tied", 2, THINNING),
        ("qwen3", 4, THINNING[::3]),  # two ranks to a KV head
        ("deepseek-v3", 2, [THIN, *THINNING[2:]]),
        ("gemma3", 2, [THIN, LOSSLESS, EVICT | {"kv_cache_tokens": 128}]),
        ("deepseek-v2", 2, []),
        ("glm-dsa", 2, []),
        ("qwen3-moe", 2, THINNING[:1]),
        ("gpt2", 2, []),
        ("neox", 2, []),
    ],
)
@pytest.mark.usefixtures("forked_ranks")
def test_ranks_give_the_logits_and_tokens_of_one(tiny, name, ranks, modes):
    one = load(tiny(name), preset="dense")
    with closing(load(tiny(name), preset="dense", tensor_parallel_size=ranks)) as several:
        assert_same_logits(one, several)
        share, whole = (engine.model.decoder for engine in (several, one))
        assert share.config.mixers[0].heads * ranks == whole.config.mixers[0].heads
        assert share.vocabulary.embedding.numel() < whole.vocabulary.embedding.numel()
        for own, full in zip(*(x.layers[-1].mlp.expert_sizes for x in (share, whole)), strict=True):
            assert own.weights * ranks == full.weights

        rows = rows_that_share_a_prefix()[1:4]
        for row in rows:
            row.max_tokens = 14  # past a rectification and an eviction
        for mode in modes:
            engine = in_mode(several, mode)
            assert token_ids(engine, rows) == token_ids(in_mode(one, mode), rows)
            assert engine.stats.sparse_tokens > 0


@pytest.mark.parametrize("is_stored", [True, False])
@pytest.mark.usefixtures("forked_ranks")
def test_fp8_scales_follow_their_slices(tiny, tmp_path, is_stored):
    folder, settings = tiny("deepseek-v3"), {"preset": "dense", "quantization": "fp8"}
    if is_stored:  # the second rank's inputs of o_proj begin within a block
        folder, _ = save_block_scaled(folder, tmp_path, (16, 16))
    with closing(load(folder, **settings, tensor_parallel_size=2)) as several:
        assert_same_logits(load(folder, **settings), several)


def test_sampling_options_work_until_a_rank_dies(tiny):
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    rows = [
        Request(prompt="a", temperature=1.0, n=2, repetition_penalty=1.3, max_tokens=12),
        Request(prompt="bcd", prompt_logprobs=1, max_tokens=5),
        Request(prompt="e", response_format=schema, max_tokens=8),
    ]
    before = set(psutil.Process().children())
    engine = load(tiny("llama"), tensor_parallel_size=2)
    [follower] = set(psutil.Process().children()) - before
    for own, one in zip(generate(engine, rows), generate(load(tiny("llama")), rows), strict=True):
        assert (own.token_ids, own.samples, own.error) == (one.token_ids, one.samples, one.error)
        assert own.prompt_logprobs == pytest.approx(one.prompt_logprobs, abs=1e-4)
    assert_only_loopback([follower])

    results = engine.generate(Request(prompt="a", max_tokens=n) for n in (2, 400))
    assert len(next(results).token_ids) == 2
    os.kill(follower.pid, signal.SIGKILL)
    with pytest.raises(SetupError, match="rank 1 was killed by SIGKILL"):
        next(results)
    with pytest.raises(SetupError, match="have ended"):
        generate(engine, rows)


def test_ranks_must_divide_the_heads(tiny):
    with pytest.raises(SetupError, match="these sizes can: 1, 2, 4"):
        load(tiny("llama"), tensor_parallel_size=3)


@pytest.fixture
def two_gpus(monkeypatch):
    """With one GPU, NCCL is told that the ranks are on two hosts, and joins them over loopback."""
    if torch.cuda.device_count() < 2:
        monkeypatch.setattr(loading, "rank_devices", lambda first, ranks: [first] * ranks)
        monkeypatch.setattr(process, "FOLLOWER", ["env", "NCCL_HOSTID=other", *process.FOLLOWER])
        monkeypatch.setenv("NCCL_NET", "Socket")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "mode"), [("llama", LOSSLESS), ("deepseek-v3", THIN)])
def test_nccl_ranks_replay_graphs_until_one_dies(tiny, two_gpus, name, mode):
    rows, before = prompts(70, 9), set(psutil.Process().children())
    several = load(tiny(name), GPU, **mode, tensor_parallel_size=2)
    [follower] = set(psutil.Process().children()) - before
    expected = token_ids(load(tiny(name), GPU, **mode), rows, max_tokens=24)
    assert token_ids(several, rows, max_tokens=24) == expected
    assert several.stats.graph_steps > 0 < several.stats.sparse_tokens
    assert_only_loopback([follower])

    results = several.generate(Request(prompt="a", max_tokens=n) for n in (9, 400))
    next(results)
    follower.suspend()  # so that rank 0 is inside a collective when it dies
    threading.Timer(1, follower.kill).start()
    with pytest.raises(SetupError, match="rank 1 was killed"):
        next(results)
