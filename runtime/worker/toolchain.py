"""What a GPU needs from its machine: a driver that suits torch, and a C compiler for Triton."""

import os
import re
import shutil
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError

import torch

from ..errors import SetupError, log

DEVICE_FILES = Path("/dev")


@cache
def start_cuda() -> bool:
    """Whether there is a GPU to run on. One that CUDA cannot start on is an error.

    `torch.cuda.is_available` says False for both, and gives its reason at most once a process.
    """
    with warnings.catch_warnings(action="ignore"):
        if not (torch.cuda.device_count() or _has_device_file()):
            return False
        if not torch.backends.cuda.is_built():
            log.warning(
                "this machine has an NVIDIA GPU, but torch %s is built for the CPU alone; "
                "install a CUDA build from pytorch.org, or pass --device cpu",
                torch.__version__,
            )
            return False
        try:
            torch.cuda.init()
        except RuntimeError as error:
            if "No CUDA GPUs are available" in str(error):
                return False
            raise SetupError(f"{_explain_cuda(error)}, or pass --device cpu") from None
    return True


def _has_device_file() -> bool:
    """torch counts GPUs through NVML, which a CPU build lacks and a broken driver fails."""
    is_hidden = not re.match(r"\d|GPU-|MIG-", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    files = DEVICE_FILES.glob("nvidia[0-9]*")
    return not is_hidden and any(os.access(file, os.R_OK) for file in files)


def _explain_cuda(error: RuntimeError) -> str:
    if found := re.search(r"too old \(found version (\d+)\)", str(error)):
        major, rest = divmod(int(found[1]), 1000)
        supported = f"CUDA {major}.{rest // 10}"
        return (
            f"the NVIDIA driver supports {supported}, which is too old for this torch, built for "
            f"CUDA {torch.version.cuda}; update the driver, install a torch built for {supported}"
        )
    return (
        f"CUDA cannot start on this machine's GPU ({str(error).splitlines()[0]}); "
        "check the driver with nvidia-smi"
    )


def start_triton() -> None:
    """Triton builds a C module as it starts. If it cannot, say so before the weights are read."""
    from triton.runtime import driver

    with build_failures():
        driver.active.get_current_target()


@contextmanager
def build_failures() -> Iterator[None]:
    """Any new kernel may need a C launcher. Nothing is asked of a machine that has them cached."""
    try:
        yield
    except (RuntimeError, OSError, CalledProcessError, AssertionError) as error:
        functions = {
            (frame.f_globals.get("__name__"), frame.f_code.co_name)
            for frame, _ in traceback.walk_tb(error.__traceback__)
        }
        if ("triton.runtime.build", "_build") in functions:
            raise SetupError(f"{_explain_build(error)}, or pass --backend torch") from None
        if ("triton.backends.nvidia.driver", "libcuda_dirs") in functions:
            raise SetupError(
                "Triton cannot find the driver's libcuda.so.1; set TRITON_LIBCUDA_PATH to its "
                "folder, or pass --backend torch"
            ) from None
        raise


def _explain_build(error: Exception) -> str:
    if "CC" in os.environ and not shutil.which(compiler := os.environ["CC"]):
        return f"Triton needs a C compiler, but CC is {compiler!r}, which is no program; correct it"
    if not isinstance(error, CalledProcessError):
        return "Triton needs a C compiler, and found none; install gcc or clang, set CC to one"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python's C headers; install them ({package} on Debian and Ubuntu)"
    return f"{error.cmd[0]} could not build Triton's launcher; set CC to a C compiler that works"
