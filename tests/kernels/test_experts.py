import pytest
import torch
import torch.nn.functional as F

from sparsegen.kernels.layout import Linear, Routes, Routing
from support.attention import assert_close
from support.fp8 import fp8_layer
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends
ROUTINGS = [
    (64, Routing(6)),
    (5, Routing(5, normalized=True)),
    (12, Routing(3, groups=3, kept_groups=2, factor=16.0)),
    (256, Routing(8, sigmoid=True, groups=8, kept_groups=4, normalized=True, factor=2.5)),
    (20, Routing(1, sigmoid=True)),
]


def routed(logits, routing, bias):
    """{expert: weight} of one token."""
    shares = (logits.sigmoid() if routing.sigmoid else logits.softmax(0)).tolist()
    merits = [share + shift for share, shift in zip(shares, bias.tolist(), strict=True)]
    size = len(merits) // routing.groups
    groups = [range(first, first + size) for first in range(0, len(merits), size)]
    groups.sort(key=lambda own: -sum(sorted(merits[e] for e in own)[-1 - routing.sigmoid :]))
    open_experts = sorted(expert for own in groups[: routing.kept_groups] for expert in own)
    chosen = sorted(open_experts, key=lambda expert: -merits[expert])[: routing.chosen]
    total = sum(shares[expert] for expert in chosen) if routing.normalized else 1
    return {expert: shares[expert] / total * routing.factor for expert in chosen}


@pytest.mark.parametrize(("experts", "routing"), ROUTINGS)
def test_route(target, experts, routing):
    logits = target.randn(6, experts)
    logits[4], logits[5] = 0, torch.nan  # all tied, and a padding row
    # Merits below zero: a closed group must not win them as a 0 would.
    bias = target.randn(experts) / 4 - 2 if routing.sigmoid else logits[4]
    router = Linear(torch.eye(experts, device=target.device))
    routes = target.kernels.route(logits, router, routing, bias if routing.sigmoid else None)
    for token in range(5):
        actual = dict(
            zip(routes.experts[token].tolist(), routes.weights[token].tolist(), strict=True)
        )
        assert actual == pytest.approx(routed(logits[token], routing, bias), rel=1e-4)
    assert set(routes.experts[5].tolist()) <= set(range(experts))


@pytest.mark.parametrize(("tokens", "hidden"), [(3, 600), (70, 72)])
def test_a_router_keeps_its_precision_over_half_precision_inputs(target, tokens, hidden):
    tokens *= 30 if target == GPU and tokens > 64 else 1
    x = target.randn(tokens, hidden, dtype=target.half)
    router = Linear(target.randn(70, hidden) / hidden**0.5, target.randn(70))
    routes = target.kernels.route(x, router, Routing(2), None)
    logits = F.linear(x.double(), router.weight.double(), router.bias.double())
    best = logits.softmax(1).topk(2).values
    torch.testing.assert_close(routes.weights.double(), best, rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    ("tokens", "dtype", "group"),
    [
        (1, torch.float32, None),
        (37, torch.float32, 16),
        (20, "half", None),
        (20, "half", 128),
        (90, "half", 256),
        (230, "half", None),
        (230, "half", 128),
    ],
)
def test_mix_experts(target, tokens, dtype, group, hopper_tiles):
    """One expert gets every token and one gets none."""
    dtype = target.half if dtype == "half" else dtype
    experts, hidden, width = 5, 256 if tokens < 99 else 136, 72
    tokens *= 7 if target == GPU and tokens > 99 else 1
    x = target.randn(tokens, hidden, dtype=dtype)
    stacks, plain = [], []
    for outputs, inputs in ((2 * width, hidden), (hidden, width)):
        weight = (target.randn(experts, outputs, inputs) / inputs**0.5).to(dtype)
        stack, weight = fp8_layer(weight, group) if group else (Linear(weight), weight.float())
        stacks.append(target.kernels.prepare_linear(stack))
        plain.append(weight)
    chosen = target.ints([[3, (0, 1, 4)[token % 7 % 3]] for token in range(tokens)])
    weights = torch.rand(tokens, 2, device=target.device)
    actual = target.kernels.mix_experts(x, *stacks, Routes(chosen, weights), "silu")

    gate, up = torch.einsum("th,eoh->teo", x.float(), plain[0]).chunk(2, 2)
    outputs = torch.einsum("tew,ehw->teh", F.silu(gate) * up, plain[1])
    expected = outputs.take_along_dim(chosen.long()[..., None], 1) * weights[..., None]
    assert_close(actual, expected.transpose(0, 1), dtype)
