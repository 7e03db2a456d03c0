"""The ranks' process group. They meet through a file, and listen on loopback alone."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# `RankMonitor` finds deaths and hangs. This would also run out while rank 0 is suspended.
COLLECTIVE_TIMEOUT = timedelta(days=14)
LOCAL_NCCL = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0"}


def join_group(store_path: str, rank: int, size: int, device: torch.device) -> Any:
    """Not the default group, which a program that uses the engine may want for itself."""
    backends: Any = dist  # which of them exist depends on torch's build
    store = backends.FileStore(store_path, size)
    if device.type == "cuda":
        os.environ.update(LOCAL_NCCL)
        torch.cuda.set_device(device)
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = COLLECTIVE_TIMEOUT
        return backends.ProcessGroupNCCL(store, rank, size, options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = COLLECTIVE_TIMEOUT
    options._devices = [backends.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return backends.ProcessGroupGloo(store, rank, size, options)
