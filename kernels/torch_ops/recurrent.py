"""Gated DeltaNet, and the gate on the output of the attention layers between."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..delta_layout import (
    CHUNK,
    NO_STATE,
    UNIT_EPS,
    DeltaInputs,
    DeltaSizes,
    DeltaWeights,
    States,
    StateSpans,
)


def delta_step(
    inputs: DeltaInputs, weights: DeltaWeights, states: States, spans: StateSpans, out: Tensor
) -> None:
    rows, _, sources, targets = spans.spans[spans.spans[:, 1] > 0].long().unbind(1)
    matrices, history = _read(states, sources, weights.sizes)
    window = torch.cat([history, inputs.qkv[rows, None].float()], 1)
    q, k, v = _convolved(window, weights)
    beta, log_decay = _gates(inputs.ba[rows], weights)
    matrices *= log_decay.exp()[..., None, None]
    matrices.addcmul_(k.mT, (v - k @ matrices) * beta[..., None, None])
    _write(states, targets, matrices, window[:, 1:], weights.sizes)
    if inputs.z is not None:
        out[rows] = _gated((q @ matrices)[:, :, 0], inputs.z[rows], weights)


def delta_extend(
    inputs: DeltaInputs, weights: DeltaWeights, states: States, spans: StateSpans, out: Tensor
) -> None:
    for span in spans.spans[spans.spans[:, 1] > 0].long():
        (first, count), source, target = span[:2].tolist(), span[2:3], span[3:]
        rows = slice(first, first + count)
        matrices, history = _read(states, source, weights.sizes)
        window = torch.cat([history, inputs.qkv[None, rows].float()], 1)
        gates = (gate.T[None, ..., None] for gate in _gates(inputs.ba[rows], weights))
        chunks = (x.split(CHUNK, 2) for x in (*_convolved(window, weights), *gates))
        outputs = [_advance(matrices, *chunk) for chunk in zip(*chunks, strict=True)]
        _write(states, target, matrices, window[:, count:], weights.sizes)
        if inputs.z is not None:
            out[rows] = _gated(torch.cat(outputs, 2)[0].transpose(0, 1), inputs.z[rows], weights)


def gate_heads(x: Tensor, gates: Tensor) -> Tensor:
    return x * gates.sigmoid()


def _advance(
    matrices: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor
) -> Tensor:
    """Move the matrices past one chunk, in place, and return its outputs. All are [1, Hv, n, _]."""
    since_start = log_decay.cumsum(2)
    between = (since_start - since_start.mT).tril().exp().tril()
    entering, whole = since_start.exp(), since_start[:, :, -1:]
    overlaps, errors = beta * between * (k @ k.mT), beta * (v - entering * (k @ matrices))
    updates = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
    outputs = entering * (q @ matrices) + (between * (q @ k.mT)) @ updates
    matrices.mul_(whole.exp()).add_(k.mT @ (updates * (whole - since_start).exp()))
    return outputs


def _convolved(window: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values [B, Hv, n, _], of inputs [B, taps - 1 + n, channels]."""
    sizes, count = weights.sizes, window.shape[1] - weights.sizes.taps + 1
    total = window[:, :count] * weights.convolution[0]
    for tap in range(1, sizes.taps):
        total.addcmul_(window[:, tap : tap + count], weights.convolution[tap])
    heads = F.silu(total).unflatten(2, (sizes.key_heads, -1))
    q, k, v = heads.tensor_split([sizes.key_dim, 2 * sizes.key_dim], 3)
    q, k = (x * (x.square().sum(3, keepdim=True) + UNIT_EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(sizes.group, 2) for x in (q * sizes.key_dim**-0.5, k))
    v = v.reshape(*v.shape[:2], sizes.value_heads, sizes.value_dim)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _gates(ba: Tensor, weights: DeltaWeights) -> tuple[Tensor, Tensor]:
    b, a = ba.float().chunk(2, 1)
    return b.sigmoid(), -weights.rates * F.softplus(a + weights.biases)


def _gated(y: Tensor, z: Tensor, weights: DeltaWeights) -> Tensor:
    normed = F.rms_norm(y, y.shape[-1:], weights.norm.weight.float(), weights.norm.eps)
    return (normed * F.silu(z.float()).view_as(y)).to(z.dtype)


def _pieces(states: States, numbers: Tensor, sizes: DeltaSizes) -> list[tuple[Tensor, Tensor]]:
    """For matrices and for histories: a view with a row at every start, and these states' rows."""
    widths = sizes.key_dim * sizes.value_dim, (sizes.taps - 1) * sizes.head_channels
    starts = states.starts[numbers].tensor_split([sizes.value_heads], 1)
    return [(states.memory.unfold(0, n, 1), own) for n, own in zip(widths, starts, strict=True)]


def _read(states: States, sources: Tensor, sizes: DeltaSizes) -> tuple[Tensor, Tensor]:
    """Matrices [B, Hv, K, V] and histories [B, taps - 1, channels]."""
    matrices, history = (rows[starts] for rows, starts in _pieces(states, sources, sizes))
    matrices[sources == NO_STATE] = history[sources == NO_STATE] = 0
    history = history.unflatten(2, (-1, sizes.head_channels)).transpose(1, 2).flatten(2)
    return matrices.unflatten(2, (sizes.key_dim, -1)), history


def _write(
    states: States, targets: Tensor, matrices: Tensor, history: Tensor, sizes: DeltaSizes
) -> None:
    history = history.unflatten(2, (sizes.key_heads, -1)).transpose(1, 2)
    kept = targets != NO_STATE
    pieces = _pieces(states, targets[kept], sizes)
    for (rows, starts), values in zip(pieces, (matrices, history), strict=True):
        rows[starts] = (values if kept.all() else values[kept]).flatten(2)
