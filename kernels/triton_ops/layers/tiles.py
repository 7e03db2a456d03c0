"""The products' tile sizes.

Hopper's were measured on an H100. Dense 4-bit tiles were timed at 8, 32, 64, 128 and 256 tokens,
and the rest follow from those. The tiles of other cards only have to fit.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from ..launch import Card, ceil_div, power_of_two
from .four_bit import SLAB_INPUTS, SLAB_WORDS
from .matrix import Matrix

T = TypeVar("T")
ANY = math.inf  # number of tokens


@dataclass(frozen=True)
class ProductTiles:
    tokens: int
    outputs: int
    depth: int  # stored elements in a step
    warps: int
    stages: int
    parts: int = 1  # runs that the inner dimension is cut into
    prefetched: int = 0  # before its inputs: a row's slabs of 4-bit weights, or bytes of others


SMALLEST = ProductTiles(16, 64, 32, warps=4, stages=2)


class BatchTiles(NamedTuple):
    tokens: int
    main: int  # outputs
    rest: int  # more of them, or 0
    parts: int  # runs that the inner dimension is cut into
    warps: int
    stages: int


class PackedTiles(NamedTuple):
    """Of a product with 4-bit weights."""

    tokens: int
    rows: int  # of weights, a gate's and an up projection's together
    slabs: int  # in a step, if that divides a row
    warps: int
    stages: int
    resident: int = 1  # a product is split until each multiprocessor has this many programs


# Each table goes by the most tokens that a tile serves, or that an expert gets on average.
PACKED_TILES: dict[str, dict[float, PackedTiles]] = {
    "wide": {  # matrices with 128 rows for every multiprocessor
        8: PackedTiles(8, 64, 2, 4, 4),
        16: PackedTiles(16, 128, 1, 4, 5),
        32: PackedTiles(32, 128, 1, 4, 4),
        64: PackedTiles(64, 128, 1, 4, 3),
        192: PackedTiles(64, 128, 1, 4, 4),
        256: PackedTiles(128, 128, 1, 8, 4),
        ANY: PackedTiles(128, 256, 1, 8, 4),
    },
    "narrow": {
        8: PackedTiles(8, 64, 2, 4, 6),
        16: PackedTiles(16, 64, 2, 4, 5),
        32: PackedTiles(32, 64, 2, 4, 5),
        64: PackedTiles(32, 64, 2, 4, 4),
        128: PackedTiles(64, 128, 1, 8, 5),
        ANY: PackedTiles(128, 128, 1, 8, 4),
    },
    "split": {  # narrow ones whose result may come in parts
        8: PackedTiles(8, 64, 2, 4, 6, resident=3),
        16: PackedTiles(16, 64, 2, 4, 4, resident=3),
        32: PackedTiles(32, 128, 1, 4, 5, resident=2),
        64: PackedTiles(64, 128, 1, 4, 4, resident=2),
        ANY: PackedTiles(128, 128, 1, 8, 4),
    },
    "experts": {
        3: PackedTiles(8, 128, 1, 4, 5),
        12: PackedTiles(16, 128, 1, 4, 4),
        36: PackedTiles(32, 128, 1, 4, 4),
        128: PackedTiles(64, 128, 1, 4, 4),
        768: PackedTiles(128, 256, 1, 8, 4),
        ANY: PackedTiles(256, 128, 1, 8, 3),
    },
}
SMALLEST_PACKED = PackedTiles(16, 64, 1, 4, 2)
MODEST_EXPERT_TILES: dict[float, ProductTiles] = {
    10: ProductTiles(16, 64, 64, 4, 3),
    24: ProductTiles(32, 64, 64, 4, 3),
    64: ProductTiles(64, 64, 64, 4, 3),
}
EXPERT_TILES: dict[str, dict[float, ProductTiles]] = {
    "gated": {
        10: ProductTiles(16, 64, 128, 4, 4),
        24: ProductTiles(32, 64, 128, 4, 4),
        64: ProductTiles(64, 64, 128, 4, 4),
        ANY: ProductTiles(128, 128, 64, 8, 4),
    },
    "down": {
        10: ProductTiles(16, 64, 128, 4, 3),
        24: ProductTiles(32, 64, 128, 4, 3),
        64: ProductTiles(64, 128, 64, 4, 3),
        ANY: ProductTiles(128, 256, 64, 8, 4),
    },
    "fp8": MODEST_EXPERT_TILES | {ANY: ProductTiles(128, 128, 64, 8, 3)},
    "other cards": MODEST_EXPERT_TILES | {ANY: MODEST_EXPERT_TILES[64]},
}
GATED_BATCHES = BatchTiles(128, 128, 0, 1, 8, 4), BatchTiles(128, 128, 16, 1, 8, 4)
WIDENING_TOKENS = 1024  # more make up for a half-precision copy of coded weights, for cuBLAS
LONG_PREFILL = 4096  # tokens, from which a product takes in the small operation after it
MOST_PARTS = 8
# Memory is idle during the small kernel before a product, and could deliver about this much.
PREFETCHED_BYTES = 8 << 20
PREFETCHING_TOKENS = 64  # at most


def gated_tiles(tokens: int, outputs: int, depth: int, card: Card) -> ProductTiles | None:
    """For a prefill's gated product in half precision, or None where cuBLAS is to do it."""
    if not card.is_hopper or tokens < LONG_PREFILL or depth % 64 or outputs % 16:
        return None
    return ProductTiles(128, 128, 64, warps=8, stages=4)


