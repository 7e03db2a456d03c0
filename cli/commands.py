"""The commands of `gen`."""

from typing import Annotated

import typer

from .bench import bench
from .compare import compare
from .evaluate import evaluate
from .merge import merge
from .presets import presets
from .run import run

app = typer.Typer(
    help="Offline text generation with sparse decoding.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        typer.echo(f"gen (sparsegen) {version('sparsegen')}")
        raise typer.Exit


@app.callback()
def _gen(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_show_version)
    ] = False,
) -> None:
    pass


for command in (run, evaluate, bench, compare, merge, presets):
    app.command("eval" if command is evaluate else None)(command)
