"""The small operations between matrix products: residual with norm, activation, quantising."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...layout import Activation, Fp8Rows, Norm
from ..launch import LOG2_E, await_inputs, card_of, ceil_div, launch, power_of_two
from .fp8_inputs import Normed, empty_rows, store_rows, with_rows

ACTIVATION_TILE = 1024
QUANTIZED_PIECE = 4096  # a program holds a whole row, in pieces of this length


def add_norm(
    residual: Tensor, parts: Tensor | None, norm: Norm, update_norm: Norm | None = None
) -> Tensor:
    """Add the sum of parts [S, T, width] to residual [T, width] in place; return it normalised.

    update_norm: an RMSNorm with the same epsilon, which the sum passes before it is added
    """
    tokens, width = residual.shape
    out, count = torch.empty_like(residual), 0 if parts is None else len(parts)
    rows = None if norm.fp8_group is None else empty_rows(residual, width, norm.fp8_group)
    tile = power_of_two(rows.codes.shape[1] if rows else width)
    launch(
        _add_norm, (tokens,), card_of(residual.device),
        residual, parts if count else None, out, norm.weight, norm.bias, norm.eps,
        update_norm.weight if update_norm else None, rows and rows.codes, rows and rows.scales,
        PARTS=count, WIDTH=width, TILE=tile, GROUP=norm.fp8_group,
        num_warps=min(16, max(1, tile // 512)),
    )  # fmt: skip
    return with_rows(out, rows) if rows else out


def activate(x: Tensor, activation: Activation, gated: bool) -> Tensor:
    """Activate x [T, N]. If gated, activate its first half and multiply by its second."""
    tokens, width = x.shape[0], x.shape[1] // (2 if gated else 1)
    out = x.new_empty(tokens, width)
    launch(
        _activate, (tokens * ceil_div(width, ACTIVATION_TILE),), card_of(x.device),
        x, out, ACTIVATION=activation, GATED=gated, WIDTH=width, TILE=ACTIVATION_TILE,
    )  # fmt: skip
    return out


def quantize(
    x: Tensor | Fp8Rows, group: int, activation: Activation | None = None, gated: bool = False
) -> Fp8Rows:
    """Of contiguous x [T, N], or of its `activate`. No launch is needed if that was done before."""
    if isinstance(x, Fp8Rows):
        return x
    if isinstance(x, Normed) and x.fp8_rows.group == group:
        return x.fp8_rows
    width = x.shape[1] // (1 + gated)
    rows = empty_rows(x, width, group)
    tile = min(QUANTIZED_PIECE, power_of_two(rows.codes.shape[1]))
    launch(
        _quantize, (len(x),), card_of(x.device),
        x, rows.codes, rows.scales, ACTIVATION=activation, GATED=gated, WIDTH=width, TILE=tile,
        GROUP=group, num_warps=16 if width > tile else max(1, tile // 512),
    )  # fmt: skip
    return rows


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    """tl.sigmoid's exponential and division each spend instructions on subnormals."""
    root = tl.rsqrt(1.0 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        return x * _sigmoid(x)
    elif ACTIVATION == "gelu":
        return 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2 * sqrt(2 / pi).
        return x * _sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    else:
        tl.static_assert(ACTIVATION == "relu", "a clamped activation needs `gated_by`")
        return tl.maximum(x, 0.0)


@triton.jit
def gated_by(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if _is_clamped(ACTIVATION):
        gate = tl.minimum(gate, ACTIVATION.limit)
        up = tl.minimum(tl.maximum(up, -ACTIVATION.limit), ACTIVATION.limit)
        return (up + 1.0) * gate * _sigmoid(1.702 * gate)
    else:
        return activated(gate, ACTIVATION) * up


@triton.constexpr_function
def _is_clamped(activation: object) -> bool:
    return not isinstance(activation, str)


@triton.jit
def _add_norm(
    residual: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    update_weight: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    channels = tl.arange(0, TILE)
    real = channels < WIDTH
    places = tl.program_id(0).to(tl.int64) * WIDTH + channels
    gain = tl.load(weight + channels, real).to(tl.float32)
    await_inputs()
    x = tl.load(residual + places, real, other=0.0).to(tl.float32)
    if PARTS > 0:
        total = x if update_weight is None else tl.zeros_like(x)
        for part in tl.static_range(PARTS):
            first = part * tl.num_programs(0).to(tl.int64) * WIDTH
            total += tl.load(parts + first + places, real, other=0.0)
        if update_weight is None:
            x = total
        else:
            total *= tl.rsqrt(tl.sum(total * total, 0) / WIDTH + eps)
            x += total * tl.load(update_weight + channels, real, other=0.0)
        x = x.to(residual.dtype.element_ty)
        tl.store(residual + places, x, real)
        x = x.to(tl.float32)
    if bias is not None:
        x = tl.where(real, x - tl.sum(x, 0) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 0) / WIDTH + eps) * gain
    if bias is not None:
        x += tl.load(bias + channels, real)
    tl.store(out + places, x, real)
    if codes is not None:  # of the rounded values, so that fusing changes no result
        x = tl.where(real, x, 0.0).to(out.dtype.element_ty)
        store_rows((x,), tl.program_id(0).to(tl.int64), codes, scales, WIDTH, GROUP)


@triton.jit
def _activate(
    x: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    token = (tl.program_id(0) // TILES).to(tl.int64)
    channels = (tl.program_id(0) % TILES) * TILE + tl.arange(0, TILE)
    real = channels < WIDTH
    source = x + token * (2 * WIDTH if GATED else WIDTH) + channels
    await_inputs()
    y = _load_activated(source, real, ACTIVATION, GATED, WIDTH)
    tl.store(out + token * WIDTH + channels, y, real)


@triton.jit
def _quantize(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    row = x + token * (2 * WIDTH if GATED else WIDTH)
    await_inputs()
    pieces = ()
    for first in tl.static_range(0, WIDTH, TILE):
        channels = first + tl.arange(0, TILE)
        y = _load_activated(row + channels, channels < WIDTH, ACTIVATION, GATED, WIDTH)
        pieces += (y.to(x.dtype.element_ty),)
    store_rows(pieces, token, codes, scales, WIDTH, GROUP)


@triton.jit
def _load_activated(
    source: tl.tensor,
    real: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Zero where it is not real, since every activation takes zero to zero."""
    y = tl.load(source, real, other=0.0).to(tl.float32)
    if GATED:
        y = gated_by(y, tl.load(source + WIDTH, real, other=0.0).to(tl.float32), ACTIVATION)
    elif ACTIVATION is not None:
        y = activated(y, ACTIVATION)
    return y
