"""Biases, penalties and bans."""

import torch
from torch import Tensor

from ..layout import BIAS_SHIFT, BIAS_SLOTS, COUNT_SHIFT, ENDS_ROW, IN_PROMPT, ProcessorTables


def process_logits(
    logits: Tensor, request_slots: Tensor, positions: Tensor, tables: ProcessorTables
) -> Tensor:
    out = logits.to(torch.float32, copy=True)
    # Few tokens have a mark, so only those are visited.
    all_marks = tables.marks[request_slots] * (request_slots > 0)[:, None]
    rows, ids = all_marks.nonzero(as_tuple=True)
    marks, owners = all_marks[rows, ids], request_slots[rows]
    x = out[rows, ids] + tables.biases[owners, (marks >> BIAS_SHIFT) & (BIAS_SLOTS - 1)]

    counts, (repetition, presence, frequency) = marks >> COUNT_SHIFT, tables.penalties[owners].T
    is_repeat = (marks & IN_PROMPT).bool() | (counts > 0)
    x *= torch.where(is_repeat, torch.where(x > 0, 1 / repetition, repetition), 1.0)
    x -= torch.where(counts > 0, presence + frequency * counts, 0.0)
    is_early = positions[rows] < tables.earliest_ends[owners]
    out[rows, ids] = x.masked_fill(is_early & (marks & ENDS_ROW).bool(), -torch.inf)

    words = tables.allowed[request_slots]
    guided = ((request_slots > 0) & (words != -1).any(1)).nonzero()[:, 0]
    bits = (words[guided, :, None] >> torch.arange(32, dtype=torch.int32, device=out.device)) & 1
    out[guided] = out[guided].masked_fill(bits.flatten(1)[:, : out.shape[1]] == 0, -torch.inf)
    return out
