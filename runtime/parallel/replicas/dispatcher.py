"""Which rows a replica gets next, and what becomes of those that it held when it died.

Most deaths are not a row's doing, so a row that has seen one simply runs again. Rows that have seen
two are isolated in ever smaller groups, until one kills a replica all by itself.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

from ...errors import RowError
from ...requests.ordering import PlannedRequest
from ...requests.rows import Request, Result, failed

MOST_TOGETHER = 256  # a larger group is spread, and each replica computes its prefix
SUSPECT_GROUPS = 8  # that suspects are split into; each death costs a load of the model


@dataclass
class Assignment:
    """The rows that one replica holds."""

    rows: dict[int, Request] = field(default_factory=dict)  # by line
    is_isolated: bool = False


class Dispatcher:
    def __init__(self, requests: Iterable[Request], together: int = 1) -> None:
        """Each request has its line. A group goes to one replica, up to `together` rows."""
        self._together = together
        self._unread, self._pending = iter(requests), deque[Request]()
        self._suspects = deque[list[Request]]()
        self._deaths = Counter[int]()

    @property
    def has_rows(self) -> bool:
        return bool(self._peek() or self._suspects)

    def dispatch(self, assignment: Assignment, room: int) -> list[Request]:
        if not assignment.rows:
            assignment.is_isolated = bool(self._suspects)
        if assignment.is_isolated:
            dispatched = [] if assignment.rows else self._suspects.popleft()
        else:
            dispatched = []
            while len(dispatched) < room and self._peek():
                dispatched += self._take_group()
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

    def _peek(self) -> Request | None:
        if not self._pending:
            self._pending.extend(islice(self._unread, 1))
        return self._pending[0] if self._pending else None

    def _take_group(self) -> list[Request]:
        rows = [self._pending.popleft()]
        group = _group_of(rows[0])
        while group is not None and len(rows) < self._together and _group_of(self._peek()) == group:
            rows.append(self._pending.popleft())
        return rows


def _group_of(request: Request | None) -> int | None:
    return request.outlook.group if isinstance(request, PlannedRequest) else None
