"""Launches a plan without waiting for the device, and hands back its tokens later."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...models.batch import Batch
from ...models.model import Model
from ..scheduler.plan import Plan
from ..scheduler.scheduler import Limits
from .attention.access import PagedAccess
from .attention.backend import AttentionBackend, HostStep
from .cache import KVCache
from .packing import Packer, RequestTable
from .sampler import Sampler
from .shape import Columns, Ints, LogitColumns, Shape, largest_shape, packed_size
from .states import StateBackend
from .streams import Immediate, Queued, download, upload

# A larger step keeps the device busy for longer than the host takes to launch it.
GRAPH_TOKENS = 2048
NO_REPORTS = torch.empty(0)


class Sampled(NamedTuple):
    tokens: list[int]  # one for each row of logits
    reports: NDArray[np.float32]  # on each of them, if any sequence asked for logprobs
    prompt_reports: NDArray[np.float32]  # on each of the plan's `scored`
    finished_at: float  # by time.perf_counter
    upkeep_s: float  # of the device's time, on what the back ends timed before the spans
    skipped_blocks: list[int]  # by sparse prefill, and out of how many; empty without it


@dataclass(slots=True)
class PendingStep:
    """A launched step. Its tensors are on the host, and are filled when the step ends."""

    shape: Shape
    is_replayable: bool
    tokens: Tensor
    reports: Tensor = NO_REPORTS
    prompt_reports: Tensor = NO_REPORTS
    skipped_blocks: Tensor = NO_REPORTS
    variants: list[str] = field(default_factory=list)
    wait: Callable[[], float] | None = None
    upkeep: list[Callable[[], float]] = field(default_factory=list)  # each tells its seconds

    @property
    def awaits_masks(self) -> bool:
        return self.wait is None


class Runner:
    """At most two steps are in flight: collect step n before launching step n + 2."""

    def __init__(
        self,
        model: Model,
        cache: KVCache,
        stacks: list[AttentionBackend],
        limits: Limits,
        most_drafts: int,
        graphs: bool,
    ) -> None:
        """stacks: the attention back ends of each cache group"""
        self.cache, self.pads = cache, graphs
        self._decoder, self._stacks = model.decoder, stacks
        device = model.decoder.device
        is_cuda = device.type == "cuda"

        def ints(size: int, on_host: bool = False) -> Tensor:
            if on_host:
                return torch.zeros(size, dtype=torch.int32, pin_memory=is_cuda)
            return torch.zeros(size, dtype=torch.int32, device=device)

        largest = largest_shape(limits, most_drafts)
        self._sampled_at = packed_size(largest, len(stacks))
        self._inputs = ints(self._sampled_at + largest.logits)
        self._sampled = self._inputs[self._sampled_at :]
        self._requests = RequestTable(cache, most_drafts)
        self.recurrent = None
        if cache.layout.states:
            self.recurrent = StateBackend(model.decoder, cache, limits, most_drafts)
        self._sampler = Sampler(model, limits.max_seqs, most_drafts, largest.logits)
        # What the output head made each row of the last step's logits from.
        self.states = model.decoder.empty(largest.logits, model.config.hidden)
        self._staging = cycle(
            [(ints(len(self._inputs), True), ints(largest.logits, True)) for _ in range(2)]
        )
        self._skipped_blocks: Tensor | None = None  # of the last step launched
        self.stream = Queued(device) if is_cuda else Immediate()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> PendingStep:
        """Queue a step. If a guided sequence samples in it, it stops short of that: see `guide`."""
        self._requests.update(plan)
        packer = Packer(plan, self._requests)
        is_usual = plan.is_replayable and not plan.scored
        is_padded = self.pads and packer.shape.tokens <= GRAPH_TOKENS and is_usual
        shape = packer.shape.rounded() if is_padded else packer.shape
        inputs, outputs = next(self._staging)
        packer.write(inputs.numpy(), shape, self._sampled_at)
        pending = PendingStep(shape, is_padded, outputs[: packer.shape.logits])

        def timed(work: Callable[[], None]) -> None:
            pending.upkeep.append(self.stream.timed(work))

        with self.stream.active():
            self._update_tables(plan)
            if plan.sparse_prefills:
                self._skipped_blocks = self._inputs.new_zeros(2, dtype=torch.int64)
            else:
                self._skipped_blocks = None
            step = HostStep(packer, shape, is_padded, timed, pending.variants, self._skipped_blocks)
            for backend in filter(None, (*self._stacks, self.recurrent)):
                backend.prepare(step)
            size = packed_size(shape, len(self._stacks))
            self._inputs[:size].copy_(inputs[:size], non_blocking=True)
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
    def guide(self, pending: PendingStep, slots: list[int], masks: Ints) -> None:
        """End the last step launched. Masks take the tokens of the step before, and the host's
        time, so they are made while the layers run.
        """
        with self.stream.active():
            if slots:
                self._sampler.processor.allow(slots, masks)
            self._run(pending, self._sample)
            self._send_back(pending)

    def collect(self, pending: PendingStep) -> Sampled:
        """Wait for the tokens of the spans that sample."""
        assert pending.wait, "a guided step gets its masks before it is collected"
        finished_at, upkeep_s = pending.wait(), sum(seconds() for seconds in pending.upkeep)
        reports = pending.reports.numpy(), pending.prompt_reports.numpy()
        skipped = pending.skipped_blocks.tolist()
        return Sampled(pending.tokens.tolist(), *reports, finished_at, upkeep_s, skipped)

    @torch.inference_mode()
    def fill_cache(self) -> None:
        """For benchmarks that skip prefill."""
        with self.stream.active():
            self.cache.fill_randomly()

    @torch.inference_mode()
    def logits(self, *states: Tensor) -> list[Tensor]:
        """Outside any step, of final states [n, hidden]."""
        return [self._decoder.logits(some.to(self._decoder.device)) for some in states]

    def _run(self, pending: PendingStep, *stages: Callable[[Shape], object]) -> None:
        """A stage's device work follows from the shape and the variants, so it can be replayed."""

        def work() -> None:
            for stage in stages:
                stage(pending.shape)

        key = (pending.shape, *pending.variants, *(stage.__name__ for stage in stages))
        self.stream.run(key if pending.is_replayable else None, work)

    def _send_back(self, pending: PendingStep) -> None:
        rows = len(pending.tokens)
        pending.tokens.copy_(self._sampled[:rows], non_blocking=True)
        if pending.shape.logprobs:
            pending.reports = download(self._sampler.reports[:rows])
        if self._skipped_blocks is not None:
            pending.skipped_blocks = download(self._skipped_blocks)
        pending.wait = self.stream.mark()

    def _update_tables(self, plan: Plan) -> None:
        # A step enters the pages that it writes in the tables itself; these may be shared ones.
        if plan.page_tables:
            slots = np.unique([slot for _, slot, _ in plan.page_tables]).astype(np.int32)
            tables = self._upload(self._requests.pages.take(slots, axis=1))
            self.cache.tables[:, self._upload(slots)] = tables
        for slot, _, rules, _, tokens, prompt, _ in plan.admitted:
            if rules:
                self._sampler.processor.admit(slot, rules, tokens, prompt)

    def _upload(self, values: Ints) -> Tensor:
        return upload(values, self._decoder.device)

    def _forward_and_score(self, shape: Shape, plan: Plan) -> Tensor:
        rows, targets = self._upload(np.array(plan.scored, np.int32).T.copy())
        states = self._forward(shape, rows)
        assert states is not None, "scored rows have states"
        return self._sampler.score(states[shape.logits :], targets, plan.scores_top)

    def _forward(self, shape: Shape, scored_rows: Tensor | None = None) -> Tensor | None:
        """Run the layers. Returns the final states of the logit rows, then of `scored_rows`."""
        columns = Columns(self._inputs, shape, len(self._stacks))
        tokens, rows = columns.tokens, LogitColumns(*columns.logits).rows
        if scored_rows is not None:
            rows = torch.cat([rows, scored_rows])
        self.cache.tables.view(-1)[columns.writes.entries] = columns.writes.pages
        backends = self._stacks, self.recurrent
        access = PagedAccess(self.cache, *backends, columns, shape, scored_rows is not None)
        batch = Batch(self._fed(tokens.sources), tokens.positions, tokens.adapters, rows, access)
        if (states := self._decoder.forward(batch)) is not None:
            self.states[: shape.logits] = states[: shape.logits]
        return states

    def _sample(self, shape: Shape) -> None:
        if not shape.logits:
            return
        columns, following = Columns(self._inputs, shape, len(self._stacks)), None
        rows = LogitColumns(*columns.logits)
        if shape.checks_drafts:
            following = self._fed(columns.tokens.sources).roll(-1).index_select(0, rows.rows)
        self._sampler.sample(shape, self.states[: shape.logits], rows, following, self._sampled)

    def _fed(self, sources: Tensor) -> Tensor:
        # A row that got no token is fed once more before the host hears of it.
        return self._inputs.index_select(0, sources).clamp_(min=0)
