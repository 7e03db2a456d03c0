import torch

from sparsegen.kernels import triton_ops as ops
from sparsegen.kernels.layout import ClampedSwiglu, Linear, Norm, Routes, Routing
from support.four_bit import packed_layer

from .arguments import ints


def call_plain_products():
    half = torch.bfloat16
    layer = Linear(torch.zeros(4608, 1024, dtype=half))
    for tokens in (1, 4096, 64):
        x = torch.zeros(tokens, 1024, dtype=half)
        ops.linear(x, layer)
        ops.activated_linear(x, layer, "silu", gated=True)
    wide = Linear(torch.zeros(34_000, 128, dtype=half))
    ops.activated_linear(torch.zeros(100, 128, dtype=half), wide, "silu", gated=True)
    ops.activate(x, "gelu", gated=False)
    ops.add_norm(x[:1], x[None, :1], *[Norm(x[0].float(), None, 1e-6)] * 2)
    ops.add_norm(x[:1], ops.linear_in_parts(x[:1], layer), Norm(x[0], x[0], 1e-6))


def fp8_layer(*shape):
    scales = torch.zeros(*shape[:-1], -(-shape[-1] // 128))
    return ops.prepare_linear(Linear(ints(*shape).byte(), None, scales, 128))


def call_fp8_products():
    layer = fp8_layer(512, 1088)
    ops.linear_in_parts(torch.zeros(14, 1024).bfloat16(), fp8_layer(512, 1024))
    for tokens in (14, 448, 4096):
        ops.activated_linear(torch.zeros(tokens, 1088).bfloat16(), layer, "silu", gated=True)


def call_fp8_products_with_fp8_inputs():
    def layer(*shape, group):
        scales = torch.zeros(*shape[:-1], shape[-1] // group)
        return Linear(ints(*shape).byte(), None, scales, group, fp8_inputs=True)

    x = torch.zeros(8, 256).bfloat16()
    normed = ops.add_norm(x, None, Norm(x[0], None, 1e-6, fp8_group=0))
    ops.activated_linear(normed, layer(64, 256, group=256), "silu", gated=True)
    ops.linear(torch.zeros(100, 256).bfloat16(), layer(4096, 256, group=256))
    stacks = layer(2, 512, 256, group=128), layer(2, 256, 256, group=128)
    ops.mix_experts(x, *stacks, Routes(ints(8, 2), torch.zeros(8, 2)), "silu")


def four_bit_layer(*arguments, **options):
    return ops.prepare_linear(packed_layer(*arguments, **options)[0])


def call_four_bit_products():
    x = torch.zeros(4096, 512).bfloat16()
    ops.linear_in_parts(x[:8], four_bit_layer("int4", 128, 64, 512))
    ops.activated_linear(x[:256].half(), four_bit_layer("uint4", 32, 64, 512), "silu", gated=True)
    ops.linear(x, four_bit_layer("nvfp4", 16, 64, 512, shuffled=True))
    up = four_bit_layer("mxfp4", 32, 2, 64, 512, bias=x[:2, :64])
    routes = Routes(ints(4, 2), torch.zeros(4, 2))
    ops.mix_experts(x[:4], up, four_bit_layer("nvfp4", 16, 2, 512, 32), routes, ClampedSwiglu(7.0))


def call_experts():
    half = torch.bfloat16
    stacks = (
        Linear(torch.zeros(8, 256, 256, dtype=half)),
        Linear(torch.zeros(8, 256, 128, dtype=half)),
    )
    for tokens in (4, 1024):
        x = torch.zeros(tokens, 256, dtype=half)
        routes = ops.route(x, Linear(torch.zeros(8, 256)), Routing(2, True, 2, 1), torch.zeros(8))
        ops.mix_experts(x, *stacks, routes, "silu")
    stacks = fp8_layer(8, 256, 256), fp8_layer(8, 256, 128)
    ops.mix_experts(x, *stacks, routes, "silu")
