"""The lines of a progress file: a header that names the job, and a record for each finished row.

Each is a JSON object that ends in a checksum of what comes before. A record's checksum starts from
that of the job's identity, so the record is whole for that job alone.
"""

import re
import zlib
from typing import Any, NamedTuple, Self

import msgspec
from msgspec import Struct

from ..config.settings import Sampling
from ..requests.rows import Request, Result
from .identity import Identity
from .json_lines import UNREADABLE

FORMAT = 2
MAGIC = b'{"kind":"sparsegen progress",'
SEAL = b',"crc32":"%08x"}\n'
SEAL_BYTES = len(SEAL % 0)
ANY_SEAL = re.compile(rb',"crc32":"[0-9a-f]{8}"}\n')


class Header(Struct, tag_field="kind", tag="sparsegen progress", omit_defaults=True):
    format: int
    job: dict[str, Any] = {}
    replaces: str | None = None  # the digest of the results that the job retries or extends


class Lengths(NamedTuple):
    """The settings by which a row depends on --max-model-len."""

    max_tokens: int
    cuts_prompt_to_fit: bool


class MaxLens(NamedTuple):
    """The values of --max-model-len under which a row comes out the same."""

    least: int
    most: int | None

    @classmethod
    def of(cls, asked: Lengths, prompt: int, longest: int, ran_out: bool, max_len: int) -> Self:
        """longest: its longest sample's tokens; ran_out: whether that ended with `length`"""
        if asked.cuts_prompt_to_fit:  # the prompt got what max_tokens left over
            least = prompt + max(asked.max_tokens, 1)
            return cls(least, least if least == max_len else None)
        least = prompt + max(longest, 1)
        return cls(least, least if ran_out and longest < asked.max_tokens else None)

    @classmethod
    def of_results(cls, asked: Lengths, results: list[Result], max_len: int) -> Self:
        """Of all the prompts of a row."""
        least, most = 0, None
        for result in results:
            if result.continuations:
                return cls.of_scores(asked, result, max_len)
            for sample in result.samples or [result]:
                lengths = result.prompt_tokens, len(sample.token_ids)
                own = cls.of(asked, *lengths, sample.finish_reason == "length", max_len)
                least, most = max(least, own.least), most or own.most
        return cls(least, most)

    @classmethod
    def of_scores(cls, asked: Lengths, result: Result, max_len: int) -> Self:
        """A text that took several windows, or a prompt that was cut to fit, needs this limit."""
        fed = result.prompt_tokens + max(each.tokens for each in result.continuations or []) - 1
        is_bound = fed > max_len or (asked.cuts_prompt_to_fit and fed == max_len)
        return cls(max_len, max_len) if is_bound else cls(fed, None)

    def allow(self, max_len: int) -> bool:
        return self.least <= max_len <= (self.most or max_len)


class Record(Struct, kw_only=True, omit_defaults=True):
    line: int
    failed: bool
    truncated: bool
    prompt_tokens: int
    output_tokens: int
    max_model_len: MaxLens = MaxLens(0, None)  # format 1 has none
    input_crc32: int | None = None  # of the row; nor has it this
    is_carried: bool = False  # over from finished results, so it stands even if it failed
    result: msgspec.Raw  # as it will stand in the result file


RECORDS = msgspec.json.Decoder(Record)


def lengths_for(request: Request, sampling: Sampling) -> Lengths:
    """The row's own, and else the job's."""
    most, kept = request.max_tokens, request.truncate_prompt_tokens
    return Lengths(
        sampling.max_tokens if most is None else most,
        (sampling.truncate_prompt_tokens if kept is None else kept) < 0,
    )


def seed_of(identity: Identity) -> int:
    return zlib.crc32(msgspec.json.encode(identity, order="sorted"))


def seal(entry: Header | Record, seed: int = 0) -> bytes:
    body = msgspec.json.encode(entry).removesuffix(b"}")
    return body + SEAL % zlib.crc32(body, seed)


def has_seal(line: bytes) -> bool:
    """Whether it ends like a line of this format, whole or not."""
    return ANY_SEAL.fullmatch(line[-SEAL_BYTES:]) is not None


def is_whole(line: bytes, seed: int = 0) -> bool:
    return line.endswith(SEAL % zlib.crc32(memoryview(line)[:-SEAL_BYTES], seed))


def read_header(line: bytes) -> Header | None:
    """None if it is damaged, or is no header."""
    try:
        header = msgspec.json.decode(line, type=Header)
    except UNREADABLE:
        return None
    return header if is_whole(line) or (header.format == 1 and not has_seal(line)) else None


def read_record(line: bytes, seed: int | None) -> Record | None:
    """None if it is damaged. Format 1 has no checksums, and so no seed."""
    try:
        return RECORDS.decode(line) if seed is None or is_whole(line, seed) else None
    except UNREADABLE:
        return None
