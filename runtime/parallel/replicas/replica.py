"""An engine as a Ray actor. It generates on a thread, so taking rows in never stops its batch."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from logging.handlers import BufferingHandler

import torch

from ...engine.core import Engine
from ...engine.loading import checkpoint_failures, load_weights, read_outline
from ...errors import SetupError, log
from ...requests.rows import Request, Result
from ...worker.devices import device_failures
from .messages import ReplicaConfig, Report

IDLE_S = 0.002
LEAST_QUEUE = 4


class Replica:
    def start(self, config: ReplicaConfig) -> Report:
        began, options, warnings = time.perf_counter(), config.options, BufferingHandler(100)
        log.handlers = list[logging.Handler]([warnings])
        if config.threads:
            torch.set_num_threads(config.threads)
        outline = read_outline(config.model, options.placement)
        with checkpoint_failures(config.model):
            if not outline.checkpoint or outline.checkpoint.fingerprint() != config.fingerprint:
                raise SetupError(f"a replica's copy of {config.model} is not the driver's")
        model = load_weights(outline, options.placement)
        self._engine = Engine(model, options, time.perf_counter() - began)
        self._engine.warm_up(config.rows)

        self._inbox, self._outbox = deque[Request](), deque[Result]()
        self._received = self._started = 0
        self._exchange_s = config.exchange_s
        self._job, self._ended = self._engine.start_job(self._requests()), Future[None]()
        threading.Thread(target=self._generate, daemon=True).start()
        return self._report()._replace(warnings=tuple(r.getMessage() for r in warnings.buffer))

    def exchange(self, requests: list[Request]) -> Report:
        self._inbox.extend(requests)
        self._received += len(requests)
        time.sleep(self._exchange_s)
        if self._ended.done() and not self._outbox:
            self._ended.result()  # it has failed
        return self._report()

    def _report(self) -> Report:
        """It asks for a short queue: a long one would leave the others idle at the end."""
        scheduler = self._job.scheduler
        queued = self._received - self._job.rows_taken + scheduler.waiting
        started = self._received - queued
        wanted = LEAST_QUEUE + scheduler.running // 8 + 3 * max(started - self._started, 0)
        self._started = started
        results = [self._outbox.popleft() for _ in range(len(self._outbox))]
        return Report(results, max(wanted - queued, 0), self._engine.stats)

    def _requests(self) -> Iterator[Request | None]:
        while True:
            yield self._inbox.popleft() if self._inbox else None

    def _generate(self) -> None:
        try:
            if (device := self._engine.model.device).type == "cuda":
                torch.cuda.set_device(device)
            with device_failures():
                while True:
                    for result in self._job.run():
                        self._outbox.append(result)
                    time.sleep(IDLE_S)
        except Exception as error:
            self._engine.close()
            self._ended.set_exception(error)
