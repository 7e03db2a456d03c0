"""The cache as the model sees it during one pass."""

from copy import copy
from typing import Self

from torch import Tensor

from ....kernels.delta_layout import DeltaInputs
from ....kernels.layout import PagedKV, Queries
from ....models.batch import Query
from ....models.layers.attention import Attention
from ....models.layers.delta_net import GatedDeltaNet
from ..cache import KVCache
from ..shape import Columns, Shape, SpanColumns
from ..states import StateBackend
from .backend import AttentionBackend, Spans


class PagedAccess:
    """Sends each layer to the page table and the back ends of its group."""

    def __init__(
        self,
        cache: KVCache,
        stacks: list[AttentionBackend],
        states: StateBackend | None,
        columns: Columns[Tensor],
        shape: Shape,
        wants_all_rows: bool,
    ) -> None:
        """wants_all_rows: of the last layer; else only each span's last row has logits"""
        self._cache, self._stacks, self._slots = cache, stacks, columns.writes.slots.unbind()
        self._states, self._tokens = states, shape.tokens
        self._rows: Tensor | None = None  # the only ones that layers still compute
        kinds = {kind: SpanColumns(*lines) for kind, lines in columns.spans.items()}
        self._extend_ends = None if wants_all_rows else kinds["extend"].last_rows

        def spans(is_window: bool) -> Spans:
            def queries(kind: str, longest: int) -> Queries | None:
                own = kinds[kind]
                lengths = own.ends if is_window else own.entries
                return (
                    Queries(own.first_rows, own.counts, own.request_slots, lengths, longest) or None
                )

            return Spans(
                dense=queries("dense", 1),
                sparse=queries("sparse", 1),
                extend=queries("extend", shape.tokens),
                short=queries("short", shape.longest_short),
                kept=kinds["sparse"].kept,
                request_slots=columns.tokens.request_slots,
                positions=columns.tokens.positions,
            )

        self._spans = [spans(group.window is not None) for group in cache.groups]

    @property
    def keeps_queries(self) -> bool:
        return any(stack.keeps_queries for stack in self._stacks)

    def destination(self, layer: int, keys: str = "k") -> tuple[PagedKV, Tensor]:
        group = self._cache.group_of[layer]
        return group.kv(layer, keys), self._slots[group.number]

    def observe(self, layer: Attention, query: Query) -> None:
        self._stacks[self._cache.group_of[layer.index].number].observe(layer, query)

    def attend(self, layer: Attention, query: Query, is_last: bool) -> Tensor:
        group, rows = self._cache.group_of[layer.index].number, self._rows
        stack, spans = self._stacks[group], self._spans[group]
        if is_last or rows is not None:
            spans = spans._replace(extend_ends=self._extend_ends)
        if rows is None:
            return stack.forward(layer, query, spans)
        q = query.q.new_zeros(self._tokens, *query.q.shape[1:])
        q[rows] = query.q  # a row that padding names again has the same query each time
        return stack.forward(layer, query._replace(q=q), spans).index_select(0, rows)

    def of_rows(self, logit_rows: Tensor) -> Self:
        narrowed = copy(self)
        narrowed._rows = logit_rows.long()
        return narrowed

    def recur(self, layer: GatedDeltaNet, inputs: DeltaInputs) -> Tensor:
        assert self._states, "a model with recurrent layers has their back end"
        return self._states.forward(layer, inputs)
