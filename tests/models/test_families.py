import pytest
import torch
import transformers
import yaml

from sparsegen.presets import shipped
from support.checkpoints import CONFIGS, GPT2, SMOL, oracle, oracle_logits, save_byte_tokenizer
from support.engines import load, logits_by_prompt, prompts
from support.targets import GPU, INTERPRETER, TWINS, on_both_backends


@on_both_backends
@pytest.mark.parametrize("name", CONFIGS)
def test_logits_equal_transformers(tiny, name, target):
    """Through chunked prefill mixed with cached decoding."""
    rows = prompts(3, 28) if target == INTERPRETER else prompts(1, 17, 150)
    engine = load(tiny(name), target, preset="dense", max_num_batched_tokens=24, enforce_eager=True)
    outputs, logits = logits_by_prompt(engine, rows, max_tokens=2 if target == INTERPRETER else 9)
    reference = oracle(tiny(name))
    for prompt, output, actual in zip(rows, outputs, logits, strict=True):
        expected = oracle_logits(reference, prompt, output)
        torch.testing.assert_close(torch.stack(actual), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [GPT2, SMOL])
def test_real_checkpoints_equal_transformers(name):
    reference, tokenizer = oracle(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = ["Hello", "The three primary colours are", "def gcd(a, b):\n" + "    # Euclid\n" * 12]
    rows = [tokenizer.encode(text) for text in texts]
    outputs, logits = logits_by_prompt(load(name, TWINS), rows, max_tokens=24)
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
