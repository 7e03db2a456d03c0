"""`gen presets`."""

from typing import Annotated

import typer

from ..presets import shipped


def presets(
    name: Annotated[str | None, typer.Argument(help="Print this one as YAML.")] = None,
) -> None:
    """List the decoding presets, or print one to copy and change."""
    from ..runtime.config.options import read_preset
    from .console import reported_failures

    files = shipped("decoding")
    with reported_failures():
        if name is None:
            for known in files:
                typer.echo(f"{known:10}{read_preset(known).description}")
        elif name in files:
            typer.echo(files[name].read_text(encoding="utf-8"), nl=False)
        else:
            raise typer.BadParameter(f"{name!r} is none of: {', '.join(files)}")
