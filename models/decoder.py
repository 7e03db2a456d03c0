"""The decoder-only transformer that every family configures."""

import torch
from torch import Tensor

from ..kernels.backend import Kernels
from .batch import Batch
from .config import DecoderConfig
from .weights import LayerWeights, Weights


class Decoder:
    def __init__(self, config: DecoderConfig, weights: Weights, kernels: Kernels) -> None:
        self.config = config
        self.weights = weights
        self.kernels = kernels
        self.device: torch.device = weights.embedding.device
        self.dtype: torch.dtype = weights.embedding.dtype
        self._angles = config.rope.table(config.context, self.device) if config.rope else None

    @property
    def layer_bytes(self) -> int:
        """Of one layer's matrices."""
        layer = self.weights.layers[0]
        products = (layer.qkv, layer.out, layer.up, layer.down)
        return sum(product.weight.numel() for product in products) * self.dtype.itemsize

    @property
    def weight_bytes(self) -> int:
        """Of the matrices that a step reads."""
        head = self.weights.head.weight.numel() * self.dtype.itemsize
        return self.config.layers * self.layer_bytes + head

    @property
    def activation_bytes(self) -> int:
        """A bound on what one token holds at once during a pass."""
        config = self.config
        widths = 3 * config.mlp + 6 * config.hidden + 4 * config.heads * config.head_dim
        return widths * self.dtype.itemsize

    def forward(self, batch: Batch) -> Tensor | None:
        """Extend the cache; return final states [R, hidden], or None if no row needs logits."""
        config, weights, kernels = self.config, self.weights, self.kernels
        residual = weights.embedding.index_select(0, batch.tokens)
        if weights.positions is not None:
            residual += weights.positions.index_select(0, batch.positions)
        angles = None if self._angles is None else self._angles.index_select(0, batch.positions)

        update = None  # the last block's output, which the next norm adds to the residual
        for index, layer in enumerate(weights.layers):
            normed = kernels.add_norm(residual, update, layer.attention_norm)
            qkv = kernels.linear(normed, layer.qkv).view(len(normed), -1, config.head_dim)
            q = batch.reader.write(index, qkv, angles, layer.head_norms)
            # Past the last layer's keys and values, only the rows that need logits matter.
            is_last = index == config.layers - 1
            if is_last and len(batch.logit_rows) == 0:
                return None
            scale, window = config.scales[index], config.windows[index]
            attended = batch.reader.attend(index, q, scale, window, is_last)
            if is_last:
                attended = attended.index_select(0, batch.logit_rows)
                residual = residual.index_select(0, batch.logit_rows)
            update = self._after_attention(layer, residual, attended.flatten(1))
        return kernels.add_norm(residual, update, weights.final_norm)

    def logits(self, states: Tensor) -> Tensor:
        """[R, vocabulary]"""
        return self.kernels.linear(states, self.weights.head)

    def _after_attention(self, layer: LayerWeights, residual: Tensor, attended: Tensor) -> Tensor:
        """Add attention's output to the residual; return the MLP's, in parts [S, T, hidden]."""
        config, kernels = self.config, self.kernels
        projected = kernels.linear_in_parts(attended, layer.out)
        if config.parallel_residual:
            normed = kernels.add_norm(residual, None, layer.mlp_norm)
            residual += projected.sum(0)
        else:
            normed = kernels.add_norm(residual, projected, layer.mlp_norm)
        inner = kernels.activated_linear(normed, layer.up, config.activation, config.gated)
        return kernels.linear_in_parts(inner, layer.down)
