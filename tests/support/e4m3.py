"""FP8 e4m3 from its definition (Micikevicius et al., arXiv 2209.05433), with no library's cast.

A sign, 4 bits of exponent with a bias of 7, and 3 of mantissa. There are subnormals and no
infinities, and only the code with all seven lower bits set is NaN.
"""

import math

import torch

NAN, SIGN = 0x7F, 0x80


def _value(code):
    sign, exponent, mantissa = -1 if code & SIGN else 1, code >> 3 & 15, code & 7
    if code & NAN == NAN:
        return math.nan
    if exponent == 0:
        return sign * (mantissa / 8) * 2**-6
    return sign * (1 + mantissa / 8) * 2 ** (exponent - 7)


VALUES = torch.tensor([_value(code) for code in range(256)])
MIDPOINTS = (VALUES[: NAN - 1] + VALUES[1:NAN]) / 2
LARGEST = _value(NAN - 1)


def values_of(codes):
    """float32, from uint8."""
    return VALUES.to(codes.device)[codes.long()]


def codes_of(values):
    """The nearest codes, as uint8. A tie goes to the even one, and what is too large saturates."""
    sizes, midpoints = values.float().abs().contiguous(), MIDPOINTS.to(values.device)
    down, up = (torch.bucketize(sizes, midpoints, right=right) for right in (False, True))
    codes = torch.where(down % 2 == 0, down, up).masked_fill(sizes.isnan(), NAN)
    return (codes + SIGN * values.signbit()).byte()
