"""RoPE with normalised values, and for queries alone, at the sizes of Gemma 4's heads."""

import pytest
import torch

from sparsegen.kernels.layout import Norm, PagedKV
from support.targets import on_both_backends


@on_both_backends
@pytest.mark.parametrize(("kv_heads", "dim", "rotary"), [(8, 256, 256), (2, 512, 128)])
def test_values_are_normalised_and_queries_can_go_alone(target, kv_heads, dim, rotary):
    dtype, half = target.half, rotary // 2
    qkv = 3 * target.randn(3, 16 + 2 * kv_heads, dim, dtype=dtype)
    kv = PagedKV(*torch.zeros(2, 2, kv_heads, 64, dim, dtype=dtype, device=target.device), None)
    slots, turns = target.ints([127, 0, 65]), target.randn(3, half)
    angles = torch.cat([turns.cos(), turns.sin()], 1)
    norms = tuple(Norm(1 + target.randn(dim, dtype=dtype) / 9, None, 2.0) for _ in "qk")

    wide = qkv.float()
    q, k, v = (wide / (wide.square().mean(2, keepdim=True) + 2).sqrt()).split(
        [16, kv_heads, kv_heads], 1
    )
    for x, norm in zip((q, k), norms, strict=True):
        x *= norm.weight
        turned = torch.complex(x[..., :half], x[..., half:rotary]) * (1j * turns[:, None]).exp()
        x[..., :half], x[..., half:rotary] = turned.real, turned.imag
    actual = [
        target.kernels.rotate_queries(qkv[:, :16], angles, norms[0]),
        target.kernels.rotate_and_cache(qkv, kv, slots, angles, norms, norms_values=True),
        *(x[slots // 64, :, slots % 64] for x in (kv.k, kv.v)),
    ]
    # The twins round a pair of channels, of up to about 4, before they turn it, and again after.
    step = torch.finfo(dtype).eps
    torch.testing.assert_close([x.float() for x in actual], [q, q, k, v], atol=4 * step, rtol=step)
    assert kv.k.any(-1).sum() == kv.v.any(-1).sum() == 3 * kv_heads
