"""Rows with `score_continuations` in the files of `gen run`."""

import json

import pyarrow.parquet as pq
import pytest

from support.command import read_rows, write_rows

SCORED = {"prompt": "Is it?", "score_continuations": [" yes", " no"], "label": 1}
WHOLE_TEXT = {"prompt": "", "score_continuations": ["long " * 20]}
FLAGS = ("--hf-overrides", '{"eos_token_id": 7}', "--max-tokens", 2, "--max-model-len")


def test_jsonl_and_parquet_hold_the_same_scores(run, tmp_path):
    rows = [SCORED, {"prompt": "a"}, SCORED | {"score_continuations": [""]}, WHOLE_TEXT]
    source = write_rows(tmp_path / "in.jsonl", *rows)
    for name in ("out.jsonl", "out.parquet"):
        assert run(source, "-o", tmp_path / name, *FLAGS, 64).exit_code == 1
    scored, plain, bad, whole = results = read_rows(tmp_path / "out.jsonl")
    assert [sorted(each) for each in scored["continuations"]] == [
        ["greedy", "logprob", "tokens"]
    ] * 2
    assert [each["tokens"] for each in scored["continuations"] + whole["continuations"]] == [
        4,
        3,
        100,
    ]
    assert (scored["token_ids"], scored["meta"], len(plain["token_ids"])) == ([], {"label": 1}, 2)
    assert bad["error"]["code"] == "invalid_request"
    column = pq.read_table(tmp_path / "out.parquet")["continuations"].to_pylist()
    assert column == [result.get("continuations") for result in results]
    assert run(source, "--dry-run", *FLAGS, 64).exit_code == 1


@pytest.mark.parametrize(("max_len", "resumed"), [(64, 2), (80, 1)])
def test_a_text_in_windows_resumes_only_under_the_same_context(
    run, interrupted, tmp_path, max_len, resumed
):
    source = write_rows(tmp_path / "in.jsonl", SCORED, WHOLE_TEXT)
    interrupted(source, "-o", tmp_path / "out.jsonl", *FLAGS, 64)
    for name in ("out.jsonl", "fresh.jsonl"):
        assert run(source, "-o", tmp_path / name, *FLAGS, max_len).exit_code == 0
    assert json.loads((tmp_path / "out.stats.json").read_text())["resumed_rows"] == resumed
    ours, fresh = (
        [each["logprob"] for row in read_rows(tmp_path / name) for each in row["continuations"]]
        for name in ("out.jsonl", "fresh.jsonl")
    )
    assert ours == pytest.approx(fresh, abs=1e-3)


def test_a_batch_line_has_no_place_for_scores(run, tmp_path):
    source = write_rows(tmp_path / "in.jsonl", {"custom_id": "a", "body": SCORED})
    run(source, "-o", tmp_path / "out.jsonl")
    assert "in a plain row" in read_rows(tmp_path / "out.jsonl")[0]["error"]["message"]
