"""Ray: a private one on this machine, or the user's cluster."""

import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch

from ...engine.precision import has_fp8_units
from ...errors import SetupError, log
from ...worker.devices import choose_device

# Without the first, Ray finds its address by a socket to 8.8.8.8, and listens on that address.
PRIVATE_ENV = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_worker_niceness": "0",  # at Ray's 15, any busy process starves a replica
}
OBJECT_STORE_BYTES = 1 << 30  # only rows pass through it; the default is 30% of the memory
CONNECT_S = 10
# The release whose start-up was read for what it contacts. The `ray` extra allows no other.
CHECKED_RAY = "2.61"


class Cluster:
    """A private Ray is started only when the first replica is."""

    def __init__(self, address: str | None, replicas: int) -> None:
        if not find_spec("ray"):
            raise SetupError("replicas need Ray; install it, or this package's `ray` extra")
        self.replicas, self._address = replicas, address
        self._undo, self._is_connected = ExitStack(), False

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @property
    def ray(self) -> Any:
        if not self._is_connected:
            on_sigterm = signal.getsignal(signal.SIGTERM)
            self._undo.enter_context(_joined(self._address) if self._address else self._private())
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray puts its own handler there
            self._is_connected = True
        import ray

        return ray

    @property
    def is_private(self) -> bool:
        return not self._address

    @property
    def threads(self) -> int | None:
        """For each replica, if they share this machine."""
        return None if self._address else max(1, torch.get_num_threads() // self.replicas)

    def device(self, asked: str) -> torch.device:
        """The kind that replicas run on. The driver of a cluster needs no GPU of its own."""
        if ":" in asked:
            raise SetupError("Ray gives replicas their GPUs; choose with CUDA_VISIBLE_DEVICES")
        if asked == "auto" and self._address:
            asked = "cuda" if self._gpus() else "cpu"
        elif asked == "auto":
            asked = choose_device(asked).type
        return torch.device(asked)

    def has_fp8_units(self, device: torch.device) -> bool:
        """Of a cluster's GPUs, the first that is free answers for all."""
        if self.is_private or device.type == "cpu":
            return has_fp8_units(device)
        self.check_room(gpus_each=1)
        return self.ray.get(self.ray.remote(num_gpus=1)(has_fp8_units).remote(device))

    def check_room(self, gpus_each: int) -> None:
        needed = self.replicas * gpus_each
        if self._address:
            free = self.ray.available_resources()
            if free.get("GPU", 0) < needed or free.get("CPU", 0) < self.replicas:
                wanted = f"{needed} GPUs and {self.replicas} CPUs"
                log.warning("waiting until the cluster has %s free", wanted)
        elif needed and needed > self._gpus():
            raise SetupError(
                f"{self.replicas} replicas need {needed} GPUs, but torch sees {self._gpus()}; "
                "lower --data-parallel-size, or join a cluster with --ray-address"
            )

    def _gpus(self) -> int:
        if self._address:
            return int(self.ray.cluster_resources().get("GPU", 0))
        return torch.cuda.device_count()

    @contextmanager
    def _private(self) -> Iterator[None]:
        if not (installed := version("ray")).startswith(f"{CHECKED_RAY}."):
            raise SetupError(
                f"only Ray {CHECKED_RAY} is known to start without contacting other hosts, and "
                f"this is {installed}; install 'ray=={CHECKED_RAY}.*', or start a cluster yourself "
                "and pass --ray-address"
            )
        with patch.dict(os.environ, PRIVATE_ENV):
            from ray._private import node, ray_constants

            # With the dashboard and usage statistics off, Ray still starts its API server, which
            # asks three clouds' metadata services where it runs. No option prevents that.
            with (
                patch.object(node.Node, "start_api_server"),
                patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),  # if imported before
                _connected(
                    "local",
                    num_cpus=self.replicas,
                    num_gpus=self._gpus(),
                    resources={"TPU": 0},  # a VFIO device would send it to Google's service too
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                ),
            ):
                yield


@contextmanager
def _joined(address: str) -> Iterator[None]:
    # Ray itself tries a dead address for many minutes.
    if found := re.fullmatch(r"\[?([^/]+?)\]?:(\d{1,5})", address):
        try:
            socket.create_connection((found[1], int(found[2])), CONNECT_S).close()
        except (OSError, OverflowError) as error:
            raise SetupError(f"no Ray cluster answers at {address}: {error}") from None
    with _connected(address):
        yield


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[None]:
    import ray

    # Ray prints its troubles to standard output, which may be carrying results.
    with redirect_stdout(sys.stderr), ExitStack() as undo:
        undo.callback(ray.shutdown)
        try:
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **options)
        except Exception as error:
            raise SetupError(f"cannot connect to Ray at {address}: {error}") from None
        yield
