"""The order in which a file's rows run, and what each is told of the others.

It follows from all of the job's input, so it is the same in every shard and after any crash.
"""

from array import array
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from ..config.settings import Sampling
from ..requests.ordering import Arrangement, PlannedRequest, PrefixIndex
from ..requests.preambles import preamble_of
from ..requests.rows import Request
from .forms import PROMPT_STRIDE
from .writing import writing_to


class Planner:
    """Takes in the rows of the first pass, before the model is known."""

    def __init__(self) -> None:
        self._index = PrefixIndex()
        # A job may have begun without counting preambles, and that is known only after this pass.
        self._without_preambles: PrefixIndex | None = None  # from the first row that has one
        self._firsts = array("i")  # where the index has each row's first prompt

    @property
    def has_preambles(self) -> bool:
        return self._without_preambles is not None

    def add(self, requests: list[Request]) -> None:
        """A row's prompts: none if it cannot run, and several for some Batch lines."""
        self._firsts.append(len(self._index))
        with writing_to(None):
            for request in requests or [None]:
                preamble = request and preamble_of(request)
                if preamble and self._without_preambles is None:
                    self._without_preambles = PrefixIndex()
                    self._without_preambles.add_all(self._index)
                self._index.add(request, preamble)
                if self._without_preambles is not None:
                    self._without_preambles.add(request)

    def finish(
        self, sampling: Sampling, context: int, reorders: bool, counts_preambles: bool
    ) -> "Plan":
        with writing_to(None):
            if (spare := self._without_preambles) is not None:
                if not counts_preambles:
                    self._index, spare = spare, self._index
                spare.close()
                self._without_preambles = spare = None  # finishing is the peak of memory
            return Plan(self._index.finish(sampling, context), self._firsts, reorders)

    def close(self) -> None:
        for index in self._index, self._without_preambles:
            if index is not None:
                with suppress(OSError):  # a full disk, which has been reported
                    index.close()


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
