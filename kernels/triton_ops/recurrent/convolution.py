"""The causal convolution over spans of many tokens."""

import triton
import triton.language as tl
from torch import Tensor

from ...delta_layout import CHUNK, DeltaWeights, States, StateSpans
from ..launch import await_inputs, card_of, launch, power_of_two
from .gates import constants, piece, silu, unit

ROWS_AT_ONCE = 8


def convolve(qkv: Tensor, weights: DeltaWeights, states: States, spans: StateSpans) -> Tensor:
    """Activated values and scaled queries and keys [T, channels]. It moves the histories on."""
    assert spans.chunks is not None, "spans of many tokens come with their chunks"
    sizes, out = weights.sizes, qkv.new_empty(qkv.shape)
    launch(
        _convolve, (sizes.key_heads * (2 + sizes.group), len(spans.chunks)), card_of(qkv.device),
        qkv, qkv.stride(0), out, weights.convolution,
        states.memory, states.starts, states.starts.stride(0), spans.spans, spans.chunks,
        **constants(sizes), TAPS=sizes.taps, TAP_TILE=power_of_two(sizes.taps),
        CHUNK=CHUNK, ROWS=ROWS_AT_ONCE, num_stages=1,
    )  # fmt: skip
    return out


@triton.jit
def find_chunk(
    spans: tl.tensor, chunks: tl.tensor, CHUNK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The program's span, the place of its chunk in that, and its tokens: 0 for padding."""
    chunk = chunks + 2 * tl.program_id(1)
    span, place = spans + 4 * tl.load(chunk), (tl.load(chunk + 1) - 1) * CHUNK
    return span, place, tl.where(place < 0, 0, tl.minimum(tl.load(span + 1) - place, CHUNK))


@triton.jit
def _convolve(
    qkv: tl.tensor,
    stride: tl.tensor,
    out: tl.tensor,
    convolution: tl.tensor,
    memory: tl.tensor,
    starts: tl.tensor,
    starts_stride: tl.tensor,
    spans: tl.tensor,
    chunks: tl.tensor,
    HK: tl.constexpr,
    G: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    TAPS: tl.constexpr,
    TAP_TILE: tl.constexpr,
    CHUNK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes one chunk of a query head, a key head or a value head."""
    WIDTH: tl.constexpr = 2 * K + G * V
    key_head, part = tl.program_id(0) // (2 + G), tl.program_id(0) % (2 + G)
    await_inputs()
    span, place, tokens = find_chunk(spans, chunks, CHUNK)
    if tokens == 0:
        return
    first, count = tl.load(span).to(tl.int64), tl.load(span + 1)
    source, target = tl.load(span + 2), tl.load(span + 3)
    offset = tl.where(part < 2, part * K, 2 * K + (part - 2) * V)
    channels = tl.arange(0, K if K > V else V)[None, :]
    is_own = (channels < tl.where(part < 2, K, V)) | (K == V)
    columns = key_head * WIDTH + offset + channels
    x, histories = qkv + first * stride + columns, starts + HK * G + key_head
    old = piece(memory, histories + source * starts_stride) + offset + channels

    for done in range(0, tokens, ROWS):
        places = place + done + tl.arange(0, ROWS)[:, None]
        real = (places < count) & is_own
        # In the inputs' shape, so that both are laid out alike among the threads.
        weights = tl.broadcast_to(convolution + columns, real.shape)
        total = tl.zeros(real.shape, tl.float32)
        for tap in tl.static_range(TAPS):
            seen = places + (tap + 1 - TAPS)
            inputs = tl.load(x + seen.to(tl.int64) * stride, real & (seen >= 0), other=0.0)
            weight = tl.load(weights + tap * HK * WIDTH, real, other=0.0)
            total += inputs.to(tl.float32) * weight.to(tl.float32)
        if (place + done < TAPS - 1) & (source > 0):
            for tap in tl.static_range(TAPS - 1):
                is_past = real & (places + tap < TAPS - 1)
                past = tl.load(old + (places + tap) * WIDTH, is_past, other=0.0)
                weight = tl.load(weights + tap * HK * WIDTH, real, other=0.0)
                total += past * weight.to(tl.float32)
        y = silu(total)
        if part < 2:
            y = unit(y) * tl.where(part == 0, K**-0.5, 1.0)
        tl.store(out + (first + places) * (HK * WIDTH) + columns, y, real)

    # Only the first chunk reads the old history, so it alone can safely write the new one.
    if (place == 0) & (target > 0):
        taps = tl.arange(0, TAP_TILE)[:, None]
        kept, last = (taps < TAPS - 1) & is_own, count + taps - (TAPS - 1)
        fed = tl.load(x + last.to(tl.int64) * stride, kept & (last >= 0), other=0.0)
        older = tl.load(old + (count + taps) * WIDTH, kept & (last < 0) & (source > 0), other=0.0)
        new = piece(memory, histories + target * starts_stride) + offset + channels
        tl.debug_barrier()
        tl.store(new + taps * WIDTH, fed.to(tl.float32) + older, kept)
