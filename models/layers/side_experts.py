"""Experts beside a layer's dense MLP (Gemma 4). Each of the two has norms of its own."""

import torch
from torch import Tensor

from ...kernels.layout import Linear, Norm
from ..spec import ExpertsSpec
from ..weights.loader import Loader
from .mlp import Experts


class SideExperts:
    def __init__(self, load: Loader, at: str, spec: ExpertsSpec) -> None:
        self._kernels, self._ranks, self._spec = load.kernels, load.ranks, spec
        hidden, count = load.config.hidden, spec.count
        gains = load.vector(at + "router.scale", hidden, torch.float32)
        gains = gains.then(lambda scale: scale * hidden**-0.5)
        self._router_norm = Norm(load.hold(gains), None, load.config.norm_eps)
        self._router = load.plain(at + "router.proj", count, hidden, torch.float32)
        self._scales = load.hold(load.vector(at + "router.per_expert_scale", count, torch.float32))
        self._experts = Experts(load, at, spec)
        self._norm = load.norm(at + "pre_feedforward_layernorm_2", hidden)
        self._output_norms = [
            load.norm(f"{at}post_feedforward_layernorm_{n}", hidden) for n in "12"
        ]
        self.sizes, self.expert_sizes = [self._router.size], self._experts.sizes

    def forward(self, residual: Tensor, dense: Tensor) -> Tensor:
        """Both outputs together, [1, T, hidden]. dense: the MLP's parts, summed over the ranks"""
        kernels = self._kernels
        x = kernels.add_norm(residual, None, self._router_norm)
        routes = kernels.route(x, Linear(self._router.values), self._spec.routing, None)
        scales = self._scales.index_select(0, routes.experts.flatten())
        routes.weights.mul_(scales.view_as(routes.weights))
        x = kernels.add_norm(residual, None, self._norm)
        mixed = self._experts.forward(x, routes)
        outputs, total = (dense, self._ranks.summed(mixed, x.dtype)), torch.zeros_like(x)
        for parts, norm in zip(outputs, self._output_norms, strict=True):
            kernels.add_norm(total, parts, norm, norm)  # only for the sum
        return total[None]
