import csv
import io
import json
import math
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.tokenizer import Tokenizer
from sparsegen.runtime import Request
from sparsegen.runtime.io.readers import JsonlReader, RowReader
from sparsegen.runtime.io.reading import Reading
from sparsegen.runtime.io.row_lines import RowLines
from sparsegen.runtime.io.source import Source
from support.checkpoints import GPT2

USER = {"role": "user", "content": "hi"}


def read(text, **reading):
    source = Source(JsonlReader(io.BytesIO(text.encode()), "in"), Reading(**reading), None)
    return [row for row, _ in source.rows()]


def parse(row, **reading):
    """Beside a good row, since a file with none is refused as a whole."""
    line = row if isinstance(row, str) else json.dumps(row)
    return read(line + '\n{"prompt":"a","q":"a"}', **reading)[0]


def test_only_a_line_feed_ends_a_row():
    text = '\ufeff{"prompt":"a\u2028b\u0085c"}\r\n\r\n  \n{"prompt":"d"}'
    first, second = read(text)
    assert Tokenizer(Checkpoint(GPT2)).encode(first.prompt) == [64, 447, 101, 65, 126, 227, 66]
    assert (first.line, second.line, second.prompt) == (1, 4, "d")


@pytest.mark.parametrize(
    ("row", "reading", "fields"),
    [
        (
            {"prompt_token_ids": [1], "max_new_tokens": 3},
            {},
            {"prompt_token_ids": [1], "max_tokens": 3},
        ),
        (
            {"prompt": "a", "top_k": "5", "seed": None, "best_of": 1},
            {},
            {"prompt": "a", "top_k": 5},
        ),
        ({"prompt": [USER], "line": 9}, {}, {"messages": [USER], "meta": {"line": 9}}),
        (
            {"q": "a", "prompt": "b"},
            {"prompt_field": "q"},
            {"prompt": "a", "meta": {"prompt": "b"}},
        ),
        (
            {"messages": [USER], "continue_final_message": True, "add_generation_prompt": False},
            {},
            {"messages": [USER], "continue_final_message": True},
        ),
        (
            {"prompt": 'a "NaN" NaN', "score": math.nan, "seed": math.nan, "k": [math.nan]},
            {},
            {"prompt": 'a "NaN" NaN', "meta": {"score": None, "k": [None]}},
        ),
        ({"prompt": "hi"}, {"chat": True}, {"messages": [USER]}),
        (
            {"prompt": "hi"},
            {"system": "s"},
            {"messages": [{"role": "system", "content": "s"}, USER]},
        ),
    ],
)
def test_rows_become_requests(row, reading, fields):
    assert parse(row, **reading) == Request(line=1, **fields)


@pytest.mark.parametrize(
    ("row", "code", "words"),
    [
        ([1], "invalid_json", "line 1"),
        ({"prompt": "😀 \\ud800 x\ud83d"}, "invalid_json", "lone surrogate \\ud83d"),
        ({"prompt": "\ude00"}, "invalid_json", "lone surrogate \\ude00"),
        ({"prompt": "a", "score": -math.inf}, "invalid_json", "has Infinity"),
        ('{"prompt": "Infinity \\ud83d\\ude00"', "invalid_json", "not a JSON object"),
        ({"messages": [USER], "add_generation_prompt": False}, "unsupported", "add_generation"),
        ({"question": "a"}, "no_prompt", "--prompt-field"),
        ({"prompt": "a", "best_of": 2}, "unsupported", "best_of"),
        ({"prompt": "a", "top_logprobs": 2}, "invalid_request", "logprobs"),
        ({"prompt": "a", "max_tokens": "many"}, "invalid_request", "max_tokens"),
        ({"prompt": "a", "max_tokens": 1, "max_new_tokens": 2}, "invalid_request", "twice"),
        ({"prompt": [1], "prompt_token_ids": [2]}, "invalid_request", "not both"),
    ],
)
def test_bad_rows_name_their_cause(row, code, words):
    error = parse(row).error
    assert (error.code, words in error.message) == (code, True)


@given(
    st.lists(st.sampled_from(["", " \r", " " * 70_000, "\n" * 99, '{"prompt":"a"}']), max_size=12)
)
def test_blank_lines_count_and_take_no_place(pieces):
    lines = "\n".join(pieces).split("\n")
    expected = [number for number, line in enumerate(lines, 1) if line.strip()]
    source = Source(JsonlReader(io.BytesIO("\n".join(lines).encode()), "in"), Reading(), None)
    assert [row.line for row, _ in source.rows()] == expected
    assert [source.place_of(line) for line in expected] == list(range(len(expected)))
    near = {line + step for line in [0, *expected] for step in (-1, 1)} - {*expected}
    assert {source.place_of(line) for line in near} == {None}
    flags = bytes(bool(line.strip()) for line in lines).rstrip(b"\0")
    assert zlib.decompress(source.lines.packed()) == flags
    assert list(RowLines.unpack(zlib.compress(flags))) == expected


def test_another_format_is_one_small_class():
    class Table(RowReader):
        name, has_options = "table", False

        def rows(self, on_read):
            for line, row in enumerate(csv.DictReader(["id,prompt,n", "x,hi,007"]), 1):
                yield line, json.dumps(row).encode()

    [(request, _)] = Source(Table(), Reading(), None).rows()
    assert request == Request(line=1, id="x", prompt="hi", meta={"n": "007"})
