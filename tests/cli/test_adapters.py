import json

import pytest

from support.adapters import save_adapter
from support.command import gen, read_rows, write_rows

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


def test_a_dry_run_shares_no_prefix_between_adapters(run, adapters, tmp_path):
    rows = [{"prompt": "x" * 65, "lora_name": name} for name in "aba"]
    flags = "--lora", f"a={adapters[0]}", "--lora", f"b={adapters[1]}", "--dry-run"
    done = run(write_rows(tmp_path / "in.jsonl", *rows), *flags)
    assert f"to compute: about {65 + 65 + 1};" in done.output
    assert "base model" not in done.stderr


def test_a_dry_run_refuses_the_adapters_that_a_run_does(run, adapters, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", ROW)
    for changes, lora, cause in [
        ({"num_hidden_layers": 1}, f"a={adapters[0]}", "cannot be used: model.layers.1."),
        ({"intermediate_size": 8}, adapters[0], "but config.json implies [8, 4]"),
    ]:
        done = run(rows, "--hf-overrides", json.dumps(changes), "--lora", lora, "--dry-run")
        assert (done.exit_code, cause in " ".join(done.stderr.split())) == (2, True)


def test_the_base_model_is_never_taken_for_a_named_adapter(run, tiny, adapters, tmp_path):
    (table := tmp_path / "in.csv").write_text("prompt,lora_name\nHi,a\nHo,a\n")
    named, unnamed = ("--lora", f"a={adapters[0]}"), ("--lora", adapters[1])
    assert run(table, *named, "--dry-run").stderr.count("chooses no adapter") == 1
    assert "chooses no adapter" not in run(table, *named, *unnamed, "--dry-run").stderr
    rows, model = write_rows(tmp_path / "in.jsonl", ROW), ("-m", tiny("llama"))
    assert "no row has a lora_name" in gen("compare", rows, *model, *named, "--sparse").stderr
    assert "cannot choose an adapter" in gen("eval", "--tasks", "any", *model, *named).stderr


def test_a_path_of_the_wrong_kind_is_named(run, adapters, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", ROW)
    assert "path is empty" in run(rows, "--lora", "a=").stderr
    assert "it is a file" in run(rows, "--lora", adapters[0] / "adapter_config.json").stderr
    assert "it is an adapter" in gen("run", rows, "-m", adapters[0]).stderr
