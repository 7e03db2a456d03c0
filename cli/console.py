"""Standard error: messages, warnings and the exit status of a failure."""

import logging
import signal
from collections.abc import Iterator
from contextlib import contextmanager

import typer
from rich.console import Console

from ..runtime.errors import SetupError, log
from .interrupts import interrupt

# No markup, emoji or highlighting: users' text is printed as it is.
console = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """Control characters spelled out, so that no text can steer the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            say(record.getMessage())
        else:
            say(f"warning: {record.getMessage()}", "yellow")


@contextmanager
def reported_failures() -> Iterator[None]:
    log.handlers = [_Messages()]
    log.setLevel(logging.INFO)
    on_sigterm = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    except (SetupError, OSError, UnicodeEncodeError) as error:
        say(f"error: {' '.join(str(error).splitlines())}", "red")
        raise typer.Exit(2) from None
    except KeyboardInterrupt:
        say("interrupted", "red")
        raise typer.Exit(130) from None
    finally:
        signal.signal(signal.SIGTERM, on_sigterm)
