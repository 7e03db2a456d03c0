"""Ranks that run the real follower, but are forked from a server that has imported torch."""

import os
from multiprocessing.connection import Pipe, wait

import psutil

from sparsegen.runtime.engine import follower
from sparsegen.runtime.parallel.ranks.process import RankProcess

from .crashes import CONTEXT


class ForkedRank(RankProcess):
    def __init__(self, rank):
        self.rank = rank
        self.channel, theirs = Pipe()
        stdin, self._stdin = Pipe(duplex=False)
        self._child = CONTEXT.Process(target=_follow, args=(theirs, stdin), daemon=True)
        with theirs, stdin:
            self._child.start()
        self._popen, self.process = self._child._popen, psutil.Process(self._child.pid)

    def close(self):
        wait([self._child.sentinel])
        self._stdin.close()
        self.channel.close()


def _follow(channel, stdin):
    os.dup2(stdin.fileno(), 0)
    follower.main(channel)