def product_tiles(
    tokens: int, matrix: Matrix, card: Card, split: bool
) -> ProductTiles | BatchTiles | None:
    """Tiles for a half-precision product, or None where cuBLAS is at least as fast."""
    if matrix.scales and tokens > WIDENING_TOKENS:
        return None
    if matrix.kind:
        return _four_bit_tiles(tokens, matrix, card, split)
    if matrix.scales:
        return _fp8_tiles(tokens, matrix, card, split)
    depth, gated = matrix.depth, matrix.gated
    if not card.is_hopper or depth % 128 or tokens > (256 if depth <= 4096 else 64):
        return None
    if ceil_div(matrix.outputs, 64) <= card.multiprocessors:
        tiles = _one_wave(tokens, matrix, card, split)
        return replace(tiles, prefetched=512) if tiles and tokens <= 16 else tiles
    if tokens <= 16:
        return ProductTiles(16, 64, 128, warps=4, stages=3, prefetched=256)
    # A wave for each tile of tokens. cuBLAS would spend less on a second that is far from full.
    is_batch = gated and (64 < tokens <= 128 or tokens > 224)
    if is_batch and (batch := first_in_a_wave(GATED_BATCHES, 1, matrix, card, least=0.9)):
        return batch
    return ProductTiles(_width(tokens), 64, 64, 4, stages=3) if gated and tokens <= 128 else None


def first_in_a_wave(
    choices: tuple[BatchTiles, ...], tokens: int, matrix: Matrix, card: Card, least: float
) -> BatchTiles | None:
    """The first whose programs make one wave, if they fill at least this share of it."""
    for tiles in choices:
        columns = ceil_div(matrix.outputs, tiles.main + tiles.rest)
        programs = ceil_div(tokens, tiles.tokens) * columns * tiles.parts
        if programs <= card.multiprocessors:
            return tiles if programs >= least * card.multiprocessors else None
    return None


def _width(tokens: int) -> int:
    return max(16, min(64, power_of_two(tokens)))


def _one_wave(tokens: int, matrix: Matrix, card: Card, split: bool) -> ProductTiles | None:
    """64 outputs to a program, and one program on as many multiprocessors as can be."""
    columns = ceil_div(matrix.outputs, 64)
    for parts in (4, 2) if split and matrix.depth >= 1024 else (1,):
        for tile in (16, 32, 64):
            programs = ceil_div(tokens, tile) * columns * parts
            if tile <= _width(tokens) and programs <= card.multiprocessors:
                return ProductTiles(tile, 64, 128, 4, stages=4 if matrix.gated else 6, parts=parts)
    return None


