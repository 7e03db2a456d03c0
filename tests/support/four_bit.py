"""Random 4-bit layers, and the weights that they stand for by each format's definition."""

import torch

from sparsegen.kernels.layout import Linear, Packing

from .e4m3 import values_of

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def packed_layer(kind, group, *shape, device="cpu", bias=None, shuffled=False):
    """A layer or stack whose outputs are about as large as its inputs, and its float32 weights."""
    *rows, inputs = shape
    groups, size = -(-inputs // group), inputs**-0.5

    def draw(low, high, *shape):
        return torch.randint(low, high, shape, device=device, dtype=torch.uint8)

    codes, zeros, factors, order = draw(0, 16, *rows, groups, group), None, None, None
    values = torch.tensor(E2M1 + [-value for value in E2M1], device=device)[codes.long()]
    if kind == "nvfp4":  # zero and the subnormal scales are among them
        scales, factors = draw(0, 127, *rows, groups), draw(8, 16, *rows) * size / 3000
        gains = values_of(scales) * factors[..., None]
    elif kind == "mxfp4":
        scales = draw(123, 127, *rows, groups) - inputs.bit_length() // 2
        gains = 2.0 ** (scales.float() - 127)
    else:  # scales that both 16-bit types hold, so that only the products' own rounding is left
        scales = gains = (draw(1, 16, *rows, groups) * size / 64).bfloat16().float()
        zeros = draw(0, 16, *rows, groups) if kind == "uint4" else None
        values = codes.float() - (8 if zeros is None else zeros[..., None])
    weight = (values * gains[..., None]).flatten(-2)[..., :inputs]
    if shuffled:
        order = torch.rand(*rows[:-1], inputs, device=device).argsort()
        weight = weight.take_along_dim(order.argsort()[..., None, :], -1)
        order = order.int()
    codes = codes.flatten(-2)
    pairs = codes[..., ::2] + 16 * codes[..., 1::2]
    return Linear(pairs, bias, scales, group, Packing(kind, zeros, factors, order)), weight
