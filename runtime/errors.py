"""How the runtime reports trouble."""

import logging

log = logging.getLogger("sparsegen")


class SetupError(Exception):
    """A job cannot start or go on. The message names the cause and the fix."""


class RowError(Exception):
    """One row cannot be generated; the job goes on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def refuse_repeated_names(names: list[str], things: str, advice: str) -> None:
    """A report lists its modes or arms by name, so one would hide the other."""
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"two {things} are named {repeated[0]}; {advice}")
