"""4-bit weights as a storage format. They are widened as they are read, so any device runs them.

| Kind         | A weight is                                   | Its scale is    |
|--------------|-----------------------------------------------|-----------------|
| int4, uint4  | (code - zero) * scale; int4's zero is 8       | a float         |
| nvfp4        | the e2m1 code * scale * its output's factor   | an e4m3 byte    |
| mxfp4        | the e2m1 code * scale                         | an e8m0 byte    |
"""

import torch
from torch import Tensor

from . import fp8
from .layout import Linear

MIDDLE = 8  # the zero of symmetric integer codes
WEIGHTS_AT_ONCE = 1 << 22  # bounds what widening holds beside its result


def nibbles(packed: Tensor) -> Tensor:
    """The uint8 codes in a tensor's last dimension, from each element's low bits to its high."""
    pairs = packed.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def paired(codes: Tensor) -> Tensor:
    """The inverse of `nibbles`."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def widened(layer: Linear, inputs: int, dtype: torch.dtype) -> Linear:
    """One matrix with plain weights [out, inputs], in the inputs' own order."""
    assert layer.packing
    order, (outputs, pairs) = layer.packing.order, layer.weight.shape
    out = layer.weight.new_empty(outputs, inputs, dtype=dtype)
    height = max(1, WEIGHTS_AT_ONCE // (2 * pairs))
    for first in range(0, outputs, height):
        rows = slice(first, first + height)
        values = _values(layer, rows)
        if order is not None:  # padding repeats an input, with a weight of zero
            values = values.new_zeros(len(values), inputs).index_add_(1, order, values)
        out[rows] = values[:, :inputs]
    return Linear(out, layer.bias)


def _values(layer: Linear, rows: slice) -> Tensor:
    assert layer.packing and layer.scales is not None
    packing, scales = layer.packing, layer.scales[rows, :, None]
    codes = nibbles(layer.weight[rows]).unflatten(1, (-1, layer.group))
    if packing.kind in ("int4", "uint4"):
        zeros = MIDDLE if packing.zeros is None else packing.zeros[rows, :, None]
        return codes.float().sub_(zeros).mul_(scales).flatten(1)
    if packing.factors is None:
        scales = scales.view(torch.float8_e8m0fnu).float()
    else:
        scales = fp8.decode(scales).float() * packing.factors[rows, None, None]
    # As a float16's sign, last two exponent bits and first mantissa bit, a code is 2^14 too small.
    bits = (codes << 4 & 0x80 | codes << 1 & 0x0E).short() << 8
    return bits.view(torch.half).float().mul_(2**14).mul_(scales).flatten(1)
