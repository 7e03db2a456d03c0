"""Ctrl-C and SIGTERM, held back until no import is under way.

An import that is cut short can swallow the interrupt, turn it into another error, or abort in C++.
"""

import signal
from types import FrameType

RETRY_S = 0.01
ENTRY = __name__.replace("interrupts", "app")


def interrupt(number: int, frame: FrameType | None) -> None:
    """A signal handler."""
    if not _is_importing(frame):
        raise KeyboardInterrupt
    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, RETRY_S)


def _is_importing(frame: FrameType | None) -> bool:
    """An import that itself started the command would never end, and does not count."""
    while frame and frame.f_globals.get("__name__") != ENTRY:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return True
        frame = frame.f_back
    return False
