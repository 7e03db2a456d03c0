class CheckpointError(Exception):
    """A checkpoint cannot be used. The message names the cause."""


class TemplateError(Exception):
    """A conversation cannot be turned into a prompt."""
