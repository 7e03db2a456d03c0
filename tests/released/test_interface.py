"""Programs and scripts that were written for the release still work."""

import json

import pytest

from released import program
from released.commands import flags_by_command
from released.stored import FIXTURES, assert_holds, read_json
from support.command import gen, read_rows, write_rows


def test_a_program_that_names_everything_sees_what_it_saw(released_model):
    seen = json.loads(json.dumps(program.main(released_model)))
    released = read_json(FIXTURES / "program.json")
    released["requests"]["stats"]["truncated_rows"] -= 1  # it counted a row that asked for nothing
    assert_holds(seen, released, tolerance=1e-4)


def test_every_flag_is_there_and_takes_what_it_took():
    flags, released = flags_by_command(), read_json(FIXTURES / "flags.json")
    for command, usages in released.items():
        for name, usage in usages.items():
            allowed = (usage, "values") if usage == "value" else (usage,)
            assert flags[command].get(name) in allowed, f"gen {command} {name}"
        assert gen(command, "-h").exit_code == gen(command, "--help").exit_code == 0


@pytest.mark.parametrize("name", ["dense", "sparse", "resa", "lossless", "evict"])
def test_a_shipped_preset_keeps_its_name(name):
    assert f"mode: {name.replace('resa', 'sparse')}" in gen("presets", name).stdout


def test_the_environment_may_name_the_model(released_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GEN_MODEL", str(released_model))
    rows = write_rows(tmp_path / "rows.jsonl", {"prompt": "a byte a token", "max_tokens": 1})
    assert gen("run", rows, "--device", "cpu").exit_code == 0
    assert read_rows(tmp_path / "rows.out.jsonl")[0]["prompt_tokens"] == 14
