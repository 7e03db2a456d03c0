"""`gen merge`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option


def merge(
    shards: Annotated[list[Path], Argument(metavar="SHARD...", help="Result files, in any order.")],
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="OUT", help="[default: their name, less .shard-I-of-N]"),
    ] = None,
    allow_missing: Annotated[
        bool, Option("--allow-missing", help="Write the rows that are there, even if some are not.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another file.")] = False,
) -> None:
    """Join the results of `gen run --shard`, in input order."""
    from ..runtime.errors import SetupError
    from ..runtime.io.shards import merge_shards
    from .console import reported_failures, say

    with reported_failures():
        if output == Path("-"):
            raise SetupError("gen merge writes a file with its stats; name one with -o")
        stats, output, count, missing = merge_shards(shards, output, allow_missing, overwrite)
        say(f"{stats.rows:,} rows from {count:,} shards: {output}", "bold")
        if missing:
            say(f"Some {missing}.", "red")
        if stats.failed_rows:
            say(f"Rows that failed: {stats.failed_rows:,}. Their results say why.", "red")
    raise typer.Exit(1 if missing or stats.failed_rows else 0)
