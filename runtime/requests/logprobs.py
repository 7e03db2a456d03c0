"""The logprobs of a run of tokens, gathered from the device's reports."""

from array import array

import numpy as np
from numpy.typing import NDArray

from ...models.tokenizer import Tokenizer
from .rows import TopLogprob


class Logprobs:
    def __init__(self, top_count: int, tokenizer: Tokenizer | None) -> None:
        self._top_count = top_count
        self._spell = tokenizer.spell if tokenizer else str
        self._width = 1 + 2 * top_count
        self._numbers = array("f")  # packed, as hundreds of long rows may be running

    def add(self, report: NDArray[np.float32]) -> None:
        self._numbers.frombytes(report[: self._width].tobytes())

    def chosen(self) -> list[float]:
        return self._numbers[:: self._width].tolist()

    def top(self) -> list[list[TopLogprob]] | None:
        if not (count := self._top_count):
            return None
        logprobs, ids = np.array(self._numbers).reshape(-1, self._width)[:, 1:].reshape(-1, 2).T
        ids = ids.astype(int).tolist()
        flat = list(map(TopLogprob, ids, map(self._spell, ids), logprobs.tolist()))
        return [flat[first : first + count] for first in range(0, len(flat), count)]
