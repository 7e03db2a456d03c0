"""Mixture of experts: the router's choice, and the chosen experts' products."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layout import Activation, Linear, Packing, Routes, Routing
from .layers import activated_linear, linear


def route(x: Tensor, router: Linear, routing: Routing, bias: Tensor | None) -> Routes:
    logits = F.linear(x.float(), router.weight, router.bias)
    shares = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    merits = (shares if bias is None else shares + bias).nan_to_num()
    if routing.kept_groups < routing.groups:
        grouped = merits.unflatten(1, (routing.groups, -1))
        best = grouped.topk(2 if routing.sigmoid else 1).values.sum(2)
        ranks = best.argsort(descending=True, stable=True).argsort()
        merits = grouped.masked_fill(ranks[..., None] >= routing.kept_groups, -torch.inf).flatten(1)
    experts = merits.argsort(descending=True, stable=True)[:, : routing.chosen]
    weights = shares.gather(1, experts)
    if routing.normalized:
        weights /= weights.sum(1, keepdim=True) + 1e-20
    return Routes(experts.int(), weights * routing.factor)


def mix_experts(
    x: Tensor, up: Linear, down: Linear, routes: Routes, activation: Activation
) -> Tensor:
    parts = x.new_empty(routes.experts.shape[1], *x.shape)
    for expert in routes.experts.unique().tolist():
        tokens, choices = (routes.experts == expert).nonzero(as_tuple=True)
        inner = activated_linear(x[tokens], _of_expert(up, expert), activation, gated=True)
        output = linear(inner, _of_expert(down, expert)) * routes.weights[tokens, choices, None]
        parts[choices, tokens] = output.to(x.dtype)
    return parts


def _of_expert(stack: Linear, expert: int) -> Linear:
    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor[expert]

    if packing := stack.packing:
        packing = Packing(packing.kind, *map(own, (packing.zeros, packing.factors, packing.order)))
    weight, bias, scales = stack.weight[expert], own(stack.bias), own(stack.scales)
    return Linear(weight, bias, scales, stack.group, packing, stack.fp8_inputs)
