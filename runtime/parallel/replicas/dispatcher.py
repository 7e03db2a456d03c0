"""Which rows a replica gets next, and what becomes of those that it held when it died.

Most deaths are not a row's doing, so a row that has seen one simply runs again. Rows that have seen
two run apart from all others, in ever smaller groups, until one kills a replica all by itself.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from ...errors import RowError
from ...requests.rows import Request, Result, failed

GROUPS = 8  # that suspects are split into; each death costs a loading of the model


@dataclass
class Assignment:
    rows: dict[int, Request] = field(default_factory=dict)  # by line
    is_apart: bool = False


class Dispatcher:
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

    def dispatch(self, assignment: Assignment, room: int) -> list[Request]:
        if not assignment.rows:
            assignment.is_apart = bool(self._suspects)
        if assignment.is_apart:
            dispatched = [] if assignment.rows else self._suspects.popleft()
        else:
            dispatched = [self._next.popleft() for _ in range(min(room, len(self._next)))]
            dispatched += islice(self._fresh, room - len(dispatched))
        assignment.rows |= {request.line or 0: request for request in dispatched}
        return dispatched

    def settle(self, assignment: Assignment, result: Result) -> None:
        del assignment.rows[result.line]
        self._deaths.pop(result.line, None)

    def take_back(self, assignment: Assignment, cause: str) -> list[Result]:
        """From a dead replica. Returns the result of a row that is given up."""
        self._deaths.update(assignment.rows.keys())
        if assignment.is_apart and len(assignment.rows) == 1:
            [(line, request)] = assignment.rows.items()
            message = (
                f"{self._deaths.pop(line)} replicas died with this row, the last with no other"
            )
            return [failed(request, RowError("replica_died", f"{message}: {cause}"))]
        self._next += [row for line, row in assignment.rows.items() if self._deaths[line] == 1]
        suspects = [row for line, row in assignment.rows.items() if self._deaths[line] > 1]
        self._suspects += [suspects[first::GROUPS] for first in range(min(GROUPS, len(suspects)))]
        return []
