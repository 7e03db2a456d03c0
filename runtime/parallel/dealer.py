"""Which rows a replica gets next, and what becomes of those that it held when it died.

Most deaths are not a row's doing, so a row that has seen one simply runs again. Rows that have seen
two run apart from all others, in ever smaller groups, until one kills a replica all by itself.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from ..errors import RowError
from ..jobs.rows import Request, Result, failed

GROUPS = 8  # that suspects are split into; each death costs a loading of the model


@dataclass
class Hand:
    rows: dict[int, Request] = field(default_factory=dict)  # by line
    is_apart: bool = False


class Dealer:
    def __init__(self, requests: Iterable[Request]) -> None:
        """Each request has its line."""
        self._fresh, self._next = iter(requests), deque[Request]()
        self._suspects = deque[list[Request]]()
        self._deaths = Counter[int]()

    @property
    def has_rows(self) -> bool:
        if not self._next:
            self._next.extend(islice(self._fresh, 1))
        return bool(self._next or self._suspects)

    def deal(self, hand: Hand, room: int) -> list[Request]:
        if not hand.rows:
            hand.is_apart = bool(self._suspects)
        if hand.is_apart:
            dealt = [] if hand.rows else self._suspects.popleft()
        else:
            dealt = [self._next.popleft() for _ in range(min(room, len(self._next)))]
            dealt += islice(self._fresh, room - len(dealt))
        hand.rows |= {request.line or 0: request for request in dealt}
        return dealt

    def settle(self, hand: Hand, result: Result) -> None:
        del hand.rows[result.line]
        self._deaths.pop(result.line, None)

    def take_back(self, hand: Hand, cause: str) -> list[Result]:
        """From a dead replica. Returns the result of a row that is given up."""
        self._deaths.update(hand.rows.keys())
        if hand.is_apart and len(hand.rows) == 1:
            [(line, request)] = hand.rows.items()
            message = (
                f"{self._deaths.pop(line)} replicas died with this row, the last with no other"
            )
            return [failed(request, RowError("replica_died", f"{message}: {cause}"))]
        self._next += [row for line, row in hand.rows.items() if self._deaths[line] == 1]
        suspects = [row for line, row in hand.rows.items() if self._deaths[line] > 1]
        self._suspects += [suspects[first::GROUPS] for first in range(min(GROUPS, len(suspects)))]
        return []
