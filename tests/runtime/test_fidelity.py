"""Teacher forcing against free generation and transformers."""

import io

import numpy as np
import pytest
import torch

from sparsegen.runtime.compare.fidelity import DenseStates, Fidelity
from sparsegen.runtime.engine.forcing import Script
from support.checkpoints import oracle
from support.engines import LOSSLESS, THIN, load, logits_by_prompt, prompts
from support.targets import on_devices


def scripts(*fed_lengths):
    rows = prompts(90, 61, 120, *fed_lengths)
    return [Script(line, rows[line], fed) for line, fed in enumerate(rows[3:])]


@on_devices
def test_kl_is_that_between_transformers_and_what_the_mode_samples_from(tiny, target):
    rows, folder = prompts(90, 61, 120), tiny("llama")
    outputs, logits = logits_by_prompt(load(folder, target, enforce_eager=True, **THIN), rows, 50)
    fed = [Script(1, row, output) for row, output in zip(rows, outputs, strict=True)]
    states = DenseStates(load(folder, target, preset="dense"), fed, io.BytesIO())
    fidelity = states.against(load(folder, target, **THIN))

    for script, sparse, kl, agrees in zip(fed, logits, *fidelity, strict=True):
        with torch.no_grad():
            dense = oracle(folder)(torch.tensor([script.prompt + script.fed])).logits[0, -51:-1]
        p, q = (torch.distributions.Categorical(logits=x) for x in (dense, torch.stack(sparse)))
        assert kl == pytest.approx(torch.distributions.kl_divergence(p, q).numpy(), abs=2e-3)
        assert agrees.tolist() == (dense.argmax(-1) == torch.tensor(script.fed)).tolist()
        assert kl[0] < 1e-6 < 0.05 < kl.mean()  # the first token comes from prefill


@on_devices
def test_forcing_is_the_same_under_preemption_and_exact_when_lossless(tiny, target):
    folder = tiny("llama")
    states = DenseStates(load(folder, target, preset="dense"), scripts(150, 0, 97), io.BytesIO())
    roomy = states.against(load(folder, target, **THIN))
    assert list(map(len, roomy.kl)) == [150, 0, 97]

    for settings, expected in ((THIN, np.concatenate(roomy.kl)), (LOSSLESS, np.zeros(247))):
        engine = load(folder, target, kv_cache_tokens=384, **settings)
        assert np.concatenate(states.against(engine).kl) == pytest.approx(expected, abs=1e-3)
        assert engine.stats.preemptions > 0
        assert engine.stats.sparse_tokens > 100


def test_half_precision_states_come_back_from_the_spool_unchanged(tiny):
    def dense():
        return load(tiny("llama"), preset="dense", dtype="bfloat16")

    fidelity = DenseStates(dense(), scripts(40, 3, 30), io.BytesIO()).against(dense())
    assert np.concatenate(fidelity.kl).tolist() == [0] * 73


def test_positions_double():
    kl = [np.arange(40, dtype=np.float32), np.zeros(8, np.float32)]
    parts = Fidelity(kl, [row < 20 for row in kl]).by_position()
    assert [(p.first, p.last, p.tokens, p.kl_mean, p.top1_agreement) for p in parts] == [
        (1, 16, 24, 5, 1),
        (17, 32, 16, 23.5, 0.25),
        (33, 40, 8, 35.5, 0),
    ]