def _has_fine_scales(matrix: Matrix) -> bool:
    """If a step could cross a block's edge, it loads a scale for every weight."""
    return matrix.scales > 1 and matrix.group % 128 != 0


def _fp8_tiles(tokens: int, matrix: Matrix, card: Card, split: bool) -> ProductTiles:
    if _has_fine_scales(matrix):
        return SMALLEST
    if card.is_hopper and (tiles := _one_wave(tokens, matrix, card, split)):
        if tiles.tokens > 16 or matrix.stride % 128:
            return replace(tiles, depth=64, stages=6)
        return replace(tiles, stages=8 if split else 5)
    if tokens <= 64 or not card.is_hopper:
        return ProductTiles(_width(tokens), 64, 64, warps=4, stages=3)
    parts = 2 if split and matrix.depth >= 1024 else 1
    programs = ceil_div(tokens, 128) * ceil_div(matrix.outputs, 128) * parts
    # The smaller tile runs two to a multiprocessor, which softens a last wave that is half empty.
    is_small = card.multiprocessors < programs < 2 * card.multiprocessors and not matrix.gated
    return ProductTiles(64 if is_small else 128, 128, 64, warps=8, stages=3, parts=parts)


def serving(table: dict[float, T], tokens: float) -> T:
    return next(tiles for most, tiles in table.items() if tokens <= most)


def _four_bit_tiles(tokens: int, matrix: Matrix, card: Card, split: bool) -> ProductTiles:
    is_wide = matrix.all_rows >= 128 * card.multiprocessors
    choice = serving(PACKED_TILES["wide" if is_wide else "split" if split else "narrow"], tokens)
    tiles, parts = _fitted(choice, matrix, card), 1
    if split:
        programs = ceil_div(tokens, tiles.tokens) * ceil_div(matrix.outputs, tiles.outputs)
        steps = matrix.stride // tiles.depth  # a part should have a few, to fill its pipeline
        room = choice.resident * card.multiprocessors // programs
        parts = max(1, min(room, steps // 3, MOST_PARTS))
    slabs = PREFETCHED_BYTES // (matrix.all_rows * SLAB_INPUTS // 2)
    slabs = min(slabs, matrix.stride // SLAB_WORDS.value) // parts
    is_worth_it = card.is_hopper and slabs and tokens <= PREFETCHING_TOKENS
    return replace(tiles, parts=parts, prefetched=power_of_two(slabs) if is_worth_it else 0)


def _fitted(choice: PackedTiles, matrix: Matrix, card: Card) -> ProductTiles:
    """The choice, cut to fit the matrix and the card."""
    tokens, rows, slabs, warps, stages, _ = choice
    if not card.is_hopper:
        tokens, rows, slabs, warps = _width(tokens), 64, 1, 4
    if matrix.scales > 2:  # with 8 tokens, such short spans would pass through shared memory
        tokens = max(tokens, 16)
    slabs = math.gcd(slabs, matrix.stride // SLAB_WORDS.value)
    outputs, depth = rows // (1 + matrix.gated), slabs * SLAB_WORDS.value
    stage_bytes = slabs * (SLAB_INPUTS * (2 * tokens + rows // 2) + 4 * rows * matrix.scales)
    stages = min(stages, card.shared_bytes // stage_bytes)
    return ProductTiles(tokens, outputs, depth, warps, stages)


def expert_tiles(
    tokens_each: float, matrix: Matrix, element_bytes: int, card: Card
) -> ProductTiles:
    """For experts that get this many tokens on average."""
    if matrix.kind:
        choice = serving(PACKED_TILES["experts"], tokens_each)
        return _fitted(SMALLEST_PACKED if element_bytes > 2 else choice, matrix, card)
    if element_bytes > 2 or _has_fine_scales(matrix):
        return SMALLEST
    kind = "fp8" if matrix.scales else "gated" if matrix.gated else "down"
    return serving(EXPERT_TILES[kind if card.is_hopper else "other cards"], tokens_each)
