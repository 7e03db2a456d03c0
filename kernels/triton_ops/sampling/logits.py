"""Biases, penalties and bans, applied to logits in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import layout
from ...layout import ProcessorTables
from ..launch import await_inputs, card_of, ceil_div, launch

TILE = tl.constexpr(2048)
IN_PROMPT, ENDS_ROW = tl.constexpr(layout.IN_PROMPT), tl.constexpr(layout.ENDS_ROW)
BIAS_SHIFT, BIAS_SLOTS = tl.constexpr(layout.BIAS_SHIFT), tl.constexpr(layout.BIAS_SLOTS)
COUNT_SHIFT = tl.constexpr(layout.COUNT_SHIFT)


def process_logits(
    logits: Tensor, request_slots: Tensor, positions: Tensor, tables: ProcessorTables
) -> Tensor:
    """A float32 copy of logits [R, V]: biased, then penalised, and -inf where a token is banned.

    request_slots:     [R] int32, rows of the tables; a row of request slot 0 is only copied
    positions: [R] int32, of the tokens that are about to be drawn

    The repetition penalty (Keskar et al., 2019) covers the prompt and the output; presence and
    frequency cover the output alone.
    """
    rows, vocabulary = logits.shape
    out = logits.new_empty(rows, vocabulary, dtype=torch.float32)
    launch(
        _process_logits, (rows, ceil_div(vocabulary, TILE.value)), card_of(logits.device),
        logits, logits.stride(0), out, request_slots, positions,
        tables.marks, tables.biases, tables.penalties, tables.earliest_ends, tables.allowed,
        VOCABULARY=vocabulary,
    )  # fmt: skip
    return out


@triton.jit
def _process_logits(
    logits: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    request_slots: tl.tensor,
    positions: tl.tensor,
    marks: tl.tensor,
    biases: tl.tensor,
    penalties: tl.tensor,
    earliest_ends: tl.tensor,
    allowed: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    WORDS: tl.constexpr = (VOCABULARY + 31) // 32
    row = tl.program_id(0).to(tl.int64)
    ids = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real = ids < VOCABULARY
    await_inputs()
    x = tl.load(logits + row * stride + ids, real, other=0.0).to(tl.float32)
    request_slot = tl.load(request_slots + row).to(tl.int64)
    if request_slot > 0:
        mark = tl.load(marks + request_slot * VOCABULARY + ids, real, other=0)
        slot, count = (mark >> BIAS_SHIFT) & (BIAS_SLOTS - 1), mark >> COUNT_SHIFT
        x += tl.load(biases + request_slot * BIAS_SLOTS + slot, slot > 0, other=0.0)

        own = penalties + 3 * request_slot
        repetition, presence, frequency = tl.load(own), tl.load(own + 1), tl.load(own + 2)
        is_repeat = ((mark & IN_PROMPT) != 0) | (count > 0)
        x *= tl.where(is_repeat, tl.where(x > 0, 1 / repetition, repetition), 1.0)
        x -= tl.where(count > 0, presence + frequency * count, 0.0)

        is_early = tl.load(positions + row) < tl.load(earliest_ends + request_slot)
        words = tl.load(allowed + request_slot * WORDS + ids // 32, real, other=0)
        is_banned = (((words >> (ids % 32)) & 1) == 0) | (is_early & ((mark & ENDS_ROW) != 0))
        x = tl.where(is_banned, -float("inf"), x)
    tl.store(out + row * VOCABULARY + ids, x, real)
