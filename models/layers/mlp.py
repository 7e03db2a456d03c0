"""What follows attention: one MLP, or a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.layout import Linear
from ..config import Experts
from ..loader import Loader


class Mlp:
    stacks: tuple[Linear, ...] = ()

    def __init__(self, load: Loader, ups: list[str], down: str, width: int) -> None:
        self._kernels, self._config = load.kernels, load.config
        hidden, biased, own = load.config.hidden, load.config.mlp_bias, load.channels(width)
        self._up = load.fused(*(load.linear(name, width, hidden, biased, own) for name in ups))
        self._down = load.fused(load.linear(down, hidden, width, biased, columns=own))
        self.products = [self._up, self._down]

    def forward(self, x: Tensor) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output."""
        kernels, config = self._kernels, self._config
        inner = kernels.activated_linear(x, self._up, config.activation, config.gated)
        return kernels.linear_in_parts(inner, self._down)


class Mixture:
    def __init__(self, load: Loader, at: str, sizes: Experts) -> None:
        self._kernels, self._config = load.kernels, load.config
        self._routing, hidden, count = sizes.routing, load.config.hidden, sizes.count
        self._router = load.plain(at + "gate", count, hidden, torch.float32)
        self._bias = None
        if sizes.routing.sigmoid:
            self._bias = load.source(at + "gate.e_score_correction_bias", (count,), torch.float32)

        def stack(modules: tuple[str, ...], outputs: int, inputs: int, **cut: Any) -> Linear:
            names = (f"{at}experts.{expert}.{name}" for expert in range(count) for name in modules)
            return load.fused(
                *(load.linear(name, outputs, inputs, **cut) for name in names), experts=count
            )

        gated, own = ("gate_proj", "up_proj"), load.channels(sizes.width)
        up = stack(gated, sizes.width, hidden, rows=own)
        self.stacks = up, stack(("down_proj",), hidden, sizes.width, columns=own)
        self.products = [Linear(self._router)]  # that every token goes through
        self._shared = None
        if sizes.shared_width:
            at += "shared_experts."
            ups = [at + name for name in gated]
            self._shared = Mlp(load, ups, at + "down_proj", sizes.shared_width)
            self.products += self._shared.products

    def forward(self, x: Tensor) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output."""
        routes = self._kernels.route(F.linear(x.float(), self._router), self._routing, self._bias)
        parts = self._kernels.mix_experts(x, *self.stacks, routes, self._config.activation)
        if self._shared:
            shared = self._shared.forward(x)
            parts[0] += shared[0] if len(shared) == 1 else shared.sum(0)
        return parts
