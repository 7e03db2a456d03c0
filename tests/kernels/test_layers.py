import math

import pytest
import torch

from sparsegen.kernels.layout import Linear, Norm, PagedKV
from support.attention import assert_close
from support.targets import GPU, on_both_backends

pytestmark = on_both_backends
FORMULAS = {
    "silu": lambda x: x / (1 + (-x).exp()),
    "gelu": lambda x: x * (1 + (x / math.sqrt(2)).erf()) / 2,
    "gelu_tanh": lambda x: x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2,
    "relu": lambda x: x.clamp(min=0),
}


def rms_normed(x, norm):
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight


@pytest.mark.parametrize(
    ("dim", "rotary", "normed", "dtype"),
    [
        (128, 128, True, "half"),
        (80, 20, False, torch.float32),
        (13, 0, False, torch.float32),
        (24, 24, True, torch.float32),
    ],
)
def test_rotate_and_cache(target, dim, rotary, normed, dtype):
    dtype = target.half if dtype == "half" else dtype
    qkv = target.randn(3, 6 + 2 * 3, dim, dtype=dtype)
    kv = PagedKV(*torch.zeros(2, 4, 3, 16, dim, dtype=dtype, device=target.device), None)
    slots = target.ints([63, 0, 17])
    turns = target.randn(3, rotary // 2)
    angles = torch.cat([turns.cos(), turns.sin()], 1) if rotary else None
    norms = tuple(Norm(1 + target.randn(dim, dtype=dtype) / 9, None, 1e-2) for _ in "qk")

    q, k, v = qkv.float().clone().split([6, 3, 3], 1)
    actual = target.kernels.rotate_and_cache(qkv, kv, slots, angles, norms if normed else None)
    if normed:
        q, k = rms_normed(q, norms[0]), rms_normed(k, norms[1])
    for x in (q, k):
        half = rotary // 2
        turned = torch.complex(x[..., :half], x[..., half:rotary]) * (1j * turns[:, None]).exp()
        x[..., :half], x[..., half:rotary] = turned.real, turned.imag
    assert_close(actual, q, dtype)
    assert_close(kv.k[slots // 16, :, slots % 16], k, dtype)
    assert torch.equal(kv.v[slots // 16, :, slots % 16].float(), v)
    assert kv.k.any(-1).sum() == kv.v.any(-1).sum() == 3 * 3


@pytest.mark.parametrize(("parts", "centred"), [(0, True), (1, False), (3, True)])
def test_add_norm(target, parts, centred):
    residual, added = target.randn(5, 1100) + 3, target.randn(parts, 5, 1100)
    norm = Norm(target.randn(1100), target.randn(1100) if centred else None, 1e-2)
    total = residual + added.sum(0)
    actual = target.kernels.add_norm(residual, added if parts else None, norm)
    assert_close(residual, total)
    if centred:
        assert_close(actual, rms_normed(total - total.mean(1, keepdim=True), norm) + norm.bias)
    else:
        assert_close(actual, rms_normed(total, norm))


@pytest.mark.parametrize("dtype", [torch.float32, "half"])
def test_an_update_is_normed_before_it_is_added(target, dtype):
    dtype = target.half if dtype == "half" else dtype
    residual, added = target.randn(5, 1100, dtype=dtype), 9 * target.randn(3, 5, 1100, dtype=dtype)
    norm, update_norm = (Norm(target.randn(1100) / 4, None, 1e-2) for _ in range(2))
    total = residual.float() + rms_normed(added.float().sum(0), update_norm)
    actual = target.kernels.add_norm(residual, added, norm, update_norm)
    assert_close(residual, total, dtype)
    assert_close(actual, rms_normed(total, norm), dtype)
    assert actual.dtype == dtype


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("activation", FORMULAS)
def test_activate(target, activation, gated):
    x = 4 * target.randn(3, 2 * 1030)
    expected = FORMULAS[activation](x)
    if gated:
        expected = expected[:, :1030] * x[:, 1030:]
    assert_close(target.kernels.activate(x, activation, gated), expected)


def test_a_prepared_layer_gives_the_same_product(target):
    x, layer = target.randn(5, 70), Linear(target.randn(33, 70) / 8, target.randn(33))
    actual = target.kernels.linear(x, target.kernels.prepare_linear(layer))
    assert_close(actual, x @ layer.weight.T + layer.bias)


@pytest.mark.parametrize("tokens", [1, 14, 33, 100, 200, 600])
def test_products(target, tokens, hopper_tiles):
    outputs, depth = (2056, 4608) if target == GPU else (136, 1024)
    x = target.randn(tokens, depth, dtype=target.half)
    weight = (target.randn(outputs, depth) / depth**0.5).to(target.half)
    layer = Linear(weight, target.randn(outputs, dtype=target.half))
    expected = x.float() @ weight.float().T + layer.bias
    gate, up = expected.chunk(2, 1)
    kernels = target.kernels
    assert_close(kernels.linear(x, layer), expected, target.half)
    assert_close(kernels.linear_in_parts(x, layer).sum(0), expected, target.half)
    gated = kernels.activated_linear(x, layer, "silu", gated=True)
    torch.testing.assert_close(gated.float(), FORMULAS["silu"](gate) * up, atol=2e-2, rtol=2e-2)
    plain = kernels.activated_linear(x, layer, "gelu", gated=False)
    assert_close(plain, FORMULAS["gelu"](expected), target.half)


@pytest.mark.parametrize("outputs", [15_300, 18_900])
def test_a_gated_product_of_a_large_batch(target, outputs, hopper_tiles):
    """Each width takes another tile, and does not fill the last."""
    tokens, depth = (240, 1536) if target == GPU else (100, 128)
    x = target.randn(tokens, depth, dtype=target.half)
    weight = (target.randn(2 * outputs, depth) / depth**0.5).to(target.half)
    gate, up = (x.float() @ weight.float().T).chunk(2, 1)
    actual = target.kernels.activated_linear(x, Linear(weight), "silu", gated=True)
    torch.testing.assert_close(actual.float(), FORMULAS["silu"](gate) * up, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize(("tokens", "has_bias"), [(5, False), (4100, False), (4100, True)])
def test_a_product_joins_the_residual_once(target, tokens, has_bias):
    x, residual = target.randn(tokens, 48), target.randn(tokens, 40)
    layer = Linear(target.randn(40, 48) / 7, target.randn(40) if has_bias else None)
    expected = residual + torch.nn.functional.linear(x, layer.weight, layer.bias)
    parts = target.kernels.linear_in_parts(x, layer, residual)
    assert_close(residual + parts.sum(0), expected)
    target.kernels.add_norm(residual[:3], parts[:, :3], Norm(target.randn(40), None, 1e-6))
    assert_close(residual[:3], expected[:3])


def test_a_gated_product_of_thousands_of_tokens(target, hopper_tiles):
    """Neither the tokens nor the outputs fill their last tile."""
    outputs, depth = (2056, 1536) if target == GPU else (136, 128)
    x = target.randn(4200, depth, dtype=target.half)
    weight = (target.randn(2 * outputs, depth) / depth**0.5).to(target.half)
    gate, up = (x.float() @ weight.float().T).chunk(2, 1)
    actual = target.kernels.activated_linear(x, Linear(weight), "silu", gated=True)
    torch.testing.assert_close(actual.float(), FORMULAS["silu"](gate) * up, atol=2e-2, rtol=2e-2)
