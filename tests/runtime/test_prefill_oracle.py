"""Sparse prefill in the whole engine, against an independent oracle."""

from contextlib import closing

import pytest
import torch

from sparsegen.runtime import SetupError
from support.checkpoints import FULL, SLIDING
from support.engines import THIN, generate, load, prompts, token_ids
from support.prefill_oracle import PrefillOracle
from support.targets import GPU, TWINS, on_devices

SHARE, TOLERANCE = 0.6, 2e-4
SPARSE = {"preset": "dense", "sparse_prefill": SHARE, "sparse_prefill_from": 900}
# A sparse token reaches the output only through a later full layer.
LAYERS = {
    "gemma2": {"layer_types": (FULL, FULL)},
    "gpt-oss": {"layer_types": (FULL, SLIDING, FULL)},
}
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}


def logprobs(engine, rows):
    results = generate(engine, rows, logprobs=0, **GREEDY)
    return [result.token_ids for result in results], torch.tensor([r.logprobs for r in results])


def error(oracle, prompt, output, reported):
    expected = oracle.logits(prompt, output).log_softmax(1)[range(len(output)), output]
    return float((expected - reported).abs().max())


@on_devices
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma4", "gpt-oss", "qwen3-next", "glm-lite"])
def test_each_kind_of_layer_in_chunks_and_beside_a_short_row(long_model, target, name):
    model = long_model(name, **LAYERS.get(name, {}))
    engine = load(model, target, max_num_batched_tokens=700, **SPARSE)
    short, long = prompts(150, 1200)
    outputs, reported = logprobs(engine, [short, long])
    sparse, dense = (PrefillOracle(model, share) for share in (SHARE, 2.0))
    assert error(dense, short, outputs[0], reported[0]) < TOLERANCE
    assert error(sparse, long, outputs[1], reported[1]) < TOLERANCE
    assert error(dense, long, outputs[1], reported[1]) > 10 * TOLERANCE


@on_devices
def test_the_stats_count_what_was_read(long_model, target):
    engine, [prompt] = load(long_model("llama"), target, **SPARSE), prompts(1500)
    [result] = generate(engine, [prompt], prompt_logprobs=0, **GREEDY)  # so every layer counts
    oracle = PrefillOracle(long_model("llama"), SHARE)
    oracle.logits(prompt, result.token_ids)
    expected = sum(oracle.read_fractions.values()) / 2
    assert engine.stats.prefill_read_fraction == pytest.approx(expected) and expected < 0.8


@on_devices
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_a_row_ends_as_it_would_alone(long_model, target, kv_cache_dtype):
    """The rows share a text, and each would read another part of it sparsely, or none."""
    [text], settings = prompts(1300), SPARSE | {"kv_cache_dtype": kv_cache_dtype}
    rows = [text[:length] for length in (800, 1023, 1300, 1151)]
    alone = load(long_model("llama"), target, prefix_caching=False, max_num_seqs=1, **settings)
    crowded = load(long_model("llama"), target, max_num_batched_tokens=300, **settings)
    (tokens, expected), (own_tokens, actual) = (logprobs(e, rows) for e in (alone, crowded))
    assert crowded.stats.cached_prompt_tokens == 768 + 896
    assert max(alone.stats.prefill_read_fraction, crowded.stats.prefill_read_fraction) < 0.9
    assert own_tokens == tokens
    # An entry that rounds to another FP8 code moves the rest.
    torch.testing.assert_close(
        actual, expected, atol=1e-4 if kv_cache_dtype == "auto" else 0.05, rtol=0
    )


@on_devices
def test_preemption_changes_nothing_with_sparse_decoding_too(long_model, target):
    settings, rows = SPARSE | THIN | {"preset": "sparse"}, prompts(1000, 1010)
    ample, tight = (
        load(long_model("llama"), target, kv_cache_tokens=size, **settings) for size in (4096, 2176)
    )
    longer = GREEDY | {"max_tokens": 30}
    assert token_ids(tight, rows, **longer) == token_ids(ample, rows, **longer)
    assert tight.stats.preemptions and tight.stats.sparse_tokens


def test_ranks(long_model):
    [prompt] = prompts(1000)
    with closing(load(long_model("llama"), TWINS, tensor_parallel_size=2, **SPARSE)) as engine:
        [output], [reported] = logprobs(engine, [prompt])
    assert error(PrefillOracle(long_model("llama"), SHARE), prompt, output, reported) < TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma4"])
def test_a_density_of_one_is_dense_in_bfloat16(long_model, name):
    settings = {"preset": "dense", "dtype": "bfloat16"}
    whole = load(long_model(name), GPU, prefill_density=1.0, sparse_prefill_from=0, **settings)
    engines = whole, load(long_model(name), GPU, **settings)
    first, second = (
        generate(e, prompts(3000), prompt_logprobs=0, max_tokens=1)[0] for e in engines
    )
    changes = torch.tensor(first.prompt_logprobs[1:]) - torch.tensor(second.prompt_logprobs[1:])
    assert changes.abs().mean() < 0.1


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("llama", {"preset": "lossless"}, "no longer be those of --dense"),
        ("llama", {"preset": "evict"}, "evict mode cannot prefill sparsely"),
        ("llama", {"max_num_batched_tokens": 100, "sparse_prefill_from": 0}, "128 tokens at a"),
        ("llama", {"sparse_prefill": 0}, "sparse_prefill: Expected `float` > 0"),
        ("llama", {"sparse_prefill": 1}, "--sparse-prefill-from needs --sparse-prefill"),
        ("mistral", {}, "none of its layers attends to the whole prompt"),
        ("deepseek-v32", {"preset": "fast"}, "its own trained indexer"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny, name, settings, cause):
    with pytest.raises(SetupError, match=cause):
        load(tiny(name), **SPARSE | settings)
