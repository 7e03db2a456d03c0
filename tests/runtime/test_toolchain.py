"""Machines whose GPU cannot be used. CUDA is a stand-in, and Triton's builder is the real one."""

import sysconfig

import pytest
import torch

from sparsegen.runtime import SetupError
from sparsegen.runtime.worker import toolchain
from sparsegen.runtime.worker.devices import choose_device, choose_kernels, device_failures
from support.command import gen, write_rows

# As c10/cuda/CUDAFunctions.cpp begins them.
TOO_OLD = "The NVIDIA driver on your system is too old (found version 12020). Please update"
NO_DRIVER = "Found no NVIDIA driver on your system. Please check"
MISMATCH = "Unexpected error from cudaGetDeviceCount(). Error 803: unsupported display driver"
NO_GPU = "No CUDA GPUs are available"


@pytest.fixture
def machine(monkeypatch, tmp_path):
    def set_up(error, counted=0, has_file=False, visible="0", is_built=True):
        def init():
            if error:
                raise RuntimeError(error)

        if has_file:
            (tmp_path / "nvidia0").touch()
        monkeypatch.setattr(toolchain, "DEVICE_FILES", tmp_path)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: counted)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        toolchain.start_cuda.cache_clear()

    yield set_up
    toolchain.start_cuda.cache_clear()


@pytest.fixture
def run(tiny, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", {"prompt": "a", "max_tokens": 1})
    return lambda *flags: gen("run", rows, "-m", tiny("llama"), "-o", "-", *flags)


@pytest.mark.parametrize("flags", [[], ["--device", "cuda"], ["--data-parallel-size", 2]])
def test_an_old_driver_is_named_with_the_fix(machine, run, flags):
    machine(TOO_OLD, counted=2)
    done = run(*flags)
    assert done.exit_code == 2
    assert "supports CUDA 12.2, which is too old for this torch, built for CUDA 13.0" in done.stderr
    assert "update the driver, install a torch built for CUDA 12.2, or pass" in done.stderr
    assert run("--device", "cpu").exit_code == 0


def test_a_driver_that_cannot_even_count_its_gpus_is_named(machine):
    machine(MISMATCH, has_file=True)
    with pytest.raises(SetupError, match=r"Error 803.*nvidia-smi, or pass --device cpu"):
        choose_device("auto")


def test_a_cpu_build_of_torch_beside_a_gpu_warns_once(machine, run):
    machine(None, has_file=True, is_built=False)
    first, second = run(), run()
    assert (first.exit_code, "built for the CPU alone" in first.stderr) == (0, True)
    assert "warning" not in second.stderr


@pytest.mark.parametrize(
    "state",
    [
        {"error": NO_DRIVER},
        {"error": TOO_OLD},  # a login node, with the driver's libraries alone
        {"error": None, "is_built": False},
        {"error": TOO_OLD, "has_file": True, "visible": ""},
        {"error": None, "has_file": True, "visible": "-1", "is_built": False},
        {"error": NO_GPU, "has_file": True, "visible": "99"},
    ],
)
def test_a_machine_with_no_gpu_to_use_stays_silent(machine, run, state):
    machine(**state)
    done = run()
    assert (done.exit_code, "on cpu" in done.stderr, "warning" in done.stderr) == (0, True, False)


def test_a_gpu_that_works_is_chosen(machine):
    machine(None, counted=1)
    assert choose_device("auto") == torch.device("cuda", 0)


@pytest.fixture
def triton_on_a_gpu(monkeypatch, tmp_path):
    """Starts Triton's NVIDIA driver for real, with nothing cached and no compiler on the path."""
    nvidia = pytest.importorskip("triton.backends.nvidia.driver")
    from triton.runtime import build, driver

    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.delenv("CC", raising=False)
    for name in ("PATH", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(nvidia.CudaDriver, "is_active", lambda: True)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    for name in ("_active", "_default"):
        monkeypatch.setattr(driver, name, None)
    if hasattr(build, "_find_compiler"):  # Triton 3.8 remembers its first answer
        monkeypatch.setattr(build, "_find_compiler", build._find_compiler.__wrapped__)
    return nvidia


@pytest.mark.parametrize(
    ("compiler", "has_headers", "fix"),
    [
        (None, True, "found none; install gcc or clang"),
        ("gcc-0", True, "CC is 'gcc-0', which is no program"),
        ("fails", False, r"C headers; install them \(python3\.\d+-dev"),
        ("fails", True, "fails could not build Triton's launcher; set CC"),
    ],
)
def test_what_triton_cannot_build_with_is_named_with_the_fix(
    triton_on_a_gpu, monkeypatch, tmp_path, compiler, has_headers, fix
):
    from triton.runtime.build import compile_module_from_src

    (tmp_path / "fails").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "fails").chmod(0o755)
    if compiler:
        monkeypatch.setenv("CC", compiler)
    if has_headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))

    gpu = torch.device("cuda", 0)
    with pytest.raises(SetupError, match=f"{fix}.*or pass --backend torch"):
        choose_kernels("auto", gpu)
    with pytest.raises(SetupError, match=fix), device_failures():  # a kernel met later in the job
        compile_module_from_src("", "__triton_launcher")
    assert choose_kernels("torch", gpu).backend == "torch"


def test_a_missing_libcuda_is_named_with_the_fix(triton_on_a_gpu, monkeypatch):
    monkeypatch.setattr(triton_on_a_gpu.subprocess, "check_output", lambda command: b"")
    for name in ("LD_LIBRARY_PATH", "TRITON_LIBCUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SetupError, match="set TRITON_LIBCUDA_PATH"), device_failures():
        triton_on_a_gpu.libcuda_dirs.__wrapped__()


def test_other_errors_are_not_blamed_on_the_toolchain():
    with pytest.raises(OSError, match="disk"), device_failures():
        raise OSError("disk")
