"""Products with FP8 activations, against e4m3 from its definition."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from sparsegen.kernels.layout import Fp8Rows, Norm, Routes
from support.e4m3 import MIDPOINTS, values_of
from support.fp8 import fp8_layer, rounded_inputs
from support.targets import GPU, on_both_backends, on_triton

gpu_only = pytest.mark.gpu


def w8a8_layer(target, *shape, group=None, bias=None):
    """Prepared, and its plain weights. Sizes vary along a row, so that a wrong scale shows."""
    depth = shape[-1]
    weight = target.randn(*shape) * torch.linspace(0.1, 2, depth, device=target.device) / depth**0.5
    layer, weight = fp8_layer(weight, group or depth, bias)
    # Scales that 16 bits do not hold
    layer = replace(layer, scales=layer.scales * 1.003, fp8_inputs=True)
    return target.kernels.prepare_linear(layer), weight * 1.003


def inputs(target, tokens, depth, dtype):
    sizes = torch.logspace(-1, 0.5, tokens)[:, None] * torch.linspace(2, 0.2, depth)
    return (target.randn(tokens, depth) * sizes.to(target.device)).to(dtype)


def assert_near(actual, expected, dtype, roundings=1):
    """In each token's row. Unrounded inputs would be 0.025 off.

    bfloat16 leaves 0.002 each time, and Hopper's FP8 sums are good for less than 0.001.
    """
    most = {torch.float32: 1e-5, torch.float16: 6e-4, torch.bfloat16: 4e-3}[dtype] * roundings
    assert ((actual.float() - expected).norm(dim=1) <= most * expected.norm(dim=1)).all()


def values_in(rows, depth):
    assert not rows.codes[:, depth:].any()
    scales = rows.scales.repeat_interleave(rows.group or depth, 1)
    return values_of(rows.codes[:, :depth]) * scales[:, :depth]


@on_triton
@pytest.mark.parametrize(("depth", "group"), [(4400, 0), (300, 128)])
def test_inputs_are_rounded_to_the_nearest_code(target, depth, group):
    from sparsegen.kernels.triton_ops.layers.pointwise import quantize

    x = inputs(target, 3, depth, target.half)
    x[0], x[1] = 0, 0
    x[1, 0], x[1, 1:127] = -448, MIDPOINTS  # ties
    x[2, -1] = 100
    assert torch.equal(values_in(quantize(x, group), depth), rounded_inputs(x, group))


@on_triton
@pytest.mark.parametrize("group", [0, 128])
def test_a_norm_quantises_on_its_way(target, group):
    from sparsegen.kernels.triton_ops.layers.pointwise import quantize

    x, parts = inputs(target, 3, 200, target.half), target.randn(2, 3, 200)
    norm = Norm(x[2].clone(), x[1].clone(), 1e-6)
    plain = target.kernels.add_norm(x.clone(), parts, norm)
    normed = target.kernels.add_norm(x, parts, replace(norm, fp8_group=group))
    torch.testing.assert_close(normed, plain, check_dtype=True, atol=1e-3, rtol=2**-7)
    assert quantize(normed, group) is normed.fp8_rows
    assert torch.equal(values_in(normed.fp8_rows, 200), rounded_inputs(normed, group))
    other = 128 - group
    assert torch.equal(values_in(quantize(normed, other), 200), rounded_inputs(normed, other))
    assert type(normed[1:]) is torch.Tensor


def check_products(target, tokens, outputs, depth, block, dtype, group=None):
    x, bias = inputs(target, tokens, depth, dtype), target.randn(outputs, dtype=dtype) / 16
    layer, weight = w8a8_layer(target, outputs, depth, group=block, bias=bias)
    kernels, expected = target.kernels, rounded_inputs(x, group or block) @ weight.T + bias
    assert_near(kernels.linear(x, layer), expected, dtype)
    assert_near(kernels.linear_in_parts(x, layer).sum(0), expected, dtype)
    gate, up = expected.chunk(2, 1)
    assert_near(kernels.activated_linear(x, layer, "silu", True), F.silu(gate) * up, dtype, 3)


@on_both_backends
@pytest.mark.parametrize(
    ("tokens", "depth", "block", "group"),
    [(9, 1536, None, None), (70, 700, 256, 128), (3, 100, 48, 16)],
)
def test_products(target, tokens, depth, block, group, hopper_tiles):
    dtype = torch.bfloat16 if target == GPU else torch.float32
    check_products(target, tokens, 136, depth, block, dtype, group)


@on_triton
def test_every_band_of_tokens_is_multiplied(target, monkeypatch):
    monkeypatch.setattr("sparsegen.kernels.triton_ops.layers.w8a8.BAND", 2)
    x, (layer, weight) = inputs(target, 300, 64, torch.float16), w8a8_layer(target, 130, 64)
    assert_near(target.kernels.linear(x, layer), rounded_inputs(x) @ weight.T, x.dtype, 4)


def check_mlp(target, tokens, hidden, width):
    """The second product is checked from the codes that it got, so no near tie can differ."""
    kernels, x = target.kernels, inputs(target, tokens, hidden, torch.bfloat16)
    bias = target.randn(hidden, dtype=x.dtype) / 64
    up, up_weight = w8a8_layer(target, 2 * width, hidden)
    down, down_weight = w8a8_layer(target, hidden, width, bias=bias)
    inner = kernels.activated_linear(x, up, "silu", True, reader=down)
    gate, rest = (rounded_inputs(x) @ up_weight.T).chunk(2, 1)
    is_coded = isinstance(inner, Fp8Rows)
    values = values_in(inner, width) if is_coded else rounded_inputs(inner)
    assert_near(values, F.silu(gate) * rest, x.dtype, roundings=15)  # e4m3 is within 1/16
    expected = values @ down_weight.T + bias
    assert_near(kernels.linear_in_parts(inner, down).sum(0), expected, x.dtype, 2)
    return is_coded


@on_triton
def test_after_the_librarys_product_only_codes_are_written(target, hopper_tiles, monkeypatch):
    monkeypatch.setattr("sparsegen.kernels.triton_ops.layers.w8a8.FEW_TOKENS", 4)
    assert check_mlp(target, 5, 80, 200)


@gpu_only
@pytest.mark.parametrize("tokens", [8, 64, 100, 200, 384, 1001])
def test_a_7b_mlp(tokens):
    assert check_mlp(GPU, tokens, 3584, 18944) == (tokens > 384)


@gpu_only
@pytest.mark.parametrize("tokens", [100, 190])
def test_a_batch_through_a_7b_attention_matrix(tokens):
    check_products(GPU, tokens, 4608, 3584, None, torch.bfloat16)


@on_triton
@pytest.mark.parametrize(("rest", "parts", "gated"), [(16, 1, True), (0, 2, False), (16, 1, False)])
def test_a_batch_in_tiles_of_two_pieces(target, rest, parts, gated, hopper_tiles):
    from sparsegen.kernels.triton_ops.layers import batches, matrix, pointwise, w8a8_tiles

    x, bias = inputs(target, 70, 300, torch.float16), target.randn(200, dtype=torch.float16) / 16
    layer, weight = w8a8_layer(target, 200, 300, bias=bias)
    rows, tiles = pointwise.quantize(x, 0), w8a8_tiles.BatchTiles(64, 64, rest, parts, 4, 3)
    sizes = matrix.Matrix.of(layer, rows.codes.shape[1], "silu" if gated else None, gated)
    expected = rounded_inputs(x) @ weight.T + bias
    if gated:
        expected = F.silu(expected[:, :100]) * expected[:, 100:]
    assert_near(batches.batch_product(rows, layer, sizes, tiles).sum(0), expected, x.dtype, 4)


@gpu_only
def test_a_prefill_with_block_scales():
    check_products(GPU, 2100, 4608, 3584, 128, torch.bfloat16)


@gpu_only
@pytest.mark.parametrize(("tokens", "block"), [(8, None), (300, 128)])
def test_a_long_sum_of_few_tokens_or_of_blocks_keeps_its_small_terms(tokens, block):
    """They all have one sign. Left in Hopper's FP8 units, the sum would fall short by a fifth."""
    x, weight = GPU.randn(tokens, 18944, dtype=torch.bfloat16).abs(), GPU.randn(3584, 18944).abs()
    layer, weight = fp8_layer(weight, block or 18944)
    layer = GPU.kernels.prepare_linear(replace(layer, fp8_inputs=True))
    actual = GPU.kernels.linear_in_parts(x, layer).sum(0)
    assert_near(actual, rounded_inputs(x, block) @ weight.T, x.dtype, 3)


