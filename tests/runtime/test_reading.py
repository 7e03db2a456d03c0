import io
import json

import pytest

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.models.tokenizer import Tokenizer
from sparsegen.runtime import Request
from sparsegen.runtime.io.readers import JsonlReader
from sparsegen.runtime.io.reading import Reading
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
