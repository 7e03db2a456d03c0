"""Finds the entries of `--hf-overrides` that nothing takes any notice of."""

import difflib
from typing import Any

from . import WRAPPER_OPTIONS, WRAPPERS, parse_config, text_config
from .options import NEUTRAL_VALUES
from .plain import Json

# Read for every family, outside of its parser.
COMMON_OPTIONS = {"model_type", *WRAPPER_OPTIONS, *NEUTRAL_VALUES}


class _Watched(Json):
    """Notes which keys are looked up, also in the configs that a family makes of it with `|`."""

    def __init__(self, entries: Json, asked: set[str]) -> None:
        super().__init__(entries)
        self._asked = asked

    def __contains__(self, key: object) -> bool:
        self._asked.add(str(key))
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return super().get(key, default)

    def __or__(self, other: Any) -> Any:
        return _Watched({**self, **other}, self._asked)

    def __ror__(self, other: Any) -> Any:
        return _Watched({**other, **self}, self._asked)


def idle_overrides(overrides: Json, stored: Json, overridden: Json) -> dict[str, str | None]:
    """Those that the config lacked and its family does not read, each with any key that is like it.

    stored, overridden: the config before and after
    """
    given, known = [*overrides], COMMON_OPTIONS | stored.keys() | text_config(stored).keys()
    if overridden.get("model_type") in WRAPPERS:
        given += overrides.get("text_config") or ()
        known.add("text_config")
    parse_config(_Watched(text_config(overridden), known))
    return {
        name: next(iter(difflib.get_close_matches(name.lower(), known, n=1)), None)
        for name in given
        if name not in known
    }
