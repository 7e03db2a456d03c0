"""What `gen run` shows while it works."""

import time
from datetime import timedelta
from typing import Self

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from ..runtime.io.job import Producer
from ..runtime.io.progress import Progress
from ..runtime.requests.rows import Result
from .console import console, say
from .run_report import show_failure

ERRORS_SHOWN = 5
LOG_EVERY_S = 30


class RunDisplay:
    """A live bar on a terminal; in a log, a line now and then."""

    def __init__(self, engine: Producer, progress: Progress, resumed: int, total: int) -> None:
        self._engine, self._progress = engine, progress
        self._resumed, self._total = resumed, total
        self._done = self._failed = 0
        self._logged = time.monotonic()
        self._live = Live(
            console=console, get_renderable=self._bar, transient=True, redirect_stdout=False
        )

    def __enter__(self) -> Self:
        if self._resumed:
            say(
                f"Resuming: {self._resumed:,} of {self._total:,} rows are in {self._progress.path}."
            )
        if console.is_terminal:
            self._live.start()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._live.stop()
        saved, path = self._resumed + self._done, self._progress.path
        if failure and saved and path:
            say(f"{saved:,} finished rows are in {path}. The same command goes on from there.")

    def note(self, result: Result) -> None:
        self._done += 1
        if result.error:
            self._failed += 1
            if self._failed <= ERRORS_SHOWN:
                show_failure(result)
        if not console.is_terminal and time.monotonic() - self._logged > LOG_EVERY_S:
            self._logged = time.monotonic()
            say(self._status())

    def _status(self) -> str:
        stats = self._engine.stats
        status = f"{self._resumed + self._done:,}/{self._total:,} rows"
        status += f", {stats.output_tokens_per_s:,.0f} tokens/s"
        if not self._done:
            return status
        left = stats.elapsed_s * (self._total - self._resumed - self._done) / self._done
        return f"{status}, {timedelta(seconds=round(left))} left"

    def _bar(self) -> Table:
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(self._total, self._resumed + self._done, width=32), self._status())
        return line
