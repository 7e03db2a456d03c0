"""`--evict`. It acts on the full layers; a window layer is bounded by its window."""

from dataclasses import replace
from functools import partial

import torch

from ....models.decoder import Decoder
from ....models.model import Outline
from ...config.options import Options
from ...errors import SetupError
from ...scheduler.cache_manager import CacheManager, RowRoom
from ...scheduler.scheduler import Limits, Scheduler
from ...worker.attention.stacks import Additions
from ..mode import Mode
from .backend import EvictingBackend
from .evictor import MOST_SCORES
from .offloading import host_tokens
from .scheduler import BudgetScheduler


class EvictMode(Mode):
    against_sparse_prefill = "it moves the entries that the blocks are made of"

    def __init__(self, options: Options, outline: Outline, limits: Limits, max_len: int) -> None:
        super().__init__(options, outline, limits, max_len)
        if any(spec.state for spec in self.entries):
            raise SetupError(
                "--evict cannot run on a model with recurrent layers; name no mode, or use "
                "--sparse, --lossless or --dense"
            )
        self.eviction = eviction = options.eviction
        self.upkeep_every = eviction.interval
        # A window that no row outgrows bounds nothing, so its layer keeps to the budget instead.
        self.entries = [
            replace(spec, window=None) if (spec.window or 0) >= max_len else spec
            for spec in self.entries
        ]
        self._full = [layer for layer, spec in enumerate(self.entries) if not spec.window]
        if not self._full:
            self.warning = "every layer has a sliding window, so there is nothing to evict"
        if not self.is_idle and eviction.survivors <= eviction.protected_tokens + eviction.window:
            raise SetupError(
                f"a --kv-budget of {eviction.kv_budget:,} leaves nothing to choose beside "
                f"--protected-tokens {eviction.protected_tokens:,}, --evict-window "
                f"{eviction.window} and --evict-every {eviction.interval:,}; "
                "raise it, or lower those"
            )

    @property
    def is_idle(self) -> bool:
        return not self._full or self.eviction.kv_budget >= self.max_len

    def reserved_bytes(self) -> int:
        """The latest queries, the scores, and the parts of attention to a prompt on the host."""
        eviction, limits, itemsize = self.eviction, self.limits, self.outline.dtype.itemsize
        mixers = [self.outline.config.mixers[layer] for layer in self._full]
        queries = (limits.max_seqs + 1) * eviction.window
        total = queries * sum(mixer.heads * mixer.query_dim for mixer in mixers) * itemsize
        if not eviction.compress_prompts:
            outputs = max(mixer.heads * mixer.cache.value_dim for mixer in mixers)
            keys = max(mixer.kv_heads * mixer.cache.keys.width for mixer in mixers)
            total += 3 * limits.step_tokens * outputs * torch.float32.itemsize
            total += 4 * max(limits.step_tokens, eviction.kv_budget) * keys * itemsize
        lends = any(mixer.cache.lender is not None for mixer in mixers)  # so scores are summed
        return total + (20 + 4 * lends) * MOST_SCORES

    def additions(self, decoder: Decoder) -> Additions:
        parts = {"decoder": decoder, "eviction": self.eviction, "limits": self.limits}
        return Additions(top=partial(EvictingBackend, **parts))

    def scheduler(self, decoder: Decoder, cache: CacheManager) -> Scheduler:
        return BudgetScheduler(cache, self.limits, self.tally(), self.eviction, self.max_len)

    def row_room(self, cache: CacheManager) -> RowRoom:
        tokens, budget = cache.longest_row(windows_at=self.max_len), self.eviction.kv_budget
        if budget > tokens:
            raise SetupError(
                f"--kv-budget is {budget:,}, but the whole cache holds {tokens:,} tokens; "
                "lower it, or raise --kv-cache-tokens"
            )
        if self.eviction.compress_prompts:
            return RowRoom(tokens, self.max_len)
        full = (self.entries[layer] for layer in self._full)
        own = sum(spec.token_bytes(self.outline.dtype) for spec in full if spec.lender is None)
        return RowRoom(tokens, host_tokens(own * self.options.placement.tensor_parallel_size))

    def peak_entries(self, prompt: int, tokens: int) -> int:
        whole = 0 if self.eviction.compress_prompts else prompt
        return min(tokens, max(self.eviction.kv_budget, whole))
