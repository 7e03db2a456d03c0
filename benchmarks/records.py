"""The files in benchmarks/results, and what the scripts that add to them have in common."""

import argparse
import fcntl
import os
import subprocess
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from sparsegen.runtime.engine.stats import Stats
from sparsegen.runtime.io.writing import write_json
from sparsegen.runtime.worker.devices import choose_device, describe

RESULTS = Path(__file__).parent / "results"
WHOLE_JOBS, STEP_TIMES = RESULTS / "whole-jobs.json", RESULTS / "step-times.json"
TRAINER_CALLS = RESULTS / "trainer-calls.json"
KEPT_STATS = (  # by the start of their names
    "steps",
    "graph_steps",
    "cached_prompt_tokens",
    "preemptions",
    "decode_s",
    "kv_read_fraction",
    "prefill_read_fraction",
    "peak_running_rows",
    "rows_read_",
)


class Record(Struct, kw_only=True):
    shape: str
    quantization: str | None
    mode: str  # a preset, or "vllm"
    device: str
    versions: dict[str, str]
    commit: str
    stats: dict[str, int | float]


class WholeJob(Record, kw_only=True):
    workload: str
    logprobs: int | None
    adapters: int = 0
    prefill_density: float | None = None  # if it was fixed
    seconds: float
    output_tokens: int


class StepTime(Record, kw_only=True):
    context: int
    rows: int
    ms_per_step: float


R = TypeVar("R", bound=Record)


class Results(Struct, Generic[R], kw_only=True):
    format: Literal[1] = 1
    results: list[R]  # oldest first


def read_records(path: Path, kind: type[R]) -> list[R]:
    return msgspec.json.decode(path.read_bytes(), type=Results[kind]).results


def add_record(path: Path, record: Record) -> None:
    earlier = read_records(path, type(record)) if path.exists() else []
    write_json(path, Results(results=[*earlier, record]))


def parse_arguments(
    parser: argparse.ArgumentParser, output: Path, kind: type[Record], modes: str
) -> argparse.Namespace:
    """With the flags that every measuring script has. A bad output file fails before any work."""
    parser.add_argument(
        "--modes", default=modes, type=lambda text: text.split(","), help=f"presets ({modes})"
    )
    parser.add_argument("--quantization", help="as for `gen run`")
    parser.add_argument("--output", type=Path, default=output, help="is added to")
    parser.add_argument("--commit", help="of this code, where git cannot tell")
    arguments = parser.parse_args()
    if not arguments.commit:
        command = ["git", "-C", RESULTS.parent, "describe", "--always", "--dirty", "--exclude=*"]
        try:
            arguments.commit = subprocess.check_output(command, text=True).strip()
        except (OSError, subprocess.CalledProcessError):
            parser.error("git cannot tell the commit; give --commit")
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    if arguments.output.exists():
        read_records(arguments.output, kind)
    return arguments


def circumstances(arguments: argparse.Namespace, *packages: str) -> dict[str, Any]:
    """The fields that a script's records share. It starts CUDA, so it comes after vLLM's fork."""
    device = choose_device("auto")
    packages += ("torch", "triton") if device.type == "cuda" else ("torch",)
    return {
        "quantization": arguments.quantization,
        "device": describe(device),
        "versions": {name: str(import_module(name).__version__) for name in packages},
        "commit": arguments.commit,
    }


def short_name(given: str) -> str:
    """Of a shape or a workload, which may be given as a file."""
    return Path(given).name.removesuffix(".yaml")


def kept_stats(stats: Stats) -> dict[str, int | float]:
    fields = msgspec.structs.asdict(stats)
    return {name: round(value, 4) for name, value in fields.items() if name.startswith(KEPT_STATS)}


def wait_for_device() -> None:
    """Scripts that are started together do their imports at once, and then take turns.

    The lock lasts as long as the process, and so as long as its memory on the device.
    """
    lock = os.open(Path(tempfile.gettempdir(), "sparsegen-benchmarks.lock"), os.O_CREAT, 0o644)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        fcntl.flock(lock, fcntl.LOCK_EX)
        time.sleep(2)  # while the driver takes that memory back
