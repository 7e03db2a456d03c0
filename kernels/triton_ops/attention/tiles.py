"""Attention's tile sizes. Hopper's were measured on an H100; the others only have to fit."""

from dataclasses import dataclass, replace

from ..launch import Card, power_of_two
from .flash import Geometry


@dataclass(frozen=True)
class AttentionTiles:
    rows: int  # (token, query head) pairs in a program
    keys: int  # tokens of the cache in an iteration
    warps: int
    stages: int
    resident: int  # programs that share a multiprocessor
    bulk_copy: bool = False  # fetch keys and values with the tensor memory accelerator
    registers: int | None = None  # a cap, so that `resident` programs fit
    paired: bool = False  # read FP8 codes two at a time


def _row_bytes(geo: Geometry, element_bytes: int) -> int:
    return (geo.main + geo.rest + geo.value_tile) * element_bytes


def _fitted(geo: Geometry, element_bytes: int, card: Card, rows: int) -> AttentionTiles:
    """Tiles for any head size, from the shared memory that queries, keys and values take."""
    row_bytes = _row_bytes(geo, element_bytes)
    rows = max(16, min(rows, power_of_two(32768 // row_bytes + 1) // 2))
    keys = max(16, min(64, power_of_two(card.shared_bytes // 3 // row_bytes + 1) // 2))
    stages = 2 if 3 * keys * row_bytes <= card.shared_bytes else 1
    return AttentionTiles(rows, keys, warps=4, stages=stages, resident=2)


def _is_tuned(geo: Geometry, element_bytes: int, card: Card) -> bool:
    return card.is_hopper and element_bytes == 2 and _row_bytes(geo, 2) <= 512


def _is_latent(geo: Geometry, element_bytes: int, card: Card) -> bool:
    return card.is_hopper and element_bytes == 2 and geo.shares_rows and geo.main == 512


def decode_tiles(geo: Geometry, element_bytes: int, card: Card, sparse: bool) -> AttentionTiles:
    tiles = _decode_tiles(geo, element_bytes, card, sparse)
    can_pair = all(width % 32 == 0 for width in (geo.dim, geo.value_dim))
    return replace(tiles, paired=geo.is_fp8 and tiles.rows == 16 and can_pair)


def _decode_tiles(geo: Geometry, element_bytes: int, card: Card, sparse: bool) -> AttentionTiles:
    rows = max(16, min(64, power_of_two(geo.group)))
    if _is_latent(geo, element_bytes, card):
        if rows <= 32:
            return AttentionTiles(16, keys=32, warps=4, stages=3, resident=2)
        return AttentionTiles(64, keys=64, warps=8, stages=2, resident=1)
    if rows > 16 or not _is_tuned(geo, element_bytes, card):
        return _fitted(geo, element_bytes, card, rows)
    if geo.is_fp8:
        return AttentionTiles(rows, keys=64, warps=4, stages=3, resident=4, registers=128)
    if sparse:
        return AttentionTiles(rows, keys=128, warps=4, stages=3, resident=2)
    return AttentionTiles(rows, keys=64, warps=4, stages=2, resident=4, registers=128)


def extend_tiles(geo: Geometry, element_bytes: int, card: Card, short: bool) -> AttentionTiles:
    if _is_latent(geo, element_bytes, card):
        return AttentionTiles(64, keys=64, warps=8, stages=2, resident=1)
    if card.is_hopper and element_bytes == 2 and 512 < _row_bytes(geo, 2) <= 1024:
        stages = 3 if _row_bytes(geo, 2) <= 640 else 2
        return AttentionTiles(128, keys=64, warps=8, stages=stages, resident=1)
    if not _is_tuned(geo, element_bytes, card):
        return _fitted(geo, element_bytes, card, rows=64)
    if geo.is_fp8 or geo.page_size % 64 or not geo.dim == geo.value_dim == geo.main:
        return AttentionTiles(64, keys=64, warps=4, stages=3, resident=2)
    if short:
        return AttentionTiles(64, keys=64, warps=4, stages=3, resident=2, bulk_copy=True)
    # Few enough registers for two programs: one's softmax runs during the other's products.
    return AttentionTiles(128, 64, warps=8, stages=2, resident=2, bulk_copy=True, registers=128)
