"""What a stored result, plain or Batch, tells of its row."""

from typing import Any

import msgspec
from msgspec import Struct

from .batch_api import ID_PREFIX
from .json_lines import UNREADABLE

NO_ANSWER = (*UNREADABLE, ValueError)  # what `read_answer` and `input_line` raise


class StoredSample(Struct):
    finish_reason: str
    token_ids: list[int] = []  # a Batch choice has none


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Body(Struct):
    choices: list[StoredSample]
    usage: _Usage


class _Response(Struct):
    body: _Body


class Answer(Struct):
    id: Any
    line: int = 0
    finish_reason: str = ""
    token_ids: list[int] = []
    prompt_tokens: int = 0
    samples: list[StoredSample] = []
    response: _Response | None = None
    error: Any = None

    @property
    def input_line(self) -> int:
        """A Batch answer has it in its id."""
        return self.line or int(str(self.id).removeprefix(ID_PREFIX))

    @property
    def all_samples(self) -> list[StoredSample]:
        if self.response:
            return self.response.body.choices
        return self.samples or [StoredSample(self.finish_reason, self.token_ids)]

    @property
    def tokens(self) -> tuple[int, int]:
        """Of the prompt, and of the output."""
        if self.response:
            return msgspec.structs.astuple(self.response.body.usage)
        return self.prompt_tokens, sum(len(sample.token_ids) for sample in self.all_samples)

    @property
    def ran_out(self) -> int:
        """The samples that ended with `length`."""
        return sum(sample.finish_reason == "length" for sample in self.all_samples)


def read_answer(result: bytes) -> Answer:
    return msgspec.json.decode(result.decode(), type=Answer)  # which checks all of it for UTF-8
