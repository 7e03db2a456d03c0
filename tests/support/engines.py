import random
from contextlib import contextmanager
from unittest.mock import patch

import torch

from sparsegen.runtime import Engine, Request
from sparsegen.runtime.modes.sparse.policy import SparsePolicy

from .checkpoints import VOCABULARY
from .targets import TWINS

# Small enough that sequences of a hundred tokens skip most of their blocks.
THIN = {
    "block_size": 4,
    "scale_tokens": 16,
    "sparse_ratio": 0.25,
    "min_blocks": 4,
    "rectify_every": 8,
    "sparse_from": 0,
}
NEWEST = THIN | {"rectify_newest": True}
LOSSLESS = THIN | {"preset": "lossless", "draft_tokens": 3}


def load(model, target=TWINS, **settings):
    usual = {"dtype": "float32", "kv_cache_tokens": 4096}
    return Engine.load(model, device=target.device, backend=target.backend, **usual | settings)


def prompts(*lengths, vocabulary=VOCABULARY):
    draws = random.Random(0)
    return [[draws.randrange(vocabulary) for _ in range(length)] for length in lengths]


def rows_that_share_a_prefix(**settings):
    shared, *tails = prompts(70, 1, 30, 5, 9, 60, 14)
    rows = [shared + tail for tail in tails[:3]] + tails[3:]
    longest = 90 if torch.cuda.is_available() else 56  # a GPU's pages are four times as long
    return [
        Request(prompt_token_ids=row, max_tokens=longest - 5 * seed, seed=seed, **settings)
        for seed, row in enumerate(rows)
    ]


def generate(engine, rows, **settings):
    """Results in input order, for requests or lists of token ids."""
    requests = [
        row if isinstance(row, Request) else Request(prompt_token_ids=row, **settings)
        for row in rows
    ]
    return sorted(engine.generate(requests), key=lambda result: result.line)


def token_ids(engine, rows, **settings):
    results = generate(engine, rows, **settings)
    assert [result.error for result in results if result.error] == []
    return [result.token_ids for result in results]


def every_block_kept():
    """No setting does this: a step that keeps every block is planned as a dense one."""
    return patch.object(SparsePolicy, "kept_blocks", lambda _, blocks: blocks)


@contextmanager
def recorded_logits(engine):
    """Collects {position: logits} for each seed's row. The engine must use no graphs."""
    kernels, rows = engine.model.decoder.kernels, {}
    sample = kernels.sample

    def record(logits, draws):
        for row, seed, position in zip(logits, draws.seeds_low, draws.positions, strict=True):
            if position > 0:  # else padding
                rows.setdefault(int(seed), {})[int(position)] = row.float().cpu()
        return sample(logits, draws)

    kernels.sample = record
    try:
        yield rows
    finally:
        kernels.sample = sample


def logits_by_prompt(engine, rows, max_tokens):
    """Each row's tokens, and the logits that they were drawn from. Prompts differ in length."""
    with recorded_logits(engine) as recorded:
        outputs = token_ids(engine, rows, max_tokens=max_tokens, ignore_eos=True)
    by_length = {min(logits): list(logits.values()) for logits in recorded.values()}
    return outputs, [by_length[len(row)] for row in rows]
