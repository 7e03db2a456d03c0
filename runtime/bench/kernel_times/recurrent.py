"""Gated DeltaNet, at the sizes of the qwen3.5-9b shape."""

from collections.abc import Iterator
from functools import partial

import torch

from ....kernels.delta_layout import (
    CHUNK,
    DeltaInputs,
    DeltaSizes,
    DeltaWeights,
    States,
    StateSpans,
)
from ....kernels.layout import Norm
from .problems import Call, Case, Rig

SIZES = DeltaSizes(key_heads=16, value_heads=32, key_dim=128, value_dim=128, taps=4)
SPANS = {"cuda": [(8, 1), (256, 1), (32, 512), (1, 16_384)], "cpu": [(2, 1), (1, 64)]}


def cases(rig: Rig) -> Iterator[tuple[str, Iterator[Case]]]:
    for rows, tokens in SPANS[rig.device.type]:
        yield f"{rows} x {tokens:,}", _case(rig, rows, tokens)


def _case(rig: Rig, rows: int, tokens: int) -> Iterator[Case]:
    matrices = rows * SIZES.value_heads * SIZES.key_dim * SIZES.value_dim
    state = matrices + rows * (SIZES.taps - 1) * SIZES.channels
    channels = SIZES.channels + 2 * SIZES.value_heads * (SIZES.value_dim + 1)
    moved = 2 * state * torch.float32.itemsize + rows * tokens * rig.normal(channels).nbytes
    calls = [_call(rig, rows, tokens) for _ in range(rig.copies)]
    if tokens == 1:
        yield "recurrent step", calls, moved, 0
    else:
        yield "recurrent prefill", calls, moved, 6 * tokens * matrices


def _call(rig: Rig, rows: int, tokens: int) -> Call:
    heads, dim, device = SIZES.value_heads, SIZES.value_dim, rig.device
    widths = SIZES.channels, 2 * heads, heads * dim
    inputs = DeltaInputs(*rig.normal(rows * tokens, sum(widths)).split(widths, 1))
    rates, norm = torch.rand(heads, device=device), Norm(torch.ones(dim, device=device), None, 1e-6)
    weights = DeltaWeights(SIZES, rig.normal(SIZES.taps, SIZES.channels), rates, rates, norm)
    pieces, room = (rows + 1) * (heads + SIZES.key_heads), SIZES.key_dim * dim
    starts = torch.arange(pieces, device=device).view(rows + 1, -1) * room
    states = States(torch.zeros(pieces * room, device=device), starts)
    spans = [(row * tokens, tokens, row + 1, row + 1) for row in range(rows)]
    chunks = [(row, at + 1) for row in range(rows) for at in range(-(-tokens // CHUNK))]
    work = StateSpans(*(torch.tensor(x, dtype=torch.int32, device=device) for x in (spans, chunks)))
    kernel = rig.kernels.delta_step if tokens == 1 else rig.kernels.delta_extend
    return partial(kernel, inputs, weights, states, work, rig.normal(rows * tokens, heads, dim))
