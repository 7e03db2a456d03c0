"""Files as people have them: each gives the clean file's results, or one message."""

import gzip
import json

import pytest

from sparsegen.runtime.io import json_lines
from support.command import read_rows, write_rows

ROWS = [
    {"id": "é", "prompt": "café ", "max_tokens": 3, "temperature": 0.5, "ignore_eos": True},
    {"messages": [{"role": "user", "content": "a\nb"}], "max_tokens": 2, "logprobs": 0},
]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PARTS = '[{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]'
SAME = {
    "windows.jsonl": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "padded.jsonl": ("  " + CLEAN.replace("\n", " \t\n") + "\n \n").encode(),
    "unended.jsonl": CLEAN.rstrip().encode(),
    "packed.JSONL.GZ": gzip.compress(CLEAN.encode()),
    "strings.jsonl": CLEAN.replace("3", '" 3"').replace("0.5", '"0.5"').replace("true", '"TRUE"'),
    "floats.jsonl": CLEAN.replace("3", "3.0").replace('"logprobs": 0', '"logprobs": true'),
    "unset.jsonl": CLEAN.replace('"max_t', '"seed": null, "n": "", "stop": "", "max_t'),
    "role.jsonl": CLEAN.replace('"user"', '"User ", "tool_calls": null'),
    "parts.jsonl": CLEAN.replace('"a\\nb"', PARTS),
}
WRONG = {
    "array": (json.dumps(ROWS), "JSON array"),
    "array by lines": ("[" + CLEAN.replace("\n", ",\n", 1) + "]", "JSON array"),
    "pretty array": (json.dumps(ROWS, indent=2), "jq -c '.[]'"),
    "pretty": ("\n".join(json.dumps(row, indent=2) for row in ROWS), "pretty-printed"),
    "utf-16": (CLEAN.encode("utf-16"), "UTF-16; save it as UTF-8"),
    "utf-16 with no mark": (CLEAN.encode("utf-16-be"), "UTF-16"),
    "other fields": ('{"question": "a", "answer": 1}\n' * 99, "'question', 'answer', but no"),
    "letter case": ('{"Prompt": "a"}', "--prompt-field"),
    "old line ends": (CLEAN.replace("\n", "\r"), "carriage returns"),
    "table": ("id,prompt\n1,hello\n", "one object a line"),
    "unnamed gzip": (gzip.compress(CLEAN.encode(), mtime=1 << 30), "named .gz"),
    "cut.gz": (gzip.compress(CLEAN.encode())[:-9], "not a whole gzip file"),
}


def saved(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("name", SAME)
def test_a_resaved_file_gives_the_same_results(run, tmp_path, name):
    clean = run("-", stdin=CLEAN.encode())
    assert (clean.exit_code, run(saved(tmp_path / name, SAME[name])).exit_code) == (0, 0)
    assert (tmp_path / f"{name.split('.')[0]}.out.jsonl").read_bytes() == clean.stdout_bytes


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_kind_of_file_gets_one_message(run, tmp_path, name):
    content, words = WRONG[name]
    done = run(saved(tmp_path / name, content), "-m", "/no/such/model")
    [message] = done.stderr.splitlines()
    assert (done.exit_code, words in message, len(list(tmp_path.iterdir()))) == (2, True, 1)


def test_an_unusual_role_gets_one_warning(run):
    done = run("-", stdin=CLEAN.replace('"user"', '"human"') * 2)
    assert (done.exit_code, done.stderr.count("the role 'human'")) == (0, 1)


def test_an_output_named_gz_is_compressed(run, tmp_path):
    run("-", "-o", tmp_path / "out.jsonl.gz", stdin=CLEAN.encode())
    unpacked = gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes())
    assert unpacked == run("-", stdin=CLEAN.encode()).stdout_bytes
    assert (tmp_path / "out.stats.json").exists()


def test_an_empty_file_has_an_empty_result(run, tmp_path):
    assert run(write_rows(tmp_path / "in.jsonl", "")).exit_code == 0
    assert read_rows(tmp_path / "in.out.jsonl") == []


def test_a_row_past_a_limit_fails_alone(run, tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MOST_LINE_BYTES", 2 << 20)
    rows = {
        "[1]": "not a JSON object",
        json.dumps({"prompt": "x" * (4 << 20)}): "over 2 MiB",
        json.dumps({"prompt": "x " * 600_000}): "over 1,048,576 tokens",
        '{"prompt":"a","k":' + "[" * 100 + "]" * 100 + "}": "100 levels",
        '{"prompt":"a","k":' + "[" * 99_999 + "]" * 99_999 + "}": "100 levels",
        json.dumps({"prompt": "a", "n": 1025}): "<= 1024",
        json.dumps({"prompt": "a", "stop": ["b"] * 257}): "<= 256",
        json.dumps({"prompt": "a", "stop": "b" * 1025}): "<= 1024",
        json.dumps({"prompt": "a", "logprobs": 21}): "<= 20",
        json.dumps({"prompt": "a", "logit_bias": {"256": 1}}): "outside the vocabulary",
        json.dumps({"messages": [{"role": "user", "content": [{"type": "image"}]}]}): "not text",
    }
    wide = {"prompt": "a", "max_tokens": 1, "k": [[]] * 500}
    assert run(write_rows(tmp_path / "in.jsonl", *rows, wide)).exit_code == 1
    *bad, good = read_rows(tmp_path / "in.out.jsonl")
    for row, words in zip(bad, rows.values(), strict=True):
        assert words in row["error"]["message"]
    assert (good["line"], len(good["token_ids"])) == (len(rows) + 1, 1)
