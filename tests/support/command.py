import json
from functools import cache

import typer.testing
from typer.testing import CliRunner

from sparsegen.cli.app import app

# The runner would build every command's parser anew for each call.
typer.testing._get_command = cache(typer.testing._get_command)


def gen(*arguments, stdin=None):
    """Run the command in this process; anything that would be a traceback is raised."""
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def write_rows(path, *rows):
    lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
    path.write_text("".join(line + "\n" for line in lines))
    return path


def read_rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]
