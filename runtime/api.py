"""The public names. Everything else is internal and may change."""

from .engine.core import Engine
from .errors import SetupError
from .requests.rows import Request, Result

__all__ = ["Engine", "Request", "Result", "SetupError"]
