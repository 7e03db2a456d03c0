"""`--lossless`: sparse decoding's back end, under a policy that only drafts with it."""

from typing import NamedTuple

from ....models.costs import layer_bytes, state_bytes, step_bytes, token_weights
from ....models.decoder import Decoder
from ....models.model import Outline
from ...config.options import Options
from ...errors import SetupError
from ...scheduler.policy import Policy
from ...scheduler.scheduler import Limits
from ..sparse.mode import SparseMode
from .drafting import MOST_DRAFTS, StepCosts
from .policy import Lossless


class Pace(NamedTuple):
    """How a kind of device departs from reading bytes at a fixed rate."""

    layer_bytes: int  # the time that a layer's small kernels take
    selection_bytes: int  # and those that choose its blocks
    scoring: float  # the time of scoring over that of reading the summaries
    free_tokens: int
    free_queries: int  # (token, query head) pairs to a KV head


# From `gen bench --kernels` on an H100 and on two cores of an EPYC; the byte counts are estimates.
PACES = {
    "cuda": Pace(48 << 20, 48 << 20, scoring=1.4, free_tokens=256, free_queries=128),
    "cpu": Pace(4 << 20, 8 << 20, scoring=16, free_tokens=10, free_queries=19),
}


class LosslessMode(SparseMode):
    against_sparse_prefill = "its results would no longer be those of --dense"

    def __init__(self, options: Options, outline: Outline, limits: Limits, max_len: int) -> None:
        super().__init__(options, outline, limits, max_len)
        asked = self.sparsity.draft_tokens
        if asked >= limits.step_tokens and not self.is_idle:
            raise SetupError(
                f"{asked} drafts are checked in one step with the token before them; "
                "raise --max-num-batched-tokens or lower --draft-tokens"
            )
        self.most_drafts = asked or min(MOST_DRAFTS, limits.step_tokens - 1)
        self.rewind = self.most_drafts + 1

    def policy(self, decoder: Decoder) -> Policy:
        return Lossless(self.sparsity, self._step_costs(decoder), self.most_drafts)

    def _step_costs(self, decoder: Decoder) -> StepCosts:
        mixers, itemsize = decoder.config.mixers, decoder.dtype.itemsize
        pace = PACES[decoder.device.type]
        # The paces are for plain weights and heads. These are the bytes read for each that is used.
        per_weight = layer_bytes(decoder) / (token_weights(decoder) * itemsize)
        full = (mixer for mixer in mixers if not mixer.window)
        channels = sum(x.heads * (x.cache.keys.width + x.cache.value_dim) for x in full)
        return StepCosts(
            weights=step_bytes(decoder) + len(mixers) * pace.layer_bytes,
            selection=self.full_layers * pace.selection_bytes,
            cached_token=self.entry_bytes,
            scored_token=self.summary_bytes * pace.scoring,
            free_tokens=pace.free_tokens * per_weight,
            free_queries=max(1, pace.free_queries * self.entry_bytes / (channels * itemsize)),
            state=2 * state_bytes(decoder),
        )
