"""A model with its cache, ready to generate."""

import random
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from ...models.model import Model, Outline
from ...models.weights.choice import running_format
from ..config.options import Options
from ..config.settings import W8A8
from ..errors import SetupError, log
from ..modes.table import settle_mode
from ..parallel.ranks.group import RankGroup, together
from ..requests.fields import Asked
from ..requests.intake import Intake, NoRow
from ..requests.rows import Request, Result
from ..scheduler.cache_manager import CacheManager, RowRoom
from ..scheduler.scheduler import Scheduler
from ..worker.devices import describe, device_failures, peak_memory
from ..worker.runner import Runner
from .assembly import Blueprint
from .completing import sampling_of_call, without_lines
from .loading import check_ranks, checkpoint_failures, load_weights, read_outline
from .loop import EngineLoop
from .precision import settle_precision, uses_fp8_units
from .residence import Residence
from .stats import Stats
from .updating import NewWeights, check_update, write_update

WARM_UP_ROWS = 32  # a smaller job starts sooner without one
WARM_UP_PROMPT = 64


class Engine:
    """Its public parts are `load`, `generate`, `complete`, `stats` and `close`, and for trainers
    `update_weights`, `sleep` and `wake`.
    """

    def __init__(self, model: Model, options: Options, load_s: float = 0.0) -> None:
        began = time.perf_counter()
        options = settle_mode(options, model.whole)
        self.model, self._options = model, options
        self.intake = Intake(model, options)
        self.max_len = self.intake.max_len
        blueprint = Blueprint(model, options, self.max_len)
        self.mode, self._limits = blueprint.mode, blueprint.limits
        with together(model.decoder.ranks, "start", options, self.max_len):
            self._residence = Residence(model, blueprint)
        if self.mode.warning:
            log.warning("%s", self.mode.warning)
        self._has_fp8_units = uses_fp8_units(model.device, model.decoder.kernels.backend)
        if model.decoder.format.name == W8A8 and not self._has_fp8_units:
            log.warning(
                "%s is emulated here, so it gains no speed: FP8 units need the Triton back end "
                "and an Ada or Hopper GPU, or a newer one",
                W8A8,
            )
        self._load_s = load_s + time.perf_counter() - began
        self._is_busy = False
        self._call_seeds = random.Random(options.sampling.get("seed"))
        self.new_scheduler()

    @classmethod
    def load(cls, model: str | Path, *, preset: str | Path | None = None, **settings: Any) -> Self:
        """Load a hub name or a folder. Settings are `gen run`'s flags, with underscores.

        The default preset is `auto`, or `dense` for a model with an indexer of its own.
        """
        began = time.perf_counter()
        options = Options.for_job(preset, settings)
        outline = read_outline(str(model), options.placement)
        options = settle_precision(settle_mode(options, outline), outline)
        check_options(outline, options)
        loaded = load_weights(outline, options.placement)
        return cls(loaded, options, time.perf_counter() - began)

    def generate(self, requests: Iterable[Asked]) -> Iterator[Result]:
        """Yield one result for each request, as they finish. Requests are read as room appears.

        A text stands for a prompt, and a dict for a row of a file.
        """
        self._check_idle()
        loop = self.start_loop(self.plan(requests))
        self._is_busy = True
        with device_failures():
            try:
                yield from loop.run()
            finally:
                self._is_busy = False
                if loop.is_unfinished:
                    # It holds pages, and may have published some that no step went on to write.
                    self.cache.pool.clear()
                self.runner.stream.mark()()

    def complete(self, requests: Iterable[Asked], **sampling: Any) -> list[Result]:
        """The results in the requests' order. Without a `seed`, each call draws anew.

        sampling: for this call, in place of the engine's. A request's own fields still win.
        """
        self._check_idle()
        usual = self.intake.sampling
        self.intake.sampling = sampling_of_call(usual, sampling, self._call_seeds.getrandbits(63))
        try:
            return sorted(self.generate(without_lines(requests)), key=lambda result: result.line)
        finally:
            self.intake.sampling = usual

    def update_weights(self, tensors: NewWeights) -> None:
        """Take some or all tensors of a checkpoint: (name, tensor) pairs, a mapping or a folder.

        They are written in place, so graphs stay valid. A wrong name or shape changes nothing.
        """
        self._check_idle()
        manifest, source = check_update(self.model, tensors)
        if not self._residence.is_asleep:
            self.cache.pool.clear()  # first, since the writing may be interrupted
        with together(self.model.decoder.ranks, "update", manifest):
            write_update(self._residence, manifest, source)

    def sleep(self) -> None:
        """Give the device's memory back. The weights wait on the host, and the cache is dropped."""
        self._check_idle()
        if not self._residence.is_asleep:
            with together(self.model.decoder.ranks, "sleep"):
                self._residence.sleep()

    def wake(self) -> None:
        """Bring the weights back, and make a new cache of the memory that is free now."""
        if self._residence.is_asleep:
            with together(self.model.decoder.ranks, "wake"):
                self._residence.wake()

    def close(self) -> None:
        """End any other tensor-parallel ranks now. They also end with the engine or the process."""
        if isinstance(group := self.model.decoder.ranks, RankGroup):
            group.close()

    @property
    def stats(self) -> Stats:
        """The current `generate`, or else the last."""
        stats, tally = self._stats, self._tally
        return msgspec.structs.replace(
            stats,
            cached_prompt_tokens=tally.cached_prompt_tokens,
            output_tokens_per_s=stats.output_tokens / stats.elapsed_s if stats.elapsed_s else 0.0,
            kv_read_fraction=tally.read_fraction,
            dense_reads=tally.dense_reads,
            prefill_read_fraction=tally.prefill_read_fraction,
            prefill_pairs=tally.prefill_pairs,
            sparse_tokens=tally.sparse_tokens,
            blocks_skipped=tally.blocks_skipped,
            rectifications=tally.rectifications,
            draft_rounds=tally.rounds,
            acceptance=tally.accepted_drafts / tally.judged_drafts if tally.rounds else None,
            tokens_per_round=1 + tally.accepted_drafts / tally.rounds if tally.rounds else None,
            evictions=tally.evictions,
            compressed_prompts=tally.compressed_prompts,
            offloaded_prompts=tally.offloaded_prompts,
            peak_row_tokens=tally.peak_row_tokens,
            peak_running_rows=tally.peak_running_rows,
            preemptions=tally.preemptions,
            peak_memory_bytes=peak_memory(self.model.decoder.device),
        )

    @property
    def cache(self) -> CacheManager:
        """Internal. Raises SetupError while it sleeps."""
        return self._residence.parts.cache

    @property
    def runner(self) -> Runner:
        """Internal."""
        return self._residence.parts.runner

    @property
    def row_room(self) -> RowRoom:
        """Internal."""
        return self._residence.parts.row_room

    def plan(self, requests: Iterable[Asked]) -> Iterator[Request | Result]:
        """Internal. Numbers the requests, and orders them by prefix unless a file's have been."""
        return self.intake.plan(requests, reorders=self._options.capacity.prefix_caching)

    def start_loop(self, requests: Iterable[Request | Result | NoRow]) -> EngineLoop:
        """Internal: `generate` of planned requests without its guards."""
        scheduler = self.new_scheduler()
        return EngineLoop(requests, self.intake, self.row_room, scheduler, self.runner, self._stats)

    def new_scheduler(self) -> Scheduler:
        """Internal. The stats begin again with it."""
        self._reset_stats()
        scheduler = self.mode.scheduler(self.model.decoder, self.cache)
        self._tally = scheduler.tally
        return scheduler

    def warm_up(self, rows: int) -> None:
        """Internal. As part of loading, capture the graphs that so many rows will decode with.

        A job's batch drains through every smaller size, so it would capture them all anyway.
        """
        began, rows = time.perf_counter(), min(rows, self._limits.max_seqs)
        if not self.runner.pads or rows < WARM_UP_ROWS:
            return
        neutral = {"n": 1, "min_tokens": 0, "stop": [], "response_format": {}, "ignore_eos": True}
        neutral |= {"tools": [], "thinking_token_budget": -1}
        requests = (
            Request(
                prompt_token_ids=[row % self.model.vocabulary] * WARM_UP_PROMPT,
                max_tokens=2 + row // 8,  # no two sizes of graph are closer
                **neutral,
            )
            for row in range(rows)
        )
        list(self.generate(requests))
        self.cache.pool.clear()
        self._load_s += time.perf_counter() - began
        self.new_scheduler()

    def _check_idle(self) -> None:
        if self._is_busy:
            raise SetupError("the engine is still generating; finish or close that iterator first")

    def _reset_stats(self) -> None:
        decoder, options = self.model.decoder, self._options
        settings = {
            "preset": options.name,
            "dtype": str(decoder.dtype).removeprefix("torch."),
            **options.placement.precision,
            **({"quantization": decoder.format.name} if decoder.format.name else {}),
            **({"lora": options.placement.lora} if options.placement.lora else {}),
            **msgspec.structs.asdict(self.intake.sampling),
            **options.tuning,
            **({"tensor_parallel_size": ranks} if (ranks := decoder.ranks.size) > 1 else {}),
            "max_model_len": self.max_len,
            "max_num_seqs": self._limits.max_seqs,
            "max_num_batched_tokens": self._limits.step_tokens,
            "kv_cache_tokens": self.cache.tokens,
            "prefix_caching": options.capacity.prefix_caching,
        }
        self._stats = Stats(
            model=self.model.name,
            mode=options.mode,
            settings=settings,
            device=describe(decoder.device),
            backend=decoder.kernels.backend,
            fp8_units=self._has_fp8_units,
            load_s=self._load_s,
        )


def check_options(outline: Outline, options: Options) -> Blueprint:
    """Raises the SetupErrors that need no weights, so that they come before those are fetched."""
    check_ranks(outline.config, options.placement.tensor_parallel_size)
    with checkpoint_failures(outline.name):
        running_format(outline.stored_format, options.placement.quantization)
    return Blueprint.before_loading(outline, options, Intake(outline, options).max_len)
