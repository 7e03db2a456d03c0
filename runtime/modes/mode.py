"""What a mode may change of dense decoding."""

from collections import Counter
from math import gcd

from ...models.cache_spec import CacheSpec
from ...models.decoder import Decoder
from ...models.model import Outline
from ..config.options import Options
from ..scheduler.branching import BranchingScheduler
from ..scheduler.cache_manager import MOST_TOKENS, CacheManager, RowRoom
from ..scheduler.policy import Policy
from ..scheduler.scheduler import Limits, Scheduler
from ..scheduler.states import StateCacheManager
from ..scheduler.tally import Tally
from ..worker.attention.stacks import Additions


class Mode:
    """Dense decoding. A subclass raises SetupError for settings that the model cannot run."""

    least_page_size = 1
    most_drafts = 0
    rewind = 0  # the most tokens that a sequence goes back over
    sparse_from = MOST_TOKENS  # no shorter row reads sparsely
    upkeep_every = 1  # steps between the back end's rounds of timed work
    against_sparse_prefill: str | None = None  # why the two cannot be combined
    warning: str | None = None  # given when the engine starts

    def __init__(self, options: Options, outline: Outline, limits: Limits, max_len: int) -> None:
        """outline: with the heads of one rank"""
        self.options, self.outline, self.limits, self.max_len = options, outline, limits, max_len
        stored_as = options.placement.kv_cache_dtype
        self.entries = [mixer.cache.stored_as(stored_as) for mixer in outline.config.mixers]

    @property
    def is_idle(self) -> bool:
        """Whether it comes to dense decoding, for this model and this limit on rows."""
        return False

    def cache_specs(self) -> list[CacheSpec]:
        """What each layer keeps: its entries, and anything that the mode adds."""
        return self.entries

    def reserved_bytes(self) -> int:
        """Of the device's memory, for its back ends."""
        return 0

    def additions(self, decoder: Decoder) -> Additions:
        return Additions()

    def scheduler(self, decoder: Decoder, cache: CacheManager) -> Scheduler:
        """For one stream of requests."""
        parts = self.limits, self.tally()
        if isinstance(cache, StateCacheManager):
            return BranchingScheduler(self.policy(decoder), cache, *parts)
        return Scheduler(self.policy(decoder), cache, *parts)

    def policy(self, decoder: Decoder) -> Policy:
        return Policy()

    def tally(self) -> Tally:
        sizes = [spec.keys.heads * spec.keys.width if spec.tensors else 0 for spec in self.entries]
        every, borrowing, unit = Counter[int | None](), Counter[int | None](), gcd(*sizes)
        for spec, size in zip(self.entries, sizes, strict=True):
            weight = size // unit or 1  # which is 1 unless the layers' keys differ in size
            every[spec.window] += weight
            borrowing[spec.window] += weight * (spec.lender is not None)
        return Tally(every, *self._blocks(), borrowing=borrowing)

    def row_room(self, cache: CacheManager) -> RowRoom:
        return RowRoom(cache.longest_row())

    def peak_entries(self, prompt: int, tokens: int) -> int:
        """The most that a full layer holds of a row of so many tokens."""
        return tokens

    def _blocks(self) -> tuple[int, float]:
        """The tokens in one that may be skipped, and its summary's bytes over its entries'."""
        return 1, 0.0
