import pytest
import torch
import torch.nn.functional as F

from sparsegen.kernels.layout import LowRank
from support.targets import GPU, on_both_backends


def check(target, dtype, tokens, inputs, outputs, rank, sections, activation=None, gated=False):
    x, y = target.randn(tokens, inputs, dtype=dtype), target.randn(tokens, outputs, dtype=dtype)
    down = (target.randn(3, sections * rank, inputs) / inputs**0.5).to(dtype)
    up = (target.randn(3, rank, outputs) / rank**0.5).to(dtype)
    adapters = torch.randint(4, (tokens,))
    adapters[64:128], adapters[128:160] = 0, 3  # a tile with none, and one that lacks some

    expected = y.double()
    for number in range(1, 4):
        whole = torch.block_diag(*up[number - 1].double().chunk(sections, 1))
        own = (adapters == number).to(target.device)[:, None]
        expected += own * (x.double() @ down[number - 1].double().T @ whole)
    if activation:
        gate, *rest = expected.chunk(1 + gated, 1)
        expected = F.silu(gate) * rest[0] if gated else F.silu(gate)
    stack, numbers = LowRank(down, up), target.ints(adapters)
    actual = target.kernels.add_low_rank(y, x, stack, numbers, activation, gated)
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    assert errors.max() < (1e-5 if dtype == torch.float32 else 1e-2)
    assert activation or actual is y


@on_both_backends
@pytest.mark.parametrize(
    "case",
    [
        (131, 40, 70, 16, 1),
        (5, 1100, 24, 128, 1, "silu"),
        (9, 40, 140, 32, 2),
        (70, 33, 140, 16, 2, "silu", True),
    ],
)
def test_each_token_gets_its_own_adapter(target, case):
    check(target, torch.float32, *case)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [200, 5000])
@pytest.mark.parametrize("case", [(3584, 37888, 16, 2, "silu", True), (18944, 3584, 16, 1)])
def test_at_the_sizes_of_a_7b_model(tokens, case):
    check(GPU, torch.bfloat16, tokens, *case)