@on_both_backends
@pytest.mark.parametrize(("tokens", "block"), [(5, None), (40, 128)])
def test_experts(target, tokens, block, hopper_tiles):
    hidden, width, dtype = 160, 136, torch.float32
    if target == GPU:
        tokens, hidden, width, dtype = tokens * (10 if block else 1), 2048, 768, torch.bfloat16
    x, bias = inputs(target, tokens, hidden, dtype), target.randn(3, 2 * width, dtype=dtype) / 16
    up, ups = w8a8_layer(target, 3, 2 * width, hidden, group=block, bias=bias)
    down, downs = w8a8_layer(target, 3, hidden, width, group=block)
    routes = Routes(target.randn(tokens, 3).topk(2).indices.int(), target.randn(tokens, 2))
    parts = target.kernels.mix_experts(x, up, down, routes, "silu")

    gate, rest = (rounded_inputs(x, block) @ ups.mT + bias[:, None]).chunk(2, -1)
    outputs = rounded_inputs((F.silu(gate) * rest).to(dtype), block) @ downs.mT
    expected = outputs[routes.experts.T, range(tokens)] * routes.weights.T[..., None]
    errors = (parts - expected).norm(dim=2) / expected.norm(dim=2)
    # A near tie between the two products may fall either way. On a GPU, a few do in every row.
    assert errors.median() < (0.015 if target == GPU else 1e-5)
    assert errors.max() < 0.05
