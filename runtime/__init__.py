"""The public API. Everything that is not named here is internal and may change."""

from typing import TYPE_CHECKING, Any

from .errors import SetupError
from .requests.rows import Request, Result

if TYPE_CHECKING:
    from .api import Engine

__all__ = ["Engine", "Request", "Result", "SetupError"]


def __getattr__(name: str) -> Any:
    # The engine brings in torch, which planning and the checking of flags do without.
    if name == "Engine":
        from .api import Engine

        return Engine
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
