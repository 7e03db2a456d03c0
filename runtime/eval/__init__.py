"""lm-evaluation-harness on this engine. Only `EngineLM` is public."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .model import EngineLM

__all__ = ["EngineLM"]


def __getattr__(name: str) -> Any:
    # The harness is an extra, and its absence deserves a message.
    if name == "EngineLM":
        from ..io.formats.tables import require

        require("lm_eval", "eval", "EngineLM")
        from .model import EngineLM

        return EngineLM
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
