"""From a conversation to a prompt, by the checkpoint's chat template."""

from .template import ChatTemplate

__all__ = ["ChatTemplate"]
