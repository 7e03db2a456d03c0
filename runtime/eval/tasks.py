"""Finds the harness's tasks by name, before any model is loaded."""

import difflib
from pathlib import Path

from lm_eval.tasks import TaskManager

from ..errors import SetupError


def find_tasks(patterns: list[str], folders: list[Path]) -> tuple[TaskManager, list[str]]:
    """folders: of the user's own task files"""
    if not patterns:
        raise SetupError("--tasks names no task; give it names with commas between them")
    for folder in folders:
        if not folder.is_dir():
            raise SetupError(f"--include-path takes a folder of task files, and {folder} is none")
    paths: list[str | Path] = [*folders]
    # Indexing the thousands of built-in tasks takes seconds. A group or a pattern may need them.
    manager = TaskManager(include_path=paths, include_defaults=False)
    if not set(patterns) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=paths)
    names = []
    for pattern in patterns:
        if not (found := manager.match_tasks([pattern])):
            close = difflib.get_close_matches(pattern, manager.all_tasks, n=3)
            hint = (
                f"did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them"
            )
            raise SetupError(f"there is no task named {pattern!r}; {hint}")
        names += found
    return manager, list(dict.fromkeys(names))
