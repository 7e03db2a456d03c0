"""What `gen bench --output-json` holds."""

from typing import Any

from msgspec import Struct


class Ceilings(Struct):
    bytes_per_s: float  # of a large copy, reads and writes together
    flops_per_s: float  # of a large matrix product
    fp8_flops_per_s: float | None = None  # on the device's FP8 units


class Measurement(Struct, kw_only=True):
    """Medians over the repeats."""

    workload: str
    mode: str
    model: str
    settings: dict[str, Any]
    random_cache: bool  # nothing was prefilled, so the figures that include prefill are None
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_s: float | None
    prefill_tokens_per_s: float | None
    decode_ms_per_step: float | None
    floor_ratio: float  # the timed part over the least that dense decoding could take
    seconds: list[float]  # of the timed part, in each repeat
    spread: float  # their range over their median
    speedup: float | None = None  # of the timed part over dense's, if that was run
    flag: str | None = None  # that asks `gen run` for this mode; empty for the default
    changes_outputs: bool | None = None  # whether it left some of the cache unread, unchecked
    kv_read_fraction: float
    prefill_read_fraction: float = 1.0
    peak_memory_bytes: int
    peak_row_tokens: int | None = None  # the most cache that one row held
    peak_running_rows: int | None = None
    eviction_share: float | None = None  # of the last repeat's time, if anything was evicted
    acceptance: float | None = None
    tokens_per_round: float | None = None
    ms_per_round: float | None = None  # with --apart and --draft-tokens
    profile_ms: dict[str, float] | None = None  # a decode step, by kind of work
    step_ms_by_context: dict[int, float] | None = None


class KernelTime(Struct):
    kernel: str
    size: str
    microseconds: float
    bytes_per_s: float
    flops_per_s: float | None = None


class Report(Struct, kw_only=True):
    format: int = 1
    device: str
    versions: dict[str, str]
    ceilings: Ceilings
    results: list[Measurement] = []
    kernels: list[KernelTime] = []
    advice: str | None = None  # for a file of prompts: which flag to use, and what it gains
