"""The logprobs of a run of tokens, gathered from the device's reports."""

from array import array

import numpy as np
from numpy.typing import NDArray

from ...models.tokenizer import Tokenizer
from ..config.settings import MOST_TOP_LOGPROBS
from .rows import TopLogprob


class Logprobs:
    def __init__(self, top_count: int, tokenizer: Tokenizer | None) -> None:
        self._top_count = top_count
        self._spell = tokenizer.spell if tokenizer else str
        self._columns = np.r_[
            : 1 + top_count, 1 + MOST_TOP_LOGPROBS : 1 + MOST_TOP_LOGPROBS + top_count
        ]
        self._numbers = array("f")  # packed, as hundreds of long rows may be running

    def add(self, report: NDArray[np.float32]) -> None:
        self._numbers.frombytes(report[self._columns].tobytes())

    def chosen(self) -> list[float]:
        return self._numbers[:: len(self._columns)].tolist()

    def top(self) -> list[list[TopLogprob]] | None:
        if not self._top_count:
            return None
        table = np.array(self._numbers).reshape(-1, len(self._columns))
        logprobs, ids = np.hsplit(table[:, 1:], 2)
        return [
            list(map(TopLogprob, own_ids, map(self._spell, own_ids), own))
            for own_ids, own in zip(ids.astype(int).tolist(), logprobs.tolist(), strict=True)
        ]
