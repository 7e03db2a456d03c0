"""Latent attention, the indexer and experts, at the sizes of DeepSeek-V2-Lite and V3.2."""

from collections.abc import Iterator
from functools import partial

import torch

from ....kernels.layout import Linear, Routing, Selection
from .problems import Case, Heads, Problem, Rig

LITE, FULL, INDEXER = Heads(16, 1, 576, 512), Heads(128, 1, 576, 512), Heads(64, 1, 128, 128)
EXPERTS, CHOSEN_EXPERTS, HIDDEN, WIDTH = 64, 6, 2048, 1408
CHOSEN_TOKENS = 2048
LITE_SIZES = {"cuda": [(64, 4096), (16, 65_536)], "cpu": [(4, 1024)]}
INDEXED_SIZES = {"cuda": [(1, 65_536), (16, 65_536)], "cpu": [(1, 4096)]}
EXPERT_TOKENS = {"cuda": [64, 16_384], "cpu": []}  # in float32, one layer takes 2 GB


def cases(rig: Rig) -> Iterator[tuple[str, Iterator[Case]]]:
    for rows, length in LITE_SIZES[rig.device.type]:
        yield f"{rows} x {length:,}", _decode(rig, LITE, rows, length)
    for rows, length in INDEXED_SIZES[rig.device.type]:
        yield f"{rows} x {length:,}", _decode(rig, FULL, rows, length)
        yield f"{rows} x {length:,}", _indexed(rig, rows, length)
    for tokens in EXPERT_TOKENS[rig.device.type]:
        yield f"{tokens:,} tokens", _experts(rig, tokens)


def _operations(heads: Heads, keys: int) -> int:
    return 2 * heads.queries * (heads.dim + heads.shared_value) * keys


def _decode(rig: Rig, heads: Heads, rows: int, length: int) -> Iterator[Case]:
    problems = [rig.problem(heads, rows, length) for _ in range(rig.copies)]
    calls, name = (
        [p.call(rig.kernels.decode) for p in problems],
        f"{heads.queries}-head latent decode",
    )
    yield name, calls, problems[0].cache_bytes, _operations(heads, rows * length)


def _indexed(rig: Rig, rows: int, length: int) -> Iterator[Case]:
    kernels, weights = rig.kernels, rig.normal(rows, INDEXER.queries)
    latents = [rig.problem(FULL, rows, length) for _ in range(rig.copies)]
    indexes = [rig.problem(INDEXER, rows, length) for _ in latents]
    queries = latents[0].queries
    kept = queries.kv_lens.clamp(max=CHOSEN_TOKENS)

    def score(index: Problem) -> torch.Tensor:
        return kernels.score_tokens(index.q, weights, index.kv, queries, CHOSEN_TOKENS)

    def top(latent: Problem, scores: torch.Tensor) -> Selection:
        return kernels.top_tokens(scores, latent.kv, queries, kept, CHOSEN_TOKENS)

    def whole(latent: Problem, index: Problem) -> None:
        latent.call(kernels.sparse_decode, top(latent, score(index)))()

    pairs = list(zip(latents, indexes, strict=True))
    tops = [partial(top, latent, score(index)) for latent, index in pairs]
    attends = [p.call(kernels.sparse_decode, own()) for p, own in zip(latents, tops, strict=True)]
    scored = indexes[0].cache_bytes, 2 * INDEXER.queries * INDEXER.dim * rows * length
    read = latents[0].cache_bytes * CHOSEN_TOKENS // length, _operations(FULL, rows * CHOSEN_TOKENS)
    yield "indexer scores", [partial(score, index) for index in indexes], *scored
    yield "top-k tokens", tops, 4 * rows * length, 0
    yield "attention over those", attends, *read
    together = [partial(whole, *pair) for pair in pairs]
    yield "all three in turn", together, scored[0] + read[0], scored[1] + read[1]


def _experts(rig: Rig, tokens: int) -> Iterator[Case]:
    kernels, x = rig.kernels, rig.normal(tokens, HIDDEN)
    up, up_bytes = rig.layer(EXPERTS, 2 * WIDTH, HIDDEN)
    down, down_bytes = rig.layer(EXPERTS, HIDDEN, WIDTH)
    router = Linear(rig.normal(EXPERTS, HIDDEN).float() / HIDDEN**0.5)
    routes = kernels.route(x, router, Routing(CHOSEN_EXPERTS), None)
    moved = (up_bytes + down_bytes) * len(routes.experts.unique()) // EXPERTS
    call = partial(kernels.mix_experts, x, up, down, routes, "silu")
    yield "experts", [call], moved, 6 * tokens * CHOSEN_EXPERTS * HIDDEN * WIDTH
