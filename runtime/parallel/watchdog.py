"""Telling a process that hangs from one that is only slow, or that was suspended with us."""

import sys
import time
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from ..errors import SetupError


class HangError(SetupError):
    """A process has stopped or is stuck. Another in its place may well work."""


class Timeouts(NamedTuple):
    """In seconds."""

    silence: float = 60.0  # for a process that does not run at all
    stall: float = 300.0  # for a thread that stays in one call
    poll: float = 1.0  # between two looks


TIMEOUTS = Timeouts()


class AwakeTimer:
    """A stopwatch for a loop that reads it at every poll.

    A longer gap between two readings means that the loop itself was held up, as by Ctrl-Z or a
    laptop's sleep. That says nothing about what it watches, so it counts as two polls.
    """

    def __init__(self, poll_s: float) -> None:
        self._longest_gap = 2 * poll_s
        self.reset()

    def reset(self) -> None:
        self._seconds, self._read_at = 0.0, time.monotonic()

    def read(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self._longest_gap)
        self._read_at = now
        return self._seconds


class StallDetector:
    """Finds a thread that is stuck in one call: a kernel, a collective or other native code.

    Time alone cannot tell, since a step on a CPU or a load may take any time. Nor can CPU use,
    since a thread spins while it waits for a GPU. But a slow thread moves from line to line, or
    waits for a process (a compiler, another rank) whose memory changes as it works.
    """

    def __init__(self, timeouts: Timeouts, helpers: Callable[[], Iterable[psutil.Process]]) -> None:
        """helpers: gives the processes that the thread may be waiting for"""
        self._timeouts, self._helpers = timeouts, helpers
        self._timer = AwakeTimer(timeouts.poll)
        self._progress: object = None
        self._sample: object = None
        self._next_sample_s = timeouts.poll

    def reset(self) -> None:
        """For a thread that has nothing to do."""
        self._timer.reset()
        self._next_sample_s = self._timeouts.poll

    def check(self, thread: int, progress: object, is_polling: bool = False) -> None:
        """Call it at every poll. Raises HangError.

        progress:   changes whenever the thread finishes some work
        is_polling: the thread loops until another has a result, so its moving means nothing
        """
        if progress != self._progress:
            self._progress = progress
            self.reset()
        if (seconds := self._timer.read()) < self._next_sample_s:
            return
        self._next_sample_s = seconds + self._timeouts.poll
        stack = [] if is_polling else _stack(thread)
        if (sample := (stack, _resident_bytes(self._helpers()))) != self._sample:
            self._sample = sample
            self.reset()
        elif seconds >= self._timeouts.stall:
            where = f", at {stack[0]}" if stack else ""
            raise HangError(f"it made no progress for {self._timeouts.stall:g} s{where}")


def _stack(thread: int) -> list[str]:
    """Innermost first. Frames themselves would keep their tensors alive."""
    frame = sys._current_frames().get(thread)
    return [
        f"{Path(caller.f_code.co_filename).name}:{line} in {caller.f_code.co_name}"
        for caller, line in (traceback.walk_stack(frame) if frame else ())
    ]


def _resident_bytes(processes: Iterable[psutil.Process]) -> dict[int, int]:
    sizes = {}
    for process in processes:
        with suppress(psutil.Error):  # it has just ended
            sizes[process.pid] = process.memory_info().rss
    return sizes
