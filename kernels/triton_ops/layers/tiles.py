"""The products' tile sizes. Hopper's were measured on an H100; the others only have to fit."""

from dataclasses import dataclass

from ..launch import Card, ceil_div, power_of_two


@dataclass(frozen=True)
class ProductTiles:
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    parts: int = 1  # runs that the inner dimension is cut into


def gated_tiles(tokens: int, outputs: int, depth: int, card: Card) -> ProductTiles | None:
    """For a prefill's gated product in half precision, or None where cuBLAS is to do it."""
    if not card.is_hopper or tokens < 4096 or depth % 64 or outputs % 16:
        return None
    return ProductTiles(128, 128, 64, warps=8, stages=4)


def product_tiles(
    tokens: int, outputs: int, depth: int, card: Card, *, gated: bool = False, split: bool = False
) -> ProductTiles | None:
    """Tiles for a half-precision product, or None where cuBLAS is at least as fast.

    Each program takes 64 outputs. The aim is one program on as many multiprocessors as can be.
    """
    if not card.is_hopper or depth % 128 or tokens > (256 if depth <= 4096 else 64):
        return None
    columns = ceil_div(outputs // 2 if gated else outputs, 64)
    widest = max(16, min(64, power_of_two(tokens)))
    if columns > card.multiprocessors:
        if tokens <= 16:
            return ProductTiles(16, 64, 128, warps=4, stages=3)
        return ProductTiles(widest, 64, 64, warps=4, stages=3) if gated and tokens <= 128 else None
    for parts in (4, 2) if split and depth >= 1024 else (1,):
        for tile in (16, 32, 64):
            if tile <= widest and ceil_div(tokens, tile) * columns * parts <= card.multiprocessors:
                return ProductTiles(tile, 64, 128, warps=4, stages=4 if gated else 6, parts=parts)
    return None
