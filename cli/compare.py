"""`gen compare`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from . import flags

if TYPE_CHECKING:
    from ..runtime.requests.rows import Request, Result

DEFAULT_PRESET = Path("tuned.yaml")


@flags.with_shared
def compare(
    source: Annotated[
        Path | None,
        Argument(metavar="[INPUT]", help="A JSONL file, or -.  [default: built-in long tasks]"),
    ] = None,
    score: Annotated[
        str | None,
        Option(metavar="RULE", help="How a row's `answer` is matched: exact, contains or number."),
    ] = None,
    sweep: Annotated[
        list[str] | None,
        Option(metavar="NAME=A,B", help="An arm for each value of a setting; may be repeated."),
    ] = None,
    max_kl: Annotated[
        float | None, Option(metavar="X", help="Save the fastest arm within this KL as a preset.")
    ] = None,
    save_preset: Annotated[
        Path | None, Option(metavar="FILE", help=f"For --max-kl.  [default: {DEFAULT_PRESET}]")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace that preset file.")] = False,
    output_json: flags.ReportFile = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw KL against position and against speed.")
    ] = None,
    model: flags.Model = flags.DEFAULT_MODEL,
    **shared: Any,
) -> None:
    """Set modes against dense decoding, in speed and quality. The default is --sparse."""
    from ..runtime.compare import arms as arming
    from ..runtime.compare.plot import save_plot
    from ..runtime.config.settings import fp8_flags
    from ..runtime.io.reports import check_destinations
    from ..runtime.io.writing import write_json
    from .compare_report import show
    from .console import reported_failures, say

    with reported_failures():
        preset_file = _preset_file(max_kl, save_preset, overwrite)
        check_destinations(source, plot, output_json, preset_file)
        settings = flags.engine_settings(shared)
        arms = arming.build_arms(flags.chosen_presets(shared), settings, sweep or [])
        rows = _read_rows(source, score, shared)

        from ..runtime.compare.comparison import Comparison
        from ..runtime.engine.loading import read_outline
        from ..runtime.modes.table import settle_modes

        outline = read_outline(model, arms[0].placement)
        dense, *others = settle_modes(arms, outline.config)
        if outline.config.indexer and not others:
            say("This model's own indexer is its only mode; FP8 flags would give it a second arm.")
        with tempfile.TemporaryFile() as spool:
            say("Running dense" + ("" if source else " on the built-in tasks"))
            comparison = Comparison(outline, dense, rows, spool, rule=score, limit=shared["limit"])
            report = comparison.report
            try:
                for options in others:
                    say(f"Running {options.name}")
                    comparison.add_arm(options)
                say("Running dense again, for the noise floor")
                comparison.add_noise_floor()
                if max_kl is not None:
                    report.chosen = arming.fastest_within(report, max_kl)
            finally:
                # What was measured before a failure is kept.
                show(report)
                if output_json:
                    write_json(output_json, report)
        if preset_file:
            [chosen] = (arm for arm in (dense, *others) if arm.name == report.chosen)
            arming.save_preset(preset_file, chosen, report)
            use = " ".join([f"--preset {preset_file}", *fp8_flags(chosen.placement.precision)])
            say(f"The fastest within KL {max_kl:g} is {chosen.name}: use {use}")
        if plot:
            save_plot(report, plot)
    raise typer.Exit(1 if report.left_out else 0)


def _preset_file(max_kl: float | None, named: Path | None, overwrite: bool) -> Path | None:
    from ..runtime.errors import SetupError

    if max_kl is None:
        if named:
            raise SetupError("--save-preset needs --max-kl, which chooses the arm to save")
        return None
    if not max_kl >= 0:
        raise SetupError(f"--max-kl must be 0 or more, not {max_kl}")
    path = named or DEFAULT_PRESET
    if path.exists() and not overwrite:
        raise SetupError(f"{path} exists; pass --overwrite to replace it, or change --save-preset")
    return path


def _read_rows(
    source: Path | None, rule: str | None, shared: dict[str, Any]
) -> "list[Request | Result] | None":
    from ..runtime.compare.scoring import RULES
    from ..runtime.errors import SetupError
    from ..runtime.io.source import read_all

    if rule is not None and rule not in RULES:
        raise SetupError(f"--score is one of {', '.join(RULES)}, not {rule!r}")
    if source is None:
        if rule or shared["prompt_field"] or shared["chat"] or shared["system"]:
            raise SetupError("--score, --prompt-field, --chat and --system need a file of prompts")
        return None
    path, reading = None if source == Path("-") else source, flags.reading(shared)
    rows = read_all(path, reading, shared["limit"])
    if rule and all(row.meta.get("answer") is None for row in rows):
        raise SetupError("--score was given, but no row has a field named answer")
    return rows
