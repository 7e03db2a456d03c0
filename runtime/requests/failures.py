"""Whatever goes wrong with one row becomes that row's error."""

import torch

from ..errors import RowError, SetupError, log

LONGEST_MESSAGE = 1000


class Warnings:
    """Of what rows ask for in vain. They would be alike for most rows of a job."""

    def __init__(self, are_shown: bool = True) -> None:
        self._given, self._are_shown = set[str](), are_shown

    def once(self, text: str) -> None:
        if self._are_shown and text not in self._given:
            self._given.add(text)
            log.warning("%s", text)


def row_error(error: BaseException) -> RowError:
    """Raises again what concerns the whole job, such as Ctrl-C.

    Callers catch BaseException because a panic in Rust is no Exception. Each library has a class
    of its own for it, which cannot be imported.
    """
    is_panic = type(error).__name__ == "PanicException"
    if isinstance(error, SetupError) or not (isinstance(error, Exception) or is_panic):
        raise error
    if isinstance(error, RowError):
        code, message = error.code, str(error)
    elif isinstance(error, UnicodeEncodeError):
        code, message = "invalid_request", _lone_surrogate(error)
    elif isinstance(error, RecursionError):
        code, message = "invalid_request", "the row is nested too deeply"
    else:
        log.debug("a row failed unexpectedly", exc_info=error)
        code, message = "unexpected", f"{type(error).__name__}: {error}"
    # It may quote the row, and must still be written as UTF-8.
    return RowError(code, message[:LONGEST_MESSAGE].encode(errors="backslashreplace").decode())


def non_finite_logits(dtype: torch.dtype) -> str:
    """Only float16 has a narrower range than the other types."""
    if dtype == torch.float16:
        return "the model's logits were not finite; try --dtype bfloat16 or float32"
    return "the model's logits were not finite; check its weights for NaN or infinite values"


def _lone_surrogate(error: UnicodeEncodeError) -> str:
    text, place = error.object, error.start
    return (
        f"the text has a lone surrogate, \\u{ord(text[place]):04x}, after "
        f"{text[max(place - 20, 0) : place]!r}; it is half of a character, so mend or remove it"
    )
