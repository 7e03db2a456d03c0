"""The tiles of products of FP8 weights and FP8 inputs, and where cuBLAS takes over.

Those of batches were measured on an H100. Those for up to 16 tokens read weights as the measured
tiles of FP8 weights alone do, and the others follow from counts of bytes and registers.
"""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

from ..launch import Card, ceil_div, power_of_two
from .matrix import Matrix
from .tiles import (
    ANY,
    GATED_BATCHES,
    MOST_PARTS,
    PREFETCHED_BYTES,
    PREFETCHING_TOKENS,
    BatchTiles,
    ProductTiles,
    first_in_a_wave,
    serving,
)

# Matrices with 128 rows for every multiprocessor; others; and others whose result may be in parts.
Kind = Literal["wide", "narrow", "split", "experts"]


class CodeTiles(NamedTuple):
    tokens: int
    rows: int  # of weights, a gate's and an up projection's together
    depth: int  # if that divides a row, and lies within a group
    warps: int
    stages: int


# With a scale for each token and output, a step of more than a few tokens takes the tiles of a
# batch, or else goes to cuBLAS.
FEW_TOKENS, BATCH_TOKENS = 64, 384
LONG_SUM = 8192  # inputs, which are worth cutting into parts
LEAST_WAVE = 0.6  # of the multiprocessors
SHORT_SUMS = BatchTiles(64, 64, 0, 1, 4, 8), BatchTiles(64, 128, 0, 1, 4, 8)
LONG_SUMS = BatchTiles(128, 64, 0, 2, 8, 8), BatchTiles(128, 128, 0, 2, 8, 7)
# By the most tokens that they serve, or that an expert gets on average.
CODE_TILES: dict[Kind, dict[float, CodeTiles]] = {
    "wide": {
        16: CodeTiles(16, 128, 128, 4, 4),
        32: CodeTiles(32, 128, 128, 4, 3),
        64: CodeTiles(64, 128, 128, 4, 3),
        ANY: CodeTiles(128, 128, 128, 8, 4),
    },
    "narrow": {
        16: CodeTiles(16, 64, 256, 4, 5),
        32: CodeTiles(32, 64, 256, 4, 5),
        64: CodeTiles(64, 64, 256, 4, 5),
        128: CodeTiles(128, 64, 128, 4, 6),
        ANY: CodeTiles(128, 128, 128, 8, 4),
    },
    "split": {
        16: CodeTiles(16, 64, 256, 4, 8),
        32: CodeTiles(32, 64, 256, 4, 7),
        64: CodeTiles(64, 64, 256, 4, 5),
        ANY: CodeTiles(128, 128, 128, 8, 5),
    },
    "experts": {
        10: CodeTiles(16, 128, 128, 4, 4),
        24: CodeTiles(32, 128, 128, 4, 3),
        64: CodeTiles(64, 128, 128, 4, 3),
        ANY: CodeTiles(128, 128, 128, 8, 4),
    },
}


def kind_of(matrix: Matrix, card: Card, split: bool) -> Kind:
    is_wide = matrix.outputs * (1 + matrix.gated) >= 128 * card.multiprocessors
    return "wide" if is_wide else "split" if split else "narrow"


def most_registers(tiles: ProductTiles, matrix: Matrix, kind: Kind) -> int | None:
    """Three programs then fit a multiprocessor, so a 7B model's widest matrix takes one wave."""
    return (
        168 if (kind, tiles.tokens, tiles.warps, matrix.input_group) == ("wide", 64, 4, 0) else None
    )


def batch_tiles(tokens: int, matrix: Matrix, card: Card, kind: Kind) -> BatchTiles | None:
    """None where they would leave many multiprocessors idle, and cuBLAS is faster."""
    if not card.is_hopper or tokens > BATCH_TOKENS:
        return None
    if matrix.gated:  # a wave for each tile of tokens
        return first_in_a_wave(GATED_BATCHES, 1, matrix, card, LEAST_WAVE)
    choices = LONG_SUMS if kind == "split" and matrix.depth >= LONG_SUM else SHORT_SUMS
    return first_in_a_wave(choices, tokens, matrix, card, LEAST_WAVE)


def code_tiles(tokens: float, matrix: Matrix, card: Card, kind: Kind) -> ProductTiles:
    tile, rows, depth, warps, stages = serving(CODE_TILES[kind], tokens)
    depth = math.gcd(depth, matrix.input_group or matrix.stride)
    if not card.is_hopper:  # operands pass through registers, and there is less shared memory
        tile, depth, stages = min(tile, 64), min(depth, 128), 3
    tiles = ProductTiles(tile, rows // (1 + matrix.gated), depth, warps, stages)
    if kind == "experts":
        return tiles
    parts = 1
    if kind == "split":
        programs = ceil_div(int(tokens), tile) * ceil_div(matrix.outputs, tiles.outputs)
        steps = matrix.stride // depth  # a part should have a few, to fill its pipeline
        parts = max(1, min(card.multiprocessors // programs, steps // 3, MOST_PARTS))
    each = min(PREFETCHED_BYTES // (matrix.outputs * (1 + matrix.gated)), matrix.stride) // parts
    is_worth_it = card.is_hopper and each >= 128 and tokens <= PREFETCHING_TOKENS
    return replace(tiles, parts=parts, prefetched=power_of_two(each) if is_worth_it else 0)
