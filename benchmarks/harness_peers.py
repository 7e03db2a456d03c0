"""`gen eval` beside the `hf` back end of lm-evaluation-harness, in float32 on the CPU.

It checks that they agree on three tasks, and times the one with five shots and four choices.
Needs the `eval` extra, transformers and accelerate. Fails if they disagree.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

os.environ["HF_DATASETS_OFFLINE"] = "1"  # the tasks are local; read when `datasets` is imported

from harness_tasks import CHOICE, GENERATION, PERPLEXITY, TASKS, write_tasks
from lm_eval import simple_evaluate
from lm_eval.api.model import LM
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from sparsegen.cli.flags import DEFAULT_MODEL
from sparsegen.runtime import Engine
from sparsegen.runtime.eval import EngineLM

CONTEXT, STORIES = 256, 30  # the longer text takes two windows
TOLERANCE = 1e-3


def with_gen_eval(model: str, folder: Path) -> dict[str, Any]:
    flags = f"--tasks {','.join(TASKS)} --device cpu --dtype float32 --max-model-len {CONTEXT}"
    files = ["--include-path", folder, "--output-json", folder / "gen.json", "--log-samples"]
    command = [sys.executable, "-c", "from sparsegen.cli.app import main; main()", "eval"]
    subprocess.run([*command, "-m", model, *flags.split(), *files], check=True)
    return json.loads((folder / "gen.json").read_text())


def timed(label: str, model: LM, tasks: TaskManager) -> tuple[dict[str, Any], list[float]]:
    """The choice task's output, and the seconds and CPU seconds of the model's part in it."""
    answer, seconds = model.loglikelihood, []

    def answer_timed(requests: list[Any]) -> list[tuple[float, bool]]:
        began, began_cpu = time.perf_counter(), time.process_time()
        answers = answer(requests)
        seconds[:] = time.perf_counter() - began, time.process_time() - began_cpu
        return answers

    model.loglikelihood, began = answer_timed, time.perf_counter()
    output = simple_evaluate(model=model, tasks=[CHOICE], task_manager=tasks)
    whole = time.perf_counter() - began
    print(f"{label}: {seconds[0]:.2f} s, {seconds[1]:.2f} s of CPU; {whole:.2f} s with the harness")
    return output, seconds


def agrees(task: str, ours: dict[str, Any], theirs: dict[str, Any]) -> bool:
    own, other = (
        [answer for sample in output["samples"][task] for [answer] in sample["resps"]]
        for output in (ours, theirs)
    )
    scores = {
        key: (ours["results"][task][key], float(value))
        for key, value in theirs["results"][task].items()
        if "," in key and "_stderr" not in key
    }
    print(f"{task}: ours and hf's are {scores}")
    pairs = list(zip(own, other, strict=True))
    if task == GENERATION:
        print(f"  {sum(a == b for a, b in pairs)} of {len(pairs)} texts are equal")
        return own == other
    gap = max(abs(a[0] - b[0] if task == CHOICE else a - b) for a, b in pairs)
    print(f"  {len(pairs)} log-likelihoods differ by at most {gap:.1e}")
    return gap <= TOLERANCE and (task != CHOICE or all(a[1] == b[1] for a, b in pairs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--questions", type=int, default=6)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 12])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_tasks(folder := Path(name), arguments.questions, STORIES)
        ours = with_gen_eval(arguments.model, folder)
        tasks = TaskManager(include_path=folder, include_defaults=False)
        usual = {"device": "cpu", "dtype": "float32"}
        peer = HFLM(arguments.model, max_length=CONTEXT, **usual)
        others = simple_evaluate(model=peer, tasks=[GENERATION, PERPLEXITY], task_manager=tasks)
        runs = []
        for size in arguments.batch_sizes:
            batched = HFLM(peer.model, tokenizer=peer.tokenizer, batch_size=size)
            runs.append(timed(f"hf at batch size {size}", batched, tasks))
        engine = Engine.load(arguments.model, max_model_len=CONTEXT, **usual)
        _, seconds = timed("sparsegen", EngineLM(engine), tasks)
    wall, cpu = (min(peers[kind] for _, peers in runs) / seconds[kind] for kind in (0, 1))
    print(f"On {engine.stats.device}, ours is {wall:.1f}x as fast as hf at its best.")
    print(f"By CPU time, which other work on the cores disturbs less, it is {cpu:.1f}x.")
    verdicts = [agrees(task, ours, runs[0][0] if task == CHOICE else others) for task in TASKS]
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
