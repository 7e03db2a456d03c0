"""Gated DeltaNet against its recurrence, a token at a time and in float64."""

import pytest
import torch
import torch.nn.functional as F

from sparsegen.kernels.delta_layout import (
    CHUNK,
    DeltaInputs,
    DeltaSizes,
    DeltaWeights,
    States,
    StateSpans,
)
from sparsegen.kernels.layout import Norm
from support.targets import GPU, on_both_backends

SMALL, QWEN3_5_9B = DeltaSizes(2, 4, 16, 32, 4), DeltaSizes(16, 32, 128, 128, 4)
# A span's source and target: from nothing, in place, from a shared snapshot, and to nowhere.
ROUTES = [(0, 1), (2, 2), (3, 4), (3, 5), (6, 0)]
STATES = 7


class Case:
    def __init__(self, target, sizes, counts, dtype, likeness=0.0, far=0):
        """likeness: of all tokens' inputs; far: where the states begin in their memory"""
        self.target, self.sizes, self.counts = target, sizes, counts
        heads, dim = sizes.value_heads, sizes.value_dim
        widths = sizes.channels, heads * dim, 2 * heads
        rows = target.randn(sum(counts) + 3, sum(widths)) + likeness * target.randn(sum(widths))
        rows[-3:] = torch.nan  # padding
        qkv, z, ba = rows.to(dtype).split(widths, 1)
        self.inputs = DeltaInputs(qkv, ba, z)
        self.weights = DeltaWeights(
            sizes,
            0.5 * target.randn(sizes.taps, sizes.channels, dtype=dtype),
            torch.logspace(1, -4, heads, device=target.device),
            target.randn(heads),
            Norm(1 + 0.2 * target.randn(dim), None, 1e-2),
        )
        self.cell, pieces = sizes.key_dim * dim, heads + sizes.key_heads
        memory = torch.empty(far + STATES * pieces * self.cell, device=target.device)
        self.memory = memory[far:].normal_(std=0.5)
        starts = far + self.cell * torch.randperm(STATES * pieces, device=target.device)
        self.states = States(memory, starts.view(STATES, pieces))
        for piece in self.pieces(0) + self.pieces(1):
            piece.fill_(torch.nan)

    def pieces(self, number):
        sizes, memory = self.sizes, self.states.memory
        shapes = [(sizes.key_dim, sizes.value_dim)] * sizes.value_heads
        shapes += [(sizes.taps - 1, sizes.head_channels)] * sizes.key_heads
        starts = self.states.starts[number].tolist()
        return [memory[at:][: a * b].view(a, b) for at, (a, b) in zip(starts, shapes, strict=True)]

    def state(self, number):
        pieces, heads = self.pieces(number), self.sizes.value_heads
        return torch.stack(pieces[:heads]).double(), torch.cat(pieces[heads:], 1).double()

    def expected(self, first, count, source):
        sizes, weights = self.sizes, self.weights
        matrices, history = (x if source else torch.zeros_like(x) for x in self.state(source))
        outputs = []
        for qkv, ba, z in zip(*(x[first:][:count].double() for x in self.inputs), strict=True):
            window = torch.cat([history, qkv[None]])
            x = F.silu((window * weights.convolution).sum(0)).view(sizes.key_heads, -1)
            q, k, v = x.tensor_split([sizes.key_dim, 2 * sizes.key_dim], 1)
            q, k = (
                (y / (y.square().sum(1, keepdim=True) + 1e-6).sqrt()).repeat_interleave(
                    sizes.group, 0
                )
                for y in (q, k)
            )
            b, a = ba.chunk(2)
            matrices = (
                matrices * (-weights.rates * F.softplus(a + weights.biases)).exp()[:, None, None]
            )
            error = v.reshape(len(k), -1) - torch.einsum("hkv,hk->hv", matrices, k)
            matrices = matrices + torch.einsum("h,hk,hv->hkv", b.sigmoid(), k, error)
            y = torch.einsum("hkv,hk->hv", matrices, q) / sizes.key_dim**0.5
            y = y / (y.square().mean(1, keepdim=True) + weights.norm.eps).sqrt()
            outputs.append(y * weights.norm.weight * F.silu(z).view_as(y))
            history = window[1:]
        return torch.stack(outputs), matrices, history

    def check(self, kernel, tolerance):
        """tolerance: of the error's norm, over that of what is expected"""
        firsts = [sum(self.counts[:span]) for span in range(len(self.counts))]
        spans = [(*own, *route) for *own, route in zip(firsts, self.counts, ROUTES, strict=True)]
        expected = [self.expected(*span[:3]) for span in spans]
        chunks = [(n, at + 1) for n, x in enumerate(self.counts) for at in range(-(-x // CHUNK))]
        listed = StateSpans(*map(self.target.ints, ([*spans, (0,) * 4], [*chunks, (0, 0)])))
        untouched = {number: self.state(number) for number in (0, 3, 6)}
        qkv = self.inputs.qkv
        out = qkv.new_full((len(qkv), self.sizes.value_heads, self.sizes.value_dim), 7.0)
        kernel(self.inputs, self.weights, self.states, listed, out)

        for (first, count, _, target), wanted in zip(spans, expected, strict=True):
            actual = [out[first:][:count], *(self.state(target) if target else ())]
            for own, theirs in zip(actual, wanted, strict=False):
                assert (own - theirs).norm() <= tolerance * theirs.norm()
        assert (out[-3:] == 7).all()
        for number, before in untouched.items():
            torch.testing.assert_close(self.state(number), before, atol=0, rtol=0, equal_nan=True)


@on_both_backends
def test_a_step(target):
    Case(target, SMALL, [1] * 5, torch.float32).check(target.kernels.delta_step, 1e-5)


@on_both_backends
@pytest.mark.parametrize("is_half", [False, True], ids=["float32", "half"])
def test_spans_of_any_length(target, is_half):
    """Alike keys make the chunk's system as far from diagonal as it gets."""
    dtype, tolerance = (target.half, 2e-2) if is_half else (torch.float32, 1e-4)
    case = Case(target, SMALL, [2, 2 * CHUNK + 1, CHUNK, 2, 19], dtype, likeness=3.0 * is_half)
    case.check(target.kernels.delta_extend, tolerance)


@on_both_backends
def test_gated_heads(target):
    x, gates = target.randn(3, 2100), target.randn(3, 2200)[:, 100:]
    expected = x / (1 + (-gates).exp())
    torch.testing.assert_close(target.kernels.gate_heads(x, gates), expected)


@pytest.mark.gpu
def test_the_shape_of_a_real_model_past_32_bit_offsets():
    """A step rounds only its output to 8 bits, which errs by 0.2%. A chunk rounds six operands."""
    settings = {"dtype": torch.bfloat16, "far": 2**31}
    Case(GPU, QWEN3_5_9B, [1] * 5, **settings).check(GPU.kernels.delta_step, 4e-3)
    Case(GPU, QWEN3_5_9B, [2, 700, 64, 2, 130], **settings).check(GPU.kernels.delta_extend, 2e-2)
