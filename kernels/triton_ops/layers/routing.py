"""Which experts each token goes to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Linear, Routes, Routing
from ..launch import await_inputs, card_of, ceil_div, launch, power_of_two

NEVER = tl.constexpr(float("-inf"))
TOKENS, EXPERTS, STEP = 64, 32, 64  # of a tile of the router's product
SPLIT_TOKENS, MOST_PARTS = 1024, 16  # up to so many tokens, that product is split to fill the card


def route(x: Tensor, router: Linear, routing: Routing, bias: Tensor | None) -> Routes:
    """For x [T, hidden]. Ties go to the earlier expert, and NaN still chooses real ones.

    router: float32, like its logits, whose rounding would change the choice
    bias:   [E] float32, added to the experts' shares for choosing them but not for weighing them
    """
    (tokens, hidden), count, card = x.shape, len(router.weight), card_of(x.device)
    parts = min(MOST_PARTS, ceil_div(hidden, STEP)) if tokens <= SPLIT_TOKENS else 1
    logits = router.weight.new_empty(parts, tokens, count)
    launch(
        _router_product, (ceil_div(count, EXPERTS), ceil_div(tokens, TOKENS), parts), card,
        x, router.weight, logits, tokens,
        COUNT=count, HIDDEN=hidden, PARTS=parts, TOKENS=TOKENS, EXPERTS=EXPERTS, STEP=STEP,
    )  # fmt: skip
    experts = logits.new_empty(tokens, routing.chosen, dtype=torch.int32)
    weights = logits.new_empty(tokens, routing.chosen)
    launch(
        _route, (tokens,), card,
        logits, router.bias, bias, experts, weights,
        PARTS=parts, EXPERTS=count, TILE=power_of_two(count), GROUPS=power_of_two(routing.groups),
        CHOICES=power_of_two(routing.chosen), routing=routing, num_warps=1,
    )  # fmt: skip
    return Routes(experts, weights)


@triton.jit(do_not_specialize=["token_count"])
def _router_product(
    x: tl.tensor,
    weight: tl.tensor,
    logits: tl.tensor,
    token_count: tl.tensor,
    COUNT: tl.constexpr,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    # Three tf32 products come close to one in float32, which the matrix units cannot do.
    PRECISION: tl.constexpr = "ieee" if x.dtype.element_ty == tl.float32 else "tf32x3"
    experts = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    tokens, part = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None], tl.program_id(2)
    inputs = x + tl.minimum(tokens, token_count - 1).to(tl.int64) * HIDDEN
    weights = weight + tl.minimum(experts, COUNT - 1) * HIDDEN
    acc = tl.zeros([TOKENS, EXPERTS], tl.float32)
    await_inputs()
    for first in range(part * STEP, HIDDEN, PARTS * STEP):
        inner = tl.multiple_of(first, STEP) + tl.arange(0, STEP)
        rows = tl.load(inputs + inner[None, :], inner[None, :] < HIDDEN, other=0.0)
        columns = tl.load(weights + inner[:, None], inner[:, None] < HIDDEN, other=0.0)
        acc = tl.dot(rows.to(tl.float32), columns, acc, input_precision=PRECISION)
    places = (part * token_count + tokens) * COUNT + experts
    tl.store(logits + places, acc, (tokens < token_count) & (experts < COUNT))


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
    logit_bias: tl.tensor,
    bias: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    PARTS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    GROUPS: tl.constexpr,
    CHOICES: tl.constexpr,
    routing: tl.constexpr,
) -> None:
    token, experts, choices = tl.program_id(0), tl.arange(0, TILE), tl.arange(0, CHOICES)
    real = experts < EXPERTS
    z = tl.where(real, 0.0 if logit_bias is None else tl.load(logit_bias + experts, real), NEVER)
    await_inputs()
    for part in tl.static_range(PARTS):
        z += tl.load(logits + (part * tl.num_programs(0) + token) * EXPERTS + experts, real, 0.0)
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
