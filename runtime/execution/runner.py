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
from ..planning.plan import Plan
from ..planning.scheduler import Limits
from .cache import Cache, needs_unpacking
from .evictor import Evictor
from .head import Head
from .indexing import TokenChoice
from .packing import Ints, Packer, Seats, Shape, packed_size, split_sections
from .readers import PagedReader
from .selectors import Selector, refresh_summaries
from .streams import Immediate, Queued, download, upload
from .unpacking import Unpacker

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
class Flight:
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
        self._unpacks = needs_unpacking(model.config, cache.planes)
        self._unpacker: Unpacker | None = None  # of the step being launched
        self._over_host: tuple[slice, Queries] | None = None  # likewise
        device = model.decoder.device
        is_cuda = device.type == "cuda"

        def ints(size: int, on_host: bool = False) -> Tensor:
            if on_host:
                return torch.zeros(size, dtype=torch.int32, pin_memory=is_cuda)
            return torch.zeros(size, dtype=torch.int32, device=device)

        seats = limits.seats
        tokens, logits = max(limits.step_tokens, seats), seats * (most_drafts + 1)
        largest = Shape(tokens, logits, seats, seats, seats, seats, longest_short=1).rounded()
        self._sampled_at = packed_size(largest)
        self._inputs = ints(self._sampled_at + largest.logits)
        self._sampled = self._inputs[self._sampled_at :]
        window = evictor.window if evictor else 0
        self._seats = Seats(seats, cache.table.shape[1], cache.page_size, most_drafts, window)
        self._head = Head(model, seats, most_drafts, largest.logits)
        embedding = model.decoder.embedding  # for its dtype and device
        # What the output head made each row of the last step's logits from.
        self.states = embedding.new_empty(largest.logits, embedding.shape[1])
        self._staging = cycle(
            [(ints(len(self._inputs), True), ints(largest.logits, True)) for _ in range(2)]
        )
        self.stream = Queued(device) if is_cuda else Immediate()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Flight:
        """Queue a step. If a guided sequence samples in it, it stops short of that: see `guide`."""
        self._seats.update(plan)
        packer = Packer(plan, self._seats)
        is_usual = not plan.scored and plan.over_host is None
        is_padded = self.pads and packer.shape.tokens <= GRAPH_TOKENS and is_usual
        shape = packer.shape.rounded() if is_padded else packer.shape
        inputs, outputs = next(self._staging)
        packer.write(inputs.numpy(), shape, self._sampled_at)
        flight, size = Flight(shape, is_padded, outputs[: packer.shape.logits]), packed_size(shape)

        with self.stream.active():
            if self._evictor and (plan.compactions or plan.offload):
                flight.eviction_s = self.stream.timed(partial(self._evictor.run, plan))
            self._update_tables(plan)
            self._inputs[:size].copy_(inputs[:size], non_blocking=True)
            self._unpacker = self._over_host = None
            if not is_padded:
                self._prepare_copies(plan, packer)
            if plan.scored:
                flight.prompt_reports = download(self._forward_and_score(shape, plan))
                stages = []
            else:
                stages = [self._forward]
            if packer.is_guided:
                self._run(flight, *stages)
            else:
                self._run(flight, *stages, self._sample)
                self._send_back(flight)
        return flight

    @torch.inference_mode()
    def guide(self, flight: Flight, seats: list[int], masks: Ints) -> None:
        """End the last step launched. Masks take the tokens of the step before, and the host's
        time, so they are made while the layers run.
        """
        with self.stream.active():
            if seats:
                self._head.steerer.allow(seats, masks)
            self._run(flight, self._sample)
            self._send_back(flight)

    def collect(self, flight: Flight) -> Sampled:
        """Wait for the tokens of the spans that sample."""
        assert flight.wait, "a guided step gets its masks before it is collected"
        finished_at = flight.wait()
        reports = flight.reports.numpy(), flight.prompt_reports.numpy()
        return Sampled(flight.tokens.tolist(), *reports, finished_at, flight.eviction_s())

    @torch.inference_mode()
    def fill_cache(self) -> None:
        """For benchmarks that skip prefill."""
        with self.stream.active():
            self.cache.fill_randomly(self._decoder)

    def _run(self, flight: Flight, *stages: Callable[[Shape], object]) -> None:
        """A stage's device work depends on the shape alone, so it can be replayed."""

        def work() -> None:
            for stage in stages:
                stage(flight.shape)

        key = (flight.shape, *(stage.__name__ for stage in stages))
        self.stream.run(key if flight.is_replayable else None, work)

    def _send_back(self, flight: Flight) -> None:
        rows = len(flight.tokens)
        flight.tokens.copy_(self._sampled[:rows], non_blocking=True)
        if flight.shape.logprobs:
            flight.reports = download(self._head.reports[:rows])
        flight.wait = self.stream.mark()

    def _update_tables(self, plan: Plan) -> None:
        # A step enters the pages that it writes in the table itself; these may be shared ones.
        if changed := [*plan.admitted, *plan.compactions]:
            seats = np.array([change.seat for change in changed], np.int32)
            self.cache.table[self._upload(seats)] = self._upload(self._seats.pages[seats])
        for seat, _, steering, _, tokens, prompt in plan.admitted:
            if steering:
                self._head.steerer.admit(seat, steering, tokens, prompt)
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
            self._unpacker = Unpacker(decoder.kernels, spans, tokens, self._seats, decoder.device)

    def _upload(self, values: Ints) -> Tensor:
        return upload(values, self._decoder.device)

    def _forward_and_score(self, shape: Shape, plan: Plan) -> Tensor:
        rows, targets = self._upload(np.array(plan.scored, np.int32).T.copy())
        states = self._forward(shape, rows)
        assert states is not None, "scored rows have states"
        return self._head.score(states[shape.logits :], targets, plan.scores_rivals)

    def _forward(self, shape: Shape, scored_rows: Tensor | None = None) -> Tensor | None:
        """Run the layers. Returns the final states of the logit rows, then of `scored_rows`."""
        cache, decoder = self.cache, self._decoder
        sections = split_sections(self._inputs, shape)
        _, sources, positions, slots, entries, pages, places = sections["tokens"]
        rows = sections["logits"][0]
        if scored_rows is not None:
            rows = torch.cat([rows, scored_rows])

        def group(name: str, longest: int) -> Queries | None:
            first_rows, counts, seats, kv_lens, *_ = sections[name]
            return Queries(first_rows, counts, seats, kv_lens, longest) if len(counts) else None

        cache.table.view(-1)[entries] = pages
        choice = None
        if indexer := decoder.config.indexer:
            seats = entries // cache.table.shape[1]
            choice = TokenChoice(decoder.kernels, seats, positions, indexer.tokens)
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
        self._head.sample(shape, self.states[: shape.logits], lines, following, self._sampled)

    def _fed(self, sources: Tensor) -> Tensor:
        # A row that got no token is fed once more before the host hears of it.
        return self._inputs.index_select(0, sources).clamp_(min=0)
