"""The commands of `gen`."""

import typer

from .bench import bench
from .compare import compare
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
for command in (run, bench, compare, merge, presets):
    app.command()(command)
