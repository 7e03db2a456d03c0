"""The ranks' process group. They meet through a file, and listen on loopback alone."""

import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

# A rank may load its weights, or compile, for much longer than another. A death is seen at once.
PATIENCE = timedelta(hours=1)
LOCAL_NCCL = {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0"}


def join_group(meeting: str, rank: int, size: int, device: torch.device) -> Any:
    """Not the default group, which a program that uses the engine may want for itself."""
    backends: Any = dist  # which of them exist depends on torch's build
    store = backends.FileStore(meeting, size)
    if device.type == "cuda":
        os.environ.update(LOCAL_NCCL)
        torch.cuda.set_device(device)
        options = backends.ProcessGroupNCCL.Options()
        options._timeout = PATIENCE
        return backends.ProcessGroupNCCL(store, rank, size, options)
    options = backends.ProcessGroupGloo._Options()
    options._timeout = PATIENCE
    options._devices = [backends.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
    return backends.ProcessGroupGloo(store, rank, size, options)
