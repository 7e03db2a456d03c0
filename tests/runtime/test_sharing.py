"""Rows that share a prefix run together and read it once, and their tokens stay the same."""

import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.runtime import Request
from sparsegen.runtime.config.settings import Sampling
from sparsegen.runtime.requests import ordering
from sparsegen.runtime.worker import packing
from sparsegen.runtime.worker.attention import shared_prefix
from support.engines import LOSSLESS, THIN, generate, load, logits_by_prompt, prompts, token_ids
from support.eviction import EVICT
from support.targets import GPU, on_devices, on_triton


@pytest.fixture
def eager_sharing(monkeypatch):
    """Tiny models save too few bytes for sharing to pay."""
    monkeypatch.setattr(shared_prefix, "LEAST_SAVED_BYTES", {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(shared_prefix, "LEAST_RUN_TOKENS", 32)
    monkeypatch.setattr(packing, "SHORT_PASS_PREFIX", 100)


def questions(**settings):
    """A system prompt, two documents, and a row that shares nothing, in no order."""
    system, first, second, alone, *tails = prompts(70, 130, 140, 150, *range(2, 9))
    rows = [system + (second if row % 2 else first) + tail for row, tail in enumerate(tails)]
    return [
        Request(prompt_token_ids=row, max_tokens=20 + 3 * place, seed=place, **settings)
        for place, row in enumerate([*rows[:3], alone, *rows[3:]])
    ]


def samples(engine, rows):
    return [s.token_ids for row in generate(engine, rows) for s in row.samples or [row]]


@on_devices
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("llama", {"preset": "dense"}),
        ("gemma2", {"preset": "dense"}),
        ("deepseek-v3", {"preset": "dense"}),
        ("llama", THIN | {"sparse_from": 220}),
        ("llama", LOSSLESS),
        ("llama", EVICT | {"kv_budget": 225, "evict_every": 16}),
    ],
)
def test_tokens_are_the_same_with_sharing_on_and_off(tiny, target, name, mode, eager_sharing):
    rows = questions(temperature=0.8, n=2)
    apart = load(tiny(name), target, **mode, prefix_caching=False)
    expected = samples(apart, rows)
    assert apart.stats.shared_prefix_steps == apart.stats.rows_read_shared == 0
    for capacity in ({}, {"kv_cache_tokens": 768, "max_num_batched_tokens": 100}):
        engine = load(tiny(name), target, **mode | capacity)
        engine.runner.pads = True
        assert samples(engine, rows) == expected
        assert engine.stats.shared_prefix_steps > 3
        assert (engine.stats.graph_steps > 0) == (target == GPU)


@on_triton
@pytest.mark.parametrize(("name", "dtype"), [("qwen3", "auto"), ("deepseek-v2", "fp8")])
def test_triton_shares_as_the_twins_read_apart(tiny, target, name, dtype, eager_sharing):
    shared, *tails = prompts(130, 2, 5)
    rows, settings = [shared + tail for tail in tails], {"kv_cache_dtype": dtype, "preset": "dense"}
    engine = load(tiny(name), target, **settings, enforce_eager=True)
    actual, expected = (
        logits_by_prompt(each, rows, 2)[1]
        for each in (engine, load(tiny(name), **settings, prefix_caching=False))
    )
    assert engine.stats.shared_prefix_steps > 0
    torch.testing.assert_close(actual, expected, atol=0.1 if dtype == "fp8" else 1e-4, rtol=0)


def test_a_shuffled_input_larger_than_the_cache_computes_each_prefix_once(tiny):
    *documents, system = prompts(*[256] * 6, 128)
    rows = [[*system, *document, question] for document in documents for question in range(4)]
    random.Random(0).shuffle(rows)
    engine = load(tiny("llama"), kv_cache_tokens=800, max_tokens=4)
    together = token_ids(engine, rows)
    assert engine.stats.cached_prompt_tokens == 24 * 384 - 6 * 256 - 128
    assert (engine.stats.rows_read_shared, engine.stats.rows_read_dense) == (24, 0)
    assert together == token_ids(load(tiny("llama"), prefix_caching=False, max_tokens=4), rows)


