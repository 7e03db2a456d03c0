"""Which of the job's LoRA adapters a row runs with."""

from collections.abc import Iterable

from ...models.model import Outline
from ...models.weights.tensors import some_of
from ..errors import RowError, log


def adapter_number(lora_name: str | None, outline: Outline) -> int:
    """Raises RowError for a name that the job does not have."""
    numbers = outline.adapters.numbers
    if (number := numbers.get(lora_name or "")) is not None:
        return number
    known = some_of([*filter(None, numbers)]) or "none"
    raise RowError(
        "invalid_request",
        f"lora_name is {str(lora_name)[:80]!r}, but the job's named adapters are: {known}; "
        "give it with --lora NAME=PATH",
    )


def warn_if_none_is_chosen(lora_names: Iterable[str | None], outline: Outline) -> None:
    """lora_names: of all the rows that are measured"""
    if outline.adapters.are_all_named and not any(lora_names):
        log.warning(
            "no row has a lora_name, so these figures are the base model's; to use an adapter "
            "for every row, pass --lora PATH without a name"
        )
