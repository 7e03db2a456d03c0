"""All that `gen bench` and `gen compare` may do with an engine, beyond its public methods."""

from collections.abc import Iterable, Iterator

from torch import Tensor

from ..errors import RowError
from ..requests.rows import Request, Result
from .core import Engine
from .forcing import Script, forced_states


class Lockstep:
    """Rows that take their steps together, as far as they are let."""

    def __init__(self, engine: Engine, requests: Iterable[Request], skips_prefill: bool) -> None:
        self._loop = engine.start_loop(engine.plan(requests))
        self._scheduler = self._loop.scheduler
        if skips_prefill:
            self._scheduler.skips_prefill = True
            engine.runner.fill_cache()

    def advance_to(self, passes: int) -> Iterator[Result]:
        """Until each row has sampled in so many steps. Yields the rows that end before that."""
        self._scheduler.hold_at = passes
        return self._loop.run()

    def has_reached(self, total_passes: int) -> bool:
        """Whether all rows ran together, for so many passes in all."""
        scheduler, tally = self._scheduler, self._scheduler.tally
        return not (scheduler.waiting or tally.preemptions) and tally.passes >= total_passes


class Instruments:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._mode = engine, engine.mode
        self.max_len = engine.max_len
        self.longest_row = min(engine.max_len, engine.row_room.tokens)
        # A mean step is one of a multiple of this many.
        self.upkeep_every = engine.mode.upkeep_every

    def clear_cache(self) -> None:
        self._engine.cache.pool.clear()

    def tokenize(self, request: Request) -> list[int]:
        """The prompt as the engine would run it. Raises RowError if it would not."""
        [row] = self._engine.intake.start([request], self._engine.row_room)
        if isinstance(row, Result):
            assert row.error, "only a failure is a result at once"
            raise RowError(row.error.code, row.error.message)
        if request.score_continuations is not None:
            raise RowError("unsupported", "a row with score_continuations generates nothing")
        return row.prompt

    def held_context(self, tokens: int) -> int:
        """What a decoding row holds of so many tokens."""
        return self._mode.peak_entries(0, tokens)

    def fitting_rows(self, tokens: int) -> int:
        """That can decode together to this length."""
        cache, held = self._engine.cache, self.held_context(tokens)
        growing = cache.groups if held == tokens else 0
        pages = cache.row_pages(tokens, held) + growing
        return min(cache.pool.capacity // pages, self._mode.limits.max_seqs)

    def can_skip_prefill(self, prompt: int) -> bool:
        """Not if the mode would work on a prompt of this length while it is read."""
        room = self._engine.row_room
        is_whole = self._mode.peak_entries(prompt, prompt) == prompt
        return is_whole and (room.outgrowing_prompt is None or prompt <= room.tokens)

    def lockstep(self, requests: Iterable[Request], skips_prefill: bool) -> Lockstep:
        """skips_prefill: random values stand for the prompts' entries"""
        return Lockstep(self._engine, requests, skips_prefill)

    def forced_states(self, scripts: list[Script]) -> Iterator[tuple[list[int], Tensor]]:
        return forced_states(self._engine, scripts)

    def logits(self, *states: Tensor) -> list[Tensor]:
        """[n, ids that may be sampled], of final states [n, hidden]."""
        vocabulary = self._engine.model.vocabulary
        return [logits[:, :vocabulary] for logits in self._engine.runner.logits(*states)]
