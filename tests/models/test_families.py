from contextlib import closing

import pytest
import torch
import transformers
import yaml

from sparsegen.presets import shipped
from support.checkpoints import CONFIGS, GPT2, SMOL, oracle, oracle_logits, save_byte_tokenizer
from support.engines import load, logits_by_prompt, prompts, token_ids
from support.targets import GPU, INTERPRETER, TWINS

# Between them, these take every path that a family can take through the kernels.
INTERPRETED = ["deepseek-v2", "glm-dsa", "gemma2", "qwen3-moe", "neox", "gpt2", "olmo2", "qwen3.5"]
INTERPRETED += ["gemma4", "gemma4-moe-wrapped", "gpt-oss"]
INTERPRETED_HITS = ["qwen3.5", "gemma4", "gemma4-moe-wrapped", "gpt-oss"]
CASES = [
    *(pytest.param(name, TWINS, id=f"{name}-torch") for name in CONFIGS),
    *(pytest.param(name, GPU, id=f"{name}-gpu", marks=pytest.mark.gpu) for name in CONFIGS),
]
if not torch.cuda.is_available():
    CASES += [pytest.param(name, INTERPRETER, id=f"{name}-interpreter") for name in INTERPRETED]


@pytest.mark.parametrize(("name", "target"), CASES)
def test_logprobs_equal_transformers(tiny, name, target, caplog):
    """Through chunked prefill mixed with cached decoding, and then from a cached prefix."""
    folder, reference = tiny(name), oracle(tiny(name))
    caplog.clear()
    engine = load(folder, target, preset="dense", max_num_batched_tokens=24, enforce_eager=True)
    assert caplog.messages == []

    def check(rows, max_tokens):
        outputs, logits = logits_by_prompt(engine, rows, max_tokens)
        for prompt, output, own in zip(rows, outputs, logits, strict=True):
            actual, expected = torch.stack(own), oracle_logits(reference, prompt, output)
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
            logprobs = actual.log_softmax(1), expected.log_softmax(1)
            torch.testing.assert_close(*logprobs, atol=1e-4, rtol=0)

    if target == INTERPRETER:
        if name not in INTERPRETED_HITS:
            return check(prompts(3, 28), max_tokens=2)
        shared, *tails = prompts(32, 1, 3)
        check([shared + tail for tail in tails], max_tokens=2)
        assert engine.stats.cached_prompt_tokens == 32
        return
    # transformers takes longrope's long factors only for a text past the original length.
    rows = prompts(33, 40, 150) if "longrope" in name else prompts(1, 17, 150)
    check(rows, max_tokens=9)
    check([rows[-1] + rows[1]], max_tokens=2)
    assert engine.stats.cached_prompt_tokens >= 128


@pytest.mark.parametrize("name", ["minimax-m2", "glm4", "qwen3-next"])
@pytest.mark.usefixtures("forked_ranks")
def test_ranks_share_what_spans_heads_or_is_fused(tiny, name):
    """Norms over all heads; interleaved RoPE, and a gate that is stored with its up projection."""
    [row] = prompts(40)
    with closing(load(tiny(name), preset="dense", tensor_parallel_size=2)) as engine:
        [output], [logits] = logits_by_prompt(engine, [row], max_tokens=3)
    expected = oracle_logits(oracle(tiny(name)), row, output)
    torch.testing.assert_close(torch.stack(logits), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["granite", "minimax-m2", "ministral3", "olmo3", "qwen2-moe"])
def test_torch_operations_between_the_kernels_replay_in_graphs(tiny, name):
    rows, engine = prompts(5, 70), load(tiny(name), GPU, preset="dense")
    eager = load(tiny(name), GPU, preset="dense", enforce_eager=True)
    assert token_ids(engine, rows, max_tokens=20) == token_ids(eager, rows, max_tokens=20)
    assert engine.stats.graph_steps > 0


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_checkpoints_equal_transformers(name, caplog):
    reference, tokenizer = oracle(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Hello", "The three primary colours are", "def gcd(a, b):\n" + "    # Euclid\n" * 12]
    rows = [tokenizer.encode(text) for text in texts]
    caplog.clear()
    engine = load(name, TWINS)
    assert caplog.messages == []  # GPT-2 stores its masks
    outputs, logits = logits_by_prompt(engine, rows, max_tokens=24)
    for prompt, output, actual in zip(rows, outputs, logits, strict=True):
        expected = oracle_logits(reference, prompt, output)
        assert output == expected.argmax(1).tolist()
        torch.testing.assert_close(torch.stack(actual), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.gpu
def test_logits_at_the_shape_of_a_real_model(tmp_path):
    """Float32 equals transformers; in bfloat16 we are no further from that than transformers is."""
    config = transformers.AutoConfig.for_model(
        **yaml.safe_load(shipped("shapes")["1.5b"].read_text())
    )
    with torch.device("cuda"):
        reference = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32
        ).eval()
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16()
    reference.save_pretrained(tmp_path)
    save_byte_tokenizer(tmp_path)
    rows = prompts(5, 300, 2100, vocabulary=config.vocab_size)

    def errors(dtype):
        engine = load(
            tmp_path,
            GPU,
            preset="dense",
            dtype=dtype,
            enforce_eager=True,
            max_num_batched_tokens=1200,
        )
        outputs, logits = logits_by_prompt(engine, rows, max_tokens=6)
        ours, references = torch.cat([torch.stack(row) for row in logits]), []
        for precision in (torch.float32, torch.bfloat16):
            for parameter in reference.parameters():
                parameter.data = parameter.data.to(precision)
            pairs = zip(rows, outputs, strict=True)
            references.append(torch.cat([oracle_logits(reference, *pair) for pair in pairs]))
        exact, rounded = (logits[:, : ours.shape[1]] for logits in references)
        return ((other - exact).norm() / exact.norm() for other in (ours, rounded))

    assert next(errors("float32")) < 1e-4
    ours, theirs = errors("bfloat16")
    assert ours < 1.2 * theirs
