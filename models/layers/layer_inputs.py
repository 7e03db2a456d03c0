"""Per-layer embeddings (Gemma 4): every layer gets a narrow input of its own for each token.

The table is shared out among the ranks. The matrices are small, so each rank has them whole.
"""

import torch
from torch import Tensor

from ..spec import MlpSpec
from ..weights.loader import Loader
from .vocabulary import OwnIds


class LayerInputs:
    def __init__(self, load: Loader, spec: MlpSpec) -> None:
        config, root = load.config, load.names.root
        self._kernels, self._ids, self._width = load.kernels, OwnIds(load), spec.width
        width = len(config.layers) * spec.width
        self.table = load.hold(self._ids.table(load, root + "embed_tokens_per_layer", width))
        self._scale = torch.tensor(spec.width**0.5, dtype=load.dtype).item()
        self.projection = load.fused(
            load.projection(root + "per_layer_model_projection", width, config.hidden)
        )
        # To divide a norm's input by the root of `hidden` is to multiply its epsilon by `hidden`.
        eps = config.norm_eps * config.hidden
        self._norm = load.norm(root + "per_layer_projection_norm", spec.width, eps)

    def forward(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """[T, layers, width]"""
        projected = self.projection(embedded).view(-1, self._width)
        inputs = self._kernels.add_norm(projected, None, self._norm)
        inputs.add_(self._ids.look_up(self.table, tokens).view_as(inputs), alpha=self._scale)
        return inputs.mul_(0.5**0.5).view(len(tokens), -1, self._width)


class InputGate:
    """One layer's: the residual stream gates the layer's input, which is then added to it."""

    def __init__(self, load: Loader, at: str, spec: MlpSpec) -> None:
        hidden, self._spec = load.config.hidden, spec
        self._gate = load.fused(load.projection(at + "per_layer_input_gate", spec.width, hidden))
        self._up = load.fused(load.projection(at + "per_layer_projection", hidden, spec.width))
        self.norm = load.norm(at + "post_per_layer_input_norm", hidden)  # of its output
        self.sizes = [self._gate.size, self._up.size]

    def forward(self, residual: Tensor, inputs: Tensor) -> Tensor:
        """From its inputs [T, width], parts [S, T, hidden] whose sum is the output."""
        gates = self._gate.activated(residual, self._spec.activation, gated=False)
        return self._up.in_parts(gates.mul_(inputs))
