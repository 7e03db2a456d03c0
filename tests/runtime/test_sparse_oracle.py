"""The presets `sparse`, `fine` and `resa`, from file to file, against an independent decoder."""

from dataclasses import replace

import pytest
import torch

from support.checkpoints import oracle, oracle_logits
from support.command import gen, read_rows, write_rows
from support.engines import prompts
from support.sparse_oracle import FINE, RESA, Method, SparseOracle
from support.targets import TWINS, on_devices

FAMILIES = ["llama", "gemma2", "gemma3"]
TOLERANCE = 2e-4  # of a logprob
TIE = {"torch": 1e-3, "triton": 2e-2}  # nats; Triton scores the low-bit copy in half precision
SMALL = {"block_size": 4, "sparse_ratio": 0.2, "min_blocks": 5, "rectify_every": 8}
# A mode's flags, the settings that change it, and prompts. The first row turns sparse on its way.
SHIPPED = {
    "sparse": (["--sparse"], Method(), {}, [2030, 2700]),
    "resa": (["--preset", "resa"], RESA, {}, [245, 2700]),
}
SMALL_BLOCKS = {
    "lowbit": (["--sparse"], Method(), SMALL | {"scale_tokens": 16, "sparse_from": 60}, [49, 250]),
    "minmax": (["--preset", "resa"], RESA, SMALL, [11, 250]),
}
VARIANTS = {
    "4-bits": {"key_bits": 4, "scale_tokens": 32, "sink_blocks": 2, "local_blocks": 1},
    "1-bit-unrectified": {"key_bits": 1, "scale_tokens": 128, "rectify_every": 0},
}


def generate(folder, model, target, flags, settings, rows):
    source = write_rows(folder / "rows.jsonl", *({"prompt_token_ids": row} for row in rows))
    settings = settings | {"device": target.device, "backend": target.backend, "dtype": "float32"}
    settings |= {"max_tokens": 40, "temperature": 0, "logprobs": 5, "kv_cache_tokens": 8192}
    flags = flags + [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    done = gen("run", source, "-m", model, "--ignore-eos", *flags)
    assert done.exit_code == 0, done.output
    return read_rows(folder / "rows.out.jsonl")


def errors(decoder, prompt, result):
    """For each token: how far its reported logprobs are from the oracle's, or it from the top."""

    def error(step, logprobs):
        token, tops = result["token_ids"][step], result["top_logprobs"][step]
        pairs = [(top["logprob"], logprobs[top["token_id"]]) for top in tops]
        pairs += [(result["logprobs"][step], logprobs[token]), (logprobs.max(), logprobs[token])]
        return max(abs(float(a - b)) for a, b in pairs)

    rows = decoder.follow(prompt, result["token_ids"], lambda *step: error(*step) < TOLERANCE)
    return torch.tensor([error(*step) for step in enumerate(rows)])


def assert_matches_oracle(folder, model, target, flags, method, settings, lengths):
    rows = prompts(*lengths)
    results = generate(folder, model, target, flags, settings, rows)
    decoder = SparseOracle(model, replace(method, **settings), TIE[target.backend])
    for prompt, result in zip(rows, results, strict=True):
        assert len(result["token_ids"]) == 40
        assert errors(decoder, prompt, result).max() < TOLERANCE
    assert decoder.blocks_read < 0.5 * decoder.blocks_seen


@on_devices
@pytest.mark.parametrize("mode", SHIPPED)
def test_the_shipped_settings(long_model, tmp_path, target, mode):
    assert_matches_oracle(tmp_path, long_model("llama"), target, *SHIPPED[mode])


def test_the_shipped_settings_of_fine(long_model, tmp_path):
    """On the CPU alone: in half precision, so many small blocks have too many ties to try."""
    case = ["--preset", "fine"], FINE, {}, [2030, 2700]
    assert_matches_oracle(tmp_path, long_model("llama"), TWINS, *case)


@on_devices
def test_small_buckets(tiny, tmp_path, target, monkeypatch):
    monkeypatch.setattr("sparsegen.kernels.layout.BUCKET_BLOCKS", 32)
    _, _, settings, lengths = SMALL_BLOCKS["lowbit"]
    case = ["--preset", "fine"], replace(FINE, bucket_blocks=32), settings, lengths
    assert_matches_oracle(tmp_path, tiny("llama"), target, *case)


@on_devices
@pytest.mark.parametrize("mode", SMALL_BLOCKS)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family(tiny, tmp_path, target, name, mode):
    assert_matches_oracle(tmp_path, tiny(name), target, *SMALL_BLOCKS[mode])


@on_devices
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_low_bit_settings(tiny, tmp_path, target, variant):
    flags, method, settings, lengths = SMALL_BLOCKS["lowbit"]
    settings = settings | VARIANTS[variant]
    assert_matches_oracle(tmp_path, tiny("llama"), target, flags, method, settings, lengths)


@pytest.mark.parametrize("mode", SMALL_BLOCKS)
def test_any_other_method_would_be_noticed(tiny, tmp_path, mode):
    flags, method, settings, [_, length] = SMALL_BLOCKS[mode]
    method, [prompt] = replace(method, **settings), prompts(length)
    [result] = generate(tmp_path, tiny("llama"), TWINS, flags, settings, [prompt])
    for mistake in (
        {"sparse_ratio": 1.0},
        {"rectify_every": 0},
        {"rectify_every": method.rectify_every + 1},
        {"rectify_newest": True},
        {"selector": "minmax" if mode == "lowbit" else "lowbit"},
        {"sink_blocks": 1 - method.sink_blocks},
        {"local_blocks": method.local_blocks + 1},
        {"sparse_from": length + 2},
    ):
        decoder = SparseOracle(tiny("llama"), replace(method, **mistake), TIE["torch"])
        assert errors(decoder, prompt, result).max() > 50 * TOLERANCE, mistake


@pytest.mark.parametrize("name", FAMILIES)
def test_the_oracle_is_transformers_when_it_reads_every_block(tiny, name):
    prompt, output = prompts(50, 20)
    decoder = SparseOracle(tiny(name), replace(RESA, sparse_ratio=1.0, rectify_every=8))
    reference = oracle(tiny(name))
    reference.set_attn_implementation("eager")  # the others ignore a soft cap
    expected = oracle_logits(reference, prompt, output).log_softmax(1)
    torch.testing.assert_close(decoder.follow(prompt, output), expected, atol=1e-4, rtol=0)
