"""From a checkpoint's tensors to norms and products, in FP8 where it is stored or asked for."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import fp8
from ..kernels.backend import Kernels
from ..kernels.layout import Linear, Norm
from .config import DecoderConfig
from .errors import CheckpointError
from .families import Names
from .ranks import ALONE, Ranks
from .tensors import SCALE_SUFFIX, Source


@dataclass(frozen=True)
class Loader:
    config: DecoderConfig  # of the whole model
    names: Names
    source: Source
    kernels: Kernels
    dtype: torch.dtype
    quantizes: bool = False  # a checkpoint that is FP8 already is left as it was stored
    ranks: Ranks = ALONE

    def norm(
        self, module: str, width: int, eps: float | None = None, centred: bool = False
    ) -> Norm:
        centred = centred or self.config.layer_norm
        bias = self.source(f"{module}.bias", (width,), self.dtype) if centred else None
        weight = self.source(f"{module}.weight", (width,), self.dtype)
        return Norm(weight, bias, self.config.norm_eps if eps is None else eps)

    def plain(
        self,
        module: str,
        outputs: int,
        inputs: int,
        dtype: torch.dtype | None = None,
        rows: range | None = None,
    ) -> Tensor:
        """A matrix, or these rows of it, that is never kept in FP8."""
        dtype = dtype or self.dtype
        return fp8.widened(self._stored(module, outputs, inputs, dtype, rows), dtype).weight

    def linear(
        self,
        module: str,
        outputs: int,
        inputs: int,
        biased: bool = False,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Linear:
        """A layer's product, to be `fused`: all of it, or this rank's outputs or inputs."""
        if self.names.transposed:
            stored = self._stored(module, inputs, outputs, self.dtype, columns, rows)
            layer = Linear(fp8.widened(stored, self.dtype).weight.T)
        else:
            layer = self._stored(module, outputs, inputs, self.dtype, rows, columns)
        if self.quantizes and not self.config.fp8_block:
            # The scales are those of the whole rows, so the ranks hold the model that one would.
            peaks = layer.weight.abs().amax(-1, keepdim=True).float()
            layer = fp8.quantize_linear(layer, peaks if columns is None else self.ranks.most(peaks))
        bias = None
        if biased:
            bias = self.source(f"{module}.bias", (outputs,), self.dtype, (_cut(rows),))
            if columns is not None and self.ranks.rank:
                bias.zero_()  # the ranks' outputs are summed
        return Linear(layer.weight, bias, layer.scales, layer.group)

    def channels(self, width: int) -> range:
        """This rank's share of an MLP. It ends where FP8 blocks and the kernels' tiles do."""
        return self.ranks.share(width, self.config.fp8_block[1] if self.config.fp8_block else 64)

    def fused(self, *layers: Linear, order: Tensor | None = None, experts: int = 0) -> Linear:
        """Layers with one input as one product, ready for the kernels.

        order:   the outputs, if they are to be rearranged
        experts: makes it a stack of this many
        """
        if len({layer.group for layer in layers}) > 1:  # only some of them were quantised
            layers = tuple(fp8.widened(layer, self.dtype) for layer in layers)

        def joined(parts: list[Tensor]) -> Tensor:
            whole = torch.cat(parts) if order is None else torch.cat(parts)[order]
            return whole.unflatten(0, (experts, -1)) if experts else whole

        bias, scales = None, [layer.scales for layer in layers if layer.scales is not None]
        if any(layer.bias is not None for layer in layers):
            bias = joined([self._bias_or_zeros(layer) for layer in layers])
        weight = joined([layer.weight for layer in layers])
        whole = Linear(weight, bias, joined(scales) if scales else None, layers[0].group)
        return self.kernels.prepare_linear(whole)

    def _bias_or_zeros(self, layer: Linear) -> Tensor:
        if layer.bias is None:
            return layer.weight.new_zeros(len(layer.weight), dtype=self.dtype)
        return layer.bias

    def _stored(
        self,
        module: str,
        outputs: int,
        inputs: int,
        dtype: torch.dtype,
        rows: range | None = None,
        columns: range | None = None,
    ) -> Linear:
        part = _cut(rows), _cut(columns)
        weight = self.source(f"{module}.weight", (outputs, inputs), dtype, part)
        if weight.dtype != torch.float8_e4m3fn:
            return Linear(weight)
        if not self.config.fp8_block:
            raise CheckpointError(
                f"tensor {module}.weight is FP8, but config.json has no quantization_config"
            )
        height, width = self.config.fp8_block
        blocks = -(-outputs // height), -(-inputs // width)
        # A scale for each output, so that matrices can be joined and reordered off block edges.
        scales = self.source(module + SCALE_SUFFIX, blocks, torch.float32)
        scales = scales.repeat_interleave(height, 0)[:outputs][part[0]]
        # Inputs that begin within a block get narrower groups, whose edges include the blocks'.
        columns = columns or range(inputs)
        group = math.gcd(width, columns.start)
        scales = scales[:, [first // width for first in columns[::group]]]
        return Linear(weight.view(torch.uint8), None, scales, group)


def _cut(own: range | None) -> slice:
    return slice(None) if own is None else slice(own.start, own.stop)
