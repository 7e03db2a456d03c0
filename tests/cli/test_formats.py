"""Tables, arrays, several files and data sets give the results of the same rows in JSONL."""

import datetime
import decimal
import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsegen.runtime import Result
from sparsegen.runtime.errors import SetupError
from sparsegen.runtime.io.formats import json_array, tables
from sparsegen.runtime.io.reading import Reading
from sparsegen.runtime.io.source import read_all
from sparsegen.runtime.io.writers import read_results, writer_for
from support.command import gen, read_rows, write_rows

ROWS = [
    {"id": "a", "prompt": 'café, "so"\nor', "code": "007"},
    {"id": "b", "prompt": " 1;2", "code": ""},
]
CSV = 'id,prompt,code\na,"café, ""so""\nor",007\nb, 1;2,\n'
SAME = {
    "clean.csv": CSV,
    "windows.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r").rstrip(),
    "semicolons.csv": 'sep=;\nid;prompt;code\na;"café, ""so""\nor";007\nb;" 1;2";\n',
    "tabs.tsv": 'id\tprompt\tcode\na\t"café, ""so""\nor"\t007\nb\t 1;2\n',
    "titled.csv": "Prompts of May,,\n\n,,\n" + CSV,
    "empty rows.csv": "\n" + CSV.replace("007\n", "007\n,,\n\n") + " , ,\n",
    "letter case.csv": CSV.replace("id,prompt,", "ID,Prompt ,"),
    "padded.csv": 'id, prompt, code\na, "café, ""so""\nor", 007\nb, " 1;2",\n',
    "empty columns.csv": CSV.replace("code\n", "code,,\n").replace("007", "007,,"),
    "two headers.csv": CSV.replace("007\n", "007\nid,prompt,code\n"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "array.json": json.dumps(ROWS),
    "pretty.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    **{
        f"lines.{ending}": "".join(json.dumps(row) + "\n" for row in ROWS)
        for ending in ("json", "csv", "parquet")
    },
}
WRONG = {
    "latin.csv": (CSV.encode("cp1252"), "is not in UTF-8"),
    "wide.csv": (CSV.encode("utf-16"), "UTF-16; save it as UTF-8"),
    "open quote.csv": ('prompt,x\na,b\n"c,d\ne,f\n', "wrong quotes in the row at line 3"),
    "twice.csv": ("prompt,x,x\na,b,c\n", "two columns named 'x'"),
    "other.csv": ("question;kind\nwhy;prompt\n", "'question', 'kind', but no prompt"),
    "cut.json": (json.dumps(ROWS)[:-9], "is cut short"),
    "two.json": (json.dumps(ROWS) * 2, "goes on after its array"),
    "pointer.parquet": ("version https://git-lfs", "not a Parquet file"),
    "cut.parquet": (b"PAR1\0\0\0\0\0\0\0\0\0\0", "cannot read"),
}


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def read(path, **reading):
    return read_all(path, Reading(**reading), None)


@pytest.fixture
def clean(tmp_path):
    return write_rows(tmp_path / "clean.jsonl", *ROWS)


@pytest.mark.parametrize("name", SAME)
def test_a_file_as_it_is_really_saved_has_the_same_rows(tmp_path, clean, name):
    assert read(saved(tmp_path / name, SAME[name])) == read(clean)


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_file_gets_a_message(tmp_path, name):
    content, words = WRONG[name]
    with pytest.raises(SetupError, match=words):
        read(saved(tmp_path / name, content))


def test_columns_are_data_and_a_bad_row_fails_alone(tmp_path):
    talk = '"[{""from"":""human"",""value"":""hi""}]"'
    text = f"id,prompt,messages,n\n,a,,2\nx,,{talk},3\ny,b, c,,4\nz,,,5\n"
    first, chat, ragged, empty = read(saved(tmp_path / "in.csv", text))
    assert (first.id, first.prompt, first.n, first.meta) == (None, "a", None, {"n": "2"})
    assert chat.messages == [{"role": "user", "content": "hi"}]
    assert (ragged.line, "5 cells, but the header has 4" in ragged.error.message) == (3, True)
    assert empty.error
    rows = read(
        saved(tmp_path / "one.csv", 'Question\na, b; c\n"d ""e"""\n'), prompt_field="question"
    )
    assert [row.prompt for row in rows] == ["a, b; c", 'd "e"']


