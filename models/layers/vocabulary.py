"""The embedding and the output head. Ranks hold equal runs of the ids, the last padded with 0."""

import torch.nn.functional as F
from torch import Tensor

from ...kernels.layout import Linear
from ..loader import Loader

ALIGNMENT = 64  # of a rank's run, which keeps rows of logits aligned


class Vocabulary:
    def __init__(self, load: Loader) -> None:
        config, names, ranks = load.config, load.names, load.ranks
        self._kernels, self._ranks, self._size = load.kernels, ranks, config.vocabulary
        run = -(-self._size // (ranks.size * ALIGNMENT)) * ALIGNMENT
        run = self._size if ranks.size == 1 else run
        self._first = ranks.rank * run
        own = range(self._size)[self._first : self._first + run]

        def table(module: str) -> Tensor:
            rows = load.plain(module, self._size, config.hidden, rows=own)
            return rows if len(own) == run else F.pad(rows, (0, 0, 0, run - len(own)))

        self.embedding = table(names.root + names.embedding)
        head = self.embedding if config.tied_head else table(names.head)
        self.head = load.kernels.prepare_linear(Linear(head))

    def embed(self, tokens: Tensor) -> Tensor:
        """[T, hidden]"""
        if self._ranks.size == 1:
            return self.embedding.index_select(0, tokens)
        places = tokens - self._first
        own = places.clamp(0, len(self.embedding) - 1)
        rows = self.embedding.index_select(0, own).masked_fill_((own != places)[:, None], 0)
        return self._ranks.summed(rows[None], rows.dtype)[0]

    def logits(self, states: Tensor) -> Tensor:
        """[R, vocabulary], on every rank."""
        return self._ranks.joined(self._kernels.linear(states, self.head), 1)[:, : self._size]
