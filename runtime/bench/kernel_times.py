"""Each kernel alone, at the sizes of one layer of the 7b shape."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Drafts, Draws, KeyCodes, Linear, Norm, PagedKV, Queries
from .report import KernelTime
from .timing import seconds_per_call

HEADS, KV_HEADS, DIM, HIDDEN, MLP, VOCABULARY = 28, 4, 128, 3584, 18944, 152_064
PAGE, BLOCK, BITS, SCALE = 64, 16, 2, DIM**-0.5
LAYOUT = BLOCK, 1, 2  # and the sink and local blocks
DECODE_SIZES = {"cuda": [(14, 65_536), (64, 16_384), (256, 1024)], "cpu": [(4, 4096)]}
PREFILL_TOKENS = {"cuda": 16_384, "cpu": 512}
COPIES = {"cuda": 4, "cpu": 1}  # of the data, so that no call finds its own in the GPU's cache


def _normal(device: torch.device, *shape: int) -> Tensor:
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    return torch.randn(shape, device=device, dtype=dtype)


@dataclass(frozen=True)
class Problem:
    """Rows of one length in shuffled pages, each with `count` queries."""

    q: Tensor
    kv: PagedKV
    queries: Queries
    out: Tensor

    @classmethod
    def random(cls, device: torch.device, rows: int, length: int, count: int = 1) -> Self:
        pages = rows * length // PAGE
        table = torch.randperm(pages, device=device, dtype=torch.int32).view(rows, -1)
        k, v = _normal(device, 2, pages, KV_HEADS, PAGE, DIM)
        seats = torch.arange(rows, device=device, dtype=torch.int32)
        counts, lengths = torch.full_like(seats, count), torch.full_like(seats, length)
        q, out = _normal(device, 2, rows * count, HEADS, DIM)
        return cls(
            q, PagedKV(k, v, table), Queries(seats * count, counts, seats, lengths, count), out
        )

    def call(self, attention: Callable[..., None], *more: object) -> Callable[[], None]:
        return partial(attention, self.q, self.kv, self.queries, self.out, SCALE, *more)

    def stretches(self, tokens: int) -> tuple[Tensor, Tensor]:
        """The seat and the number of every run of this many tokens."""
        seats, count = self.queries.seats, self.kv.table.shape[1] * PAGE // tokens
        return seats.repeat_interleave(count), torch.arange(count).to(seats).repeat(len(seats))


Call = Callable[[], Any]
# A kernel's name, its calls, and the bytes and matrix operations of one call.
Case = tuple[str, Sequence[Call], int, int]


def time_kernels(kernels: Kernels, device: torch.device) -> Iterator[KernelTime]:
    def timed(size: str, cases: Iterator[Case]) -> Iterator[KernelTime]:
        for name, calls, moved, flops in cases:
            seconds = seconds_per_call(calls, device)
            yield KernelTime(name, size, seconds * 1e6, moved / seconds, flops / seconds or None)

    for rows, length in DECODE_SIZES[device.type]:
        yield from timed(f"{rows} x {length:,}", _attention(kernels, device, rows, length))
        yield from timed(f"{rows} tokens", _layer(kernels, device, rows))
    tokens = PREFILL_TOKENS[device.type]
    problem = Problem.random(device, 1, tokens, tokens)
    moved, flops = 2 * (problem.q.nbytes + problem.kv.k.nbytes), 2 * HEADS * DIM * tokens**2
    prefill: Case = ("causal prefill", [problem.call(kernels.extend)], moved, flops)
    yield from timed(f"1 x {tokens:,}", iter([prefill]))


def _attention(kernels: Kernels, device: torch.device, rows: int, length: int) -> Iterator[Case]:
    problems = [Problem.random(device, rows, length) for _ in range(COPIES[device.type])]
    cache_bytes, blocks = 2 * problems[0].kv.k.nbytes, length // BLOCK
    yield "dense decode", [problem.call(kernels.decode) for problem in problems], cache_bytes, 0

    kept_blocks = max(16, -(-blocks // 10))
    kept = torch.full((rows,), kept_blocks, device=device, dtype=torch.int32)
    summarize, score = zip(*(_minmax_calls(kernels, problem) for problem in problems), strict=True)
    yield "minmax summaries", summarize, cache_bytes // 2 + cache_bytes // BLOCK, 0
    yield "minmax scores", score, cache_bytes // BLOCK, 0
    encode, score = zip(*(_lowbit_calls(kernels, problem) for problem in problems), strict=True)
    copy_bytes = rows * length * KV_HEADS * DIM * (BITS * PAGE // 8 + 4) // PAGE
    yield "lowbit summaries", encode, cache_bytes // 2 + copy_bytes, 0
    yield "lowbit scores", score, copy_bytes, 0

    top, attend = [], []
    for problem, scores in zip(problems, score, strict=True):
        top.append(
            partial(kernels.top_blocks, scores(), problem.kv, problem.queries, kept, *LAYOUT)
        )
        attend.append(problem.call(kernels.sparse_decode, top[-1]()))
    yield "top-k blocks", top, 4 * rows * KV_HEADS * (blocks + kept_blocks), 0
    yield "sparse decode", attend, cache_bytes * kept_blocks // blocks, 0

    for count in (8, 32):
        short = Problem.random(device, rows, length, count)
        flops = 4 * HEADS * DIM * count * rows * length
        yield f"{count}-token dense pass", [short.call(kernels.short_pass)], cache_bytes, flops


def _minmax_calls(kernels: Kernels, problem: Problem) -> tuple[Call, Call]:
    """One that builds every summary, and one that scores from them."""
    q, kv = problem.q, problem.kv
    bounds = q.new_empty(1, len(kv.k), KV_HEADS, PAGE // BLOCK, 2 * DIM)
    return (
        partial(kernels.summarize_blocks, kv.k[None], bounds, kv.table, *problem.stretches(BLOCK)),
        partial(kernels.score_blocks, q, kv, bounds[0], problem.queries),
    )


def _lowbit_calls(kernels: Kernels, problem: Problem) -> tuple[Call, Call]:
    q, kv = problem.q, problem.kv
    words = q.new_empty(1, len(kv.k), KV_HEADS, PAGE * BITS // 16, DIM, dtype=torch.int16)
    bins = q.new_empty(1, len(kv.k), KV_HEADS, 1, 2 * DIM, dtype=torch.float16)
    layers, layer = KeyCodes(words, bins, BITS, PAGE), KeyCodes(words[0], bins[0], BITS, PAGE)
    seats, stretches = problem.stretches(PAGE)
    ends = problem.queries.kv_lens[seats]
    return (
        partial(kernels.encode_keys, kv.k[None], layers, kv.table, seats, stretches, ends),
        partial(kernels.score_codes, q, kv, layer, problem.queries, SCALE, *LAYOUT),
    )


def _layer(kernels: Kernels, device: torch.device, rows: int) -> Iterator[Case]:
    normal, copies = partial(_normal, device), COPIES[device.type]
    gated = partial(kernels.activated_linear, activation="silu", gated=True)
    for name, product, outputs, inputs in [
        ("QKV product", kernels.linear, (HEADS + 2 * KV_HEADS) * DIM, HIDDEN),
        ("output product", kernels.linear_in_parts, HIDDEN, HEADS * DIM),
        ("gated product", gated, 2 * MLP, HIDDEN),
        ("down product", kernels.linear_in_parts, HIDDEN, MLP),
    ]:
        x, layers = (
            normal(rows, inputs),
            [kernels.prepare_linear(Linear(normal(outputs, inputs))) for _ in range(2 * copies)],
        )
        calls = [partial(product, x, layer) for layer in layers]
        yield name, calls, outputs * inputs * x.element_size(), 2 * rows * outputs * inputs

    residual, norm = normal(rows, HIDDEN), Norm(normal(HIDDEN), None, 1e-6)
    add_norm = partial(kernels.add_norm, residual, normal(1, rows, HIDDEN), norm)
    yield "residual and norm", [add_norm] * 16, 4 * residual.nbytes, 0

    problem, qkv = Problem.random(device, rows, PAGE), normal(rows, HEADS + 2 * KV_HEADS, DIM)
    slots, angles = problem.queries.seats * PAGE, normal(rows, DIM).float()
    rotate = partial(kernels.rotate_and_cache, qkv, problem.kv, slots, angles, None)
    yield "RoPE and cache write", [rotate] * 16, 2 * qkv.nbytes, 0

    logits, seeds = normal(rows, VOCABULARY), problem.queries.seats
    temperatures, top_ps = (torch.full((rows,), value, device=device) for value in (0.6, 0.9))
    draws = Draws(temperatures, top_ps, top_ps * 0, seeds * 0, seeds, seeds, seeds)
    yield "top-p sampling", [partial(kernels.sample, logits, draws)], logits.nbytes, 0
    tokens = kernels.sample(logits, draws)
    drafts = Drafts(tokens.clone(), seeds + 1, normal(rows + 1, VOCABULARY))
    verify = partial(kernels.verify, logits, draws, drafts, tokens)
    yield "top-p check of drafts", [verify], 2 * logits.nbytes, 0
