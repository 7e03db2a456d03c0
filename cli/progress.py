"""What `gen run` shows while it works."""

import time
from datetime import timedelta
from typing import Self

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from ..runtime.io.job import Observer, Status
from ..runtime.requests.rows import Failure
from .console import console, say
from .run_report import show_failure

ERRORS_SHOWN = 5
LOG_EVERY_S = 30


class SurveyDisplay(Observer):
    def on_row(self, line: int, failure: Failure | None) -> None:
        if failure:
            show_failure(line, failure)


class RunDisplay(Observer):
    """A live bar on a terminal; in a log, a line now and then."""

    def __init__(self) -> None:
        self._status: Status | None = None
        self._failed, self._logged = 0, 0.0
        self._spinner = console.status("Loading the model")
        self._live: Live | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._spinner.stop()
        if self._live:
            self._live.stop()
        if failure and (status := self._status) and status.saved_rows and status.progress_path:
            say(
                f"{status.saved_rows:,} finished rows are in {status.progress_path}. "
                "The same command goes on from there."
            )

    def on_loading(self) -> None:
        if console.is_terminal:
            self._spinner.start()

    def on_generating(self, status: Status) -> None:
        self._spinner.stop()
        self._status, self._logged = status, time.monotonic()
        if status.resumed_rows:
            rows = f"{status.resumed_rows:,} of {status.rows:,} rows"
            say(f"Resuming: {rows} are in {status.progress_path}.")
        if console.is_terminal:
            self._live = Live(
                console=console,
                get_renderable=lambda: _bar(status),
                transient=True,
                redirect_stdout=False,
            )
            self._live.start()

    def on_row(self, line: int, failure: Failure | None) -> None:
        if failure:
            self._failed += 1
            if self._failed <= ERRORS_SHOWN:
                show_failure(line, failure)
        if self._status and not self._live and time.monotonic() - self._logged > LOG_EVERY_S:
            self._logged = time.monotonic()
            say(_words(self._status))


def _words(status: Status) -> str:
    stats, done = status.stats(), status.saved_rows - status.resumed_rows
    words = f"{status.saved_rows:,}/{status.rows:,} rows, {stats.output_tokens_per_s:,.0f} tokens/s"
    if not done:
        return words
    left = stats.elapsed_s * (status.rows - status.saved_rows) / done
    return f"{words}, {timedelta(seconds=round(left))} left"


def _bar(status: Status) -> Table:
    line = Table.grid(padding=(0, 1))
    line.add_row(ProgressBar(status.rows, status.saved_rows, width=32), _words(status))
    return line
