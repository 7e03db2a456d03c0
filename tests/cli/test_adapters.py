import pytest

from support.adapters import save_adapter
from support.command import read_rows, write_rows

ROW = {"prompt": "The same prompt", "max_tokens": 8}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(2)]
    for seed, folder in enumerate(folders):
        save_adapter(tiny("llama"), folder, seed, lora_alpha=40)
    return folders


def test_a_row_or_a_batch_body_chooses_its_adapter(run, adapters, tmp_path):
    call = {"custom_id": "c", "url": "/v1/completions", "body": ROW | {"model": "b"}}
    rows = write_rows(tmp_path / "in.jsonl", ROW, *(ROW | {"lora_name": n} for n in "ab"), call)
    flags = "--lora", f"a={adapters[0]}", "--lora", f"b={adapters[1]}"
    done = run(rows, "-o", tmp_path / "out.jsonl", *flags)
    assert done.exit_code == 0 and "names the model" not in done.stderr
    *plain, answer = read_rows(tmp_path / "out.jsonl")
    assert len({row["text"] for row in plain}) == 3
    assert answer["response"]["body"]["choices"][0]["text"] == plain[2]["text"]

    run(write_rows(rows, ROW), "-o", tmp_path / "merged.jsonl", "--lora", adapters[0])
    assert read_rows(tmp_path / "merged.jsonl")[0]["text"] == plain[1]["text"]


def test_adapters_are_part_of_a_job(run, interrupted, adapters, tmp_path):
    job = write_rows(tmp_path / "in.jsonl", ROW), "-o", tmp_path / "out.jsonl"
    interrupted(*job, "--lora", adapters[0])
    for others in ([], ["--lora", adapters[1]], ["--lora", f"a={adapters[0]}"]):
        assert "What has changed: the adapters" in run(*job, *others).stderr
    (tmp_path / "moved").symlink_to(adapters[0])
    assert run(*job, "--lora", tmp_path / "moved").exit_code == 0
