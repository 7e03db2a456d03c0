"""The embedding and the output head. Ranks hold equal runs of the ids, the last padded with 0."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..weights.loader import Loader, Reading

ALIGNMENT = 64  # of a rank's run, which keeps rows of logits aligned


class OwnIds:
    """This rank's run of the ids, in any table that has a row for each."""

    def __init__(self, load: Loader) -> None:
        self._ranks, self._size = ranks, size = load.ranks, load.config.vocabulary
        run = -(-size // (ranks.size * ALIGNMENT)) * ALIGNMENT
        self._run = size if ranks.size == 1 else run
        self._first = ranks.rank * self._run

    def table(self, load: Loader, module: str, width: int) -> Reading[Tensor]:
        own = range(self._size)[self._first : self._first + self._run]
        lacking = self._run - len(own)

        def padded(rows: Tensor) -> Tensor:
            return F.pad(rows, (0, 0, 0, lacking)) if lacking else rows

        return load.matrix(module, self._size, width, rows=own).then(padded)

    def look_up(self, table: Tensor, tokens: Tensor) -> Tensor:
        """[T, width], on every rank."""
        if self._ranks.size == 1:
            return table.index_select(0, tokens)
        places = tokens - self._first
        own = places.clamp(0, len(table) - 1)
        rows = table.index_select(0, own).masked_fill_((own != places)[:, None], 0)
        return self._ranks.summed(rows[None], rows.dtype)[0]


class Vocabulary:
    def __init__(self, load: Loader) -> None:
        config, names, ranks = load.config, load.names, load.ranks
        self._ranks, self._size, self._cap = ranks, config.vocabulary, config.logit_cap
        self._ids = OwnIds(load)
        modules = both = [names.root + names.embedding, names.head]
        if config.tied_head:  # as in transformers, the files count above the config
            stored = [module for module in modules if load.tensors.dtype_of(f"{module}.weight")]
            modules = stored or modules[:1]
        tables = [self._ids.table(load, module, config.hidden) for module in modules]
        self.embedding, self.is_tied = load.hold(tables[0]), len(tables) == 1
        if config.tied_head and not self.is_tied:  # the ranks must agree, to take updates alike
            is_equal = torch.equal(tables[1].value, self.embedding)
            self.is_tied = bool(ranks.least(int(is_equal), self.embedding.device))
        if self.is_tied:
            [alias] = set(both) - {modules[0]}
            load.destinations.aliases[f"{alias}.weight"] = f"{modules[0]}.weight"
        self.head = load.product(tables[0 if self.is_tied else 1])
        self._scale, self._divisor = config.embedding_scale, config.logit_divisor
        if config.rounds_embedding_scale:
            self._scale = torch.tensor(self._scale, dtype=load.dtype).item()

    def embed(self, tokens: Tensor) -> Tensor:
        """[T, hidden]"""
        rows = self._ids.look_up(self.embedding, tokens)
        return rows.mul_(self._scale) if self._scale else rows

    def logits(self, states: Tensor) -> Tensor:
        """[R, vocabulary], on every rank."""
        logits = self.head(states / self._divisor if self._divisor else states)
        if self._cap:
            logits.div_(self._cap).tanh_().mul_(self._cap)
        return self._ranks.joined(logits, 1)[:, : self._size]
