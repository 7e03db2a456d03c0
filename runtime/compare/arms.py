"""The settings to compare, and the choice of one to keep."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..config.options import DEFAULT_ARMS, Options, Preset, check_flags_apply, read_preset
from ..config.settings import Eviction, Placement, Prefill, Sparsity, fp8_flags, prefills_sparsely
from ..errors import SetupError, log, refuse_repeated_names
from ..io.writing import writing_to
from .report import Outcome, Report

MOST_ARMS = 64
PREFILL = ("sparse_prefill", "sparse_prefill_from")  # any mode may be swept over these
SWEPT = Sparsity.__struct_fields__ + PREFILL + Eviction.__struct_fields__


def build_arms(
    presets: list[str], settings: dict[str, Any], sweeps: list[str], checkpoints: int = 1
) -> list[Options]:
    """Dense first. Every other preset is an arm for each combination of its swept values.

    The first is never quantised or prefilled sparsely. If flags do that to the others, dense is
    one of them too.
    With several checkpoints, each will run all of these arms, and the defaults are left out.
    """
    swept = _parse_sweeps(sweeps, settings)
    presets = _other_presets(presets, settings, swept, checkpoints)
    modes = {preset: Options.resolve(preset, settings) for preset in presets}
    own = {
        preset: {name: swept[name] for name in swept if name in mode.tuning or name in PREFILL}
        for preset, mode in modes.items()
    }
    if checkpoints * sum(prod(map(len, lists.values())) for lists in own.values()) > MOST_ARMS:
        raise SetupError(f"that makes more than {MOST_ARMS} arms; sweep fewer values")

    dense = Options.resolve("dense", settings)
    plain = replace(dense.placement, **Placement().precision)
    arms = {dense.name: replace(dense, placement=plain, prefill=Prefill())}
    shortcuts = "-fp8" * (plain != dense.placement) + "-sparse-prefill" * dense.prefill.is_sparse
    if shortcuts:
        arms[dense.name + shortcuts] = replace(dense, name=dense.name + shortcuts)
    for preset in presets:
        if ignored := read_preset(preset).sampling.keys() - settings.keys():
            names = ", ".join(sorted(ignored))
            log.warning("all arms sample alike, so %s's %s will not apply", preset, names)
        for values in product(*own[preset].values()):
            changes = dict(zip(own[preset], values, strict=True))
            options = Options.resolve(preset, settings | changes)
            labels = (f"{name.replace('_', '-')}={value}" for name, value in changes.items())
            name = " ".join([options.name, *labels])
            refuse_repeated_names([*arms, name], "arms", f"rename the file {preset}")
            arms[name] = replace(options, name=name, sampling=dense.sampling)
    check_flags_apply(list(arms.values()), settings | swept)
    if idle := swept.keys() - {name for names in own.values() for name in names}:
        raise SetupError(f"none of these modes has a use for {idle.pop().replace('_', '-')}")
    return list(arms.values())


def _other_presets(
    named: list[str], settings: dict[str, Any], swept: dict[str, list[str]], checkpoints: int
) -> list[str]:
    """Beside the reference. Where none is named, what is swept or set implies them."""
    is_tuned = not (settings | swept).keys().isdisjoint(Sparsity.__struct_fields__)
    if others := [preset for preset in named if preset != "dense"]:
        return others
    if swept.keys() & Eviction.__struct_fields__:
        return ["evict"]
    if swept:
        return ["sparse"] if is_tuned else named or ["auto"]
    if named:
        return []
    return list(DEFAULT_ARMS) if checkpoints == 1 else ["sparse"] * is_tuned


def _parse_sweeps(sweeps: list[str], settings: dict[str, Any]) -> dict[str, list[str]]:
    swept = {}
    for sweep in sweeps:
        flag, _, listed = sweep.partition("=")
        name = flag.strip().removeprefix("--").replace("-", "_")
        values = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if name not in SWEPT or not values:
            known = ", ".join(SWEPT).replace("_", "-")
            raise SetupError(f"--sweep takes NAME=A,B,... and not {sweep!r}; the names: {known}")
        if name in swept or name in settings:
            raise SetupError(f"{flag} is given twice; list all of its values in one --sweep")
        swept[name] = values
    return swept


def fastest_within(report: Report, max_kl: float) -> str:
    arms = report.modes.items()
    fitting = [name for name, arm in arms if _was_tried(arm) and arm.kl_mean <= max_kl]
    return max(fitting, key=lambda name: report.speed_of(report.modes[name]) or 0.0)


def _was_tried(arm: Outcome) -> bool:
    """An arm that never read sparsely has shown nothing of its setting, so it cannot win."""
    decoded_sparsely = bool(arm.sparse_tokens and arm.fed_sparse_tokens)
    if prefills_sparsely(arm.settings):
        return arm.prefill_read_fraction < 1 and (decoded_sparsely or arm.mode in ("dense", "auto"))
    return decoded_sparsely or arm.mode == "dense"


def save_preset(path: Path, options: Options, report: Report) -> None:
    arm = report.modes[options.name]
    subject = " ".join([arm.model or report.model, *fp8_flags(options.placement.precision)])
    speed = f"{report.timed_part} at {report.speed_of(arm) or 1:.2f}x the speed of dense"
    preset = Preset(
        description=f"Chosen by gen compare for {subject} on {report.device}: "
        f"KL {arm.kl_mean:.2g}, {speed}.",
        mode=options.mode,
        sparsity=_among(options.tuning, Sparsity),
        eviction=_among(options.tuning, Eviction),
        prefill=_among(options.tuning, Prefill),
    )
    with writing_to(path):
        path.write_bytes(msgspec.yaml.encode(preset))


def _among(settings: dict[str, Any], group: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in group.__struct_fields__}