def test_rows_of_a_group_stay_together_whatever_their_answers(tiny):
    documents = prompts(*[320] * 4)
    rows = [
        Request(prompt_token_ids=[*document, answer], max_tokens=answer)
        for answer in (2, 9, 5)
        for document in documents
    ]
    engine = load(tiny("llama"), kv_cache_tokens=400)
    generate(engine, rows)
    assert engine.stats.cached_prompt_tokens == 8 * 320


def arranged(requests):
    index = ordering.PrefixIndex()
    for request in requests:
        index.add(request)
    return index.finish(Sampling(), context=10**6)


@given(st.lists(st.lists(st.sampled_from("ab"), max_size=5), max_size=30), st.booleans())
def test_rows_with_a_common_prefix_are_neighbours(paths, is_chat):
    """Each step doubles the text, so a length at which it is hashed falls in each."""
    texts = ["".join(step * (600 << depth) for depth, step in enumerate(path)) for path in paths]
    order = arranged(
        Request(messages=[{"role": "user", "content": text}]) if is_chat else Request(prompt=text)
        for text in texts
    ).order.tolist()
    assert sorted(order) == [*range(len(paths))]
    for prefix in {tuple(path[:depth]) for path in paths for depth in range(1, len(path) + 1)}:
        places = [at for at, row in enumerate(order) if tuple(paths[row][: len(prefix)]) == prefix]
        assert places[-1] - places[0] == len(places) - 1


def test_rows_that_share_nothing_keep_their_order():
    found = arranged([*(Request(prompt_token_ids=row) for row in prompts(*[300] * 20)), None])
    assert found.order.tolist() == found.groups.tolist() == [*range(21)]
    assert not found.shared.any()


@pytest.mark.parametrize("length", [1000, 2000, 7000, 32_000])
def test_what_a_row_shares_is_known_within_a_tenth(length):
    document, *tails = prompts(length, *[length // 4] * 8)
    found = arranged(Request(prompt_token_ids=document + tail) for tail in tails)
    assert found.shared.tolist() == pytest.approx([0.8 * 7 / 8] * 8, rel=0.1)
    assert found.groups.tolist() == [0] * 8


def test_a_crowd_is_the_samples_that_are_about_as_long():
    short = [Request(prompt="a", max_tokens=100)] * 300
    long = [Request(prompt="a", max_tokens=9000, n=3), Request(prompt="a" * 40_000, max_tokens=1)]
    assert arranged([*long, *short]).crowds[:3].tolist() == [4, 4, 256]


@pytest.mark.parametrize(
    "fields",
    [
        lambda x: {"tools": [{"name": x}]},
        lambda x: {"chat_template_kwargs": {"documents": [x]}},
        lambda x: {"chat_template_kwargs": {"model_identity": x}},
        lambda x: {"reasoning_effort": x},
        lambda x: {"chat_template": x},
    ],
)
def test_rows_that_differ_before_their_messages_share_nothing(fields):
    def groups(**prompt):
        rows = (Request(**prompt, **fields(letter)) for letter in "aba")
        planned = ordering.in_windows(rows, Sampling(), 10**6, reorders=False)
        return [row.outlook.group for row in planned]

    assert groups(messages=[{"role": "user", "content": "q" * 4000}]) == [0, 1, 0]
    assert groups(prompt="q" * 4000) == [0, 0, 0]  # no template is used


def test_an_iterator_is_ordered_in_fixed_windows(monkeypatch):
    monkeypatch.setattr(ordering, "WINDOW_ROWS", 4)
    rows = (Request(prompt=letter * 600, id=place) for place, letter in enumerate("ababbaab"))
    planned = list(ordering.in_windows(rows, Sampling(), 10**6, reorders=True))
    assert [row.id for row in planned] == [0, 2, 1, 3, 4, 7, 5, 6]
    assert [row.outlook.group for row in planned] == [0, 0, 1, 1, 4, 4, 5, 5]
