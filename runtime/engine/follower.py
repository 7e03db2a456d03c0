"""The program of every rank but the first: it does as `RankGroup` tells it."""

import os
import pickle
import sys
import threading
from collections import deque
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from ...models.model import Outline
from ...models.ranks import Ranks
from ...models.weights.update import Manifest
from ..config.options import Options
from ..config.settings import Placement
from ..errors import SetupError, log
from ..parallel.ranks.process_group import join_group
from ..scheduler.plan import Plan
from ..worker.devices import device_failures
from ..worker.runner import PendingStep, Runner
from ..worker.shape import Ints
from .assembly import Blueprint
from .loading import load_share
from .residence import Residence
from .updating import write_update


class Follower:
    def join(
        self, store_path: str, rank: int, size: int, device: torch.device, threads: int
    ) -> None:
        torch.set_num_threads(threads)
        self._device, self._ranks = (
            device,
            Ranks(rank, size, join_group(store_path, rank, size, device)),
        )
        self._ranks.least(0, device)

    def load(self, outline: Outline, placement: Placement) -> None:
        self._model = load_share(outline, placement, self._ranks, self._device)

    def start(self, options: Options, max_len: int) -> None:
        vars(self).pop("_residence", None)  # its cache makes way for the new one
        self._residence = Residence(self._model, Blueprint(self._model, options, max_len))
        self._pending = deque[PendingStep]()

    @property
    def _runner(self) -> Runner:
        return self._residence.parts.runner

    def sleep(self) -> None:
        self._pending.clear()
        self._residence.sleep()

    def wake(self) -> None:
        self._residence.wake()

    def update(self, manifest: Manifest) -> None:
        write_update(self._residence, manifest)

    def launch(self, plan: Plan) -> None:
        if len(self._pending) == 2 and (wait := self._pending.popleft().wait):
            wait()
        self._pending.append(self._runner.launch(plan))

    def guide(self, request_slots: list[int], masks: Ints) -> None:
        self._runner.guide(self._pending[-1], request_slots, masks)

    def logits(self, *states: Tensor) -> None:
        self._runner.logits(*states)

    def fill_cache(self) -> None:
        self._runner.fill_cache()


def _end_with_rank_0() -> None:
    os.read(0, 1)
    os._exit(1)  # the main thread may be inside a collective


def main(channel: Connection) -> None:
    threading.Thread(target=_end_with_rank_0, daemon=True).start()
    log.disabled = True  # rank 0 gives the same warnings
    follower = Follower()
    try:
        channel.send_bytes(b"")
        while True:
            # Only rank 0, which started this process, can write to the channel.
            command: tuple[Any, ...] = pickle.loads(channel.recv_bytes())
            with device_failures():
                getattr(follower, command[0])(*command[1:])
    except Exception as error:
        channel.send_bytes((str(error) if isinstance(error, SetupError) else repr(error)).encode())
    finally:
        os._exit(1)  # a process group's destructor would wait for the others


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
