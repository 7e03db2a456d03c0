"""Shows the report of `gen compare`."""

from collections.abc import Iterator

from rich.table import Table

from ..runtime.compare.report import Interval, Outcome, Report
from ..runtime.config.settings import fp8_flags, prefills_sparsely
from .console import printable, say
from .tables import number, report_console, table

ROWS_SHOWN = 3
NOTABLE_LENGTH_CHANGE = 0.05


def show(report: Report) -> None:
    out, dense = report_console(), report.modes["dense"]
    arms = list(report.modes.items())
    arms += [("(noise floor)", report.noise_floor)] if report.noise_floor else []
    for row in report.left_out[:ROWS_SHOWN]:
        say(f"line {row.line}: {row.error.code}: {row.error.message}", "red")
    if report.left_out:
        say(f"Rows left out: {len(report.left_out):,}.", "red")
    placement = f"{dense.settings['dtype']}, {report.backend} on {report.device}"
    out.print(printable(f"{report.model}, {placement}"))
    out.print(
        f"{report.rows:,} rows with prompts of {report.prompt_tokens / report.rows:,.0f} tokens on "
        f"average, at temperature {dense.settings['temperature']:g}. Intervals are 95%. "
        "Peak cache is of one row, in tokens."
    )
    for part in _what_was_run(report):
        out.print(part)
    out.print()

    unused = ["score", "change"] * (not report.scored_rows)
    unused += ["prefill\nread"] * (not report.varies_prefill)
    headings = [heading for heading in _generating(dense) if heading not in unused]
    rows = ([name, *map(_generating(arm).__getitem__, headings)] for name, arm in arms)
    out.print("Generating freely:", table(["mode"], headings, rows))
    if tasks := list(dense.task_scores):
        rows = ([name, *(f"{arm.task_scores[task]:.0%}" for task in tasks)] for name, arm in arms)
        out.print("Score by task:", table(["mode"], tasks, rows))
    if others := arms[1:]:
        rows = ([name, *_fed(arm)] for name, arm in others)
        headings = ["KL, nats", "interval", "same top token", "interval"]
        out.print(f"Fed the same {dense.fed_tokens:,} tokens:", table(["mode"], headings, rows))
        headings = [f"{part.first:,}-{part.last:,}" for part in dense.by_position]
        rows = ([name, *(_kl(part.kl_mean) for part in arm.by_position)] for name, arm in others)
        out.print("KL by position after the prompt:", table(["mode"], headings, rows))

    divergent = [(name, row) for name, arm in report.modes.items() for row in arm.divergent_rows]
    for name, row in sorted(divergent, key=lambda pair: -pair[1].kl_mean)[:ROWS_SHOWN]:
        heading = f"Row {row.id} (KL {_kl(row.kl_mean)}) differs after {row.first_divergence:,}"
        out.print(printable(f"{heading} tokens: ...{row.before}"))
        out.print(table(["dense", name], [], [[row.dense, row.other]]))
    for name, arm in report.modes.items():
        for remark in _remarks(arm, dense) if arm is not dense else ():
            out.print(printable(f"{name}: {remark}"), soft_wrap=True)


def _what_was_run(report: Report) -> Iterator[str | Table]:
    """How the arms differ from dense, other than in their modes."""
    dense, *others = report.modes.values()
    if any(arm.model for arm in others) or len({_precision(arm) for arm in others}) > 1:
        rows = (
            [
                name,
                "@".join(filter(None, [arm.model or report.model, arm.revision])),
                *_precision(arm),
            ]
            for name, arm in report.modes.items()
        )
        yield table(["mode", "checkpoint", "weights", "cache"], [], rows)
    elif others:
        stored = fp8_flags(dense.settings)
        if added := [flag for flag in fp8_flags(others[0].settings) if flag not in stored]:
            yield f"Every arm but dense has {' and '.join(added)}."


def _precision(arm: Outcome) -> tuple[str, str]:
    """Of the weights, and of the cache."""
    dtype, cache = arm.settings["dtype"], arm.settings["kv_cache_dtype"]
    return arm.settings["quantization"] or dtype, dtype if cache == "auto" else cache


