"""Records of the first progress format, which has no checksums, brought up to date."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
from msgspec import Raw

from ..requests.rows import Request, Result
from ..scheduler.cache_manager import RowRoom
from .answers import NO_ANSWER, read_answer
from .json_lines import escape_controls
from .records import MaxLens, Record, lengths_for
from .source import Source
from .streams import ReadingNotices

if TYPE_CHECKING:
    from ..requests.intake import Intake
    from .progress import StoredRecords


def is_consistent(record: Record) -> bool:
    """All that the format allows: the result is JSON in UTF-8, and agrees with its record."""
    try:
        answer = read_answer(bytes(record.result))
        found = answer.input_line, *answer.tokens
    except NO_ANSWER:
        return False
    stored = record.line, record.prompt_tokens, record.output_tokens
    return record.prompt_tokens > 0 and found == stored


def upgraded(stored: "StoredRecords", source: Source, intake: "Intake") -> Iterator[Record]:
    """The format did not record --max-model-len, so each row's input tells what depends on it."""
    for row, _ in source.rows(lambda place: not stored.has(place), ReadingNotices(source.name)):
        if isinstance(row, Request) and (place := source.place_of(row.line or 0)) is not None:
            record = _upgrade(stored.at(place), row, intake)
            yield msgspec.structs.replace(record, input_crc32=source.checksum_at(record.line))


def _upgrade(record: Record, request: Request, intake: "Intake") -> Record:
    answer = read_answer(bytes(record.result))
    asked, prompt = lengths_for(request, intake.sampling), record.prompt_tokens
    ran_out = answer.ran_out
    if answer.response:  # it counts the samples' tokens only together, so this is a bound
        longest = min(record.output_tokens // max(ran_out, 1), asked.max_tokens)
    else:
        longest = max(len(sample.token_ids) for sample in answer.all_samples)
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
