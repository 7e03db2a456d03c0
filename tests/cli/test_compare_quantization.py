"""`gen compare` of presets that quantise, and of other checkpoints."""

import json
import shutil
import weakref
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sparsegen.runtime.compare import comparison, holding, session
from sparsegen.runtime.config.options import Options
from support.checkpoints import edit_json, oracle
from support.command import gen, write_rows
from support.engines import prompts
from support.fp8 import save_block_scaled

PROMPTS, REFERENCE = prompts(20, 30), "abcdef"
FED = [ord(char) - ord("!") for char in REFERENCE]  # the byte tokenizer starts at "!"


@pytest.fixture
def compare(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(comparison.SHORT_JOB_S, "cpu", 0)
    rows = ({"prompt_token_ids": row, "reference": REFERENCE, "answer": "a"} for row in PROMPTS)
    source, report = write_rows(tmp_path / "rows.jsonl", *rows), tmp_path / "report.json"

    def run(*arguments):
        usual = ["-m", tiny("llama"), "--device", "cpu", "--max-tokens", 4]
        done = gen("compare", source, *usual, "--output-json", report, *arguments)
        return done, json.loads(report.read_text())["modes"] if report.exists() else None

    return run


@pytest.fixture
def copy(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "copy")


def preset(name, text):
    Path(name).write_text(f"mode: dense\n{text}")
    return "--preset", name


def test_a_preset_quantises_its_own_arm_as_the_flag_would(compare):
    weights, cache = preset("w.yaml", "quantization: fp8"), preset("c.yaml", "kv_cache_dtype: fp8")
    done, arms = compare(*weights, *cache)
    _, flagged = compare("--dense", "--quantization", "fp8")
    assert list(arms) == ["dense", "w", "c"]
    assert arms["w"]["kl_mean"] == flagged["dense-fp8"]["kl_mean"] != arms["c"]["kl_mean"] > 1e-5
    shown = [line.split() for line in done.stdout.splitlines()]
    assert [[row[0], *row[-2:]] for row in shown if "float32" in row[-2:]] == [
        ["dense", "float32", "float32"],
        ["w", "fp8", "float32"],
        ["c", "float32", "fp8"],
    ]
    assert Options.resolve("c.yaml", {"kv_cache_dtype": "auto"}).placement.kv_cache_dtype == "auto"


def test_a_preset_with_an_unknown_quantisation_is_refused(compare):
    done, _ = compare(*preset("mine.yaml", "quantization: int3"))
    assert (done.exit_code, "mine.yaml: quantization 'int3'" in done.stderr) == (2, True)


@pytest.mark.parametrize("command", [["bench"], ["eval", "--tasks", "unread"]])
def test_commands_that_load_once_refuse_mixed_precisions(compare, tiny, command):
    mixed = ["--dense", *preset("mine.yaml", "quantization: fp8")]
    done = gen(*command, "-m", tiny("llama"), *mixed)
    assert (done.exit_code, "differ in quantization" in done.stderr) == (2, True)


def test_another_checkpoints_kl_is_that_of_transformers(compare, tiny, copy, tmp_path):
    tensors = load_file(copy / "model.safetensors")
    changed = {name: weight.clone() for name, weight in tensors.items()}
    changed["lm_head.weight"] *= 1.2  # which the reference's states must not go through
    (copy / "model.safetensors").unlink()
    save_file(changed, copy / "model.safetensors", {"format": "pt"})
    quantized, plain = save_block_scaled(copy, tmp_path, (32, 32))
    done, arms = compare("--other-model", quantized)
    assert (done.exit_code, list(arms)) == (0, ["dense", "fp8 dense"])

    def predictions(folder):
        model = oracle(folder)
        with torch.no_grad():
            rows = [model(torch.tensor([row + FED])).logits[0, -7:-1] for row in PROMPTS]
        return torch.distributions.Categorical(logits=torch.cat(rows))

    p, q, arm = predictions(tiny("llama")), predictions(plain), arms["fp8 dense"]
    kl = torch.distributions.kl_divergence(p, q).mean().item()
    assert arm["kl_mean"] == pytest.approx(kl, rel=1e-3)
    assert arm["top1_agreement"] == pytest.approx((p.mode == q.mode).double().mean().item())
    assert (arm["model"], arm["settings"]["quantization"]) == (str(quantized), "fp8")
    assert None not in (arm["score"], arm["speedup"])


def test_a_copy_runs_every_arm_alike_and_is_never_held_beside_another(compare, copy, monkeypatch):
    loaded, load_weights = [], holding.load_weights

    def load_alone(*arguments):
        assert not any(decoder() for decoder in loaded)
        model = load_weights(*arguments)
        loaded.append(weakref.ref(model.decoder))
        return model

    monkeypatch.setattr(holding, "load_weights", load_alone)
    monkeypatch.setattr(session, "fastest_within", lambda *_: "copy sparse")
    edit_json(copy / "generation_config.json", temperature=2.0, eos_token_id=[*range(256)])
    done, arms = compare("--other-model", "copy", "--sparse", "--max-kl", 1)
    assert list(arms) == ["dense", "sparse", "copy dense", "copy sparse"]
    assert all(arm["exact_match"] == 1 and arm["kl_mean"] < 1e-8 for arm in arms.values())
    assert len(loaded) == 3  # the reference comes back for the noise floor
    assert "use --preset tuned.yaml -m copy" in " ".join(done.stderr.split())
    assert "quantization" not in Path("tuned.yaml").read_text()


def swap_tokens(codec):
    vocabulary = codec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("filename", "change", "cause"),
    [
        ("tokenizer", swap_tokens, "token 64 is 'b', not 'a'"),
        ("tokenizer", lambda codec: codec["model"]["vocab"].update(ab=256), "257 tokens, not 256"),
        ("tokenizer", lambda codec: codec.update(normalizer={"type": "NFKC"}), "into other ones"),
        ("config", lambda config: config.update(vocab_size=200), "vocabulary has 200 tokens"),
        ("config", lambda config: config.update(max_position_embeddings=99), "--max-model-len 99"),
    ],
)
def test_a_checkpoint_that_differs_is_refused_before_any_run(
    compare, copy, filename, change, cause
):
    path = copy / f"{filename}.json"
    change(content := json.loads(path.read_text()))
    path.write_text(json.dumps(content))
    done, _ = compare("--other-model", "copy")
    assert (done.exit_code, cause in " ".join(done.stderr.split())) == (2, True)
    assert "Running" not in done.stderr
