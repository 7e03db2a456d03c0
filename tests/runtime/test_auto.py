"""The default mode reads a row sparsely only where that pays, by the input alone."""

import pytest
import torch
import yaml

from sparsegen.models.model import Outline
from sparsegen.presets import shipped
from sparsegen.runtime import Request
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.config.settings import Breakeven
from sparsegen.runtime.modes import table
from sparsegen.runtime.modes.auto.breakeven import breakeven_of
from sparsegen.runtime.modes.auto.mode import sparse_from
from sparsegen.runtime.scheduler.sequence import Outlook
from support.engines import THIN, load, prompts, token_ids
from support.targets import on_devices

AUTO = THIN | {"preset": "auto", "temperature": 0.8}


def is_sparse(shape, context, rows, shared=0.0, device="cuda"):
    config = yaml.safe_load(shipped("shapes")[shape].read_text())
    costs = breakeven_of(Outline.of_shape(shape, config, torch.device(device), "auto"), "auto")
    sparsity = Options.resolve(None, {}).sparsity
    return context >= sparse_from(costs, sparsity, Outlook(shared, rows), context)


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (("7b", 2100, 256), False),
        (("7b", 4096, 256), True),
        (("7b", 16_384, 16), True),
        (("7b", 16_384, 1), False),
        (("7b", 65_536, 1), True),
        (("7b", 65_000, 14), True),
        (("7b", 32_064, 256, 0.9), False),  # a long shared prefix
        (("7b", 32_064, 256, 0.3), True),
        (("1.5b", 3000, 128), True),
        (("v2-lite", 4096, 64), False),
        (("v2-lite", 65_536, 16), True),
        (("7b", 65_536, 256, 0.0, "cpu"), False),
    ],
)
def test_where_sparse_reading_starts(case, expected):
    assert is_sparse(*case) == expected


def test_a_sparse_setting_alone_means_sparse(tiny):
    assert load(tiny("llama")).stats.mode == "auto"
    assert load(tiny("llama"), sparse_ratio=0.1).stats.mode == "sparse"
    assert load(tiny("glm-dsa"), preset="auto").stats.mode == "dense"


def test_a_cpu_reads_exactly(tiny):
    engine, rows = load(tiny("llama"), **AUTO), prompts(300)
    assert token_ids(engine, rows) == token_ids(
        load(tiny("llama"), preset="dense", temperature=0.8), rows
    )
    assert (engine.stats.rows_read_dense, engine.stats.sparse_tokens) == (1, 0)


@on_devices
def test_each_row_is_read_as_dense_or_as_fine_would_whatever_the_capacity(
    tiny, target, monkeypatch
):
    costs = Breakeven(step_tokens=0, row_tokens=60, sparse_share=0.15, shared_share=0.0)
    monkeypatch.setattr(table, "breakeven_of", lambda *_: costs)  # sparse from 100 tokens on
    document, short, long = prompts(300, 20, 250)
    texts = [short, long, *([*document, question] for question in range(8))]
    rows = [Request(prompt_token_ids=text, max_tokens=30, seed=1) for text in texts]
    dense = token_ids(load(tiny("llama"), target, preset="dense", temperature=0.8), rows)
    sparse = token_ids(load(tiny("llama"), target, **AUTO | {"preset": "fine"}), rows)
    assert sparse[0] != dense[0] and sparse[1] != dense[1] and sparse[2] != dense[2]
    for capacity in ({}, {"kv_cache_tokens": 448}, {"max_num_seqs": 1}, {"prefix_caching": False}):
        engine = load(tiny("llama"), target, **AUTO | capacity)
        assert token_ids(engine, rows) == [dense[0], sparse[1], *dense[2:]]
        stats, shared = engine.stats, 8 * capacity.get("prefix_caching", True)
        counts = stats.rows_read_sparse, stats.rows_read_shared, stats.rows_read_dense
        assert counts == (1, shared, 9 - shared)
