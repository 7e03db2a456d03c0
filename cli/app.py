"""Where `gen` starts. It imports the rest only once Ctrl-C is taken care of."""

import os
import signal
import sys

from .interrupts import interrupt

TYPE_CHECKING = False  # importing `typing` would take as long as all that comes before
if TYPE_CHECKING:
    from .commands import app

__all__ = ["app", "main"]


def main() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # else it is to be ignored
        signal.signal(signal.SIGINT, interrupt)
    # The CPU's matrix products are compiled for each number of tokens. By default 1,024 of them
    # are kept, which slowly takes half a gigabyte.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    try:
        from .commands import app

        app(prog_name="gen")
    except KeyboardInterrupt:
        sys.exit(130)


def __getattr__(name: str) -> object:
    if name == "app":
        from .commands import app

        return app
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
