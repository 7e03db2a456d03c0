"""What a job did. Written beside its results."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ..requests.rows import Result, is_cut_off


class Stats(Struct, kw_only=True):
    format: int = 1
    model: str
    mode: str
    settings: dict[str, Any]
    device: str
    backend: str
    fp8_units: bool = False  # the device has them, and the back end can use them
    rows: int = 0
    failed_rows: int = 0
    truncated_rows: int = 0  # ended with `length`
    resumed_rows: int = 0  # finished by an earlier run, and counted in rows and tokens alone
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    output_tokens: int = 0
    load_s: float = 0.0
    elapsed_s: float = 0.0
    output_tokens_per_s: float = 0.0
    decode_s: float = 0.0  # of the steps that prefilled nothing
    decode_tokens: int = 0  # from those steps
    kv_read_fraction: float = 1.0
    dense_reads: int = 0  # what that is a fraction of, in tokens of cache summed over layers
    prefill_read_fraction: float = 1.0  # in the full layers
    prefill_pairs: int = 0  # what that is a fraction of: a query and a key, in one layer and head
    # Of this run's rows: those that read some tokens sparsely, those that read all exactly and
    # share much of their prompt with others, and the rest.
    rows_read_sparse: int = 0
    rows_read_shared: int = 0
    rows_read_dense: int = 0
    sparse_tokens: int = 0  # decoded from a part of the cache
    blocks_skipped: int = 0  # by those tokens, counted for one layer and head
    rectifications: int = 0
    draft_rounds: int = 0
    acceptance: float | None = None  # of a draft, given that those before it were accepted
    tokens_per_round: float | None = None
    dense_rows: int = 0  # in lossless mode, those whose options rule drafts out
    evictions: int = 0
    eviction_s: float = 0.0  # of the device's time, on scoring, compaction and offloading
    compressed_prompts: int = 0  # evicted from chunk by chunk, as they were read
    offloaded_prompts: int = 0  # larger than the cache, so held on the host while they were read
    peak_row_tokens: int = 0  # the most entries that one row had in the cache
    peak_running_rows: int = 0  # the most sequences that ran at once
    preemptions: int = 0
    steps: int = 0
    graph_steps: int = 0  # replayed from a CUDA graph
    shared_prefix_steps: int = 0  # in which rows read a prefix together
    peak_memory_bytes: int = 0
    replica_deaths: int = 0
    # Of a shard, for `gen merge`: zlib of a byte for each line of the input, 1 where it has a row.
    input_lines: bytes | None = None
    # The job's identity and its results' digest, by which `gen run` knows that it is finished.
    job: dict[str, Any] | None = None
    results_sha256: str | None = None
    good_rows_checksum: int | None = None  # of their input, which --retry-failed must find the same

    def count(self, result: Result) -> None:
        self.rows += 1
        self.failed_rows += result.error is not None
        self.truncated_rows += is_cut_off(result)
        self.prompt_tokens += result.prompt_tokens


PEAKS = ("load_s", "elapsed_s", "peak_row_tokens", "peak_running_rows", "peak_memory_bytes")


def merge_stats(parts: list[Stats]) -> Stats:
    """Of parts of one job that ran side by side. Counts and the device's seconds add up."""
    merged = replace(parts[0], input_lines=None, job=None, results_sha256=None)
    for name in Stats.__struct_fields__:
        if name != "format" and isinstance(getattr(merged, name), int | float):
            values = [getattr(part, name) or 0 for part in parts]
            setattr(merged, name, max(values) if name in PEAKS else sum(values))
    if any(part.good_rows_checksum is None for part in parts):
        merged.good_rows_checksum = None
    merged.fp8_units = all(part.fp8_units for part in parts)
    merged.device = ", ".join(dict.fromkeys(part.device for part in parts))
    # The time is that of each part's last run, so the tokens of its earlier runs are left out.
    timed_tokens = sum(part.output_tokens_per_s * part.elapsed_s for part in parts)
    merged.output_tokens_per_s = timed_tokens / (merged.elapsed_s or 1)
    reads = sum(part.kv_read_fraction * part.dense_reads for part in parts)
    merged.kv_read_fraction = reads / merged.dense_reads if merged.dense_reads else 1.0
    pairs = sum(part.prefill_read_fraction * part.prefill_pairs for part in parts)
    merged.prefill_read_fraction = pairs / merged.prefill_pairs if merged.prefill_pairs else 1.0
    accepted = judged = 0.0
    for part in parts:
        own = ((part.tokens_per_round or 1) - 1) * part.draft_rounds
        accepted += own
        judged += own / part.acceptance if part.acceptance else part.draft_rounds
    if merged.draft_rounds:
        merged.acceptance = accepted / (judged or 1)
        merged.tokens_per_round = 1 + accepted / merged.draft_rounds
    return merged
