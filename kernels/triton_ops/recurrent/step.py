"""One token of each sequence, from its projections to its gated output, in one kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...delta_layout import DeltaInputs, DeltaWeights, States, StateSpans
from ..launch import await_inputs, card_of, launch, power_of_two
from .gates import constants, gated_norm, log_decay, piece, silu, unit

FOUR_WARPS_STATE = 128 * 128  # the largest that fits in their registers


def delta_step(
    inputs: DeltaInputs, weights: DeltaWeights, states: States, spans: StateSpans, out: Tensor
) -> None:
    """Carry each state past one token, and fill that token's row of out [T, Hv, V].

    Each state is read once and written once. A program takes a key head with all its value heads,
    so that no two programs share a history.
    """
    (qkv, ba, z), sizes = inputs, weights.sizes
    assert z is not None, "a single token's output is always wanted"
    # Through memory, or every warp would convolve all the channels that it multiplies by.
    convolved = qkv.new_empty(len(spans.spans), sizes.channels, dtype=torch.float32)
    launch(
        _delta_step, (sizes.key_heads, len(spans.spans)), card_of(out.device),
        qkv, qkv.stride(0), ba, ba.stride(0), z, z.stride(0), convolved, out,
        states.memory, states.starts, states.starts.stride(0), spans.spans,
        weights.convolution, weights.rates, weights.biases, weights.norm.weight, weights.norm.eps,
        **constants(sizes), TILE=power_of_two(sizes.head_channels), TAPS=sizes.taps,
        num_warps=8 if sizes.key_dim * sizes.value_dim > FOUR_WARPS_STATE else 4, num_stages=1,
    )  # fmt: skip


@triton.jit
def _delta_step(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    ba: tl.tensor,
    ba_stride: tl.tensor,
    z: tl.tensor,
    z_stride: tl.tensor,
    convolved: tl.tensor,
    out: tl.tensor,
    memory: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    spans: tl.tensor,
    convolution: tl.tensor,
    rates: tl.tensor,
    biases: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    HK: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * K + G * V
    key_head, span = tl.program_id(0), spans + 4 * tl.program_id(1)
    await_inputs()
    row, count = tl.load(span).to(tl.int64), tl.load(span + 1)
    source, target = tl.load(span + 2), tl.load(span + 3)
    if count == 0:
        return
    sources, targets = starts + source * starts_stride, starts + target * starts_stride
    reads, writes, history = source > 0, target > 0, HK * G + key_head
    old, new = piece(memory, sources + history), piece(memory, targets + history)
    x, taps = qkv + row * qkv_stride + key_head * WIDTH, convolution + key_head * WIDTH
    own = convolved + (tl.program_id(1) * HK + key_head) * WIDTH
    _convolve_token(x, taps, old, new, own, reads, writes, HK, K, WIDTH, TILE, TAPS)

    keys, values = tl.arange(0, K), tl.arange(0, V)
    cells = keys[:, None] * V + values[None, :]
    for member in tl.range(G, disable_licm=True):  # hoisted addresses would spill
        head = key_head * G + member
        matrix = tl.load(piece(memory, sources + head) + cells, reads, other=0.0)
        destination = piece(memory, targets + head)
        b, a = tl.load(ba + row * ba_stride + head), tl.load(ba + row * ba_stride + HK * G + head)
        gate = tl.load(z + row * z_stride + head * V + values)
        decay = tl.exp(log_decay(a, tl.load(rates + head), tl.load(biases + head)))
        k, v = tl.load(own + K + keys)[:, None], tl.load(own + 2 * K + member * V + values)
        matrix *= decay
        matrix += k * (tl.sigmoid(b.to(tl.float32)) * (v - tl.sum(matrix * k, 0)))[None, :]
        tl.store(destination + cells, matrix, writes)
        y = tl.sum(matrix * tl.load(own + keys)[:, None], 0) * K**-0.5
        y = gated_norm(y, gate, tl.load(norm_weight + values), eps, V)
        tl.store(out + (row * HK * G + head) * V + values, y)


@triton.jit
def _convolve_token(
    x: tl.tensor,
    convolution: tl.tensor,
    old: tl.tensor,
    new: tl.tensor,
    out: tl.tensor,
    reads: tl.tensor,
    writes: tl.tensor,
    HK: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """A key head's unit query, unit key and values. Its history moves on by the token."""
    channels = tl.arange(0, TILE)
    real, window = channels < WIDTH, ()
    for tap in tl.static_range(TAPS - 1):
        window += (tl.load(old + tap * WIDTH + channels, real & reads, other=0.0),)
    window += (tl.load(x + channels, real, other=0.0).to(tl.float32),)
    total = tl.zeros((TILE,), tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(convolution + tap * HK * WIDTH + channels, real, other=0.0)
        total += window[tap] * weight.to(tl.float32)
    y = silu(total)
    q, k = unit(tl.where(channels < K, y, 0.0)), unit(tl.where(channels // K == 1, y, 0.0))
    tl.store(out + channels, tl.where(channels < 2 * K, q + k, y), real)
    # Past here, every thread has read the old history and can see the output.
    tl.debug_barrier()
    for tap in tl.static_range(TAPS - 1):
        tl.store(new + tap * WIDTH + channels, window[tap + 1], real & writes)
