"""Gives the layers their norms and products, cut to this rank's share."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.backend import Kernels
from ...kernels.layout import Norm
from ..config import DecoderConfig
from ..names import Names
from ..ranks import ALONE, Ranks
from .format import Product, Shard, Weight, WeightFormat
from .plain import PlainWeight
from .tensors import Tensors

log = logging.getLogger("sparsegen")

NAMED_TENSORS = 5  # in a warning


class Projection(NamedTuple):
    """One module of a checkpoint, waiting to be `fused`."""

    weight: Weight
    outputs: int
    bias: Tensor | None = None


@dataclass(frozen=True)
class Loader:
    config: DecoderConfig  # of the whole model
    names: Names
    tensors: Tensors
    format: WeightFormat
    kernels: Kernels
    dtype: torch.dtype
    ranks: Ranks = ALONE

    def norm(
        self, module: str, width: int, eps: float | None = None, centred: bool = False
    ) -> Norm:
        kind, eps = self.config.norm, self.config.norm_eps if eps is None else eps
        if kind == "rms_offset":  # in 16 bits, 1 + w would round most of w away
            return Norm(
                1 + self.tensors.read(f"{module}.weight", (width,), torch.float32), None, eps
            )
        centred = centred or kind == "layer"
        bias = self.tensors.read(f"{module}.bias", (width,), self.dtype) if centred else None
        return Norm(self.tensors.read(f"{module}.weight", (width,), self.dtype), bias, eps)

    def plain(
        self,
        module: str,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | None = None,
        rows: range | None = None,
    ) -> PlainWeight:
        """A matrix, or these rows of it, that is never kept quantised."""
        shard, dtype = _shard(module, outputs, inputs, rows, None), dtype or self.dtype
        return PlainWeight(self.format.read(self.tensors, shard, dtype).unpacked(dtype))

    def projection(
        self,
        module: str,
        outputs: int,
        inputs: int,
        biased: bool = False,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Projection:
        """A layer's matrix: all of it, or this rank's outputs or inputs."""
        shard, bias = _shard(module, outputs, inputs, rows, columns), None
        if self.names.transposed:
            stored = self.format.read(self.tensors, shard.transposed(), self.dtype)
            weight = PlainWeight(stored.unpacked(self.dtype).T)
        else:
            weight = self.format.read(self.tensors, shard, self.dtype)
        if biased:
            bias = self.tensors.read(f"{module}.bias", (outputs,), self.dtype, shard.part[:1])
            if columns is not None and self.ranks.rank:
                bias.zero_()  # the ranks' outputs are summed
        return Projection(self.format.converted(weight, shard, self.ranks), len(shard.rows), bias)

    def channels(self, width: int) -> range:
        """This rank's share of an MLP."""
        return self.ranks.share(width, self.format.alignment)

    def fused(self, *parts: Projection, order: Tensor | None = None, experts: int = 0) -> Product:
        """Projections of one input as one product.

        order:   the outputs, if they are to be rearranged
        experts: makes it a stack of this many
        """

        def join(tensors: Iterable[Tensor]) -> Tensor:
            whole = torch.cat([*tensors])
            whole = whole if order is None else whole[order]
            return whole.unflatten(0, (experts, -1)) if experts else whole

        weights, bias = [part.weight for part in parts], None
        if len({weight.layout for weight in weights}) > 1:  # only some of them were quantised
            weights = [PlainWeight(weight.unpacked(self.dtype)) for weight in weights]
        if biases := [part.bias for part in parts if part.bias is not None]:
            zeros = biases[0].new_zeros
            bias = join([zeros(part.outputs) if part.bias is None else part.bias for part in parts])
        joined = map(join, zip(*(weight.tensors for weight in weights), strict=True))
        return weights[0].with_tensors(*joined).product(self.kernels, bias)

    def warn_of_unused(self) -> None:
        """Once all is loaded. Such tensors may belong to mathematics that the family lacks."""
        if self.ranks.rank == 0 and (unused := self.tensors.unused(len(self.config.layers))):
            more = len(unused) - NAMED_TENSORS
            log.warning(
                "config.json gives no use to these tensors, so the model runs without them: %s%s",
                ", ".join(unused[:NAMED_TENSORS]),
                f" and {more:,} more" if more > 0 else "",
            )


def _shard(
    module: str, outputs: int, inputs: int, rows: range | None, columns: range | None
) -> Shard:
    rows = range(outputs) if rows is None else rows
    return Shard(module, outputs, inputs, rows, range(inputs) if columns is None else columns)
