"""A job goes on with what it recorded, where this release or this device would choose otherwise."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import asdict, replace

from ..config.options import Options, usual_sparsity
from ..config.settings import W8A8, Breakeven
from .destination import Destination
from .identity import FORMAT_1, PREAMBLES, Identity, began_in_format_1, changed_settings
from .names import PROGRESS, STATS, read_stats
from .records import read_header

MOST_HEADER_BYTES = 1 << 24  # another program's `.partial` may have no line end


def inherit(
    asked: Options, destination: Destination, identify: Callable[[Options], Identity]
) -> tuple[Options, Identity]:
    """The options to run with, and the job's identity with them."""

    def following(earlier: Identity) -> tuple[Options, Identity]:
        identity = _planned_as(earlier, identify(options := _as_recorded(asked, earlier)))
        return options, identity | FORMAT_1 if began_in_format_1(earlier) else identity

    fresh, progress = identify(asked), destination.progress
    on_other_cards = (identify(_with_precision(asked, choice)) for choice in (None, W8A8))
    for guess in (fresh, following({"mode": "sparse"})[1], *on_other_cards):
        for form in [guess, _without_preambles(guess)] if PREAMBLES in guess else [guess]:
            if progress.has_damaged_header and not progress.identity:
                progress.recover(form)
    for earlier in destination.earlier_jobs():
        options, identity = following(earlier)
        if not (destination.overwrites and changed_settings(earlier, identity)):
            return options, identity
    if (shard := fresh["shard"]) and destination.path:
        for sibling in _shards_in(destination.path.parent):
            if not (asked.card_chose_precision or PREAMBLES in fresh or began_in_format_1(sibling)):
                continue
            options, identity = following(sibling)
            if changed_settings(sibling | {"shard": shard}, identity):
                continue
            if began_in_format_1(sibling):
                return options, identity
            options = _with_precision(asked, sibling.get("quantization"))
            return options, _planned_as(sibling, identify(options))
    return asked, fresh


def _planned_as(earlier: Identity, identity: Identity) -> Identity:
    """A job that passed over the preambles of this same input goes on doing so."""
    passed_over = PREAMBLES not in earlier and earlier.get("input") == identity["input"]
    return _without_preambles(identity) if passed_over else identity


def _without_preambles(identity: Identity) -> Identity:
    return {name: value for name, value in identity.items() if name != PREAMBLES}


def _with_precision(options: Options, recorded: object) -> Options:
    """Another card may have chosen otherwise. Format 1 had no FP8 activations."""
    if not options.card_chose_precision:
        return options
    quantization = W8A8 if recorded == W8A8 else None
    return replace(options, placement=replace(options.placement, quantization=quantization))


def _as_recorded(options: Options, earlier: Identity) -> Options:
    options = _with_precision(options, earlier.get("quantization"))
    if options.mode != "auto":
        return options
    if options.is_default and earlier.get("mode") == "sparse" and began_in_format_1(earlier):
        sparsity = usual_sparsity("sparse")  # which was the default then
        return replace(options, name="sparse", mode="sparse", sparsity=sparsity, breakeven=None)
    with suppress(msgspec.ValidationError):  # it is of another mode, and will be refused as that
        options = replace(options, breakeven=msgspec.convert(earlier.get("breakeven"), Breakeven))
        if "rectify_newest" not in earlier:  # `auto` had other defaults then
            unset = asdict(options.sparsity).items() & asdict(usual_sparsity("auto")).items()
            as_then = {name: earlier.get(name, False) for name, _ in unset}
            options = replace(options, sparsity=options.sparsity.updated(as_then))
    return options


def _shards_in(folder: Path) -> Iterator[Identity]:
    """Of any job, finished or not. Other runs and other users may be at work there."""
    for path in sorted(folder.iterdir()):
        found = None
        with suppress(OSError):
            if path.name.endswith(STATS) and path.is_file():
                found = read_stats(path)
            elif path.name.endswith(PROGRESS) and path.is_file():
                with path.open("rb") as file:
                    found = read_header(file.readline(MOST_HEADER_BYTES))
        if found and found.job and found.job.get("shard"):
            yield found.job
