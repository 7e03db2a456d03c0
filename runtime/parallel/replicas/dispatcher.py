"""Which rows a replica gets next, and what becomes of those that it held when it died.

Most deaths are not a row's doing, so a row that has seen one simply runs again. Rows that have seen
two are isolated in ever smaller groups, until one kills a replica all by itself.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from ...errors import RowError
from ...requests.rows import Request, Result, failed

SUSPECT_GROUPS = 8  # that suspects are split into; each death costs a load of the model


@dataclass
class Assignment:
    """The rows that one replica holds."""

    rows: dict[int, Request] = field(default_factory=dict)  # by line
    is_isolated: bool = False


class Dispatcher:
    def __init__(self, requests: Iterable[Request]) -> None:
        """Each request has its line."""
        self._unread, self._pending = iter(requests), deque[Request]()
        self._suspects = deque[list[Request]]()
        self._deaths = Counter[int]()

    @property
    def has_rows(self) -> bool:
        if not self._pending:
            self._pending.extend(islice(self._unread, 1))
        return bool(self._pending or self._suspects)

    def dispatch(self, assignment: Assignment, room: int) -> list[Request]:
        if not assignment.rows:
            assignment.is_isolated = bool(self._suspects)
        if assignment.is_isolated:
            dispatched = [] if assignment.rows else self._suspects.popleft()
        else:
            dispatched = [self._pending.popleft() for _ in range(min(room, len(self._pending)))]
            dispatched += islice(self._unread, room - len(dispatched))
        assignment.rows |= {request.line or 0: request for request in dispatched}
        return dispatched

    def finish(self, assignment: Assignment, result: Result) -> None:
        del assignment.rows[result.line]
        self._deaths.pop(result.line, None)

    def requeue(self, assignment: Assignment, cause: str) -> list[Result]:
        """The rows of a dead replica. Returns the result of a row that is given up."""
        self._deaths.update(assignment.rows.keys())
        if assignment.is_isolated and len(assignment.rows) == 1:
            [(line, request)] = assignment.rows.items()
            message = (
                f"{self._deaths.pop(line)} replicas died with this row, the last with no other"
            )
            return [failed(request, RowError("replica_died", f"{message}: {cause}"))]
        self._pending += [row for line, row in assignment.rows.items() if self._deaths[line] == 1]
        suspects = [row for line, row in assignment.rows.items() if self._deaths[line] > 1]
        groups = min(SUSPECT_GROUPS, len(suspects))
        self._suspects += [suspects[first::groups] for first in range(groups)]
        return []
