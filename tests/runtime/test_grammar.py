import json

import jsonschema
import pytest
from msgspec.structs import replace

from sparsegen.runtime import Request
from support.checkpoints import SMOL
from support.engines import LOSSLESS, THIN, generate, load, prompts
from support.targets import on_devices

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dög"]}, "maxItems": 3},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
SCHEMAS = [
    PERSON,
    {"type": "string", "pattern": "^[a-c]{3}-\\d{2}$"},
    {"type": "integer", "minimum": 10, "maximum": 999},
    {"type": "array", "items": {"$ref": "#/$defs/p"}, "maxItems": 1, "$defs": {"p": PERSON}},
]


def following(schema):
    return {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}


@on_devices
@pytest.mark.parametrize("mode", [{"preset": "dense"}, THIN, LOSSLESS])
def test_rows_that_stop_are_valid(tiny, target, mode):
    plain = Request(prompt_token_ids=prompts(50)[0], seed=1, temperature=1.0, max_tokens=120)
    rows = [replace(plain, n=3, response_format=following(schema)) for schema in SCHEMAS]
    rows += [plain, replace(rows[0], max_tokens=4)]
    engine = load(tiny("llama"), target, kv_cache_tokens=320, **mode)
    *guided, free, cut = results = generate(engine, rows)
    for schema, result in zip(SCHEMAS, guided, strict=True):
        for sample in result.samples:
            assert sample.finish_reason == "stop"
            jsonschema.validate(json.loads(sample.text), schema)
    assert (cut.finish_reason, cut.text) == ("length", '{"na')
    assert engine.stats.dense_rows == 5 * (mode is LOSSLESS)
    assert (engine.stats.blocks_skipped > 0) == ("block_size" in mode)
    assert generate(engine, [plain])[0].token_ids == free.token_ids
    assert generate(load(tiny("llama"), target, **mode), rows) == results


def test_a_real_tokenizer_and_any_object():
    ask = [{"role": "user", "content": "Give a person's name and age as JSON."}]
    formats = (following(PERSON), {"type": "json_object"})
    rows = [Request(messages=ask, response_format=kind, max_tokens=40) for kind in formats]
    person, anything = generate(load(SMOL), rows)
    jsonschema.validate(json.loads(person.text), PERSON)
    assert isinstance(json.loads(anything.text), dict)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": {"type": "yaml"}}, "json_object"),
        ({"response_format": {"type": "json_schema"}}, "json_schema"),
        ({"response_format": following({"type": "thing"})}, "thing"),
        ({"response_format": following({"$ref": "#/missing"})}, "missing"),
        (
            {"response_format": following({"uniqueItems": True, "x-guidance": {"lenient": True}})},
            "uniqueItems",
        ),
        ({"response_format": {"type": "json_object"}, "stop": "}"}, "remove stop"),
    ],
)
def test_what_cannot_be_enforced_fails_its_row(tiny, fields, words):
    text = Request(prompt="a", response_format={"type": "text"})
    bad, good = generate(load(tiny("llama"), max_tokens=2), [Request(prompt="a", **fields), text])
    assert (words in bad.error.message, good.error) == (True, None)