def test_parquet_values_become_json(tmp_path):
    columns = {
        "prompt": [b"caf\xc3\xa9"],
        "temperature": [float("nan")],
        "day": [datetime.date(2031, 1, 2)],
        "at": pa.array([10**9 + 1], pa.timestamp("ns")),
        "price": [decimal.Decimal("1.10")],
        "counts": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
    }
    pq.write_table(pa.table(columns), path := tmp_path / "in.parquet")
    [row] = read(path)
    assert (row.prompt, row.temperature) == ("café", None)
    assert row.meta == {
        "temperature": None,
        "day": "2031-01-02",
        "at": "1970-01-01T00:00:01.000000001",
        "price": "1.10",
        "counts": {"a": 1},
    }


def test_sharegpt_conversations_are_messages(tmp_path):
    turns = [{"from": x, "value": x} for x in ("system", "Human", "gpt", "human")]
    roles = ["system", "user", "assistant", "user"]
    expected = [{"role": x, "content": turn["value"]} for x, turn in zip(roles, turns, strict=True)]
    rows = [{"conversations": turns}, {"messages": turns}, {"conversations": turns, "prompt": "a"}]
    first, second, third = read(write_rows(tmp_path / "in.jsonl", *rows))
    assert (first.messages, first.meta, second.messages) == (expected, {}, expected)
    assert (third.prompt, third.meta) == ("a", {"conversations": turns})
    assert read(parquet(tmp_path / "in.parquet", rows[:1])) == [first]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(-9, 9)
    | st.text('a"\\[]{},é', max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab]"), inner),
    max_leaves=8,
)


@given(st.lists(VALUES, max_size=5), st.sampled_from([None, 1]))
def test_an_array_is_cut_into_its_items_wherever_a_buffer_ends(tmp_path_factory, items, indent):
    path = saved(tmp_path_factory.getbasetemp() / "a.json", json.dumps(items, indent=indent))
    with pytest.MonkeyPatch.context() as patch, path.open("rb") as file:
        patch.setattr(json_array, "BUFFER_BYTES", 3)
        rows = list(json_array.JsonArrayReader(file, "a").rows(lambda size: None))
    assert [(line, json.loads(row)) for line, row in rows] == list(enumerate(items, 1))


def without_nulls(value):
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


@given(st.lists(st.tuples(VALUES.filter(lambda x: x is not None), VALUES), max_size=4))
def test_parquet_holds_any_ids_and_meta(tmp_path_factory, pairs):
    rows = [{"id": id, "line": n, "meta": {"x": x}} for n, (id, x) in enumerate(pairs, 1)]
    with (path := tmp_path_factory.getbasetemp() / "o.parquet").open("wb") as file:
        writer_for(path).write(file, lambda: (json.dumps(row).encode() for row in rows))
    assert without_nulls(list(map(json.loads, read_results(path)))) == without_nulls(rows)
    assert set(pq.read_schema(path).names) == set(Result.__struct_fields__)


def test_parquet_results_are_those_of_jsonl(run, tmp_path):
    scored = {"prompt": "b", "n": 2, "logprobs": 1, "prompt_logprobs": 1, "code": None}
    source = write_rows(tmp_path / "in.jsonl", ROWS[0], "{", scored, ROWS[1] | {"prompt": ""})
    flags = [source, "--max-tokens", 2]
    expected = run(*flags, "-o", "-").stdout_bytes
    output = tmp_path / "o.parquet"
    assert run(*flags, "-o", output).exit_code == 1
    table = pq.read_table(output)
    assert table["id"].to_pylist() == ["a", "2", "3", "b"]
    assert table["meta"].to_pylist() == [{"code": "007"}, None, {"code": None}, {"code": ""}]
    assert [x and x["code"] for x in table["error"].to_pylist()][:2] == [None, "invalid_json"]
    assert table.schema.field("tool_calls").type.value_type.names == ["id", "type", "function"]
    assert list(read_results(output)) == expected.splitlines()
    assert "already finished" in run(*flags, "-o", output).stderr

    shards = [tmp_path / f"m.shard-{number}-of-2.parquet" for number in range(2)]
    for number, shard in enumerate(shards):
        run(*flags, "--shard", f"{number}/2", "-o", shard)
    assert [gen("merge", *shards).exit_code for _ in range(2)] == [1, 1]
    merged = pq.read_table(tmp_path / "m.parquet")
    scores = [name for name in table.column_names if "logprobs" in name or name == "samples"]
    assert merged.schema == table.schema and merged.drop(scores) == table.drop(scores)


