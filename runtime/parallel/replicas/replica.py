"""An engine as a Ray actor.

It loads and generates on a thread. So taking rows in never stops its batch, and it answers the
driver all the while, which is how the driver knows that it lives.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing
from logging.handlers import QueueHandler
from queue import SimpleQueue
from typing import TYPE_CHECKING

import psutil

from ...engine.stats import Stats
from ...errors import SetupError, log
from ...requests.rows import Request, Result
from ..watchdog import StallDetector
from .messages import ReplicaConfig, Reply

if TYPE_CHECKING:
    from ...requests.intake import NoRow

IDLE_S = 0.002
LEAST_QUEUE = 4


class Replica:
    def start(self, config: ReplicaConfig) -> Reply:
        self._config = config
        self._inbox, self._outbox = deque[Request](), deque[Result]()
        self._received = self._started = 0
        self._warnings = SimpleQueue[logging.LogRecord]()
        log.handlers = [QueueHandler(self._warnings)]
        self._is_fetching, self._loaded, self._ended = False, threading.Event(), Future[None]()
        self._stall = StallDetector(config.timeouts, psutil.Process().children)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return Reply([], 0, None)

    def exchange(self, requests: list[Request]) -> Reply:
        self._inbox.extend(requests)
        self._received += len(requests)
        if self._loaded.is_set():
            time.sleep(self._config.exchange_s)
        else:
            self._loaded.wait(self._config.timeouts.poll)
        reply = self._reply()
        if not reply.results:  # finished rows are delivered before any failure
            self._raise_if_failed(reply.stats)
        return reply

    def _raise_if_failed(self, stats: Stats | None) -> None:
        thread = self._thread.ident or 0
        if self._ended.done():
            self._ended.result()
        elif self._is_fetching:  # a download is one long call, with timeouts of its own
            self._stall.reset()
        elif stats is None:
            self._stall.check(thread, progress=None)
        elif stats.rows == self._received:  # idle
            self._stall.reset()
        else:
            taken = self._job.rows_taken  # the others are being tokenised, on another thread
            self._stall.check(thread, (stats.steps, taken), is_polling=stats.rows == taken)

    def _reply(self) -> Reply:
        warnings = tuple(self._warnings.get().getMessage() for _ in range(self._warnings.qsize()))
        if not self._loaded.is_set():
            return Reply([], 0, None, warnings)
        results = [self._outbox.popleft() for _ in range(len(self._outbox))]
        return Reply(results, self._room(), self._engine.stats, warnings)

    def _room(self) -> int:
        """It asks for a short queue: a long one would leave the others idle at the end."""
        scheduler = self._job.scheduler
        queued = self._received - self._job.rows_taken + scheduler.waiting
        started = self._received - queued
        wanted = LEAST_QUEUE + scheduler.running // 8 + 3 * max(started - self._started, 0)
        self._started = started
        return max(wanted - queued, 0)

    def _run(self) -> None:
        try:
            self._load()
            self._generate()
        except BaseException as error:
            self._ended.set_exception(error)

    def _load(self) -> None:
        # Imported here, so that the actor answers as soon as Ray has placed it. Until then, the
        # driver cannot tell a hang from a wait for the cluster's resources.
        import torch

        from ...engine.core import Engine
        from ...engine.loading import checkpoint_failures, load_weights, read_outline
        from ...worker.devices import choose_device

        began, config, options = time.perf_counter(), self._config, self._config.options
        if config.threads:
            torch.set_num_threads(config.threads)
        device = choose_device(options.placement.device)
        self._is_fetching = options.placement.revision is not None  # a folder has none
        outline = read_outline(config.model, options.placement, device=device, warns=False)
        with checkpoint_failures(config.model):
            if not outline.checkpoint or outline.checkpoint.fingerprint() != config.fingerprint:
                raise SetupError(f"a replica's copy of {config.model} is not the driver's")
        if outline.adapters.fingerprints != config.adapter_fingerprints:
            raise SetupError("a replica's copies of the adapters are not the driver's")
        self._is_fetching = False
        model = load_weights(outline, options.placement)
        self._engine = Engine(model, options, time.perf_counter() - began)
        self._engine.warm_up(config.rows)
        self._job = self._engine.start_loop(self._requests())
        self._loaded.set()

    def _requests(self) -> "Iterator[Request | NoRow]":
        from ...requests.intake import NO_ROW_YET

        while True:
            yield self._inbox.popleft() if self._inbox else NO_ROW_YET

    def _generate(self) -> None:
        from ...worker.devices import device_failures

        with closing(self._engine), device_failures():
            while True:
                for result in self._job.run():
                    self._outbox.append(result)
                time.sleep(IDLE_S)
