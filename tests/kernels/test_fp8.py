import pytest
import torch

from sparsegen.kernels import fp8
from sparsegen.kernels.layout import Linear, PagedKV
from support.attention import assert_close, make_case
from support.e4m3 import MIDPOINTS, codes_of, values_of
from support.fp8 import fp8_layer, quantized_rows, with_fp8_cache
from support.targets import GPU, on_both_backends

FINITE_CODES = [code for code in range(256) if code & 0x7F != 0x7F]


def test_the_reference_is_e4m3():
    codes = torch.tensor([0x00, 0x01, 0x07, 0x08, 0x38, 0x7E, 0xFE], dtype=torch.uint8)
    assert values_of(codes).tolist() == [0, 2**-9, 0.875 * 2**-6, 2**-6, 1, 448, -448]
    hardest = torch.cat([MIDPOINTS, MIDPOINTS * (1 + 2**-23), MIDPOINTS * (2**-23 - 1)])
    assert torch.equal(codes_of(hardest), hardest.to(torch.float8_e4m3fn).view(torch.uint8))


@on_both_backends
@pytest.mark.parametrize("tokens", [254, 1270])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, "half"])
def test_every_code_widens_to_its_exact_value(target, dtype, tokens):
    dtype = target.half if dtype == "half" else dtype
    codes = target.ints([FINITE_CODES, FINITE_CODES[::-1]]).byte()
    scales = torch.tensor([[2.0**-3], [4.0]], device=target.device)
    layer = target.kernels.prepare_linear(Linear(codes, None, scales, 254))
    identities = torch.eye(254, dtype=dtype, device=target.device).repeat(tokens // 254, 1)
    actual = target.kernels.linear(identities, layer)[-254:].T
    assert torch.equal(actual.float(), values_of(codes) * scales)


@on_both_backends
@pytest.mark.parametrize(
    ("tokens", "depth", "group"),
    [
        (14, 1024, 1024),
        (9, 1024, 128),
        (64, 1024, 128),
        (1, 1088, 128),
        (40, 200, 16),
        (130, 1024, 128),
        (1100, 200, 128),
    ],
)
def test_products(target, tokens, depth, group, hopper_tiles):
    outputs = 2056 if target == GPU else 136
    x, bias = (target.randn(*shape, dtype=target.half) for shape in ((tokens, depth), (outputs,)))
    # Sizes differ from input to input, so that a scale of the wrong group shows.
    weight = target.randn(outputs, depth) * torch.linspace(0.1, 2, depth).to(x) / depth**0.5
    layer, weight = fp8_layer(weight, group, bias)
    kernels, expected = target.kernels, x.float() @ weight.T + bias
    layer = kernels.prepare_linear(layer)
    assert layer.weight.nbytes < outputs * (depth + 128)
    assert_close(kernels.linear(x, layer), expected, target.half)
    assert_close(kernels.linear_in_parts(x, layer).sum(0), expected, target.half)
    gate, up = expected.chunk(2, 1)
    gated = kernels.activated_linear(x, layer, "relu", gated=True)
    torch.testing.assert_close(gated.float(), gate.relu() * up, atol=6e-2, rtol=3e-2)


def test_converted_weights_are_rounded_to_nearest_at_each_outputs_scale():
    weight = torch.randn(9, 300) * torch.logspace(-6, 2, 9)[:, None]
    weight[4] = 0
    peaks = weight.abs().amax(1, keepdim=True)
    codes, scales = fp8.quantize_outputs(weight, peaks)
    layer = Linear(codes, None, scales, 300)
    torch.testing.assert_close(layer.scales * 448, peaks, atol=1e-12, rtol=2**-8)
    assert torch.equal(layer.weight, codes_of(weight / layer.scales))
    widened = fp8.widened(layer, torch.float32).weight
    assert torch.equal(widened, values_of(layer.weight) * layer.scales)


@on_both_backends
def test_the_cache_holds_each_head_rounded_to_nearest(target):
    qkv = target.randn(5, 2 + 2 * 3, 80) * torch.logspace(-4, 3, 5).to(target.device)[:, None, None]
    qkv[0, 3] = 0
    # Ties, at a scale of 1: between normal codes, between subnormal ones, and with zero.
    qkv[1, 4, :6] = torch.tensor([448, 17, 19, -2.5 * 2**-9, 3.5 * 2**-9, 2**-10])
    tensors = torch.zeros(2, 4, 3, 16, 80, dtype=torch.uint8, device=target.device)
    kv = PagedKV(*tensors, None, *tensors[..., :1].float())
    slots = target.ints([63, 0, 17, 18, 40])
    target.kernels.rotate_and_cache(qkv, kv, slots, None, None)
    for rows, tensor, scales in ((qkv[:, 2:5], kv.k, kv.k_scales), (qkv[:, 5:], kv.v, kv.v_scales)):
        codes, expected_scales, _ = quantized_rows(rows)
        torch.testing.assert_close(scales[slots // 16, :, slots % 16], expected_scales)
        assert torch.equal(values_of(tensor[slots // 16, :, slots % 16]), values_of(codes))
        assert scales.count_nonzero() == 5 * 3


@on_both_backends
@pytest.mark.parametrize("operation", ["decode", "extend", "short_pass"])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((14, 2, 128), "half"),
        ((4, 2, 64), "half"),
        ((8, 2, 96), "half"),
        ((16, 1, 576, 512), "half"),
        ((4, 1, 40, 32), torch.float32),
    ],
)
def test_attention_over_an_fp8_cache(target, operation, shape, dtype, hopper_tiles):
    def uneven(q, keys):
        for rows in keys:
            rows *= torch.rand(*rows.shape[:2], 1, device=rows.device) + 0.1

    dtype = target.half if dtype == "half" else dtype
    lengths = [9, 130, 5000 if target == GPU else 65]
    counts = [1, 1, 1] if operation == "decode" else [9, 2, 32 if target == GPU else 3]
    case = with_fp8_cache(make_case(target, lengths, counts, *shape, dtype=dtype, edit=uneven))
    assert_close(case.run(getattr(target.kernels, operation)), case.expected(), dtype)
