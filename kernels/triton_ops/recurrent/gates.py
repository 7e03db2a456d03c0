"""The gates of a hybrid model's layers."""

import triton
import triton.language as tl
from torch import Tensor

from ...delta_layout import UNIT_EPS, DeltaSizes
from ..launch import await_inputs, card_of, ceil_div, launch

GATED_IN_A_PROGRAM = 2048
EPS = tl.constexpr(UNIT_EPS)


def gate_heads(x: Tensor, gates: Tensor) -> Tensor:
    """x * sigmoid(gates), for contiguous x [T, width], which it may overwrite."""
    tokens, width = x.shape
    launch(
        _gate_heads, (tokens, ceil_div(width, GATED_IN_A_PROGRAM)), card_of(x.device),
        x, gates, gates.stride(0), WIDTH=width, TILE=GATED_IN_A_PROGRAM,
    )  # fmt: skip
    return x


@triton.jit
def _gate_heads(
    x: tl.tensor, gates: tl.tensor, gates_stride: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * TILE + tl.arange(0, TILE)
    real, own = channels < WIDTH, x + token * WIDTH + channels
    await_inputs()
    gate = tl.load(gates + token * gates_stride + channels, real, other=0.0).to(tl.float32)
    tl.store(own, tl.load(own, real, other=0.0) * tl.sigmoid(gate), real)


def constants(sizes: DeltaSizes) -> dict[str, int]:
    """The sizes, as the kernels name them. K and V are powers of two, from 16."""
    return {"HK": sizes.key_heads, "G": sizes.group, "K": sizes.key_dim, "V": sizes.value_dim}


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    """Along the last axis."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + EPS)


@triton.jit
def log_decay(a: tl.tensor, rate: tl.tensor, bias: tl.tensor) -> tl.tensor:
    x = a.to(tl.float32) + bias
    return -rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))))


@triton.jit
def gated_norm(
    y: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    inverse_rms = tl.rsqrt(tl.sum(y * y, -1, keep_dims=True) / V + eps)
    return y * inverse_rms * weight.to(tl.float32) * silu(z.to(tl.float32))


@triton.jit
def piece(memory: tl.tensor, start: tl.tensor) -> tl.tensor:
    return memory + tl.multiple_of(tl.load(start), 4)
