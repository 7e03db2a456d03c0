"""The settings to compare, and the choice of one to keep."""

from itertools import product
from math import prod
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from ..errors import SetupError, log
from ..settings import Options, Placement, Preset, Sparsity, fp8_flags, read_preset
from .report import Report

MOST_ARMS = 64
QUANTIZED_DENSE = "dense-fp8"


def build_arms(presets: list[str], settings: dict[str, Any], sweeps: list[str]) -> list[Options]:
    """Dense first. Every other preset is an arm for each combination of the swept values.

    The first is never quantised. If the others are, dense is one of them too.
    """
    swept = _parse_sweeps(sweeps, settings)
    is_default = not presets and not swept
    if not presets or (swept and presets == ["dense"]):
        presets = ["sparse"]
    presets = [preset for preset in presets if preset != "dense"]
    if len(presets) * prod(map(len, swept.values())) > MOST_ARMS:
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
        for values in product(*swept.values()):
            changes = dict(zip(swept, values, strict=True))
            options = Options.resolve(None if is_default else preset, settings | changes)
            labels = (f"{name.replace('_', '-')}={value}" for name, value in changes.items())
            name = " ".join([options.name, *labels])
            if name in arms:
                raise SetupError(f"two arms are named {name}; rename the file {preset}")
            arms[name] = replace(options, name=name, sampling=dense.sampling)
    return list(arms.values())


def _parse_sweeps(sweeps: list[str], settings: dict[str, Any]) -> dict[str, list[str]]:
    swept = {}
    for sweep in sweeps:
        flag, _, listed = sweep.partition("=")
        name = flag.strip().removeprefix("--").replace("-", "_")
        values = list(dict.fromkeys(filter(None, map(str.strip, listed.split(",")))))
        if name not in Sparsity.__struct_fields__ or not values:
            known = ", ".join(Sparsity.__struct_fields__).replace("_", "-")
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
    subject = " ".join([report.model, *fp8_flags(options.placement.precision)])
    preset = Preset(
        description=f"Chosen by gen compare for {subject} on {report.device}: "
        f"KL {arm.kl_mean:.2g}, decoding at {arm.speedup or 1:.2f}x the speed of dense.",
        mode=options.mode,
        sparsity={} if options.mode == "dense" else asdict(options.sparsity),
    )
    path.write_bytes(msgspec.yaml.encode(preset))
