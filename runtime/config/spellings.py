"""Other ways to write a setting: vLLM's, shorthands for a constraint, and NumPy's numbers."""

import re
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import msgspec

from ..errors import SetupError, log

DTYPES = {"half": "float16", "float": "float32"}
CONSTRAINTS = {"json_schema": "json", "regex": "regex", "choice": "choice"}
NAMED_ADAPTER = re.compile(r"([^=/]+)=(.*)", re.DOTALL)
SPELLINGS = {
    *CONSTRAINTS,
    "enable_prefix_caching",
    "no_prefix_caching",
    "trust_remote_code",
    "enable_auto_tool_choice",
}


def usual_settings(given: dict[str, Any]) -> dict[str, Any]:
    """By the names and in the forms of `settings`, and without those that are None."""
    settings = {name: plain(value) for name, value in given.items() if value is not None}
    if settings.pop("trust_remote_code", False):
        log.warning("--trust-remote-code changes nothing: a checkpoint's code is never run")
    if "enable_prefix_caching" in settings:
        settings["prefix_caching"] = settings.pop("enable_prefix_caching")
        if settings["prefix_caching"] and settings.get("no_prefix_caching"):
            raise SetupError("give --enable-prefix-caching or --no-prefix-caching, not both")
    if settings.pop("no_prefix_caching", False):
        settings["prefix_caching"] = False
    if isinstance(dtype := settings.get("dtype"), str):
        settings["dtype"] = DTYPES.get(dtype, dtype)
    if "lora" in settings:
        settings["lora"] = _adapters(settings["lora"])
    for name in ("json_schema", "tools", "hf_overrides"):
        if isinstance(settings.get(name), str):
            settings[name] = _decoded(name, settings[name])
    if isinstance(choice := settings.get("tool_choice"), str) and choice.startswith("{"):
        settings["tool_choice"] = _decoded("tool_choice", choice)
    if "{" not in str(settings.get("chat_template", "{")):  # it would be every row's whole prompt
        raise SetupError("the chat template has no Jinja in it; give its text, and not its name")
    constraints = [*CONSTRAINTS, "structured_outputs", "response_format"]
    if len(chosen := [name for name in constraints if name in settings]) > 1:
        raise SetupError(f"a job takes one constraint, but got {' and '.join(map(_flag, chosen))}")
    for name in CONSTRAINTS.keys() & settings.keys():
        settings["structured_outputs"] = {CONSTRAINTS[name]: settings.pop(name)}
    return settings


def plain(value: Any) -> Any:
    """With Python's own numbers and lists in place of NumPy's, or of a tensor."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def _adapters(given: Any) -> dict[Any, Any]:
    """From a mapping of names to paths, or from one or more of PATH and NAME=PATH."""
    listed = given if isinstance(given, list | tuple) else [given]
    adapters = {}
    for name, path in given.items() if isinstance(given, dict) else map(_named, listed):
        if name in adapters:
            which = f"are named {name!r}" if name else "have no name"
            raise SetupError(f"two adapters {which}; give each as --lora NAME=PATH")
        if path == "":  # as from a shell's unset variable; it would name the current folder
            raise SetupError("an adapter's path is empty; give it as --lora PATH or NAME=PATH")
        adapters[name] = fspath(path) if isinstance(path, PathLike) else path
    return adapters


def _named(given: Any) -> tuple[str, Any]:
    named = NAMED_ADAPTER.fullmatch(given) if isinstance(given, str) else None
    # Trainers name folders like lr=1e-4.
    return (named[1].strip(), named[2]) if named and not Path(given).is_dir() else ("", given)


def _decoded(name: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{_flag(name)} is not valid JSON: {error}") from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
