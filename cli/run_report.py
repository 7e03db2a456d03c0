"""What `gen run` says at its end."""

from pathlib import Path
from typing import TYPE_CHECKING

from rich.filesize import decimal

from ..runtime.config.settings import W8A8, fp8_flags, prefills_sparsely
from ..runtime.engine.stats import Stats
from ..runtime.requests.rows import Failure
from .console import say

if TYPE_CHECKING:
    from ..runtime.io.survey import Survey

MOST_SHOWN = 4000  # characters of a prompt


def show_failure(line: int, failure: Failure) -> None:
    say(f"line {line}: {failure.code}: {failure.message}", "red")


def show_finished(stats: Stats, output: Path | None) -> None:
    say(
        f"Nothing to do: this job is already finished. Its {stats.rows:,} rows are in {output}, "
        f"and {stats.failed_rows:,} of them failed. --overwrite runs it again"
        + (", and --retry-failed only those." if stats.failed_rows else ".")
    )


def show_survey(found: "Survey") -> None:
    def cache(tokens: int) -> str:
        return f"{tokens:,} tokens ({decimal(round(tokens * found.token_bytes))})"

    if found.first_prompt:
        _show_prompt(*found.first_prompt)
    say(f"{found.rows:,} rows, {found.bad_rows:,} of them bad", "red" if found.bad_rows else "bold")
    say(f"Prompt tokens: {found.prompt_tokens:,}; the longest has {found.longest_prompt:,}")
    if found.cached_tokens:
        computed = found.prompt_tokens - found.cached_tokens
        say(f"Prompt tokens to compute: about {computed:,}; the others are shared prefixes")
    say(f"Output tokens: at most {found.most_output_tokens:,}")
    shared = found.shared_cache
    ample = f"about {cache(shared)}" if shared else f"at most {cache(found.ample_cache)}"
    say(
        f"Cache needed: {cache(found.least_cache)} for the longest row; "
        f"{ample} for {found.max_seqs:,} at once"
    )


def show_summary(stats: Stats, output: Path | None) -> None:
    settings = stats.settings
    preset = "" if settings["preset"] == stats.mode else f" (preset {settings['preset']})"
    precision = " ".join([settings["dtype"], *fp8_flags(settings)])
    placement = f"{precision}, {stats.backend} on {stats.device}"
    placement += "".join(
        f", {settings[name]} {parts}"
        for name, parts in (("data_parallel_size", "replicas"), ("tensor_parallel_size", "ranks"))
        if name in settings
    )
    say(f"{stats.model}, {stats.mode}{preset}, {placement}")
    last = f", the last {stats.rows - stats.resumed_rows:,} rows" if stats.resumed_rows else ""
    say(
        f"{stats.rows:,} rows, {stats.output_tokens:,} output tokens{last} "
        f"in {stats.elapsed_s:.1f} s: {stats.output_tokens_per_s:,.0f} tokens/s",
        "bold",
    )
    if ways := _ways_read(stats):
        say(ways)
    is_prefill_exact = stats.prefill_read_fraction == 1
    if not is_prefill_exact:
        say(f"Sparse prefill read {stats.prefill_read_fraction:.0%} of the prompts' blocks.")
    elif prefills_sparsely(settings):
        shortest = settings["sparse_prefill_from"]
        say(f"Sparse prefill skipped nothing. It starts at prompts of {shortest:,} tokens.")
    read = f"Decoding read {stats.kv_read_fraction:.0%} of the cache"
    if stats.draft_rounds:
        say(
            f"{read}: {stats.draft_rounds:,} rounds of drafts, "
            f"{stats.acceptance:.0%} accepted, {stats.tokens_per_round:.1f} tokens a round."
        )
    elif stats.evictions:
        say(
            f"{read}: {stats.evictions:,} evictions to a budget of {settings['kv_budget']:,}; "
            f"no row held more than {stats.peak_row_tokens:,} tokens."
        )
    elif stats.mode == "evict":
        say(f"{read}: nothing was evicted, so the results are those of --dense.")
    elif stats.sparse_tokens:
        say(
            f"{read}: {stats.sparse_tokens:,} sparse tokens, "
            f"{stats.rectifications:,} rectifications."
        )
    elif stats.mode == "auto" and is_prefill_exact:
        say("Exact reading was the fastest way here, so the results are those of --dense.")
    elif stats.mode != "dense" and is_prefill_exact:
        say(f"{read}: sparsity never engaged, so the results are those of --dense.")
    else:
        say(f"{read}.")
    if stats.compressed_prompts:
        say(f"Prompts compressed as they were read: {stats.compressed_prompts:,}.")
    if stats.offloaded_prompts:
        say(f"Prompts larger than the cache, held in host memory: {stats.offloaded_prompts:,}.")
    if stats.dense_rows:
        say(
            f"Rows that drafted nothing, for their penalties, logit_bias, min_tokens or "
            f"response_format: {stats.dense_rows:,}.",
            "yellow",
        )
    if stats.fp8_units and settings["quantization"] == "fp8":
        say(f"This card has FP8 units, which --quantization {W8A8} would use for the products.")
    if stats.replica_deaths:
        say(f"Replicas that died and were replaced: {stats.replica_deaths:,}.", "yellow")
    if stats.truncated_rows:
        say(
            f"Rows cut off by max_tokens or the context limit: {stats.truncated_rows:,}.",
            "yellow",
        )
    if stats.failed_rows:
        say(f"Rows that failed: {stats.failed_rows:,}. Their results say why.", "red")
    if output:
        say(f"Results: {output}")


def _show_prompt(line: int, text: str) -> None:
    if (left_out := len(text) - MOST_SHOWN) > 0:
        half = MOST_SHOWN // 2
        text = f"{text[:half]}[{left_out:,} characters more]{text[-half:]}"
    say(f"The prompt of line {line:,}, as the model gets it:", "bold")
    for part in text.split("\n"):
        say(f"  | {part}")


def _ways_read(stats: Stats) -> str | None:
    """Of the last run. Eviction and drafts have a sentence of their own."""
    ways = {
        "densely": stats.rows_read_dense,
        "exactly with a shared prefix": stats.rows_read_shared,
        "sparsely": stats.rows_read_sparse,
    }
    counts = ", ".join(f"{rows:,} {way}" for way, rows in ways.items() if rows)
    cached = f"{stats.cached_prompt_tokens:,} prompt tokens"
    if stats.prompt_tokens and not stats.resumed_rows:
        cached += f" ({stats.cached_prompt_tokens / stats.prompt_tokens:.0%})"
    if stats.evictions or stats.draft_rounds:
        return f"{cached} came from the prefix cache." if stats.cached_prompt_tokens else None
    verb = "read" if stats.prefill_read_fraction == 1 else "decoded"
    return f"Rows {verb}: {counts}; {cached} came from the prefix cache." if counts else None
