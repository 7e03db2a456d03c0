"""The order in which a file's rows run, and what each is told of the others.

It follows from all of the job's input, so it is the same in every shard and after any crash.
"""

from array import array
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..config.settings import Sampling
from ..requests.ordering import Arrangement, PlannedRequest, PrefixIndex
from ..requests.rows import Request
from .forms import PROMPT_STRIDE
from .writing import writing_to


class Planner:
    """Takes in the rows of the first pass, before the model is known."""

    def __init__(self) -> None:
        self._index = PrefixIndex()
        self._firsts = array("i")  # where the index has each row's first prompt

    def add(self, requests: list[Request]) -> None:
        """A row's prompts: none if it cannot run, and several for some Batch lines."""
        self._firsts.append(len(self._index))
        with writing_to(None):
            for request in requests or [None]:
                self._index.add(request)

    def finish(self, sampling: Sampling, context: int, reorders: bool) -> "Plan":
        with writing_to(None):
            return Plan(self._index.finish(sampling, context), self._firsts, reorders)

    def close(self) -> None:
        with suppress(OSError):  # a full disk, which has been reported
            self._index.close()


class Plan:
    """Rows are counted over all shards."""

    def __init__(self, found: Arrangement, firsts: "array[int]", reorders: bool) -> None:
        self._found, self._firsts, self._reorders = found, firsts, reorders

    def order(self, rows: range) -> Iterator[int]:
        """Places in `rows`. A row's prompts run together, where the first of them belongs."""
        if not self._reorders:
            return iter(range(len(rows)))
        firsts = np.frombuffer(self._firsts, np.int32)[rows.start :: rows.step]
        return map(int, self._found.places[firsts].argsort().astype(np.int32))

    def planned(self, row: int, request: Request) -> PlannedRequest:
        prompt = (request.line or 0) // PROMPT_STRIDE
        return self._found.planned(self._firsts[row] + prompt, request)
