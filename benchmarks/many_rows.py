"""How `gen run`'s time and peak memory grow with the file, on a model too small to matter.

python benchmarks/many_rows.py [ROWS...] [--shared] [--stand-in] [--formats IN OUT]

With --stand-in, all of `gen run` is real but the engine, which answers every row at once. That
measures a million rows in a minute or two.
"""

import argparse
import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from start_up import save_random_checkpoint

TINY = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}
ROWS_PER_DOCUMENT = 8


def made_up_rows(rows: int, is_shared: bool) -> Iterator[dict[str, Any]]:
    """If shared, each has the same instructions and one of many documents, in no order."""

    def words(draws: random.Random, count: int) -> str:
        return " ".join(f"w{word}" for word in draws.randbytes(count))

    draws = random.Random(0)
    instructions = words(draws, 120)
    for row in range(rows):
        document = random.Random(draws.randrange(rows // ROWS_PER_DOCUMENT + 1))
        prefix = f"{instructions} {words(document, 60)} " if is_shared else ""
        fields = {"prompt": prefix + words(draws, draws.randint(8, 40))}
        yield {"id": f"row-{row}", **fields, "max_tokens": draws.randint(2, 8), "note": "x" * 200}


def write_rows(path: Path, rows: Iterator[dict[str, Any]]) -> None:
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.Table.from_pylist(list(islice(rows, 10_000)))
        with pq.ParquetWriter(path, table.schema) as writer:
            while len(table):
                writer.write_table(table)
                table = pa.Table.from_pylist(list(islice(rows, 10_000)))
        return
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["id", "prompt", "max_tokens", "note"])
            writer.writeheader()
            writer.writerows(rows)
        elif path.suffix == ".json":
            file.writelines(",["[not at] + json.dumps(row) for at, row in enumerate(rows))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def run_gen(arguments: list[str], has_stand_in: bool) -> None:
    """In the measured process. It prints the time of the first row, and its peak memory."""
    from sparsegen.cli.app import app
    from sparsegen.runtime.engine.core import Engine
    from sparsegen.runtime.requests.rows import Request, Result, result_of

    def announced(requests: Iterable[Request]) -> Iterator[Request]:
        for place, request in enumerate(requests):
            if not place:
                print(time.time(), flush=True)
            yield request

    def generate(engine: Engine, requests: Iterable[Request]) -> Iterator[Result]:
        if not has_stand_in:
            return real(engine, announced(requests))
        answer = {"text": "w1", "token_ids": [1], "finish_reason": "length", "prompt_tokens": 9}
        return (result_of(request, **answer) for request in announced(requests))

    real, Engine.generate = Engine.generate, generate
    assert not app(["run", *arguments], standalone_mode=False)
    # Unlike ru_maxrss, this leaves out what the parent held when it forked.
    print(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def measure(
    source: Path, output: Path, model: Path, has_stand_in: bool
) -> tuple[float, float, int]:
    """Seconds from the start to the first row and to the exit, and peak resident bytes."""
    arguments = [source, "-o", output, "-m", model, "--device", "cpu", "--max-tokens", 8]
    code = f"import many_rows; many_rows.run_gen({list(map(str, arguments))}, {has_stand_in})"
    began, command = time.time(), [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"gen run failed on {source}:\n{done.stderr}")
    first_row, peak = done.stdout.split()
    return float(first_row) - began, time.time() - began, int(peak) * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="*", default=[20_000, 200_000])
    parser.add_argument("--shared", action="store_true", help="shuffled rows with shared prefixes")
    parser.add_argument("--stand-in", action="store_true", help="generate nothing")
    parser.add_argument("--formats", nargs=2, default=["jsonl", "jsonl"], metavar=("IN", "OUT"))
    asked, before = parser.parse_args(), None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_random_checkpoint(TINY, folder)
        for rows in asked.rows:
            source = folder / f"{rows}.{asked.formats[0]}"
            output = folder / f"{rows}.out.{asked.formats[1]}"
            write_rows(source, made_up_rows(rows, asked.shared))
            first, last, peak = measure(source, output, folder, asked.stand_in)
            growth = f", {(peak - before[1]) / (rows - before[0]):.0f} B a row" if before else ""
            print(
                f"{rows:,} rows: the first starts at {first:.1f} s, all are done at {last:.1f} s; "
                f"{peak / 2**20:.0f} MiB{growth}"
            )
            before = rows, peak


if __name__ == "__main__":
    main()
