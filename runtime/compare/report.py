"""What `gen compare --output-json` holds."""

from typing import Any

from msgspec import Struct

from ..config.settings import prefills_sparsely
from ..requests.rows import Failure

Interval = tuple[float, float] | None  # 95%; None if there is too little data


class Positions(Struct):
    """The fed tokens from place `first` to `last` after the prompt, counted from 1."""

    first: int
    last: int
    tokens: int
    kl_mean: float
    top1_agreement: float


class DivergentRow(Struct):
    id: Any
    kl_mean: float
    first_divergence: int  # tokens that both outputs begin with
    before: str  # the end of those
    dense: str
    other: str


class Outcome(Struct, kw_only=True):
    """One arm against dense decoding."""

    mode: str
    model: str | None = None  # a checkpoint other than the report's
    revision: str | None = None  # of that one
    settings: dict[str, Any]
    # Speed, from a free run
    seconds: float
    decode_tokens_per_s: float | None  # of the steps that prefilled nothing, if there were any
    speedup: float | None  # of decoding
    job_speedup: float | None
    kv_read_fraction: float
    prefill_read_fraction: float = 1.0
    output_tokens: int
    sparse_tokens: int
    acceptance: float | None
    tokens_per_round: float | None
    # Fed the same tokens as dense
    fed_tokens: int
    fed_sparse_tokens: int
    kl_mean: float
    kl_interval: Interval
    top1_agreement: float
    top1_interval: Interval
    by_position: list[Positions]
    # Its own output
    exact_match: float
    first_divergence: float | None  # the median over the rows that differ
    mean_output_tokens: float
    divergent_rows: list[DivergentRow]
    score: float | None
    score_change: float | None
    score_change_interval: Interval
    task_scores: dict[str, float] = {}  # of the built-in tasks
    # Memory, from the free run
    peak_row_tokens: int | None = None
    evictions: int = 0


class LeftOut(Struct):
    line: int
    error: Failure


class Report(Struct, kw_only=True):
    format: int = 1
    model: str
    device: str
    backend: str
    rows: int
    scored_rows: int
    prompt_tokens: int
    left_out: list[LeftOut]
    modes: dict[str, Outcome]
    noise_floor: Outcome | None = None  # dense again, batched and chunked another way
    chosen: str | None = None  # by --max-kl

    @property
    def varies_prefill(self) -> bool:
        return any(prefills_sparsely(arm.settings) for arm in self.modes.values())

    @property
    def timed_part(self) -> str:
        """That arms are ranked by."""
        return "the whole job" if self.varies_prefill else "decoding"

    def speed_of(self, arm: Outcome) -> float | None:
        """Of that part, over dense's."""
        return arm.job_speedup if self.varies_prefill else arm.speedup
