"""How `gen run`'s time and peak memory grow with the file, on a model too small to matter.

python benchmarks/many_rows.py [ROWS...]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from start_up import save_random_checkpoint

TINY = {
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 128,
}


def write_prompts(path: Path, rows: int) -> None:
    draws = random.Random(0)
    with path.open("w") as file:
        for row in range(rows):
            words = (f"w{draws.randrange(256)}" for _ in range(draws.randint(8, 40)))
            fields = {"prompt": " ".join(words), "max_tokens": draws.randint(2, 8)}
            print(json.dumps({"id": f"row-{row}", **fields, "note": "x" * 200}), file=file)


def measure(source: Path, model: Path) -> tuple[float, float, float]:
    """Seconds from start to exit, seconds of generation, and peak resident megabytes."""
    began = time.perf_counter()
    command = ["gen", "run", source, "-m", model, "--device", "cpu"]
    _, status, usage = os.wait4(subprocess.Popen(command, stderr=subprocess.DEVNULL).pid, 0)
    seconds = time.perf_counter() - began
    if status:
        sys.exit(f"gen run failed on {source}")
    stats = json.loads(source.with_suffix(".out.stats.json").read_text())
    return seconds, stats["elapsed_s"], usage.ru_maxrss / 1024


def main(sizes: list[int]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_random_checkpoint(TINY, folder)
        for rows in sizes:
            write_prompts(folder / f"{rows}.jsonl", rows)
            seconds, generating, peak = measure(folder / f"{rows}.jsonl", folder)
            print(f"{rows:,} rows: {seconds:.1f} s, {generating:.1f} s generating, {peak:.0f} MiB")


if __name__ == "__main__":
    main([int(rows) for rows in sys.argv[1:]] or [20_000, 200_000])
