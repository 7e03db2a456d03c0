"""From 16-bit words of four 4-bit codes to weights, in the registers of the matrix units.

A *span* is the run of inputs that one int32 of scales serves: an integer group, or four FP4 groups.
Code n of a span's word c is its input n * span / 4 + c. So neighbouring words hold neighbouring
inputs, and each instruction works on two weights that the matrix units want in one register.

| Kind         | The int32 of scales                                   |
|--------------|-------------------------------------------------------|
| int4, uint4  | A float32, with the zero in its last four bits        |
| nvfp4        | Four unsigned e5m3 bytes, so that none is subnormal   |
| mxfp4        | Four e8m0 bytes                                       |

A code is never converted. Its bits are masked where they lie, or nearly, and read as a tiny float.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

# Where the sign and the lowest of three magnitude bits lie, for each FP4 code of a word. The first
# three are a shift away from their places in a bfloat16 or nearly so, and all 16 bits are used.
FP4_SIGNS = tl.constexpr((15, 12, 14, 13))
FP4_MAGNITUDES = tl.constexpr((6, 3, 0, 9))
# Bfloat16 weights come out this many powers of two too small, or their scales would overflow.
SHORTFALL = tl.constexpr(46)


@triton.jit
def unpack(
    words: tl.tensor, scales: tl.tensor, HALF: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """Weights [R, 2 * W] of one half of each span, from words [R, W] and scales [R, spans].

    They lack NVFP4's factors, and in bfloat16 they are 2^SHORTFALL too small.
    """
    ROWS: tl.constexpr = words.shape[0]
    WIDTH: tl.constexpr = words.shape[1]
    SPANS: tl.constexpr = scales.shape[1]
    words, scales = words.reshape(ROWS, SPANS, WIDTH // SPANS), scales[:, :, None]
    first = _weights(words, scales, 2 * HALF, KIND, dtype)
    second = _weights(words, scales, 2 * HALF + 1, KIND, dtype)
    return tl.join(first, second).permute(0, 1, 3, 2).reshape(ROWS, 2 * WIDTH)  # renames registers


@triton.jit
def inputs_of(HALF: tl.constexpr, WORDS: tl.constexpr, SPANS: tl.constexpr) -> tl.tensor:
    """[2 * WORDS], the inputs that `unpack` gives weights for."""
    RUN: tl.constexpr = 2 * WORDS // SPANS
    columns = tl.arange(0, 2 * WORDS)
    return (columns // RUN * 2 + HALF) * RUN + columns % RUN


@triton.jit
def _weights(
    words: tl.tensor, scales: tl.tensor, CODE: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    if KIND == "int4" or KIND == "uint4":
        return _integers(words, scales, CODE, KIND == "int4", dtype)
    else:
        return _floats(words, scales >> (8 * CODE) & 0xFF, CODE, KIND == "nvfp4", dtype)


@triton.jit
def _integers(
    words: tl.tensor,
    scales: tl.tensor,
    CODE: tl.constexpr,
    IS_SYMMETRIC: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    PLACE: tl.constexpr = 4 * (CODE % 2)  # in its byte
    SHIFT: tl.constexpr = -8 * (CODE // 2)
    gains = (scales if IS_SYMMETRIC else scales & -16).to(tl.float32, bitcast=True)
    zeros = 8 if IS_SYMMETRIC else scales & 15
    if dtype == tl.float32:
        return ((words >> (4 * CODE) & 15) - zeros).to(tl.float32) * gains
    else:
        # A bfloat16's last byte counts in steps of 2^-133. A float16 gets an exponent at which
        # the code counts in ones, as in FasterTransformer (Kim et al., 2022).
        BASE: tl.constexpr = 0 if dtype == tl.bfloat16 else 0x6400 - (PLACE << 10)
        UNIT: tl.constexpr = 2.0 ** (133 - PLACE - SHORTFALL) if dtype == tl.bfloat16 else 1.0
        codes = _field(words, SHIFT, 15 << PLACE, tl.full([1], BASE, tl.int16)).to(
            dtype, bitcast=True
        )
        if IS_SYMMETRIC and dtype == tl.bfloat16:  # 8 scales are exact, so one rounding is left
            offsets = gains * -(2.0 ** (3 - SHORTFALL))
            return _fma(codes, (gains * UNIT).to(dtype), offsets.to(dtype))
        else:
            if IS_SYMMETRIC:
                offsets = _constant(-8 - (1024 >> PLACE), dtype)
            else:
                offsets = (zeros << PLACE | BASE | 0x8000).to(tl.int16).to(dtype, bitcast=True)
            return _times(_fma(codes, _constant(1.0, dtype), offsets), (gains * UNIT).to(dtype))


@triton.jit
def _floats(
    words: tl.tensor,
    scales: tl.tensor,
    CODE: tl.constexpr,
    IS_E5M3: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """scales: a byte each"""
    PLACE: tl.constexpr = 6 if dtype == tl.bfloat16 else 9  # of the mantissa's first bit
    TO_SIGN: tl.constexpr = 15 - FP4_SIGNS[CODE]
    TO_PLACE: tl.constexpr = PLACE - FP4_MAGNITUDES[CODE]
    blank = tl.zeros([1], tl.int16)
    if TO_SIGN == TO_PLACE:
        codes = _field(words, TO_SIGN, 0x8000 | 7 << PLACE, blank)
    else:
        codes = _field(words, TO_PLACE, 7 << PLACE, _field(words, TO_SIGN, 0x8000, blank))
    if dtype == tl.bfloat16:  # the codes are 2^126 too small
        bias: tl.constexpr = 126 - SHORTFALL + (127 - 15 if IS_E5M3 else 0)
        gains = (scales << (4 if IS_E5M3 else 7)) + (bias << 7)
        return _times(codes.to(dtype, bitcast=True), gains.to(tl.int16).to(dtype, bitcast=True))
    else:  # and here 2^14
        values = _times(codes.to(tl.float16, bitcast=True), _constant(2.0**14, tl.float16))
        if IS_E5M3:
            gains = (scales << 7).to(tl.int16).to(tl.float16, bitcast=True)
        else:
            gains = (scales << 23).to(tl.float32, bitcast=True)
        return values.to(dtype) * gains if dtype == tl.float32 else _times(values, gains.to(dtype))


@triton.jit
def _field(words: tl.tensor, SHIFT: tl.constexpr, MASK: tl.constexpr, rest: tl.tensor) -> tl.tensor:
    """(words << SHIFT) & MASK | rest, two at a time. The mask hides what a neighbour shifts in."""
    if cuda_capability_geq(8, 0):
        SIDE: tl.constexpr = "l" if SHIFT > 0 else "r"
        code: tl.constexpr = (
            f"{{ .reg .b32 moved; sh{SIDE}.b32 moved, $1, {SHIFT if SHIFT > 0 else -SHIFT}; "
            f"lop3.b32 $0, moved, {MASK * 0x10001}, $2, 0xEA; }}"
        )
        return tl.inline_asm_elementwise(code, "=r,r,r", [words, rest], tl.int16, True, pack=2)
    else:
        moved = words.to(tl.int32) << SHIFT if SHIFT > 0 else words.to(tl.int32) >> -SHIFT
        return (moved & MASK).to(tl.int16) | rest


@triton.jit
def _fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """Two at a time, with subnormals."""
    if cuda_capability_geq(8, 0):
        PAIR: tl.constexpr = "bf16x2" if a.dtype == tl.bfloat16 else "f16x2"
        code: tl.constexpr = f"fma.rn.{PAIR} $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(code, "=r,r,r,r", [a, b, c], a.dtype, True, pack=2)
    elif a.dtype == tl.bfloat16:  # in the interpreter, whose casts lose subnormals
        bits = (_wide(a) * _wide(b) + _wide(c)).to(tl.int32, bitcast=True)
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).to(tl.int16).to(a.dtype, bitcast=True)
    else:
        return (a.to(tl.float32) * b + c).to(a.dtype)


@triton.jit
def _times(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return _fma(a, b, _constant(0.0, a.dtype))


@triton.jit
def _constant(VALUE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """A scalar that is computed would make the compiler pass the weights through shared memory."""
    return tl.full([1], VALUE, tl.float32).to(dtype)


@triton.jit
def _wide(x: tl.tensor) -> tl.tensor:
    return (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
