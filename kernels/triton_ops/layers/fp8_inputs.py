"""Activations as FP8 codes, with a scale for each token, or for each token and group of inputs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import fp8
from ...layout import Fp8Rows
from ..fp8 import LARGEST, encode
from ..launch import ceil_div

LEAST_PEAK = tl.constexpr(fp8.LEAST_PEAK)
ROW_MULTIPLE = tl.constexpr(fp8.INPUT_BLOCK)  # codes are padded to this, as weights are


class Normed(Tensor):
    """A norm's result, which has been quantised on its way. Its codes follow no later write.

    Routers and adapters read it as any tensor, and what they derive from it is a plain one.
    """

    fp8_rows: Fp8Rows
    __torch_function__ = torch._C._disabled_torch_function_impl  # pyright: ignore


def empty_rows(like: Tensor, width: int, group: int) -> Fp8Rows:
    padded = ceil_div(width, ROW_MULTIPLE.value) * ROW_MULTIPLE.value
    codes = like.new_empty(len(like), padded, dtype=torch.uint8)
    scales = like.new_empty(len(like), padded // (group or padded), dtype=torch.float32)
    return Fp8Rows(codes, scales, group, like.dtype)


def with_rows(values: Tensor, rows: Fp8Rows) -> Normed:
    normed = values.as_subclass(Normed)
    normed.fp8_rows = rows
    return normed


@triton.jit
def store_rows(
    pieces: tl.tuple,
    token: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Quantise one token's row, given as equal pieces with zeros past its end."""
    TILE: tl.constexpr = pieces[0].shape[0]
    PADDED: tl.constexpr = (WIDTH + ROW_MULTIPLE - 1) // ROW_MULTIPLE * ROW_MULTIPLE
    gain = 1.0
    if GROUP == 0:
        sizes = tl.abs(pieces[0])
        for piece in tl.static_range(1, len(pieces)):
            sizes = tl.maximum(sizes, tl.abs(pieces[piece]))
        scale = _scale_of(tl.max(sizes.to(tl.float32), 0))
        tl.store(scales + token, scale)
        gain = tl.div_rn(1.0, scale)
    for piece in tl.static_range(len(pieces)):
        x = pieces[piece].to(tl.float32)
        if GROUP == 0:
            x *= gain
        else:
            x = x.reshape(TILE // GROUP, GROUP)
            own = _scale_of(tl.max(tl.abs(x), 1))
            groups = piece * (TILE // GROUP) + tl.arange(0, TILE // GROUP)
            tl.store(scales + token * (PADDED // GROUP) + groups, own, groups < PADDED // GROUP)
            x = (x * tl.div_rn(1.0, own)[:, None]).reshape(TILE)
        channels = piece * TILE + tl.arange(0, TILE)
        tl.store(codes + token * PADDED + channels, encode(x), channels < PADDED)


@triton.jit
def _scale_of(peaks: tl.tensor) -> tl.tensor:
    return tl.maximum(peaks, LEAST_PEAK) * (1.0 / LARGEST)
