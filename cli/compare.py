"""`gen compare`."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from . import flags

DEFAULT_PRESET = Path("tuned.yaml")


@flags.with_shared
def compare(
    source: Annotated[
        Path | None,
        Argument(metavar="[INPUT]", help="A JSONL file, or -.  [default: built-in long tasks]"),
    ] = None,
    other_model: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[@REVISION]",
            help="Another checkpoint, such as a quantised one, to set against -m; may be repeated.",
        ),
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
    """Set modes or checkpoints against dense decoding, in speed and quality.

    The default is sparse and auto.
    """
    from ..runtime.compare.arms import build_arms
    from ..runtime.compare.session import Session
    from ..runtime.config.settings import fp8_flags
    from .compare_report import show
    from .console import reported_failures, say

    with reported_failures():
        preset_file = _preset_file(max_kl, save_preset, overwrite)
        settings = flags.engine_settings(shared)
        others = list(dict.fromkeys(other_model or []))
        session = Session(
            model=model,
            other_models=others,
            arms=build_arms(flags.chosen_presets(shared), settings, sweep or [], 1 + len(others)),
            source=source,
            reading=flags.reading(shared),
            limit=shared["limit"],
            rule=score,
            max_kl=max_kl,
            preset_file=preset_file,
            report_file=output_json,
            plot_file=plot,
        )
        report, chosen = session.run(on_stage=say, on_report=show)
        if chosen:
            arm = report.modes[chosen.name]
            use = [f"--preset {preset_file}", *fp8_flags(chosen.placement.precision)]
            use += [f"-m {shlex.quote(arm.model)}"] if arm.model else []
            use += [f"--revision {shlex.quote(arm.revision)}"] if arm.revision else []
            say(f"The fastest within KL {max_kl:g} is {chosen.name}: use {' '.join(use)}")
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
