"""The settings to compare, and the choice of one to keep."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..config.options import DEFAULT_ARMS, Options, Preset, check_eviction_flags, read_preset
from ..config.settings import Eviction, Placement, Sparsity, fp8_flags
from ..errors import SetupError, log, refuse_repeated_names
from ..io.writing import writing_to
from .report import Report

MOST_ARMS = 64
SWEPT = Sparsity.__struct_fields__ + Eviction.__struct_fields__
QUANTIZED_DENSE = "dense-fp8"


def build_arms(
    presets: list[str], settings: dict[str, Any], sweeps: list[str], checkpoints: int = 1
) -> list[Options]:
    """Dense first. Every other preset is an arm for each combination of its swept values.

    The first is never quantised. If flags quantise the others, dense is one of them too.
    With several checkpoints, each will run all of these arms, and the defaults are left out.
    """
    swept = _parse_sweeps(sweeps, settings)
    if not presets and not swept:
        is_tuned = not settings.keys().isdisjoint(Sparsity.__struct_fields__)
        presets = list(DEFAULT_ARMS) if checkpoints == 1 else ["sparse"] * is_tuned
    elif not presets or (swept and presets == ["dense"]):
        presets = ["evict" if swept.keys() & Eviction.__struct_fields__ else "sparse"]
    presets = [preset for preset in presets if preset != "dense"]
    modes = {preset: Options.resolve(preset, settings) for preset in presets}
    check_eviction_flags(list(modes.values()), settings | swept)
    own = {
        preset: {name: swept[name] for name in swept if name in mode.tuning}
        for preset, mode in modes.items()
    }
    if idle := swept.keys() - {name for names in own.values() for name in names}:
        raise SetupError(f"none of these modes has a use for {idle.pop().replace('_', '-')}")
    if checkpoints * sum(prod(map(len, lists.values())) for lists in own.values()) > MOST_ARMS:
        raise SetupError(f"that makes more than {MOST_ARMS} arms; sweep fewer values")

    dense = Options.resolve("dense", settings)
    plain = replace(dense.placement, **Placement().precision)
    arms = {dense.name: replace(dense, placement=plain)}
    if plain != dense.placement:
        arms[QUANTIZED_DENSE] = replace(dense, name=QUANTIZED_DENSE)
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
    return list(arms.values())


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
    """An arm that never read sparsely has shown nothing of its setting, so it cannot win."""
    speeds = {
        name: arm.speedup or 0.0
        for name, arm in report.modes.items()
        if arm.mode == "dense" or (arm.sparse_tokens and arm.fed_sparse_tokens)
        if arm.kl_mean <= max_kl
    }
    return max(speeds, key=speeds.__getitem__)


def save_preset(path: Path, options: Options, report: Report) -> None:
    arm = report.modes[options.name]
    subject = " ".join([arm.model or report.model, *fp8_flags(options.placement.precision)])
    preset = Preset(
        description=f"Chosen by gen compare for {subject} on {report.device}: "
        f"KL {arm.kl_mean:.2g}, decoding at {arm.speedup or 1:.2f}x the speed of dense.",
        mode=options.mode,
        sparsity=_among(options.tuning, Sparsity),
        eviction=_among(options.tuning, Eviction),
    )
    with writing_to(path):
        path.write_bytes(msgspec.yaml.encode(preset))


def _among(settings: dict[str, Any], group: type[msgspec.Struct]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name in group.__struct_fields__}
