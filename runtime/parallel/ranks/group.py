"""Rank 0 of a model. It alone plans, and tells the other ranks what it is about to do."""

import pickle
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch

from ....models.ranks import Ranks
from ...errors import SetupError
from .monitor import RankMonitor
from .process import RankProcess
from .process_group import join_group

# A collective can fail just before the process that broke it is seen to have ended.
DYING_S = 2.0


class RankGroup(Ranks):
    def __init__(self, devices: list[torch.device]) -> None:
        super().__init__(0, len(devices))
        self._followers = [RankProcess(rank) for rank in range(1, self.size)]
        self._monitor = RankMonitor(self._followers)
        rendezvous, threads = tempfile.TemporaryDirectory(), torch.get_num_threads()
        self.close = weakref.finalize(self, _shut_down, self._monitor, rendezvous, threads)
        own_threads = max(1, threads // self.size)
        torch.set_num_threads(own_threads)

        with self.together():
            for follower in self._followers:
                follower.channel.recv_bytes()  # it has imported what it needs, so it will turn up
            store = f"{rendezvous.name}/store"
            for follower in self._followers:
                place = store, follower.rank, self.size, devices[follower.rank], own_threads
                follower.channel.send_bytes(pickle.dumps(("join", *place)))
            self.group = join_group(store, 0, self.size, devices[0])
            if devices[0].type == "cuda":
                self._monitor.abort_on_failure(self.group)
            self.least(0, devices[0])  # NCCL takes its memory now, before the cache is sized

    @contextmanager
    def together(self, *command: Any) -> Iterator[None]:
        """The others call this method of `Follower` while rank 0 runs the block.

        After any failure the ranks are out of step, so it ends them.
        """
        if not self.close.alive:
            raise SetupError("the engine's other ranks have ended; load it again")
        monitor = self._monitor
        try:
            with monitor.watching():
                if command:
                    message = pickle.dumps(command)
                    for follower in self._followers:
                        follower.channel.send_bytes(message)
                yield
            if monitor.has_failed.is_set():  # an aborted collective returns anything
                raise EOFError
        except BaseException as error:
            may_be_a_symptom = isinstance(error, RuntimeError | OSError | EOFError)
            cause = (
                monitor.failure if may_be_a_symptom and monitor.has_failed.wait(DYING_S) else None
            )
            self.close()
            if cause:
                raise cause from None
            raise


@contextmanager
def together(ranks: Ranks, *command: Any) -> Iterator[None]:
    """`RankGroup.together`, for code that also runs alone or on the other ranks."""
    with ranks.together(*command) if isinstance(ranks, RankGroup) else nullcontext():
        yield


def _shut_down(monitor: RankMonitor, rendezvous: tempfile.TemporaryDirectory, threads: int) -> None:
    monitor.close()
    rendezvous.cleanup()
    torch.set_num_threads(threads)
