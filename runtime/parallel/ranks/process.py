"""The process of a rank other than 0, as rank 0 sees it."""

import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing import Pipe

import psutil

FOLLOWER = [sys.executable, "-P", "-m", "sparsegen.runtime.engine.follower"]
EXIT_S = 30  # one that is stuck in the GPU's driver may never end


class RankProcess:
    """It ends by itself when its standard input closes."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.channel, theirs = Pipe()
        with theirs:
            self._popen = subprocess.Popen(
                [*FOLLOWER, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=sys.__stderr__,  # ours may be carrying results
                pass_fds=[theirs.fileno()],
                # Ctrl-C is for rank 0 to act on. It stays in our session, so that the system
                # hangs up on it if it is stopped when rank 0 dies.
                process_group=0,
            )
        self.process = psutil.Process(self._popen.pid)

    @property
    def is_stopped(self) -> bool:
        with suppress(psutil.NoSuchProcess):
            return self.process.status() == psutil.STATUS_STOPPED
        return False

    def wait(self) -> None:
        self._popen.wait()

    def exit_reason(self) -> str:
        """Once it has ended."""
        with suppress(EOFError, OSError):
            if self.channel.poll() and (message := self.channel.recv_bytes()):
                return f"failed: {message.decode()}"
        code = self._popen.returncode
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    def kill(self) -> None:
        self._popen.kill()

    def close(self) -> None:
        """After `kill`. Its GPU's memory is free once it has ended."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.communicate(timeout=EXIT_S)
        self.channel.close()
