import json
import re
from functools import reduce

import jsonschema
import pytest
from msgspec.structs import replace

from sparsegen.runtime import Request
from support.checkpoints import SMOL
from support.command import gen, write_rows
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


def chain(links, link):
    """Each of the `$defs` is `link` of a reference to the next."""
    defs = {f"d{n}": link({"$ref": f"#/$defs/d{n + 1}"}) for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": defs | {f"d{links}": {"type": "string"}}}


def array_of(items):
    return {"type": "array", "items": items}


def guided(schema, **settings):
    return Request(prompt="a", response_format=following(schema), **settings)


@pytest.fixture(scope="module")
def engine(tiny):
    return load(tiny("llama"), max_tokens=4)


PAST_A_LIMIT = {
    "1,000 different values of $ref": chain(2500, array_of),
    "1,048,576 bytes": {"const": "a" * 2**20},
    "20,000 characters in one pattern": {"type": "string", "pattern": "a?" * 30_000},
    "20,000 entries in one enum": {"enum": [[n] for n in range(80_000)]},
    "5,000 entries in one properties": {"properties": {f"p{n}": {} for n in range(20_000)}},
    "256 patternProperties": {"patternProperties": {f"^p{n}$": {} for n in range(3000)}},
    "16 schemas with patterns": {"allOf": [{"pattern": f"a{n}"} for n in range(40)]},
    "subschemas merged by allOf or $ref": chain(40, lambda ref: ref | {"pattern": ref["$ref"]}),
    "256 schemas merged": chain(900, lambda ref: {"allOf": [ref]}),
    # These are llguidance's own.
    "recursion limit": reduce(lambda items, _: array_of(items), range(200), {}),
    "regex parse error": {"type": "string", "pattern": "(" * 5000 + ")" * 5000},
    "Too many items": {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]},
}


@pytest.mark.parametrize("words", PAST_A_LIMIT)
def test_a_schema_that_would_crash_or_hang_fails_its_row(engine, words):
    bad, good = generate(engine, [guided(PAST_A_LIMIT[words]), guided(PERSON)])
    assert (bad.error.code, good.text) == ("response_format", '{"na')
    assert words in bad.error.message


def test_a_dry_run_reports_such_a_schema(tiny, tmp_path):
    bad = {"prompt": "a", "response_format": following(chain(2500, array_of))}
    rows = write_rows(tmp_path / "in.jsonl", {"prompt": "a"}, bad)
    assert "values of $ref" in " ".join(
        gen("run", rows, "-m", tiny("llama"), "--dry-run").output.split()
    )


@pytest.mark.parametrize(
    "schema",
    [
        chain(999, lambda ref: reduce(lambda items, _: array_of(items), range(8), ref)),
        {"enum": [f"v{n}" for n in range(20_000)]},
        {"type": "array", "minItems": 10**9},
        {"type": "string", "pattern": "^((a{1,1000000}){1,1000000}){1,1000000}$"},
    ],
)
def test_large_schemas_within_the_limits_run(engine, schema):
    [result] = generate(engine, [guided(schema)])
    assert result.error is None
    assert result.text[0] in '["'


def test_stop_always_means_valid(engine):
    number = {"type": "integer", "minimum": 0, "maximum": 9}
    dead_end = {
        "type": "object",
        "properties": {"a": number},
        "required": ["a"],
        "patternProperties": {"^a$": number},
        "additionalProperties": False,
    }
    pair = array_of(number) | {"minItems": 2, "maxItems": 2}
    schemas = [dead_end] * 12 + [pair | {"x-guidance": {"item_separator": ";"}}]
    results = generate(engine, [guided(s, max_tokens=40, temperature=5.0) for s in schemas])
    for schema, result in zip(schemas, results, strict=True):
        if not result.error:
            jsonschema.validate(json.loads(result.text), schema)
    codes = [result.error and result.error.code for result in results]
    assert (set(codes[:-1]), codes[-1]) == ({None, "response_format"}, "response_format")


def structured(**asked):
    return Request(prompt="a", structured_outputs=asked, max_tokens=40, temperature=2.0, n=4)


@pytest.mark.parametrize(
    ("asked", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c] é?"}, r"[0-9]{2}/[a-c] é?"),
        ({"choice": ["a", "a b", ' "é"\n', "🙂\x7f"]}, 'a|a b| "é"\n|🙂\x7f'),
        ({"grammar": 'start: "x" pair\npair: "(" /[0-9]/ ")"'}, r"x\(\d\)"),
        ({"grammar": 'root ::= "x" pair\npair ::= "(" [0-9] ")"'}, r"x\(\d\)"),
        ({"grammar": 'start: "&" %json {"enum": ["&"]} // &'}, '&"&"'),
        ({"json": '{"type": "boolean"}', "regex": None, "json_object": False}, "true|false"),
    ],
)
def test_structured_outputs_of_each_kind(speaker, asked, pattern):
    [result] = generate(load(speaker(False)), [structured(**asked)])
    for sample in result.samples:
        assert (bool(re.fullmatch(pattern, sample.text)), sample.finish_reason) == (True, "stop")


def terminals(count):
    rules = "".join(f'R{n}: R{n + 1} "a"?\n' for n in range(count))
    return f'start: R0\n{rules}R{count}: "a"'


MANY_PATTERNS = json.dumps(PAST_A_LIMIT["16 schemas with patterns"])
BADLY_STRUCTURED = {
    "exactly one": {"regex": "a", "choice": ["a"]},
    "may be empty": {"choice": []},
    "'structural_tag' is not supported": {"structural_tag": "{}"},
    "no JSON object": {"json": "{"},
    "regex parse error": {"regex": "("},
    "is not GBNF": {"grammar": "root ::= " + "(" * 9000},
    "too deeply nested": {"grammar": "start: " + "(" * 9000 + '"a"' + ")" * 9000},
    "pattern has more than 20,000 characters": {"regex": "a?" * 30_000},
    "20,000 entries": {"choice": [str(n) for n in range(80_000)]},
    "1,048,576 bytes": {"choice": ["a" * 2**20]},
    "20,000 characters": {"grammar": "start: /" + "a?" * 30_000 + "/"},
    "500 rules": {"grammar": terminals(900)},
    "lexer": {"grammar": terminals(498)},
    "uses of &": {"grammar": "start: A\nA: " + " & ".join(f"/.*a{n}.*/" for n in range(40))},
    "16 schemas with patterns": {"grammar": f"start: %json {MANY_PATTERNS}"},
}


@pytest.mark.parametrize("words", BADLY_STRUCTURED)
def test_a_constraint_that_is_malformed_or_would_hang_fails_its_row(engine, words):
    [result] = generate(engine, [structured(**BADLY_STRUCTURED[words])])
    assert (result.error.code, words in result.error.message) == ("structured_outputs", True)


def test_a_grammar_at_the_limit_runs(engine):
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(498))
    row = structured(grammar=f'start: r0\n{rules}r498: "a"')
    assert generate(engine, [row])[0].text == "a" * 40
