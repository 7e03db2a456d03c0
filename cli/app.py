"""The `gen` command."""

import os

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


def main() -> None:
    # The CPU's matrix products are compiled for each number of tokens. By default 1,024 of them
    # are kept, which slowly takes half a gigabyte.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "256")
    app(prog_name="gen")
