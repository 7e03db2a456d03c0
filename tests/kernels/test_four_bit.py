import pytest
import torch
import triton
import triton.language as tl

from sparsegen.kernels.layout import ClampedSwiglu, Linear, Routes
from sparsegen.kernels.triton_ops.layers.nibbles import SHORTFALL, inputs_of, unpack
from support.attention import assert_close
from support.four_bit import packed_layer
from support.targets import GPU, on_both_backends, on_triton

KINDS = [("int4", 128), ("uint4", 32), ("nvfp4", 16), ("mxfp4", 32)]


@triton.jit
def unpack_slab(words, scales, out, KIND: tl.constexpr, SPANS: tl.constexpr):
    rows = tl.arange(0, 64)[:, None]
    words = tl.load(words + rows * 32 + tl.arange(0, 32))
    scales = tl.load(scales + rows * SPANS + tl.arange(0, SPANS))
    for half in tl.static_range(2):
        tile = unpack(words, scales, half, KIND, out.dtype.element_ty)
        tl.store(out + rows * 128 + inputs_of(half, 32, SPANS), tile)


@on_triton
@pytest.mark.parametrize(("kind", "group"), KINDS)
def test_every_code_unpacks_to_its_value_rounded_once(target, kind, group):
    """With no product, so that the interpreter can do bfloat16 too."""
    layer, weight = packed_layer(kind, group, 64, 128, device=target.device)
    layer = target.kernels.prepare_linear(layer)
    for dtype in (torch.bfloat16, torch.float16):
        out = torch.empty_like(weight, dtype=dtype)
        unpack_slab[(1,)](layer.weight, layer.scales, out, kind, layer.scales.shape[-1])
        actual = out.float() * (2.0**SHORTFALL.value if dtype == torch.bfloat16 else 1)
        if kind == "nvfp4":
            actual *= layer.packing.factors[:, None]
        rounding = 1e-6 if "fp4" in kind else torch.finfo(dtype).eps / 2
        torch.testing.assert_close(actual, weight, atol=0, rtol=rounding)


@on_both_backends
@pytest.mark.parametrize(("kind", "group"), [*KINDS, ("int4", 16), ("mxfp4", 16)])
def test_float32_weights_are_exact(target, kind, group):
    layer, weight = packed_layer(kind, group, 24, 200, device=target.device)
    actual = target.kernels.linear(
        torch.eye(200, device=target.device), target.kernels.prepare_linear(layer)
    )
    torch.testing.assert_close(actual.T, weight, atol=0, rtol=2e-7 if kind == "nvfp4" else 0)


@on_both_backends
@pytest.mark.parametrize(
    ("kind", "group", "tokens", "depth", "shuffled"),
    [
        ("int4", 128, 8, 1536, False),
        ("int4", 128, 250, 768, False),
        ("uint4", 64, 13, 320, True),
        ("nvfp4", 16, 40, 208, False),
        ("mxfp4", 32, 1100, 96, False),
    ],
)
def test_products(target, kind, group, tokens, depth, shuffled, hopper_tiles):
    outputs, depth = (37888, depth + 2048) if target == GPU else (80, depth)
    x, bias = (target.randn(*shape, dtype=target.half) for shape in ((tokens, depth), (outputs,)))
    layer, weight = packed_layer(kind, group, outputs, depth, device=x.device, shuffled=shuffled)
    kernels, expected = target.kernels, x.float() @ weight.T + bias
    layer = kernels.prepare_linear(Linear(layer.weight, bias, layer.scales, group, layer.packing))
    assert layer.weight.nbytes < outputs * (depth + 128) / 2
    # Rounding the weights and the result to bfloat16 each cost 0.2% of outputs of about 1 to 4.
    assert_close(kernels.linear(x, layer) / 2, expected / 2, target.half)
    gate, up = expected.chunk(2, 1)
    gated = kernels.activated_linear(x, layer, "relu", gated=True)
    torch.testing.assert_close(gated.float(), gate.relu() * up, atol=0.15, rtol=3e-2)


@on_both_backends
@pytest.mark.parametrize(("tokens", "dtype"), [(8, torch.float16), (130, "half")])
def test_a_narrow_product_comes_in_parts(target, tokens, dtype, hopper_tiles):
    outputs, depth = (3584, 18944) if target == GPU else (72, 1792)
    dtype = target.half if dtype == "half" else dtype
    x = target.randn(tokens, depth, dtype=dtype)
    layer, weight = packed_layer("uint4", 128, outputs, depth, device=x.device)
    parts = target.kernels.linear_in_parts(x, target.kernels.prepare_linear(layer))
    assert len(parts) > 1 or target.backend == "torch"
    assert_close(parts.sum(0), x.float() @ weight.T, dtype)


def clamped(gate, up):
    gate = gate.clamp(max=0.75)
    return (up.clamp(-0.75, 0.75) + 1) * gate * torch.sigmoid(1.702 * gate)


@on_both_backends
@pytest.mark.parametrize(
    ("kind", "group", "tokens", "dtype", "shuffled"),
    [
        ("mxfp4", 32, 5, "half", False),
        ("mxfp4", 32, 70, "half", False),
        ("int4", 32, 170, "half", False),
        ("nvfp4", 16, 20, "half", False),
        ("uint4", 32, 9, torch.float32, True),
        (None, 0, 20, "half", False),
    ],
)
def test_experts_with_biases_and_a_clamp(
    target, kind, group, tokens, dtype, shuffled, hopper_tiles
):
    """One expert gets every token and one gets none."""
    dtype = target.half if dtype == "half" else dtype
    hidden, width = (2880, 2880) if target == GPU and dtype != torch.float32 else (160, 96)
    x, stacks, plain = target.randn(tokens, hidden, dtype=dtype), [], []
    for shape in ((5, 2 * width, hidden), (5, hidden, width)):
        bias = target.randn(*shape[:2], dtype=dtype) / 2
        if kind:
            stack, weight = packed_layer(
                kind, group, *shape, device=x.device, bias=bias, shuffled=shuffled
            )
        else:
            weight = (target.randn(*shape) / shape[2] ** 0.5).to(dtype)
            stack = Linear(weight, bias)
        stacks.append(target.kernels.prepare_linear(stack))
        plain.append((weight.float(), bias))
    chosen = target.ints([[3, (0, 1, 4)[token % 7 % 3]] for token in range(tokens)])
    weights = torch.rand(tokens, 2, device=target.device)
    actual = target.kernels.mix_experts(x, *stacks, Routes(chosen, weights), ClampedSwiglu(0.75))

    (first, first_bias), (second, second_bias) = plain
    inner = clamped(*(torch.einsum("th,eoh->teo", x.float(), first) + first_bias).chunk(2, 2))
    outputs = torch.einsum("tew,ehw->teh", inner, second) + second_bias
    expected = outputs.take_along_dim(chosen.long()[..., None], 1) * weights[..., None]
    assert_close(actual, expected.transpose(0, 1), dtype)


@on_both_backends
def test_the_clamped_activation_alone(target):
    x = target.randn(3, 80)
    actual = target.kernels.activate(x, ClampedSwiglu(0.75), gated=True)
    assert_close(actual, clamped(*x.chunk(2, 1)))
