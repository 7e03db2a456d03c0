"""What `Engine.complete` lays over `generate`: one call's sampling, and the requests' order."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from ..config.settings import SAMPLING_NAMES, Sampling, explain
from ..config.spellings import CONSTRAINTS, usual_settings
from ..errors import SetupError
from ..requests.fields import FIELDS, Asked
from ..requests.rows import Request

CALL_OPTIONS = (SAMPLING_NAMES & FIELDS).union(CONSTRAINTS)


def sampling_of_call(usual: Sampling, given: dict[str, Any], fresh_seed: int) -> Sampling:
    if unknown := given.keys() - CALL_OPTIONS:
        raise SetupError(f"a call has no sampling option named {min(unknown)!r}")
    try:
        return usual.for_row({"seed": fresh_seed} | usual_settings(given))
    except msgspec.ValidationError as error:
        raise SetupError(f"bad setting {explain(error)}") from None


def without_lines(requests: Iterable[Asked]) -> Iterator[Asked]:
    """So that each result's `line` is its request's place."""
    for request in [requests] if isinstance(requests, Asked) else requests:
        if isinstance(request, Request):
            yield msgspec.structs.replace(request, line=None)
        elif isinstance(request, dict):
            yield {name: value for name, value in request.items() if name != "line"}
        else:
            yield request
