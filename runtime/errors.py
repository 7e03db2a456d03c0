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
