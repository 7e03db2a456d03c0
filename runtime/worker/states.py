"""The recurrent layers' back end: where each state lies, and which spans carry which."""

from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ...kernels.delta_layout import CHUNK, DeltaInputs, States, StateSpans
from ...models.decoder import Decoder
from ...models.layers.delta_net import GatedDeltaNet
from ...models.spec import DeltaNetSpec
from ..scheduler.plan import Plan
from ..scheduler.scheduler import Limits
from ..scheduler.states import Role, state_number
from .attention.backend import HostStep
from .cache import KVCache
from .shape import ALIGNMENT, Ints, Shape, largest_shape
from .streams import upload


def state_backend_bytes(decoder: Decoder, limits: Limits, most_drafts: int) -> int:
    """Its table, and the inputs that it keeps of the checks of drafts."""
    layers = [mixer.sizes for mixer in decoder.config.mixers if isinstance(mixer, DeltaNetSpec)]
    pieces = sum(sizes.value_heads + sizes.key_heads for sizes in layers)
    inputs = sum(sizes.channels + 2 * sizes.value_heads for sizes in layers)
    table = _state_count(limits) * pieces * torch.int64.itemsize
    return table + _kept_rows(limits, most_drafts) * inputs * decoder.dtype.itemsize


class StateBackend:
    def __init__(self, decoder: Decoder, cache: KVCache, limits: Limits, most_drafts: int) -> None:
        assert cache.layout.states and cache.slabs is not None, "the model has recurrent layers"
        self._kernels, self._layout, self._device = (
            decoder.kernels,
            cache.layout.states,
            decoder.device,
        )
        self._layers = [x.mixer for x in decoder.layers if isinstance(x.mixer, GatedDeltaNet)]
        self._pool_pages, memory = cache.slabs.shape[1], cache.slabs.view(-1)
        shape = _state_count(limits), *self._layout.pages.shape
        self.starts = memory.new_zeros(shape, dtype=torch.int64)
        self._states = {
            layer: States(memory, self.starts[:, place]) for place, layer in enumerate(self._layers)
        }
        # A check of drafts leaves the state alone. Its inputs are kept, by request slot, until the
        # verdicts tell how many of them to apply.
        self._check_tokens, rows = most_drafts + 1, _kept_rows(limits, most_drafts)
        self._kept = {
            layer: DeltaInputs(
                decoder.empty(rows, layer.weights.sizes.channels),
                decoder.empty(rows, 2 * layer.weights.sizes.value_heads),
                None,
            )
            for layer in self._layers
        }
        # A graph reads the step's work from here.
        largest = largest_shape(limits, most_drafts)._replace(checks_drafts=True)
        self._buffer = memory.new_zeros(sum(_sections(largest)), dtype=torch.int32)

    def prepare(self, step: HostStep) -> None:
        """On the host, before every step."""
        plan, spans, sections = step.packer.plan, step.packer.spans, _sections(step.shape)
        if plan.state_pages:
            numbers, pages = map(np.array, zip(*plan.state_pages, strict=True))
            starts = self._layout.starts(pages, self._pool_pages)
            self.starts[upload(numbers, self._device)] = upload(starts, self._device)
        if plan.accepted:
            self._apply_accepted(plan)

        states = np.fromiter(chain.from_iterable(plan.states), np.int32).reshape(-1, 2)
        rows, is_single = (
            np.column_stack([spans.first_rows, spans.counts, states]),
            spans.counts == 1,
        )
        work = [rows[is_single], rows[~is_single], _chunks(spans.counts[~is_single])]
        if step.shape.checks_drafts:  # other spans' inputs go to the scratch slot's first row
            places = np.arange(len(plan.tokens)) - spans.first_rows.repeat(spans.counts)
            places += (spans.request_slots * self._check_tokens).repeat(spans.counts)
            work.append(places * (states[:, 1] == Role.NONE).repeat(spans.counts))
        packed = np.zeros(sum(sections), np.int32)
        for start, section in zip(np.cumsum([0, *sections]), work, strict=False):
            packed[start : start + section.size] = section.ravel()
        own = self._buffer[: len(packed)].copy_(upload(packed, self._device), non_blocking=True)
        singles, longer, chunks, places = own.split(sections)
        self._singles = StateSpans(singles.view(-1, 4))
        self._longer = StateSpans(longer.view(-1, 4), chunks.view(-1, 2))
        self._kept_in = places[: step.shape.tokens]

    def forward(self, layer: GatedDeltaNet, inputs: DeltaInputs) -> Tensor:
        """[T, Hv, V], with anything in the rows of no span. It never waits for the device."""
        out, arguments = _outputs(layer, inputs), (inputs, layer.weights, self._states[layer])
        if len(self._singles.spans):
            self._kernels.delta_step(*arguments, self._singles, out)
        if len(self._longer.spans):
            self._kernels.delta_extend(*arguments, self._longer, out)
        if len(self._kept_in):
            kept = self._kept[layer]
            kept.qkv[self._kept_in], kept.ba[self._kept_in] = inputs.qkv, inputs.ba
        return out

    def _apply_accepted(self, plan: Plan) -> None:
        rows = [
            (slot * self._check_tokens, count, *[state_number(slot, Role.EXACT)] * 2)
            for slot, count in plan.accepted
        ]
        listed = np.array(rows, np.int32)
        spans = StateSpans(*(upload(x, self._device) for x in (listed, _chunks(listed[:, 1]))))
        for layer, inputs in self._kept.items():
            out = _outputs(layer, inputs)
            self._kernels.delta_extend(inputs, layer.weights, self._states[layer], spans, out)


def _outputs(layer: GatedDeltaNet, inputs: DeltaInputs) -> Tensor:
    sizes = layer.weights.sizes
    return inputs.qkv.new_empty(len(inputs.qkv), sizes.value_heads, sizes.value_dim)


def _state_count(limits: Limits) -> int:
    return state_number(limits.max_seqs, max(Role)) + 1


def _kept_rows(limits: Limits, most_drafts: int) -> int:
    return most_drafts and (limits.max_seqs + 1) * (most_drafts + 1)


def _chunks(counts: Ints) -> Ints:
    each = -(-counts // CHUNK)
    numbers = np.arange(each.sum()) + 1 - (each.cumsum() - each).repeat(each)
    return np.column_stack([np.arange(len(each)).repeat(each), numbers]).astype(np.int32)


def _sections(shape: Shape) -> list[int]:
    """The sizes of the single spans, the longer ones, their chunks, and where inputs are kept."""
    singles, longer = min(shape.dense + shape.sparse, shape.tokens), shape.extend + shape.short
    chunks = longer and shape.tokens // CHUNK + longer
    sizes = 4 * singles, 4 * longer, 2 * chunks, shape.tokens * shape.checks_drafts
    return [size + -size % ALIGNMENT for size in sizes]
