"""A gated MLP's first product over thousands of tokens, with its activation.

cuBLAS writes the gate and the up projection out, for another kernel to read back. Here only their
product leaves the registers, a fifth of the traffic.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ...layout import Activation
from ..launch import await_inputs, card_of, ceil_div, launch
from .pointwise import gated_by
from .tiles import ProductTiles

BAND = 16  # tiles of tokens that go through the weights together, and so share them in L2


def gated_product(x: Tensor, weight: Tensor, activation: Activation, tiles: ProductTiles) -> Tensor:
    """x [T, in] and weight [2 * out, in], the gate's rows first, give [T, out]."""
    (tokens, depth), outputs, card = x.shape, len(weight) // 2, card_of(x.device)
    out = x.new_empty(tokens, outputs)
    count = ceil_div(tokens, tiles.tokens) * ceil_div(outputs, tiles.outputs)
    describe = TensorDescriptor.from_tensor
    launch(
        _gated_product, (min(count, card.multiprocessors),), card,
        describe(x, [tiles.tokens, tiles.depth]),
        describe(weight.view(2, outputs, depth), [2, tiles.outputs, tiles.depth]),
        describe(out, [tiles.tokens, tiles.outputs]), tokens,
        OUTPUTS=outputs, DEPTH=depth, ACTIVATION=activation, BAND=BAND, tiles=tiles,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["token_count"])
def _gated_product(
    x: tl.tensor_descriptor,
    weight: tl.tensor_descriptor,
    out: tl.tensor_descriptor,
    token_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BAND: tl.constexpr,
    tiles: tl.constexpr,
) -> None:
    TOKENS: tl.constexpr = tiles.tokens
    WIDTH: tl.constexpr = tiles.outputs
    STEP: tl.constexpr = tiles.depth
    COLUMNS: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    rows = tl.cdiv(token_count, TOKENS)
    await_inputs()
    # Flattened, a tile's first loads are issued during the activation of the one before.
    for tile in tl.range(tl.program_id(0), rows * COLUMNS, tl.num_programs(0), flatten=True):
        first_row, within = tile // (BAND * COLUMNS) * BAND, tile % (BAND * COLUMNS)
        height = tl.minimum(rows - first_row, BAND)
        token, output = (first_row + within % height) * TOKENS, within // height * WIDTH
        acc = tl.zeros([TOKENS, 2 * WIDTH], tl.float32)
        for step in range(DEPTH // STEP):
            both = weight.load([0, output, step * STEP]).reshape(2 * WIDTH, STEP)
            acc = tl.dot(x.load([token, step * STEP]), both.T, acc)
        gate, up = acc.reshape(TOKENS, 2, WIDTH).permute(0, 2, 1).split()
        out.store([token, output], gated_by(gate, up, ACTIVATION).to(out.dtype))
