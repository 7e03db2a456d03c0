"""Makes `fixtures/`. Run it with the release, never with later code:

mkdir -p /tmp/release/sparsegen && git archive dc2e1da | tar -xC /tmp/release/sparsegen
PYTHONPATH=/tmp/release:tests python -m released.make_fixtures
"""

import json
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from sparsegen.runtime import Request, Result
from sparsegen.runtime.settings import SETTING_NAMES
from sparsegen.runtime.stats import Stats
from support.command import gen, read_rows, write_rows

from . import program
from .checkpoint import save_checkpoint, words
from .commands import JOBS, flags_by_command
from .stored import FIXTURES

USER_PRESET = """\
# Written by hand: only `mode` is needed, and YAML reads 5e-2 as a string.
mode: sparse
sparsity:
  sparse_ratio: 5e-2
  min_blocks: 8
  sparse_from: 512
sampling:
  temperature: 0.7
  top_k: 20
"""
# The release copies these to `meta`. Later ones make options of them.
LATER_OPTIONS = {
    "add_special_tokens": False,
    "lora_name": "french",
    "return_prompt_token_ids": True,
    "score_continuations": [" yes", " no"],
    "thinking_token_budget": 2,
    "tool_choice": "required",
    "truncation_side": "right",
}


def rows(half):
    """Each half of the file has every kind of row, and the first half's finish sooner.

    With no flag, only a row of over 2,048 tokens is read sparsely.
    """
    short, long = ({"max_tokens": 4}, {"max_tokens": 36}) if half == 1 else ({}, {})
    body = {"model": "any", "messages": [{"role": "user", "content": f"Part {half}?"}], **short}
    body |= {"chat_template": "{{ 'another' }}", "lora_name": "french"}
    return [
        {"id": f"long-{half}", "prompt": words("shared", 2100) + words(f"own {half}", 20), **long},
        {"custom_id": f"call-{half}", "url": "/v1/chat/completions", "body": body},
        {"prompt": f"Café {half}:", "topic": "drinks", **short, **LATER_OPTIONS},
        "",
        {"prompt": "", "topic": "nothing"} if half == 1 else '{"prompt": "cut sho',
        {"prompt": f"Draw {half}", "temperature": 1, "n": 2, "logprobs": 2 - half, **short},
    ]


def keep(folder, pattern="rows.out*"):
    """Under another name, since git ignores gen's own."""
    (FIXTURES / folder).mkdir(exist_ok=True)
    for path in Path().glob(pattern):
        shutil.move(path, FIXTURES / folder / path.name.replace("rows.out", "results"))


def run(*arguments, status=0):
    done = gen(*arguments)
    assert done.exit_code == status, done.output


def interrupt(name):
    """The disk fills up in the first record after the failed rows' and the first half's."""

    def fill_disk_at(size):
        code = "from sparsegen.cli.app import main; main()"
        subprocess.run(
            [sys.executable, "-B", "-c", code, *JOBS[name]],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)),
            capture_output=True,
        )
        return partial.read_bytes().splitlines(keepends=True)

    partial = Path("rows.out.jsonl.partial")
    whole = fill_disk_at((FIXTURES / name / "results.jsonl").stat().st_size)[:7]
    assert {json.loads(record)["line"] for record in whole[1:]} == {1, 2, 3, 5, 6, 11}
    partial.unlink()
    fill_disk_at(len(b"".join(whole)) + 100)
    keep(name, partial.name)


def save_reports():
    # So long, and so many, that a sparse arm is the fastest even on a CPU.
    tasks = ({"prompt": words(f"task {n}", 12_000), "answer": "e"} for n in range(6))
    write_rows(Path("tasks.jsonl"), *tasks, {"prompt": ""})
    usual = ["-m", "model", "--device", "cpu", "--dense", "--preset", "resa"]
    compare = ["--sparse-ratio", 0.02, "--max-tokens", 32, "--score", "contains", "--max-kl", 10]
    run("compare", "tasks.jsonl", *usual, *compare, "--output-json", "compare.json", status=1)
    assert json.loads(Path("compare.json").read_text())["chosen"] == "resa"
    sizes = ["--input-len", 600, "--output-len", 32, "--num-prompts", 2, "--repeats", 2]
    extras = ["--apart", "--profile", "--kernels", "--plot", "plot.png"]
    run("bench", *usual, *sizes, *extras, "--output-json", "bench.json")


def save_interface():
    seen = program.main(Path("model"))
    groups = [program.PLACEMENT, program.CAPACITY, *program.ENGINES.values()]
    assert set().union(*groups) == SETTING_NAMES | {"preset"}
    own = {"prompt", "messages", "prompt_token_ids", "id", "line", "meta"}
    assert own | set(program.SAMPLING) == set(Request.__struct_fields__)
    assert set(seen["made by hand"]) == set(Result.__struct_fields__)
    assert set(seen["requests"]["stats"]) == set(Stats.__struct_fields__)
    lines = (f"{json.dumps(name)}: {json.dumps(part)}" for name, part in seen.items())
    Path("program.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    Path("flags.json").write_text(json.dumps(flags_by_command(), indent=1) + "\n")


def main():
    FIXTURES.mkdir()  # fails if it exists: what was released is never made anew by accident
    (FIXTURES / ".gitattributes").write_text("# Stats hold digests of these bytes.\n* -text\n")
    save_checkpoint(Path("model"))
    write_rows(Path("rows.jsonl"), *rows(1), *rows(2))
    Path("user.yaml").write_text(USER_PRESET)
    save_interface()
    save_reports()
    for name, command in JOBS.items():
        run(*command, status=1)
        keep(name)
    assert read_rows(FIXTURES / "default/results.jsonl")[2]["meta"].keys() > LATER_OPTIONS.keys()
    for name in ("default", "dense"):
        interrupt(name)
    for shard in ("0/2", "1/2"):
        run(*JOBS["default"], "--shard", shard, status=1)
    keep("shards")
    for pattern in ("rows.jsonl", "*.yaml", "*.json"):
        keep(".", pattern)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        main()
