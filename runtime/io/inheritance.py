"""A job goes on with what it recorded, where this release or this device would choose otherwise."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ..config.options import Options
from ..config.settings import Breakeven
from .destination import Destination
from .identity import FORMAT_1, Identity, began_in_format_1, changed_settings
from .names import PROGRESS, STATS, read_stats
from .records import read_header

MOST_HEADER_BYTES = 1 << 24  # another program's `.partial` may have no line end


def inherit(
    asked: Options, destination: Destination, identify: Callable[[Options], Identity]
) -> tuple[Options, Identity]:
    """The options to run with, and the job's identity with them."""

    def following(earlier: Identity) -> tuple[Options, Identity]:
        identity = identify(options := _as_recorded(asked, earlier))
        return options, identity | FORMAT_1 if began_in_format_1(earlier) else identity

    fresh, progress = identify(asked), destination.progress
    for guess in (fresh, following({"mode": "sparse"})[1]):
        if progress.has_damaged_header and not progress.identity:
            progress.recover(guess)
    for earlier in destination.earlier_jobs():
        options, identity = following(earlier)
        if not (destination.overwrites and changed_settings(earlier, identity)):
            return options, identity
    if (shard := fresh["shard"]) and destination.path:
        for sibling in filter(began_in_format_1, _shards_in(destination.path.parent)):
            options, identity = following(sibling)
            if not changed_settings(sibling | {"shard": shard}, identity):
                return options, identity
    return asked, fresh


def _as_recorded(options: Options, earlier: Identity) -> Options:
    if options.mode != "auto":
        return options
    if options.is_default and earlier.get("mode") == "sparse" and began_in_format_1(earlier):
        return replace(options, name="sparse", mode="sparse", breakeven=None)  # the default then
    with suppress(msgspec.ValidationError):  # it is of another mode, and will be refused as that
        return replace(options, breakeven=msgspec.convert(earlier.get("breakeven"), Breakeven))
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
