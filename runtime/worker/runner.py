"""Launches a plan without waiting for the device, and hands back its tokens later."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.layout import Queries
from ...models.batch import Batch
from ...models.model import Model
from ..modes.evict.evictor import Evictor
from ..modes.sparse.selectors import Selector, refresh_summaries
from ..scheduler.plan import Plan
from ..scheduler.scheduler import Limits
from .attention.indexed import TokenChoice
from .attention.readers import PagedReader
from .attention.unpacked import Unpacker
from .cache import Cache, needs_unpacking
from .packing import Ints, Packer, RequestSlots, Shape, packed_size, split_sections
from .sampler import Sampler
from .streams import Immediate, Queued, download, upload

# A larger step keeps the device busy for longer than the host takes to launch it.
GRAPH_TOKENS = 2048
NO_REPORTS = torch.empty(0)


class Sampled(NamedTuple):
    tokens: list[int]  # one for each row of logits
    reports: NDArray[np.float32]  # on each of them, if any sequence asked for logprobs
    prompt_reports: NDArray[np.float32]  # on each of the plan's `scored`
    finished_at: float  # by time.perf_counter
    eviction_s: float  # of the device's time, before the spans


@dataclass(slots=True)
class PendingStep:
    """A launched step. Its tensors are on the host, and are filled when the step ends."""

    shape: Shape
    is_replayable: bool
    tokens: Tensor
    reports: Tensor = NO_REPORTS
    prompt_reports: Tensor = NO_REPORTS
    wait: Callable[[], float] | None = None
    eviction_s: Callable[[], float] = float

    @property
    def awaits_masks(self) -> bool:
        return self.wait is None


class Runner:
    """At most two steps are in flight: collect step n before launching step n + 2."""

    def __init__(
        self,
        model: Model,
        cache: Cache,
        selector: Selector | None,
        limits: Limits,
        most_drafts: int,
        graphs: bool,
        evictor: Evictor | None = None,
    ) -> None:
        self.cache = cache
        self.pads = graphs
        self._decoder = model.decoder
        self._selector = selector
        self._evictor = evictor
        self._unpacks = needs_unpacking(model.config, cache.tensors)
        self._unpacker: Unpacker | None = None  # of the step being launched
        self._over_host: tuple[slice, Queries] | None = None  # likewise
        device = model.decoder.device
        is_cuda = device.type == "cuda"

        def ints(size: int, on_host: bool = False) -> Tensor:
            if on_host:
                return torch.zeros(size, dtype=torch.int32, pin_memory=is_cuda)
            return torch.zeros(size, dtype=torch.int32, device=device)

        request_slots = limits.request_slots
        tokens, logits = max(limits.step_tokens, request_slots), request_slots * (most_drafts + 1)
        largest = Shape(
            tokens,
            logits,
            request_slots,
            request_slots,
            request_slots,
            request_slots,
            longest_short=1,
        ).rounded()
        self._sampled_at = packed_size(largest)
        self._inputs = ints(self._sampled_at + largest.logits)
        self._sampled = self._inputs[self._sampled_at :]
        window = evictor.window if evictor else 0
        self._request_slots = RequestSlots(
            request_slots, cache.table.shape[1], cache.page_size, most_drafts, window
        )
        self._sampler = Sampler(model, request_slots, most_drafts, largest.logits)
        embedding = model.decoder.embedding  # for its dtype and device
        # What the output head made each row of the last step's logits from.
        self.states = embedding.new_empty(largest.logits, embedding.shape[1])
        self._staging = cycle(
            [(ints(len(self._inputs), True), ints(largest.logits, True)) for _ in range(2)]
        )
        self.stream = Queued(device) if is_cuda else Immediate()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> PendingStep:
        """Queue a step. If a guided sequence samples in it, it stops short of that: see `guide`."""
        self._request_slots.update(plan)
        packer = Packer(plan, self._request_slots)
        is_usual = not plan.scored and plan.over_host is None
        is_padded = self.pads and packer.shape.tokens <= GRAPH_TOKENS and is_usual
        shape = packer.shape.rounded() if is_padded else packer.shape
        inputs, outputs = next(self._staging)
        packer.write(inputs.numpy(), shape, self._sampled_at)
        pending, size = (
            PendingStep(shape, is_padded, outputs[: packer.shape.logits]),
            packed_size(shape),
        )

        with self.stream.active():
            if self._evictor and (plan.compactions or plan.offload):
                pending.eviction_s = self.stream.timed(partial(self._evictor.run, plan))
            self._update_tables(plan)
            self._inputs[:size].copy_(inputs[:size], non_blocking=True)
            self._unpacker = self._over_host = None
            if not is_padded:
                self._prepare_copies(plan, packer)
            if plan.scored:
                pending.prompt_reports = download(self._forward_and_score(shape, plan))
                stages = []
            else:
                stages = [self._forward]
            if packer.is_guided:
                self._run(pending, *stages)
            else:
                self._run(pending, *stages, self._sample)
                self._send_back(pending)
        return pending

    @torch.inference_mode()
    def guide(self, pending: PendingStep, request_slots: list[int], masks: Ints) -> None:
        """End the last step launched. Masks take the tokens of the step before, and the host's
        time, so they are made while the layers run.
        """
        with self.stream.active():
            if request_slots:
                self._sampler.processor.allow(request_slots, masks)
            self._run(pending, self._sample)
            self._send_back(pending)

    def collect(self, pending: PendingStep) -> Sampled:
        """Wait for the tokens of the spans that sample."""
        assert pending.wait, "a guided step gets its masks before it is collected"
        finished_at = pending.wait()
        reports = pending.reports.numpy(), pending.prompt_reports.numpy()
        return Sampled(pending.tokens.tolist(), *reports, finished_at, pending.eviction_s())

    @torch.inference_mode()
    def fill_cache(self) -> None:
        """For benchmarks that skip prefill."""
        with self.stream.active():
            self.cache.fill_randomly(self._decoder)

    def _run(self, pending: PendingStep, *stages: Callable[[Shape], object]) -> None:
        """A stage's device work depends on the shape alone, so it can be replayed."""

        def work() -> None:
            for stage in stages:
                stage(pending.shape)

        key = (pending.shape, *(stage.__name__ for stage in stages))
        self.stream.run(key if pending.is_replayable else None, work)

    def _send_back(self, pending: PendingStep) -> None:
        rows = len(pending.tokens)
        pending.tokens.copy_(self._sampled[:rows], non_blocking=True)
        if pending.shape.logprobs:
            pending.reports = download(self._sampler.reports[:rows])
        pending.wait = self.stream.mark()

    def _update_tables(self, plan: Plan) -> None:
        # A step enters the pages that it writes in the table itself; these may be shared ones.
        if changed := [*plan.admitted, *plan.compactions]:
            request_slots = np.array([change.request_slot for change in changed], np.int32)
            self.cache.table[self._upload(request_slots)] = self._upload(
                self._request_slots.pages[request_slots]
            )
        for request_slot, _, logit_rules, _, tokens, prompt in plan.admitted:
            if logit_rules:
                self._sampler.processor.admit(request_slot, logit_rules, tokens, prompt)
        if plan.stale_blocks:
            assert self._selector, "a policy that reads sparsely comes with a selector"
            refresh_summaries(self._selector, self.cache, plan.stale_blocks)

    def _prepare_copies(self, plan: Plan, packer: Packer) -> None:
        """For spans that read a passing copy of their cache, which no graph can hold."""
        if plan.over_host is not None:
            span = packer.span(plan.over_host)
            first_row, count = span[:2].tolist()
            lines = (self._upload(np.array([value], np.int32)) for value in span)
            self._over_host = slice(first_row, first_row + count), Queries(*lines, longest=count)
        elif self._unpacks and packer.shape.extend:
            decoder, spans, tokens = self._decoder, packer.extend_spans, packer.shape.tokens
            self._unpacker = Unpacker(
                decoder.kernels, spans, tokens, self._request_slots, decoder.device
            )

    def _upload(self, values: Ints) -> Tensor:
        return upload(values, self._decoder.device)

    def _forward_and_score(self, shape: Shape, plan: Plan) -> Tensor:
        rows, targets = self._upload(np.array(plan.scored, np.int32).T.copy())
        states = self._forward(shape, rows)
        assert states is not None, "scored rows have states"
        return self._sampler.score(states[shape.logits :], targets, plan.scores_top)

    def _forward(self, shape: Shape, scored_rows: Tensor | None = None) -> Tensor | None:
        """Run the layers. Returns the final states of the logit rows, then of `scored_rows`."""
        cache, decoder = self.cache, self._decoder
        sections = split_sections(self._inputs, shape)
        _, sources, positions, slots, entries, pages, places = sections["tokens"]
        rows = sections["logits"][0]
        if scored_rows is not None:
            rows = torch.cat([rows, scored_rows])

        def group(name: str, longest: int) -> Queries | None:
            first_rows, counts, request_slots, kv_lens, *_ = sections[name]
            return (
                Queries(first_rows, counts, request_slots, kv_lens, longest)
                if len(counts)
                else None
            )

        cache.table.view(-1)[entries] = pages
        choice = None
        if indexer := decoder.config.indexer:
            request_slots = entries // cache.table.shape[1]
            choice = TokenChoice(decoder.kernels, request_slots, positions, indexer.tokens)
        reader = PagedReader(
            kernels=decoder.kernels,
            cache=cache,
            selector=self._selector,
            whole_groups=decoder.whole_groups,
            slots=slots,
            dense=group("dense", 1),
            sparse=group("sparse", 1),
            extend=group("extend", shape.tokens),
            short=group("short", shape.longest_short),
            kept=sections["sparse"][4],
            extend_ends=sections["extend"][5] if scored_rows is None else None,
            unpacker=self._unpacker,
            choice=choice,
            evictor=self._evictor,
            places=places,
            over_host=self._over_host,
        )
        states = decoder.forward(Batch(self._fed(sources), positions, rows, reader))
        if states is not None:
            self.states[: shape.logits] = states[: shape.logits]
        return states

    def _sample(self, shape: Shape) -> None:
        if not shape.logits:
            return
        sections, following = split_sections(self._inputs, shape), None
        lines = sections["logits"]
        if shape.checks_drafts:
            following = self._fed(sections["tokens"][1]).roll(-1).index_select(0, lines[0])
        self._sampler.sample(shape, self.states[: shape.logits], lines, following, self._sampled)

    def _fed(self, sources: Tensor) -> Tensor:
        # A row that got no token is fed once more before the host hears of it.
        return self._inputs.index_select(0, sources).clamp_(min=0)
