"""Each kernel alone, at the sizes of one layer of a real model."""

from collections.abc import Iterator
from itertools import chain

from ...config.settings import Placement
from ...worker.devices import choose_device, choose_kernels
from ..report import KernelTime
from ..timing import seconds_per_call
from . import grouped, latent, recurrent
from .problems import Rig


def time_kernels(placement: Placement) -> Iterator[KernelTime]:
    device = choose_device(placement.device)
    precision = placement.quantization, placement.kv_cache_dtype == "fp8"
    rig = Rig(choose_kernels(placement.backend, device), device, *precision)
    for size, cases in chain(grouped.cases(rig), latent.cases(rig), recurrent.cases(rig)):
        for name, calls, moved, flops in cases:
            seconds = seconds_per_call(calls, device)
            yield KernelTime(name, size, seconds * 1e6, moved / seconds, flops / seconds or None)
