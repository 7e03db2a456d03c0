"""The inner loop of a product of FP8 weights and FP8 inputs.

Hopper's FP8 units keep only about 14 bits of a running sum (DeepSeek-V3's report, section 3.3.2).
So each step starts from zero, and is added to a float32 total.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from ..fp8 import decode
from ..launch import await_inputs, prefetch_rows

LEAST_STEP = tl.constexpr(32)  # of an FP8 matrix instruction


@triton.jit
def multiply_codes(
    weight: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    tokens: tl.tensor,
    first: tl.tensor,
    steps: tl.tensor,
    matrix: tl.constexpr,
    tiles: tl.constexpr,
) -> tl.tuple:
    """As `multiply`, with int64 `tokens` [1, TOKENS]. No step crosses a group's edge."""
    STEP: tl.constexpr = tiles.depth
    GROUP: tl.constexpr = matrix.input_group
    OUTPUTS: tl.constexpr = rows.shape[0]
    TOKENS: tl.constexpr = tokens.shape[1]
    if matrix.gated:  # one product does both. A thread holds rows 8 apart, so it gets whole pairs.
        pairs = tl.join(rows, rows + matrix.outputs).reshape(OUTPUTS // 8, 8, 2)
        rows = pairs.permute(0, 2, 1).reshape(2 * OUTPUTS, 1)
    if tiles.prefetched:
        prefetch_rows(weight + rows * matrix.stride, first, tiles.prefetched, matrix.stride)
    if cuda_capability_geq(8, 9):  # as another type, a tile would pass through registers
        weight = weight.to(tl.pointer_type(tl.float8e4nv))
        x = x.to(tl.pointer_type(tl.float8e4nv))
    inner = tl.arange(0, LEAST_STEP if STEP < LEAST_STEP else STEP)
    weights = weight + rows * matrix.stride + first + inner[None, :]
    inputs = x + tokens * matrix.stride + first + inner[:, None]
    acc = tl.zeros([rows.shape[0], TOKENS], tl.float32)
    await_inputs()
    IS_ROOMY: tl.constexpr = TOKENS <= 32  # or held scales would crowd out a resident program
    if GROUP == 0 and IS_ROOMY:
        gains, x_gains = tl.load(scales + rows), tl.load(x_scales + tokens)
    tl.assume(steps > 0)
    for step in tl.range(steps, num_stages=tiles.stages):  # so the scales are fetched ahead too
        tile, columns = _load(weights, inner[None, :], STEP), _load(inputs, inner[:, None], STEP)
        partial = tl.dot(tile, columns)
        if GROUP != 0:
            start = first + step * STEP
            block = tl.minimum(start // matrix.group, matrix.scales - 1)
            partial *= tl.load(x_scales + tokens * (matrix.stride // GROUP) + start // GROUP)
            acc += partial * tl.load(scales + rows * matrix.scales + block)
        else:
            acc += partial
        weights += STEP
        inputs += STEP
    if GROUP == 0:
        if not IS_ROOMY:
            gains, x_gains = tl.load(scales + rows), tl.load(x_scales + tokens)
        acc = acc * gains * x_gains
    if matrix.gated:
        acc = acc.reshape(OUTPUTS // 8, 2, 8, TOKENS).permute(0, 2, 3, 1)
        return acc.reshape(OUTPUTS, TOKENS, 2).split()
    else:
        return acc, acc


@triton.jit
def _load(places: tl.tensor, inner: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    codes = tl.load(places) if STEP >= LEAST_STEP else tl.load(places, inner < STEP, other=0.0)
    return codes if cuda_capability_geq(8, 9) else decode(codes)