def _kl(value: float) -> str:
    return f"{value:.4f}" if value >= 0.001 else f"{value:.1e}" if value else "0"


def _times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _is_slower(ratio: float | None) -> bool:
    """By enough to show in `_times`."""
    return ratio is not None and round(ratio, 2) < 1


def _shares(interval: Interval, form: str) -> str:
    return " to ".join(format(end, form) for end in interval) if interval else "-"


def _generating(arm: Outcome) -> dict[str, str]:
    """By the columns' headings."""
    interval = arm.score_change_interval
    return {
        "decode\nspeed": _times(arm.speedup),
        "job\nspeed": _times(arm.job_speedup),
        "prefill\nread": f"{arm.prefill_read_fraction:.0%}",
        "cache\nread": f"{arm.kv_read_fraction:.0%}",
        "peak\ncache": number(arm.peak_row_tokens),
        "output\ntokens": number(arm.mean_output_tokens),
        "same\noutput": f"{arm.exact_match:.0%}",
        "differs\nafter": number(arm.first_divergence),
        "score": "-" if arm.score is None else f"{arm.score:.1%}",
        "change": f"{arm.score_change:+.1%} ({_shares(interval, '+.0%')})" if interval else "-",
    }


def _fed(arm: Outcome) -> list[str]:
    return [
        _kl(arm.kl_mean),
        " to ".join(map(_kl, arm.kl_interval)) if arm.kl_interval else "-",
        f"{arm.top1_agreement:.1%}",
        _shares(arm.top1_interval, ".1%"),
    ]


def _remarks(arm: Outcome, dense: Outcome) -> Iterator[str]:
    """What a reader of the tables could miss."""
    skipped_in_prefill = arm.prefill_read_fraction < 1
    if prefills_sparsely(arm.settings) and not skipped_in_prefill:
        shortest = arm.settings["sparse_prefill_from"]
        yield f"sparse prefill skipped nothing; it starts at prompts of {shortest:,} tokens."
    if skipped_in_prefill and not arm.sparse_tokens:
        if arm.mode != "dense":
            yield "it decoded every row densely, so only its prefill differs."
    elif arm.mode == "evict":
        budget = arm.settings["kv_budget"]
        if not arm.evictions:
            yield f"nothing was evicted while generating: no row went past {budget:,} tokens."
            return
        if (arm.peak_row_tokens or 0) > budget:
            yield f"prompts are read whole; after that, a row holds at most {budget:,} tokens."
    elif arm.mode == "auto" and not arm.sparse_tokens:
        yield "it read every row exactly, since sparse reading would not have paid on this device."
        return
    elif arm.mode != "dense" and not arm.sparse_tokens:
        causes = "the rows are too short for --sparse-from and --min-blocks"
        if arm.mode == "lossless" and not arm.settings["draft_tokens"]:
            causes += ", or drafting would not have paid (--draft-tokens forces it)"
        when = " while generating" if arm.fed_sparse_tokens else ""
        source = "noise" if _precision(arm) == _precision(dense) else "FP8's"
        source = "the checkpoint's" if arm.model else source
        yield f"sparsity never engaged{when}, so any change in speed is {source}; {causes}."
        return
    if _is_slower(arm.speedup) and (arm.sparse_tokens or not skipped_in_prefill):
        yield f"decoding was slower than dense, at {_times(arm.speedup)} its speed."
    elif _is_slower(arm.job_speedup):
        yield f"the whole job was slower than dense, at {_times(arm.job_speedup)} its speed."
    if abs(change := arm.output_tokens / dense.output_tokens - 1) > NOTABLE_LENGTH_CHANGE:
        yield f"output length changed by {change:+.0%}, so the speeds are of different work."
    if arm.tokens_per_round:
        yield f"{arm.acceptance:.1%} of drafts accepted, {arm.tokens_per_round:.1f} tokens a round."
        if arm.settings["temperature"]:
            yield "sampled rows have the dense distribution, but not the same draws."
    elif arm.sparse_tokens and (share := arm.fed_sparse_tokens / arm.fed_tokens) < 0.5:
        yield f"only {share:.0%} of the fed tokens were read sparsely, which dilutes the KL."
