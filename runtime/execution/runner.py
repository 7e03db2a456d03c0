"""Launches a plan without waiting for the device, and hands back its tokens later."""

from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from ...kernels.layout import Draws, Queries
from ...models.batch import Batch
from ...models.model import Model
from ..planning.plan import PENDING, Plan
from ..planning.scheduler import Limits
from .cache import Cache
from .packing import Ints, Packer, Shape, draw_words, packed_size, split_sections
from .readers import PagedReader, Selector
from .streams import Immediate, Queued

# A larger step keeps the device busy for longer than the host takes to launch it.
GRAPH_TOKENS = 2048


class Runner:
    """At most two steps are in flight: collect step n before launching step n + 2."""

    def __init__(
        self, model: Model, cache: Cache, selector: Selector | None, limits: Limits, graphs: bool
    ) -> None:
        self.cache = cache
        self.pads = graphs
        self._decoder = model.decoder
        self._vocabulary = model.vocabulary
        self._selector = selector
        device = model.decoder.device
        self._is_cuda = device.type == "cuda"

        def ints(size: int, on_host: bool = False) -> Tensor:
            if on_host:
                return torch.zeros(size, dtype=torch.int32, pin_memory=self._is_cuda)
            return torch.zeros(size, dtype=torch.int32, device=device)

        largest = Shape(max(limits.step_tokens, limits.seats), *[limits.seats] * 6).rounded()
        self._inputs = ints(packed_size(largest))
        self._sampled = ints(largest.logits)
        self._last_tokens = ints(limits.seats + 1)  # by seat
        self._draws = np.zeros((limits.seats, 5), np.int32)
        self._staging = cycle(
            [(ints(len(self._inputs), True), ints(largest.logits, True)) for _ in range(2)]
        )
        self.stream = Queued(device) if self._is_cuda else Immediate()

    @torch.inference_mode()
    def launch(self, plan: Plan) -> Callable[[], list[int]]:
        """Returns a function that waits for the tokens of the spans that sample."""
        for seat, draw in plan.admitted:
            self._draws[seat] = draw_words(draw)
        packer = Packer(plan)
        is_padded = self.pads and packer.shape.tokens <= GRAPH_TOKENS
        shape = packer.shape.rounded() if is_padded else packer.shape
        inputs, outputs = next(self._staging)
        packer.write(inputs.numpy(), shape, self._draws, self.cache.scratch_seat)
        size, samples = packed_size(shape), packer.shape.logits

        with self.stream.active():
            self._update_cache(plan)
            self._inputs[:size].copy_(inputs[:size], non_blocking=True)
            self.stream.run(shape if is_padded else None, lambda: self._step(shape))
            outputs[:samples].copy_(self._sampled[:samples], non_blocking=True)
            wait = self.stream.mark()

        def collect() -> list[int]:
            wait()
            return outputs[:samples].tolist()

        return collect

    def _update_cache(self, plan: Plan) -> None:
        table = self.cache.table
        if plan.new_pages:
            seats, indices, pages = np.array(plan.new_pages, np.int32).T
            table.put_(
                self._upload(seats * np.int64(table.shape[1]) + indices), self._upload(pages)
            )
        if plan.stale_blocks:
            assert self._selector, "a policy that reads sparsely comes with a selector"
            seats, ranges = zip(*plan.stale_blocks, strict=True)
            owners = np.array(seats, np.int32).repeat([len(blocks) for blocks in ranges])
            blocks = np.concatenate([np.arange(r.start, r.stop, dtype=np.int32) for r in ranges])
            self._selector.summarize(self.cache, self._upload(owners), self._upload(blocks))

    def _upload(self, values: Ints) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        if self._is_cuda:
            return tensor.pin_memory().to(self._decoder.device, non_blocking=True)
        return tensor

    def _step(self, shape: Shape) -> None:
        """All of a step's device work. It depends on the shape alone, so it can be replayed."""
        cache, kernels = self.cache, self._decoder.kernels
        sections = split_sections(self._inputs, shape)
        ids, positions, seats = sections["tokens"]
        logit_rows, logit_seats, temperatures, top_ps, *draws = sections["logits"]

        def group(name: str, longest: int) -> Queries | None:
            first_rows, counts, group_seats, kv_lens, _ = sections[name]
            return (
                Queries(first_rows, counts, group_seats, kv_lens, longest) if len(counts) else None
            )

        pages = cache.table[seats, positions // cache.page_size]
        reader = PagedReader(
            kernels=kernels,
            cache=cache,
            selector=self._selector,
            slots=torch.add(positions % cache.page_size, pages, alpha=cache.page_size),
            dense=group("dense", 1),
            sparse=group("sparse", 1),
            extend=group("extend", shape.tokens),
            short=group("short", shape.longest_short),
            kept=sections["sparse"][4],
        )
        tokens = torch.where(ids == PENDING, self._last_tokens.index_select(0, seats), ids)
        logits = self._decoder.forward(Batch(tokens, positions, logit_rows, reader))
        if logits is None:
            return
        settings = Draws(temperatures.view(torch.float32), top_ps.view(torch.float32), *draws)
        sampled = kernels.sample(logits[:, : self._vocabulary], settings)
        self._sampled[: shape.logits] = sampled
        # A row that got no token is fed once more before the host hears of it.
        self._last_tokens[logit_seats] = sampled.clamp(min=0)
