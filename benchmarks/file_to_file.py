"""`gen run` on a file of text, beside `gen bench` on random tokens of the same lengths.

    python benchmarks/file_to_file.py [WORKLOAD] [CHECKPOINT_WITH_A_TOKENIZER]

Both run the workload's shape with random weights and a real tokenizer, each in a new process.
"""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
from start_up import save_random_checkpoint
from tokenizers import Tokenizer

from sparsegen.models.checkpoint import Checkpoint
from sparsegen.runtime.bench.workloads import Workload, read_shape, read_workload

RUNS = 4


def write_prompts(path: Path, workload: Workload, tokenizer: Tokenizer) -> None:
    """Stretches of Python's documentation."""
    tokens, draws = tokenizer.encode("\n".join(topics.values())).ids, random.Random(0)
    with path.open("w") as file:
        for prompt, output in workload.lengths():
            start = draws.randrange(len(tokens) - prompt)
            row = {"prompt": tokenizer.decode(tokens[start : start + prompt]), "max_tokens": output}
            print(json.dumps(row | workload.sampling | {"ignore_eos": True}), file=file)


def gen(*arguments: str | Path) -> None:
    subprocess.run(["gen", *arguments], check=True, stdout=subprocess.DEVNULL)


def timed_run(output: Path, *arguments: str | Path) -> tuple[float, float]:
    """Seconds from the progress file's header to the result file, and of the whole process."""
    output.unlink(missing_ok=True)
    partial, began = output.with_suffix(".partial"), time.perf_counter()
    with subprocess.Popen(["gen", "run", "-o", output, *arguments]) as process:

        def when(condition: Callable[[], object]) -> float:
            while not condition():
                if process.poll():
                    sys.exit("gen run failed")
                time.sleep(0.002)
            return time.perf_counter()

        loaded = when(lambda: partial.exists() and partial.stat().st_size)
        written = when(output.exists)
    return written - loaded, time.perf_counter() - began


def main(name: str = "chat-1.5b", tokenizer_of: str = "EleutherAI/pythia-14m") -> None:
    workload = read_workload(name)
    assert workload.shape, "the workload must name a shape"
    assert not workload.prefix_len, "the file's prompts share no prefixes"
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        source, output, report = (folder / file for file in ("in.jsonl", "out", "bench.json"))
        save_random_checkpoint(read_shape(workload.shape), folder)
        torch.cuda.empty_cache()
        shutil.copyfile(
            Checkpoint(tokenizer_of).require("tokenizer.json"), folder / "tokenizer.json"
        )
        write_prompts(source, workload, Tokenizer.from_file(str(folder / "tokenizer.json")))
        os.sync()  # or the first run's fsync would wait for the checkpoint to reach the disk

        common = ("-m", folder, "--sparse")
        gen("bench", "--workload", name, *common, "--repeats", "1", "--output-json", report)
        [bench] = json.loads(report.read_text())["results"]
        print(f"gen bench: {bench['output_tokens_per_s']:,.0f} tokens/s")
        for _ in range(RUNS):
            seconds, whole = timed_run(output, source, *common)
            stats = json.loads(output.with_suffix(".stats.json").read_text())
            rate = stats["output_tokens"] / seconds
            print(
                f"gen run: {rate:,.0f} tokens/s, {rate / bench['output_tokens_per_s']:.1%}; "
                f"{seconds:.2f} s, after {stats['load_s']:.1f} s of loading; "
                f"the process took {whole:.1f} s; prompt tokens {stats['prompt_tokens']:,} "
                f"against {bench['prompt_tokens']:,}"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
