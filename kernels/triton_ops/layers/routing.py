"""Which experts each token goes to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Routes, Routing
from ..launch import await_inputs, card_of, launch, power_of_two

NEVER = tl.constexpr(float("-inf"))


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> Routes:
    """From logits [T, E] float32. Ties go to the earlier expert, and NaN still chooses real ones.

    bias: [E] float32, added to the experts' shares for choosing them but not for weighing them
    """
    tokens, count = logits.shape
    experts = logits.new_empty(tokens, routing.chosen, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.chosen)
    launch(
        _route, (tokens,), card_of(logits.device),
        logits, bias, experts, weights,
        EXPERTS=count, TILE=power_of_two(count), GROUPS=power_of_two(routing.groups),
        CHOICES=power_of_two(routing.chosen), routing=routing, num_warps=1,
    )  # fmt: skip
    return Routes(experts, weights)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, EXPERTS: tl.constexpr, GROUPS: tl.constexpr, routing: tl.constexpr
) -> tl.tensor:
    experts, groups = tl.arange(0, merits.shape[0])[None, :], tl.arange(0, GROUPS)
    belongs = experts // (EXPERTS // routing.groups) == groups[:, None]
    own = tl.where(belongs, merits[None, :], NEVER)
    scores, best = tl.max(own, 1, return_indices=True)
    if routing.sigmoid:
        scores += tl.max(tl.where(experts == best[:, None], NEVER, own), 1)
    is_earlier = groups[None, :] < groups[:, None]
    ahead = tl.where(
        is_earlier, scores[None, :] >= scores[:, None], scores[None, :] > scores[:, None]
    )
    is_kept = tl.sum(ahead.to(tl.int32), 1) < routing.kept_groups
    return tl.sum((belongs & is_kept[:, None]).to(tl.int32), 0) > 0


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOICES: tl.constexpr,
    routing: tl.constexpr,
) -> None:
    token, experts, choices = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, CHOICES)
    real = experts < EXPERTS
    await_inputs()
    z = tl.load(logits + token * EXPERTS + experts, real, other=NEVER)
    if routing.sigmoid:
        shares = tl.sigmoid(z)
    else:
        shares = tl.exp(z - tl.max(z, 0))
        shares /= tl.sum(shares, 0)
    merits = tl.where(shares == shares, shares, 0.0)
    if bias is not None:
        merits += tl.load(bias + experts, real, other=0.0)
    merits = tl.where(real, merits, NEVER)
    if routing.kept_groups < routing.groups:
        merits = tl.where(_in_best_groups(merits, EXPERTS, GROUPS, routing), merits, NEVER)

    picks, picked_shares = tl.zeros([CHOICES], tl.int32), tl.zeros([CHOICES], tl.float32)
    for choice in range(routing.chosen):
        best = tl.argmax(merits, 0)
        share = tl.sum(tl.where(experts == best, shares, 0.0), 0)
        picks = tl.where(choices == choice, best, picks)
        picked_shares = tl.where(choices == choice, share, picked_shares)
        merits = tl.where(experts == best, NEVER, merits)
    if routing.normalized:
        picked_shares /= tl.sum(picked_shares, 0) + 1e-20
    places = token * routing.chosen + choices
    tl.store(chosen + places, picks, choices < routing.chosen)
    tl.store(weights + places, picked_shares * routing.factor, choices < routing.chosen)
