"""The sizes and arguments of sparse prefill, which both back ends share.

Each span is cut into blocks of queries, which are numbered through the spans in turn. Each head of
such a block attends to its own list of blocks of keys.
"""

from typing import NamedTuple

from torch import Tensor

from .layout import Queries

QUERY_BLOCK, KEY_BLOCK = 128, 64  # tokens; a page is whole blocks of keys
SAMPLES = 8  # evenly spaced queries of a block, its last among them, that estimate its attention
SINK_BLOCKS, LOCAL_BLOCKS = 1, 4  # of keys: the first and the latest, which are always read


class BlockRule(NamedTuple):
    """Which blocks of queries may skip keys, and how many. The others read them all."""

    # [T] bool. It marks only whole blocks, at positions that are multiples of QUERY_BLOCK.
    is_sparse: Tensor
    share: float  # of a head's estimated attention mass, which its heaviest blocks must reach
    is_density: bool  # the share is of the number of blocks instead
    context: int  # no sequence has more keys
    totals: Tensor  # [2] int64, added to: the blocks of keys that were skipped, and out of how many

    @property
    def key_blocks(self) -> int:
        return -(-self.context // KEY_BLOCK)


class KeyBlocks(NamedTuple):
    blocks: Tensor  # [N, Hq, W] int32, in text order: a block's first cache row over KEY_BLOCK
    skipped: Tensor  # [N, Hq] int32; the others up to the block's last query are in the list


def most_query_blocks(rows: int, queries: Queries) -> int:
    """N, for so many rows of queries."""
    spans = len(queries)
    return min(spans * -(-queries.longest // QUERY_BLOCK), spans + rows // QUERY_BLOCK)
