"""The names of a job's files."""

import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from ..engine.stats import Stats
from .json_lines import UNREADABLE

if TYPE_CHECKING:
    from .source import Shard

STATS, PROGRESS = ".stats.json", ".partial"
ENDINGS = (".jsonl", ".jsonl.gz", ".gz", "")  # which the usual name of the stats leaves out
SHARD_SUFFIX = r"\.shard-\d+-of-\d+(?=(\.jsonl(\.gz)?|\.parquet)$)"
USUAL_OUTPUT = r"\.out(\.shard-\d+-of-\d+)?\.jsonl$"


def usual_output(source: Path, shard: "Shard | None") -> Path:
    part = f".shard-{shard.number}-of-{shard.total}" if shard else ""
    return source.parent / f"{_stem(source)}.out{part}.jsonl"


def ending_of(path: Path) -> str:
    """That which tells a file's format, in front of any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_own_file(path: Path) -> bool:
    """Whether it is the results, the stats or the progress of some job."""
    if path.name.endswith((STATS, PROGRESS)) or re.search(USUAL_OUTPUT, path.name):
        return True
    digests = [stats.results_sha256 for stats in map(read_stats, stats_paths(path)) if stats]
    # While a job puts new results in place, the stats are ahead of them.
    return bool(digests) and (progress_path(path).exists() or digest_of(path) in digests)


def progress_path(results: Path) -> Path:
    return results.with_name(results.name + PROGRESS)


def stats_paths(results: Path) -> tuple[Path, Path]:
    """Where its stats usually are, and where they go if that name is another result file's."""
    whole = results.name + ".plain" * (results.name == _stem(results))
    return results.with_name(_stem(results) + STATS), results.with_name(whole + STATS)


def stats_path(results: Path) -> Path:
    """`o.jsonl` and `o.jsonl.gz` both have a claim on `o.stats.json`, and the first keeps it."""
    usual, own = stats_paths(results)
    if own.exists():
        return own
    names = [_stem(results) + ending for ending in (*ENDINGS, *map(str.upper, ENDINGS))]
    if not usual.exists():
        # Two that run at once must agree without a word, so the earlier ending has the right.
        ahead = names[: names.index(results.name)] if results.name in names else names
        return own if any((results.parent / (x + PROGRESS)).exists() for x in ahead) else usual
    others = [results.with_name(name) for name in names if name and name != results.name]
    if not any(_is_rival(other, results) for other in others):
        return usual
    stats = read_stats(usual)
    is_ours = stats and results.exists() and stats.results_sha256 == digest_of(results)
    return usual if is_ours else own


def read_stats(path: Path) -> Stats | None:
    """None if they are missing or damaged."""
    with suppress(FileNotFoundError, *UNREADABLE):
        stats = msgspec.json.decode(path.read_bytes(), type=Stats)
        counts = (value for value in msgspec.structs.astuple(stats) if isinstance(value, int))
        if all(abs(count) < 1 << 63 for count in counts):
            return stats
    return None


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stem(path: Path) -> str:
    return re.sub(r"(\.jsonl)?(\.gz)?$", "", path.name, count=1, flags=re.IGNORECASE)


def _is_rival(other: Path, results: Path) -> bool:
    """Whether the usual stats may be its own. A file system may take two spellings for one name."""
    if stats_paths(other)[1].exists():
        return False
    pairs = (other, results), (progress_path(other), progress_path(results))
    return any(a.is_file() and not (b.exists() and a.samefile(b)) for a, b in pairs)
