"""Random inputs for timing a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....kernels import fp8
from ....kernels.backend import Kernels
from ....kernels.layout import Linear, PagedKV, Queries
from ...config.settings import W8A8

PAGE = 64

Call = Callable[[], Any]
# A kernel's name, its calls, and the bytes and matrix operations of one call.
Case = tuple[str, Sequence[Call], int, int]


class Heads(NamedTuple):
    queries: int
    kv: int
    dim: int
    shared_value: int = 0  # if the values are the keys' leading channels, how many


@dataclass(frozen=True)
class Problem:
    """Rows of one length in shuffled pages."""

    q: Tensor
    kv: PagedKV
    queries: Queries
    out: Tensor

    @property
    def cache_bytes(self) -> int:
        kv = self.kv
        one_tensor = kv.k.nbytes + (0 if kv.k_scales is None else kv.k_scales.nbytes)
        return one_tensor if kv.shares_rows else 2 * one_tensor

    @property
    def scale(self) -> float:
        return self.q.shape[2] ** -0.5

    def call(self, attention: Callable[..., None], *more: object) -> Call:
        return partial(attention, self.q, self.kv, self.queries, self.out, self.scale, *more)

    def stretches(self, tokens: int) -> tuple[Tensor, Tensor]:
        """The request slot and the number of every run of this many tokens."""
        request_slots, count = self.queries.request_slots, self.kv.table.shape[1] * PAGE // tokens
        return request_slots.repeat_interleave(count), torch.arange(count).to(request_slots).repeat(
            len(request_slots)
        )


@dataclass(frozen=True)
class Rig:
    """Where kernels are timed, and on what kind of data."""

    kernels: Kernels
    device: torch.device
    quantization: str | None = None
    fp8_cache: bool = False

    @property
    def copies(self) -> int:
        """Of the data, so that no call finds its own in the GPU's cache."""
        return 4 if self.device.type == "cuda" else 1

    def normal(self, *shape: int) -> Tensor:
        dtype = torch.bfloat16 if self.device.type == "cuda" else torch.float32
        return torch.randn(shape, device=self.device, dtype=dtype)

    def layer(self, *shape: int) -> tuple[Linear, int]:
        """A prepared layer or stack, and its weights' bytes."""
        layer = Linear(self.normal(*shape))
        if self.quantization:
            peaks = layer.weight.abs().amax(-1, keepdim=True)
            codes, scales = fp8.quantize_outputs(layer.weight, peaks)
            layer = Linear(codes, None, scales, shape[-1], fp8_inputs=self.quantization == W8A8)
        return self.kernels.prepare_linear(layer), layer.weight.nbytes

    def problem(self, heads: Heads, rows: int, length: int, count: int = 1) -> Problem:
        """Each row has `count` queries."""
        pages = rows * length // PAGE

        def tensor() -> tuple[Tensor, Tensor | None]:
            entries = self.normal(pages, heads.kv, PAGE, heads.dim)
            return fp8.quantize_rows(entries) if self.fp8_cache else (entries, None)

        k, k_scales = tensor()
        v, v_scales = (k[..., : heads.shared_value], k_scales) if heads.shared_value else tensor()
        table = torch.randperm(pages, device=self.device, dtype=torch.int32).view(rows, -1)
        request_slots = torch.arange(rows, device=self.device, dtype=torch.int32)
        counts, lengths = (
            torch.full_like(request_slots, count),
            torch.full_like(request_slots, length),
        )
        q, out = (self.normal(rows * count, heads.queries, x.shape[3]) for x in (k, v))
        queries = Queries(request_slots * count, counts, request_slots, lengths, count)
        return Problem(q, PagedKV(k, v, table, k_scales, v_scales), queries, out)
