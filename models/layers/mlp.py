"""What follows the mixer: one MLP, or a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec import ExpertsSpec, MlpSpec
from ..weights.format import Product, Size
from ..weights.loader import Loader


class Mlp:
    expert_sizes: tuple[Size, ...] = ()

    def __init__(self, load: Loader, ups: list[str], down: str, spec: MlpSpec) -> None:
        hidden, width, own = load.config.hidden, spec.width, load.channels(spec.width)
        self._spec = spec
        self._up = load.fused(*(load.projection(up, width, hidden, spec.bias, own) for up in ups))
        self._down = load.fused(load.projection(down, hidden, width, spec.bias, columns=own))
        self.sizes = [self._up.size, self._down.size]

    def forward(self, x: Tensor) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output."""
        return self._down.in_parts(self._up.activated(x, self._spec.activation, self._spec.gated))


class Mixture:
    def __init__(self, load: Loader, at: str, spec: ExpertsSpec) -> None:
        self._kernels, self._spec = load.kernels, spec
        hidden, count = load.config.hidden, spec.count
        self._router = load.plain(at + "gate", count, hidden, torch.float32)
        self._bias = None
        if spec.routing.sigmoid:
            name = at + "gate.e_score_correction_bias"
            self._bias = load.tensors.read(name, (count,), torch.float32)

        def stack(modules: tuple[str, ...], outputs: int, inputs: int, **cut: Any) -> Product:
            names = (f"{at}experts.{expert}.{name}" for expert in range(count) for name in modules)
            return load.fused(
                *(load.projection(name, outputs, inputs, **cut) for name in names), experts=count
            )

        gated, own = ("gate_proj", "up_proj"), load.channels(spec.width)
        self._up = stack(gated, spec.width, hidden, rows=own)
        self._down = stack(("down_proj",), hidden, spec.width, columns=own)
        self.expert_sizes = self._up.size, self._down.size
        self.sizes = [self._router.size]  # of the matrices that every token goes through
        self._shared = None
        if spec.shared:
            at += "shared_experts."
            self._shared = Mlp(load, [at + name for name in gated], at + "down_proj", spec.shared)
            self.sizes += self._shared.sizes

    def forward(self, x: Tensor) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output."""
        logits = F.linear(x.float(), self._router.values)
        routes = self._kernels.route(logits, self._spec.routing, self._bias)
        parts = self._up.mixed(x, self._down, routes, self._spec.activation)
        if self._shared:
            shared = self._shared.forward(x)
            parts[0] += shared[0] if len(shared) == 1 else shared.sum(0)
        return parts
