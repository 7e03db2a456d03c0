"""The commands that made the stored jobs, and a description of the command line."""

import typer

from support.command import app

# Each runs in a folder that holds `rows.jsonl`, `model` and the presets.
RUN = ["run", "rows.jsonl", "-m", "model", "--device", "cpu", "--max-tokens", "40"]
JOBS = {
    "default": RUN,
    "dense": [*RUN, "--dense", "--temperature", "0.8", "--seed", "3"],
    "user-preset": [*RUN, "--preset", "user.yaml"],
    "tuned-preset": [*RUN, "--preset", "tuned.yaml"],
}


def flags_by_command():
    """How each spelling of each flag, or each argument by its place, takes its values."""

    def usage(parameter):
        if getattr(parameter, "is_flag", False):
            return "switch"
        return "values" if parameter.multiple or parameter.nargs == -1 else "value"

    def flags(command):
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        options = [p for p in command.params if p.param_type_name == "option"]
        by_place = {f"argument {place}": usage(p) for place, p in enumerate(arguments, 1)}
        return by_place | {name: usage(p) for p in options for name in p.opts + p.secondary_opts}

    return {name: flags(command) for name, command in typer.main.get_command(app).commands.items()}
