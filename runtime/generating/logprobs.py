"""The logprobs of a run of tokens, gathered from the device's reports."""

from array import array

import numpy as np
from numpy.typing import NDArray

from ...models.tokenizer import Tokenizer
from ..jobs.rows import Rival
from ..settings import MOST_RIVALS


class Logprobs:
    def __init__(self, rivals: int, tokenizer: Tokenizer | None) -> None:
        self._rivals = rivals
        self._spell = tokenizer.spell if tokenizer else str
        self._columns = np.r_[: 1 + rivals, 1 + MOST_RIVALS : 1 + MOST_RIVALS + rivals]
        self._numbers = array("f")  # packed, as hundreds of long rows may be running

    def add(self, report: NDArray[np.float32]) -> None:
        self._numbers.frombytes(report[self._columns].tobytes())

    def chosen(self) -> list[float]:
        return self._numbers[:: len(self._columns)].tolist()

    def top(self) -> list[list[Rival]] | None:
        if not self._rivals:
            return None
        table = np.array(self._numbers).reshape(-1, len(self._columns))
        logprobs, ids = np.hsplit(table[:, 1:], 2)
        return [
            list(map(Rival, own_ids, map(self._spell, own_ids), own))
            for own_ids, own in zip(ids.astype(int).tolist(), logprobs.tolist(), strict=True)
        ]
