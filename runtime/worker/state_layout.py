"""How a recurrent state lies in pages that would otherwise hold keys and values.

A page is not contiguous. It has a slab for the keys of each layer of a group, and one for the
values. A state's pieces are packed into the slabs of as few pages as will hold them.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from ...models.cache_spec import CacheSpec

FLOAT_BYTES = torch.float32.itemsize


def least_page_size(specs: list[CacheSpec], dtype: torch.dtype) -> int:
    """At which a slab holds the largest piece. It is a power of two."""
    largest = max(max(spec.state, default=0) for spec in specs) * FLOAT_BYTES
    token_bytes = min(spec.keys.token_bytes(dtype) for spec in specs if spec.tensors)
    return 1 << max(int(-(-largest // token_bytes)) - 1, 0).bit_length()


class StateLayout:
    def __init__(self, pieces: list[tuple[int, ...]], slab_bytes: int, slabs: int) -> None:
        """pieces: each recurrent layer's, in float32 values; slabs: of a page"""
        sizes, self._slab = np.array(pieces), slab_bytes // FLOAT_BYTES
        places, end = np.empty(sizes.size, np.int64), 0
        for piece in np.argsort(-sizes, axis=None, kind="stable"):  # the largest first
            size = int(sizes.flat[piece])
            if end % self._slab + size > self._slab:
                end += -end % self._slab
            places[piece], end = end, end + size
        # Each [layers, pieces]: the page among the state's, the slab in it, and the place in that.
        numbers, self._places = np.divmod(places.reshape(sizes.shape), self._slab)
        self.pages, self._slabs = np.divmod(numbers, slabs)
        self.page_count = int(self.pages.max()) + 1

    def starts(self, pages: NDArray[np.int64], pool_pages: int) -> NDArray[np.int64]:
        """Of the pieces of states in pages [n, page_count], in memory [slabs, pool_pages, slab]."""
        starts = (self._slabs * pool_pages + pages[:, self.pages]) * self._slab + self._places
        return np.ascontiguousarray(starts)