def test_batch_answers_keep_their_form_in_parquet(run, tmp_path):
    call = {"custom_id": "c", "url": "/v1/completions", "body": {"prompt": "a", "max_tokens": 1}}
    source = write_rows(tmp_path / "in.jsonl", call, call | {"body": {}})
    run(source, "-o", output := tmp_path / "o.parquet")
    assert list(read_results(output)) == run(source, "-o", "-").stdout_bytes.splitlines()
    assert pq.read_schema(output).names == ["id", "custom_id", "response", "error", "meta"]


def test_a_folder_is_one_job_without_the_files_of_jobs(run, tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "inner").mkdir()
    files = [
        write_rows(folder / "1", "", {"prompt": "a", "max_tokens": 1}),
        saved(folder / "2.csv", "prompt,max_tokens\nb,1\n"),
        saved(folder / "3.json", "[]"),
        parquet(folder / "4.parquet", [{"prompt": "c"}]),
    ]
    for name in ("README.md", ".hidden.csv", "inner/5.csv"):
        saved(folder / name, "prompt\nno\n")
    run(files[0], "--max-tokens", 2)
    job = ["-o", output := folder / "all.jsonl", "--max-tokens", 2]
    done = run(folder, *job)
    assert "not read, as they hold no rows: README.md in" in done.stderr
    assert "the column 'max_tokens' is data" not in done.stderr
    found = [(row["line"], len(row["token_ids"]), row["meta"]) for row in read_rows(output)]
    assert found == [(2, 1, {}), (3, 2, {"max_tokens": "1"}), (4, 2, {})]
    for inputs in ([folder], files, [files[0], *(x for path in files[1:] for x in ("-i", path))]):
        assert "already finished" in run(*inputs, *job).stderr
    assert "it is the input" in run(folder, "-o", files[1], "--overwrite").stderr
    assert "need -o" in run(folder).stderr


@pytest.fixture
def datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return datasets


def test_a_data_set_gives_its_rows(run, datasets, tmp_path, clean):
    rows, flags = datasets.Dataset.from_list(ROWS), ["-o", "-", "--max-tokens", 2]
    expected = run(clean, *flags).stdout_bytes
    rows.save_to_disk(tmp_path / "one", num_shards=2)
    datasets.DatasetDict(train=rows.select([1]), test=rows).save_to_disk(tmp_path / "two")
    (files := tmp_path / "files").mkdir()
    parquet(files / "a.parquet", ROWS)
    card = json.dumps({"configs": [{"config_name": x, "data_files": f"{x}.parquet"} for x in "ab"]})
    saved(files / "README.md", f"---\n{card}\n---\n")
    for name, *more in (["one"], ["two", "--split", "test"], ["files", "--subset", "a"]):
        done = run("--dataset", tmp_path / name, *more, *flags)
        assert done.stdout_bytes == expected, done.stderr
    assert "splits: train, test" in run("--dataset", tmp_path / "two", *flags).stderr
    assert "name it with --dataset" in run(tmp_path / "two", *flags).stderr
    assert "need -o" in run("--dataset", tmp_path / "one").stderr


def test_an_ending_that_is_not_written_gets_a_warning(run, clean, tmp_path):
    assert "will hold JSONL, not .csv" in run(clean, "-o", tmp_path / "o.csv", "--dry-run").stderr


def test_a_missing_library_is_named_before_the_job_runs(run, clean, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "find_spec", lambda package: None)
    assert "`parquet` extra" in run(clean, "-o", tmp_path / "o.parquet", "-m", "/none").stderr
    assert "`datasets` extra" in run("--dataset", tmp_path, "-o", "-").stderr


def test_a_job_of_text_files_imports_no_table_library():
    code = "import sys, sparsegen.runtime.io.running; sys.exit('pyarrow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
