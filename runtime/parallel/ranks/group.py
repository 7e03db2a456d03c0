"""Rank 0 of a model. It alone plans, and tells the other ranks what it is about to do."""

import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from multiprocessing import Pipe
from typing import Any

import torch

from ....models.ranks import Ranks
from ...errors import SetupError
from .process_group import join_group

FOLLOWER = [sys.executable, "-P", "-m", "sparsegen.runtime.engine.follower"]
# A collective can fail just before the process that broke it is seen to have ended.
DYING_S = 2.0


class RankProcess:
    """Another rank's process. It ends by itself when its standard input closes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.channel, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [*FOLLOWER, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,  # ours may be carrying results
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for rank 0 to act on
            )

    def last_words(self) -> str:
        with suppress(EOFError, OSError):
            if self.channel.poll() and (message := self.channel.recv_bytes()):
                return f"failed: {message.decode()}"
        code = self.process.returncode
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"


class RankGroup(Ranks):
    def __init__(self, devices: list[torch.device]) -> None:
        super().__init__(0, len(devices))
        self._members = [RankProcess(rank) for rank in range(1, self.size)]
        self._dead: list[RankProcess] = []
        self._has_death, self._groups = threading.Event(), []
        meeting, threads = tempfile.TemporaryDirectory(), torch.get_num_threads()
        self.close = weakref.finalize(self, _disband, self._members, meeting, threads)
        for member in self._members:
            state = member, self._dead, self._has_death, self._groups
            threading.Thread(target=_watch, args=state, daemon=True).start()
        own_threads = max(1, threads // self.size)
        torch.set_num_threads(own_threads)

        with self.together():
            for member in self._members:
                member.channel.recv_bytes()  # it has imported what it needs, so it will turn up
            path = f"{meeting.name}/store"
            for member in self._members:
                place = path, member.rank, self.size, devices[member.rank], own_threads
                member.channel.send_bytes(pickle.dumps(("join", *place)))
            self.group = join_group(path, 0, self.size, devices[0])
            if devices[0].type == "cuda":
                self._groups.append(self.group)
            self.least(0, devices[0])  # NCCL takes its memory now, before the cache is sized

    @contextmanager
    def together(self, *command: Any) -> Iterator[None]:
        """The others call this method of `Follower` while rank 0 runs the block.

        After any failure the ranks are out of step, so it ends them.
        """
        if not self.close.alive:
            raise SetupError("the engine's other ranks have ended; load it again")
        try:
            if command:
                message = pickle.dumps(command)
                for member in self._members:
                    member.channel.send_bytes(message)
            yield
            if self._dead:  # an aborted collective returns anything
                raise EOFError
        except BaseException as error:
            may_follow = isinstance(error, RuntimeError | OSError | EOFError)
            dead = self._dead[0] if may_follow and self._has_death.wait(DYING_S) else None
            cause = dead and f"tensor-parallel rank {dead.rank} {dead.last_words()}"
            self.close()
            if cause:
                raise SetupError(cause) from None
            raise


@contextmanager
def together(ranks: Ranks, *command: Any) -> Iterator[None]:
    """`RankGroup.together`, for code that also runs alone or on the other ranks."""
    with ranks.together(*command) if isinstance(ranks, RankGroup) else nullcontext():
        yield


def _watch(
    member: RankProcess, dead: list[RankProcess], has_death: threading.Event, groups: list
) -> None:
    """Gloo notices a closed socket by itself. NCCL's kernels would wait for ever."""
    member.process.wait()
    dead.append(member)
    has_death.set()
    with suppress(IndexError):  # the first watcher to get here takes it
        groups.pop().abort()


def _disband(
    members: list[RankProcess], meeting: tempfile.TemporaryDirectory, threads: int
) -> None:
    for member in members:
        member.process.kill()
    for member in members:
        member.process.communicate()
        member.channel.close()
    meeting.cleanup()
    torch.set_num_threads(threads)
