"""Watches a model's ranks from rank 0, and frees it when one of them dies or hangs."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ...errors import SetupError, log
from .. import watchdog
from ..watchdog import AwakeTimer, HangError, StallDetector
from .process import RankProcess


class RankMonitor:
    """Its threads hold no reference to the group, which can therefore be collected."""

    def __init__(self, followers: list[RankProcess]) -> None:
        self.has_failed = threading.Event()
        self._followers, self._timeouts = followers, watchdog.TIMEOUTS
        self._first_failure = threading.Lock()  # never released
        self._cause: RankProcess | HangError | None = None
        self._nccl_group: Any = None
        self._busy_thread: int | None = None
        self._commands = 0
        for follower in followers:
            threading.Thread(target=self._await_exit, args=[follower], daemon=True).start()
        threading.Thread(target=self._await_hang, daemon=True).start()

    @property
    def failure(self) -> SetupError | None:
        """The first, of which any others are consequences."""
        if isinstance(dead := self._cause, RankProcess):
            return SetupError(f"tensor-parallel rank {dead.rank} {dead.exit_reason()}")
        return dead

    def abort_on_failure(self, nccl_group: Any) -> None:
        """Gloo notices a closed socket by itself. NCCL's kernels would wait for ever."""
        self._nccl_group = nccl_group

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Rank 0 works in the block, or waits for the others. Outside it, it may be idle."""
        outer, self._busy_thread = self._busy_thread, threading.get_ident()
        self._commands += 1
        try:
            yield
        finally:
            self._busy_thread = outer

    def close(self) -> None:
        for follower in self._followers:
            follower.kill()
        for follower in self._followers:
            follower.close()

    def _await_exit(self, follower: RankProcess) -> None:
        follower.wait()
        self._fail(follower)

    def _await_hang(self) -> None:
        followers, timeouts = self._followers, self._timeouts
        stopped = {follower: AwakeTimer(timeouts.poll) for follower in followers}
        stall = StallDetector(timeouts, lambda: [follower.process for follower in followers])
        while not self.has_failed.wait(timeouts.poll):
            for follower, timer in stopped.items():
                if not follower.is_stopped:
                    timer.reset()
                elif timer.read() >= timeouts.silence:
                    cause = f"rank {follower.rank} has been stopped for {timeouts.silence:g} s"
                    return self._fail(HangError(f"tensor-parallel {cause}"))
            try:
                if thread := self._busy_thread:
                    stall.check(thread, self._commands)
                else:
                    stall.reset()
            except HangError as error:
                # Said now, since nothing can free rank 0 if the fault is its own.
                log.warning("ending the other ranks, since rank 0 waits in vain: %s", error)
                return self._fail(HangError(f"the tensor-parallel group hung: {error}"))

    def _fail(self, cause: RankProcess | HangError) -> None:
        if not self._first_failure.acquire(blocking=False):
            return
        self._cause = cause
        self.has_failed.set()
        for follower in self._followers:
            follower.kill()
        if self._nccl_group is not None:
            self._nccl_group.abort()
