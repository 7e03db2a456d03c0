"""Records of the first progress format, which has no checksums, brought up to date."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Raw, Struct

from ..requests.rows import Request, Result
from ..scheduler.cache_manager import RowRoom
from .batch_api import ID_PREFIX
from .json_lines import UNREADABLE, escape_controls
from .records import MaxLens, Record, lengths_for
from .source import Source
from .streams import ReadingNotices

if TYPE_CHECKING:
    from ..requests.intake import Intake
    from .progress import StoredRecords


class _Sample(Struct):
    finish_reason: str
    token_ids: list[int] = []  # a Batch choice has none


class _Usage(Struct):
    prompt_tokens: int
    completion_tokens: int


class _Body(Struct):
    choices: list[_Sample]
    usage: _Usage


class _Response(Struct):
    body: _Body


class _Answer(Struct):
    """What a plain or a Batch result repeats of its record."""

    id: Any
    line: int = 0
    finish_reason: str = ""
    token_ids: list[int] = []
    prompt_tokens: int = 0
    samples: list[_Sample] = []
    response: _Response | None = None


def is_consistent(record: Record) -> bool:
    """All that the format allows: the result is JSON in UTF-8, and agrees with its record."""
    try:
        answer = msgspec.json.decode(bytes(record.result).decode(), type=_Answer)
    except UNREADABLE:
        return False
    if answer.response:
        usage = answer.response.body.usage
        found = answer.id, usage.prompt_tokens, usage.completion_tokens
        return found == (f"{ID_PREFIX}{record.line}", record.prompt_tokens, record.output_tokens)
    output = sum(len(sample.token_ids) for sample in _samples(answer))
    found = answer.line, answer.prompt_tokens, output
    return answer.prompt_tokens > 0 and found == (
        record.line,
        record.prompt_tokens,
        record.output_tokens,
    )


def upgraded(stored: "StoredRecords", source: Source, intake: "Intake") -> Iterator[Record]:
    """The format did not record --max-model-len, so each row's input tells what depends on it."""
    for row, _ in source.rows(lambda place: not stored.has(place), ReadingNotices(source.name)):
        if isinstance(row, Request) and (place := source.place_of(row.line or 0)) is not None:
            yield _upgrade(stored.at(place), row, intake)


def _upgrade(record: Record, request: Request, intake: "Intake") -> Record:
    answer = msgspec.json.decode(record.result, type=_Answer)
    asked, prompt = lengths_for(request, intake.sampling), record.prompt_tokens
    ran_out = sum(sample.finish_reason == "length" for sample in _samples(answer))
    if answer.response:  # it counts the samples' tokens only together, so this is a bound
        longest = min(record.output_tokens // max(ran_out, 1), asked.max_tokens)
    else:
        longest = max(len(sample.token_ids) for sample in _samples(answer))
    max_len = intake.max_len
    if asked.cuts_prompt_to_fit:
        [today] = intake.start([request], RowRoom(sys.maxsize))
        if isinstance(today, Result) or len(today.prompt) != prompt:
            max_len = prompt + max(asked.max_tokens, 1)
    return msgspec.structs.replace(
        record,
        truncated=ran_out > 0 and record.output_tokens > 0,
        max_model_len=MaxLens.of(asked, prompt, longest, ran_out > 0, max_len),
        result=Raw(escape_controls(bytes(record.result))),
    )


def _samples(answer: _Answer) -> list[_Sample]:
    if answer.response:
        return answer.response.body.choices
    return answer.samples or [_Sample(answer.finish_reason, answer.token_ids)]
