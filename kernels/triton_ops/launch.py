"""What the wrappers need to know of the card, and the one way in which they start a kernel."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

LOG2_E = tl.constexpr(math.log2(math.e))
SECTOR = tl.constexpr(32)  # bytes that L2 fetches together
MOST_COUNTERS = 8192  # more than the programs that any card holds at once


@dataclass(frozen=True)
class Card:
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one program may use

    @property
    def is_hopper(self) -> bool:
        return self.capability // 10 == 9


INTERPRETER = Card(capability=80, multiprocessors=3, shared_bytes=99 * 1024)


@cache
def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return INTERPRETER
    gpu = torch.cuda.get_device_properties(device)
    return Card(
        10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin
    )


def launch(kernel: Any, grid: tuple[int, ...], card: Card, *args: Any, **options: Any) -> None:
    """Start a kernel that calls `await_inputs` before it touches any activation.

    From sm_90 on, its programs are placed while the kernel before it still runs (programmatic
    dependent launch), which hides most of the gap between a step's hundreds of small kernels.
    """
    kernel[grid](*args, launch_pdl=card.capability >= 90, enable_fp_fusion=True, **options)


@triton.jit
def await_inputs() -> None:
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch_rows(
    rows: tl.tensor, first: tl.tensor, BYTES: tl.constexpr, LENGTH: tl.constexpr
) -> None:
    """Fetch so many bytes of rows [R, 1] into L2, from element `first` on. It waits for nothing.

    Before `await_inputs`, that uses memory while the kernel that makes the inputs leaves it idle.
    """
    if cuda_capability_geq(9, 0):
        STEP: tl.constexpr = SECTOR * 8 // rows.dtype.element_ty.primitive_bitwidth
        places = tl.minimum(first + tl.arange(0, BYTES // SECTOR)[None, :] * STEP, LENGTH - STEP)
        code: tl.constexpr = "prefetch.global.L2 [$1]; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(code, "=r,l", [rows + places], tl.int32, is_pure=False, pack=1)


def arrivals_on(device: torch.device) -> torch.Tensor:
    """[MOST_COUNTERS] int32 for `arrives_last`. Streams must not share them."""
    return _counters(device, torch.cuda.current_stream(device) if device.type == "cuda" else None)


@cache
def _counters(device: torch.device, stream: torch.cuda.Stream | None) -> torch.Tensor:
    return torch.zeros(MOST_COUNTERS, dtype=torch.int32, device=device)


@triton.jit
def arrives_last(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in the last of so many programs, which sees all their stores and zeroes the counter."""
    tl.debug_barrier()  # every thread's stores come before the count
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    tl.store(counter, 0, is_last)
    return is_last


# Triton's own versions are constexpr functions, which cost microseconds a call on the host.
def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """A product in which float32 stays float32; Triton's default rounds it to tf32."""
    if a.dtype == tl.float32:
        return tl.dot(a, b, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc)
