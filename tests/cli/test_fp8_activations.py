"""Who decides on FP8 activations: the flag, the checkpoint and the card, or the job's record."""

import json
from types import SimpleNamespace

import pytest
import torch

from sparsegen.runtime.engine import precision
from sparsegen.runtime.io.destination import Destination
from sparsegen.runtime.parallel.replicas import cluster
from support.command import gen, write_rows
from support.fp8 import save_block_scaled

W8A8 = "fp8-w8a8"


@pytest.fixture(scope="module")
def checkpoint(tiny, tmp_path_factory):
    return save_block_scaled(tiny("llama"), tmp_path_factory.mktemp("fp8"), [32, 32])[0]


@pytest.fixture
def run(checkpoint, tmp_path, monkeypatch):
    source = write_rows(tmp_path / "rows.jsonl", {"prompt": "ab"}, {"prompt": "cd"})

    def on_card(has_units, *flags, output="out.jsonl", model=checkpoint):
        monkeypatch.setattr(precision, "has_fp8_units", lambda _: has_units)
        usual = ["-m", model, "--device", "cpu", "--max-tokens", 2, "--dense"]
        return gen("run", source, *usual, "-o", tmp_path / output, *flags)

    return on_card


@pytest.fixture
def recorded(tmp_path):
    def of(output="out"):
        [path] = tmp_path.glob(f"{output}*.stats.json")
        stats = json.loads(path.read_text())
        return stats["job"]["quantization"], stats["settings"]["quantization"]

    return of


@pytest.mark.parametrize(
    ("has_units", "flags", "expected"),
    [
        (True, [], (W8A8, W8A8)),
        (False, [], (None, "fp8")),
        (True, ["--backend", "torch"], (None, "fp8")),
        (True, ["--quantization", "fp8"], ("fp8", "fp8")),
        (False, ["--quantization", W8A8], (W8A8, W8A8)),
    ],
)
def test_the_flag_or_else_the_card_decides(run, recorded, has_units, flags, expected):
    assert run(has_units, *flags).exit_code == 0
    assert recorded() == expected


def test_a_plain_checkpoint_needs_the_flag_each_time(run, recorded, tiny):
    run(True, output="plain.jsonl", model=tiny("llama"))
    assert recorded("plain") == (None, None)
    assert (
        f"float32 --quantization {W8A8}"
        in run(True, "--quantization", W8A8, model=tiny("llama")).output
    )
    again = run(True, model=tiny("llama"))
    assert again.exit_code != 0
    assert "quantization" in again.output


@pytest.mark.parametrize("had_units", [False, True])
def test_a_job_goes_on_as_it_began(run, recorded, monkeypatch, had_units):
    def fail(*_):
        raise LookupError

    with monkeypatch.context() as patch, pytest.raises(LookupError):
        patch.setattr(Destination, "finish", fail)
        run(had_units)
    assert run(not had_units).exit_code == 0
    assert recorded() == ((W8A8, W8A8) if had_units else (None, "fp8"))
    assert "already finished" in run(had_units).output


def test_a_job_of_format_1_goes_on_without_them(run, recorded, tmp_path):
    run(False)
    [path] = tmp_path.glob("*.stats.json")
    stats = json.loads(path.read_text())
    del stats["job"]["date"], stats["fp8_units"]
    path.write_text(json.dumps(stats))
    assert "already finished" in run(True).output
    assert run(True, "--quantization", W8A8).exit_code != 0


def test_a_shard_follows_those_beside_it(run, recorded):
    run(False, "--shard", "0/2", output="first.jsonl")
    run(True, "--shard", "1/2", output="second.jsonl")
    assert recorded("second") == recorded("first") == (None, "fp8")


def test_a_clusters_gpu_is_asked_and_not_the_drivers(monkeypatch):
    def remote(num_gpus):
        return lambda task: SimpleNamespace(remote=lambda device: (num_gpus, task, device.type))

    ray = SimpleNamespace(remote=remote, get=lambda answer: answer)
    ray.available_resources = lambda: {"GPU": 2, "CPU": 2}
    monkeypatch.setattr(cluster.Cluster, "ray", ray)
    asked = cluster.Cluster("joined", 2).has_fp8_units(torch.device("cuda"))
    assert asked == (1, precision.has_fp8_units, "cuda")


@pytest.mark.parametrize("has_units", [False, True])
def test_the_summary_points_to_the_units_where_there_are_any(run, monkeypatch, has_units):
    monkeypatch.setattr("sparsegen.runtime.engine.core.uses_fp8_units", lambda *_: has_units)
    assert (W8A8 in run(has_units, "--quantization", "fp8").output) == has_units
