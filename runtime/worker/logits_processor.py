"""Penalties, biases and grammar masks: keeps their tables in step with the request slots."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.layout import (
    BIAS_SHIFT,
    BIAS_SLOTS,
    COUNT_SHIFT,
    ENDS_ROW,
    IN_PROMPT,
    ProcessorTables,
)
from ..scheduler.plan import LogitRules
from .streams import upload


class LogitsProcessor:
    """Counts stay on the device, so a penalised row too runs a step ahead of the host."""

    def __init__(self, max_seqs: int, vocabulary: int, device: torch.device) -> None:
        def table(*width: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(max_seqs + 1, *width, dtype=dtype, device=device)

        self._vocabulary, self._device = vocabulary, device
        self.tables = ProcessorTables(
            marks=table(vocabulary),
            biases=table(BIAS_SLOTS, dtype=torch.float32),
            penalties=table(3, dtype=torch.float32),
            earliest_ends=table(),
            allowed=table(-(-vocabulary // 32)),
        )

    def admit(self, slot: int, rules: LogitRules, tokens: list[int], prompt: int) -> None:
        history = np.array(tokens, np.int32)
        in_prompt = np.unique(history[:prompt])
        fields = [  # tokens, and what each adds to its mark
            (in_prompt[in_prompt < self._vocabulary], IN_PROMPT),
            (rules.end_tokens, ENDS_ROW),
            (list(rules.biases), np.arange(1, len(rules.biases) + 1) << BIAS_SHIFT),
            (history[prompt:], 1 << COUNT_SHIFT),
        ]
        pairs = np.hstack([np.broadcast_arrays(*field) for field in fields]).astype(np.int32)
        numbers = np.array([*rules.penalties, 0, *rules.biases.values()], np.float32)

        tables, numbers = self.tables, upload(numbers, self._device)
        tables.marks[slot].zero_().index_add_(0, *upload(pairs, self._device))
        tables.penalties[slot] = numbers[:3]
        tables.biases[slot, : len(numbers) - 3] = numbers[3:]
        tables.earliest_ends[slot].fill_(rules.earliest_end)
        tables.allowed[slot].fill_(-1)

    def allow(self, slots: list[int], masks: NDArray[np.int32]) -> None:
        """masks: [len(slots), words], a bit for each token that may be drawn next."""
        allowed = self.tables.allowed
        rows = upload(np.array(slots, np.int32), self._device)
        allowed[rows] = upload(masks, self._device)[:, : allowed.shape[1]]

    def count(self, slots: Tensor, tokens: Tensor) -> None:
        """Note that the sequences in slots [R] have drawn tokens [R]."""
        places = slots.long() * self._vocabulary + tokens.clamp(min=0)
        self.tables.marks.view(-1).index_add_(0, places, torch.full_like(tokens, 1 << COUNT_SHIFT))
