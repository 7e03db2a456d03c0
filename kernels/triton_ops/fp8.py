"""FP8 codes inside kernels. They travel as integers: Triton has no e4m3 type before sm_89."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from .. import fp8

LARGEST = tl.constexpr(fp8.LARGEST)
LEAST_SCALE = tl.constexpr(fp8.LEAST_SCALE)
MOST_SCALE = tl.constexpr(fp8.MOST_SCALE)


@triton.jit
def _as_float16(words: tl.tensor) -> tl.tensor:
    """The code in each int16's high byte, over 256."""
    return ((words >> 1) & -0x4080).to(tl.float16, bitcast=True)


@triton.jit
def decode(codes: tl.tensor) -> tl.tensor:
    if cuda_capability_geq(8, 9):
        return codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        return _as_float16(codes.to(tl.int16) << 8) * 256


@triton.jit
def decode_byte(words: tl.tensor, BYTE: tl.constexpr) -> tl.tensor:
    """`decode` of one byte of each int16."""
    if cuda_capability_geq(8, 9):
        code: tl.constexpr = (
            f"{{ .reg .b32 both; .reg .b16 pair; prmt.b32 both, $1, 0, {0x20 + 0x11 * BYTE}; "
            "cvt.u16.u32 pair, both; cvt.rn.f16x2.e4m3x2 $0, pair; }"
        )
        return tl.inline_asm_elementwise(code, "=r,r", [words], tl.float16, is_pure=True, pack=2)
    else:
        return _as_float16(words << (8 - 8 * BYTE)) * 256


@triton.jit
def quantize_rows(rows: tl.tensor, peaks: tl.tensor) -> tl.tuple:
    """The codes and scales of float32 rows whose largest magnitudes are `peaks`."""
    scales = tl.clamp(peaks / LARGEST, LEAST_SCALE, MOST_SCALE)
    return _nearest(tl.abs(rows) / scales, rows < 0), scales


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The nearest codes to float32 values."""
    if cuda_capability_geq(8, 9):
        return x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        return _nearest(tl.abs(x), x < 0)


@triton.jit
def _nearest(sizes: tl.tensor, is_negative: tl.tensor) -> tl.tensor:
    # Times 2^-120, a float32 has the code's exponent, subnormals included. Round half to even.
    bits = (tl.minimum(sizes, LARGEST) * 2.0**-120).to(tl.int32, bitcast=True)
    codes = (bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    return (codes | tl.where(is_negative, 0x80, 0)).to(tl.uint8)


@triton.jit
def widen_byte(
    words: tl.tensor, scales: tl.tensor, BYTE: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """The weights whose codes are one byte of each int16, given their float32 scales."""
    if cuda_capability_geq(8, 0) and dtype != tl.float32:
        # Two at a time. A code's bits are moved into place, and its scale mends the exponent.
        SHIFT: tl.constexpr = 4 if dtype == tl.bfloat16 else 1
        PAIR: tl.constexpr = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
        MASK: tl.constexpr = (0x7F00 >> SHIFT) * 0x10001
        code: tl.constexpr = (
            f"{{ .reg .b32 sign, size, zero; shl.b32 sign, $1, {8 - 8 * BYTE}; "
            f"shr.b32 size, sign, {SHIFT}; and.b32 size, size, {MASK}; "
            "lop3.b32 size, sign, 0x80008000, size, 0xEA; mov.b32 zero, 0x80008000; "
            f"fma.rn.{PAIR} $0, size, $2, zero; }}"
        )
        gains = (scales * (2.0**120 if dtype == tl.bfloat16 else 256.0)).to(dtype)
        return tl.inline_asm_elementwise(code, "=r,r,r", [words, gains], gains.dtype, True, pack=2)
    else:
        return (_as_float16(words << (8 - 8 * BYTE)).to(tl.float32) * (scales * 256)).to(dtype)
