"""What follows the mixer: one MLP, or a mixture of experts."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.layout import Linear, Routes
from ..spec import ExpertsSpec, MlpSpec
from ..weights.format import Product, Size
from ..weights.loader import Loader
from ..weights.stacks import GptOssExperts


class Mlp:
    expert_sizes: tuple[Size, ...] = ()

    def __init__(self, load: Loader, ups: list[str], down: str, spec: MlpSpec) -> None:
        hidden, width, own = load.config.hidden, spec.width, load.channels(spec.width)
        self._spec = spec
        parts = [(up, width, own) for up in ups]
        if spec.gated and len(ups) == 1:
            halves = own, range(width + own.start, width + own.stop)
            parts = [(ups[0], 2 * width, rows) for rows in halves]
        self._up = load.fused(
            *(load.projection(up, outputs, hidden, spec.bias, rows) for up, outputs, rows in parts)
        )
        self._down = load.fused(load.projection(down, hidden, width, spec.bias, columns=own))
        self.sizes = [self._up.size, self._down.size]

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output, or none if that was added to `onto`."""
        return self._up.through(x, self._down, self._spec.activation, self._spec.gated, onto)


class Experts:
    """The MLPs among which a router chooses."""

    def __init__(self, load: Loader, at: str, spec: ExpertsSpec, biased: bool = False) -> None:
        hidden, count, names = load.config.hidden, spec.count, load.names.experts

        def stack(modules: tuple[str, ...], outputs: int, inputs: int, **cut: Any) -> Product:
            paths = (f"{at}experts.{expert}.{name}" for expert in range(count) for name in modules)
            parts = (load.projection(path, outputs, inputs, biased, **cut) for path in paths)
            return load.fused(*parts, experts=count)

        own, self._spec = load.channels(spec.width), spec
        self._up = stack(names.up, spec.width, hidden, rows=own)
        self._down = stack((names.down,), hidden, spec.width, columns=own)
        self.sizes = self._up.size, self._down.size

    def forward(self, x: Tensor, routes: Routes) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output."""
        return self._up.mixed(x, self._down, routes, self._spec.activation)


class Mixture:
    def __init__(self, load: Loader, at: str, spec: ExpertsSpec) -> None:
        self._kernels, self._spec = load.kernels, spec
        hidden, count, names = load.config.hidden, spec.count, load.names.experts
        at = f"{at}{names.block}."
        router = load.plain(at + names.router, count, hidden, torch.float32)
        biased = isinstance(names, GptOssExperts)
        logit_bias = self._bias = None
        if biased:
            name = f"{at}{names.router}.bias"
            logit_bias = load.hold(load.vector(name, count, torch.float32))
        self._router = Linear(router.values, logit_bias)
        if spec.routing.sigmoid:
            self._bias = load.hold(load.vector(at + names.router_bias, count, torch.float32))
        self._experts = Experts(load, at, spec, biased)
        self.expert_sizes = self._experts.sizes
        self.sizes = [router.size]  # of the matrices that every token goes through
        self._shared = self._shared_gate = None
        if spec.shared_gate:
            self._shared_gate = load.plain(at + names.shared_gate, 1, hidden, torch.float32).values
        if spec.shared:
            at = f"{at}{names.shared}."
            self._shared = Mlp(load, [at + name for name in names.up], at + names.down, spec.shared)
            self.sizes += self._shared.sizes

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """Parts [S, T, hidden] whose sum is the output. It leaves `onto` alone."""
        routes = self._kernels.route(x, self._router, self._spec.routing, self._bias)
        parts = self._experts.forward(x, routes)
        if self._shared:
            shared = self._shared.forward(x)
            shared = shared[0] if len(shared) == 1 else shared.sum(0)
            if self._shared_gate is not None:
                shared *= F.linear(x.float(), self._shared_gate).sigmoid_()
            parts[0] += shared
        return parts
