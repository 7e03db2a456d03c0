"""From a checkpoint's tensors to norms and products, in FP8 where it is stored or asked for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..kernels import fp8
from ..kernels.backend import Kernels
from ..kernels.layout import Linear, Norm
from .config import DecoderConfig
from .errors import CheckpointError
from .families import Names
from .tensors import SCALE_SUFFIX, Source


@dataclass(frozen=True)
class Loader:
    config: DecoderConfig
    names: Names
    source: Source
    kernels: Kernels
    dtype: torch.dtype
    quantizes: bool = False  # a checkpoint that is FP8 already is left as it was stored

    def norm(
        self, module: str, width: int, eps: float | None = None, centred: bool = False
    ) -> Norm:
        centred = centred or self.config.layer_norm
        bias = self.source(f"{module}.bias", (width,), self.dtype) if centred else None
        weight = self.source(f"{module}.weight", (width,), self.dtype)
        return Norm(weight, bias, self.config.norm_eps if eps is None else eps)

    def plain(
        self, module: str, outputs: int, inputs: int, dtype: torch.dtype | None = None
    ) -> Tensor:
        """A matrix that is never kept in FP8."""
        dtype = dtype or self.dtype
        return fp8.widened(self._stored(module, outputs, inputs, dtype), dtype).weight

    def linear(self, module: str, outputs: int, inputs: int, biased: bool = False) -> Linear:
        """A layer's product, to be `fused`."""
        if self.names.transposed:
            layer = Linear(self.plain(module, inputs, outputs).T)
        else:
            layer = self._stored(module, outputs, inputs, self.dtype)
        if self.quantizes and not self.config.fp8_block:
            layer = fp8.quantize_linear(layer)
        bias = self.source(f"{module}.bias", (outputs,), self.dtype) if biased else None
        return Linear(layer.weight, bias, layer.scales, layer.group)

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

    def _stored(self, module: str, outputs: int, inputs: int, dtype: torch.dtype) -> Linear:
        weight = self.source(f"{module}.weight", (outputs, inputs), dtype)
        if weight.dtype != torch.float8_e4m3fn:
            return Linear(weight)
        if not self.config.fp8_block:
            raise CheckpointError(
                f"tensor {module}.weight is FP8, but config.json has no quantization_config"
            )
        rows, group = self.config.fp8_block
        blocks = -(-outputs // rows), -(-inputs // group)
        # A scale for each output, so that matrices can be joined and reordered off block edges.
        scales = self.source(module + SCALE_SUFFIX, blocks, torch.float32)
        scales = scales.repeat_interleave(rows, 0)[:outputs]
        return Linear(weight.view(torch.uint8), None, scales, group)
