"""The rows of a comparison."""

from dataclasses import dataclass

from msgspec.structs import replace

from ..engine.core import Engine
from ..engine.instruments import Instruments
from ..errors import RowError
from ..requests.rows import Request
from .scoring import Answer

TEXT_FIELDS = ("prompt", "messages", "chat_template_kwargs", "continue_final_message")


@dataclass(frozen=True)
class Case:
    request: Request  # as token ids, so that no arm's time includes tokenising
    reference: list[int]  # what to feed after the prompt; if empty, the dense output
    answer: Answer | None
    task: str | None = None  # a built-in one

    @property
    def prompt(self) -> list[int]:
        return self.request.prompt_token_ids or []


def read_case(request: Request, engine: Engine, rule: str | None) -> Case:
    """Raises RowError for a request that cannot be compared."""
    instruments = Instruments(engine)
    prompt = instruments.tokenize(request)
    text, tokenizer = request.meta.get("reference"), engine.model.tokenizer
    if not isinstance(text, str | None):
        raise RowError("invalid_request", "reference must be text")
    reference = tokenizer.encode_continuation(prompt, text) if text and tokenizer else []
    if max(reference, default=0) >= engine.model.vocabulary:
        raise RowError("invalid_token", "the reference has a token that the model lacks")
    return Case(
        replace(request, prompt_token_ids=prompt, **dict.fromkeys(TEXT_FIELDS)),
        reference[: instruments.max_len - len(prompt)],
        Answer.of(request.meta.get("answer"), rule),
    )
