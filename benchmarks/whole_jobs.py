"""Times whole jobs in this engine or in an installed vLLM, on the same requests and warm-up.

    python benchmarks/whole_jobs.py sparsegen --modes auto,dense fewshot-7b docqa-7b
    python benchmarks/whole_jobs.py vllm fewshot-7b docqa-7b

Each job is run once, from its first request to its last result, and recorded as it ends.
"""

import argparse
import gc
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import records
from msgspec.structs import replace
from random_adapters import save_adapters

from sparsegen.runtime import Engine, Request, SetupError
from sparsegen.runtime.bench.runs import run_whole, warm_up
from sparsegen.runtime.bench.workloads import Workload, read_shape, read_workload
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.loading import load_weights, read_outline

CONTEXT = 131_072
CAPACITY = {"max_model_len": 66_000, "gpu_memory_utilization": 0.94}


@dataclass(frozen=True)
class Job:
    name: str
    sampling: dict[str, Any]
    warm_ups: list[list[Request]]
    requests: list[Request]


class Timing(NamedTuple):
    job: Job
    mode: str
    seconds: float
    output_tokens: int
    stats: dict[str, float]


def draw_job(name: str, workload: Workload, vocabulary: int, logprobs: int | None) -> Job:
    """With tokens of its own, so that it finds nothing that an earlier run left in the cache."""
    seed, sampling = zlib.crc32(name.encode()), workload.sampling | {"logprobs": logprobs}
    batches = [*workload.warm_ups(vocabulary, seed + 1), workload.requests(vocabulary, seed)]
    *warm_ups, requests = ([replace(row, **sampling) for row in batch] for batch in batches)
    return Job(name, sampling, warm_ups, requests)


def time_sparsegen(
    shape: str, jobs: list[Job], modes: list[Options], adapters: int
) -> Iterator[Timing]:
    config = read_shape(shape, CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        lora = save_adapters(config, adapters, Path(folder)) if adapters else {}
        placement = replace(modes[0].placement, lora=lora)
        model = load_weights(read_outline(shape, placement, config), placement)
    for batch in (batch for job in jobs for batch in (*job.warm_ups, job.requests)):
        for row, name in zip(batch, cycle(lora)):
            row.lora_name = name
    for options in modes:
        engine = Engine(model, options)
        for job in jobs:
            is_warm_for_sparse = warm_up(engine, job.warm_ups) > 0
            run = run_whole(engine, job.requests)
            if engine.stats.rectifications and not is_warm_for_sparse:
                print(f"{job.name} was read sparsely and its warm-up was not; it may have compiled")
            stats = records.kept_stats(engine.stats)
            yield Timing(job, options.name, run.seconds, run.output_tokens, stats)
        del engine  # its cache makes way for the next one's


def time_vllm(shape: str, jobs: list[Job], quantization: str | None) -> Iterator[Timing]:
    from vllm import LLM, SamplingParams
    from vllm_shapes import save_for_vllm

    def run(job: Job, batch: list[Request]) -> tuple[list[Any], float]:
        prompts = [{"prompt_token_ids": row.prompt_token_ids} for row in batch]
        common = job.sampling | {"ignore_eos": True, "detokenize": False}
        settings = [SamplingParams(max_tokens=row.max_tokens, **common) for row in batch]
        began = time.perf_counter()
        outputs = llm.generate(prompts, settings, use_tqdm=False)
        return outputs, time.perf_counter() - began

    with tempfile.TemporaryDirectory() as folder:
        llm = LLM(
            folder, **save_for_vllm(read_shape(shape, CONTEXT), quantization, folder), **CAPACITY
        )
        for job in jobs:
            for batch in job.warm_ups:
                run(job, batch)
            outputs, seconds = run(job, job.requests)
            tokens = sum(len(sample.token_ids) for row in outputs for sample in row.outputs)
            cached = sum(row.num_cached_tokens or 0 for row in outputs)
            yield Timing(job, "vllm", seconds, tokens, {"cached_prompt_tokens": cached})


def record(timing: Timing, shape: str, arguments: argparse.Namespace) -> None:
    job, mode, seconds, tokens, stats = timing
    if tokens != (asked := sum(row.max_tokens for row in job.requests)):
        raise SetupError(f"{job.name} in {mode} wrote {tokens:,} tokens, not {asked:,}")
    print(f"{job.name}, {mode}: {seconds:.2f} s, {tokens / seconds:,.0f} tok/s", stats, flush=True)
    result = records.WholeJob(
        workload=job.name,
        shape=records.short_name(shape),
        mode=mode,
        logprobs=arguments.logprobs,
        adapters=arguments.adapters,
        prefill_density=arguments.prefill_density,
        seconds=round(seconds, 3),
        output_tokens=tokens,
        stats=stats,
        **records.circumstances(arguments, *(["vllm"] if arguments.engine == "vllm" else [])),
    )
    records.add_record(arguments.output, result)


def read_by_shape(names: list[str], shape: str | None) -> dict[str, dict[str, Workload]]:
    by_shape = {}
    for name in names:
        workload = read_workload(name)
        if workload.apart or workload.kv_cache_tokens or not (shape or workload.shape):
            raise SetupError(f"{name} is not a whole job on a shape, with all of the cache")
        by_shape.setdefault(shape or workload.shape, {})[name] = workload
    return by_shape


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("engine", choices=["sparsegen", "vllm"])
    parser.add_argument("workloads", nargs="+", metavar="WORKLOAD")
    parser.add_argument("--shape", help="in place of the workloads' own")
    parser.add_argument("--logprobs", type=int, metavar="K")
    parser.add_argument("--adapters", type=int, default=0, help="of rank 16; rows take turns")
    parser.add_argument("--prefill-density", type=float, help="as for `gen bench`, in every mode")
    arguments = records.parse_arguments(parser, records.WHOLE_JOBS, records.WholeJob, "auto")
    by_shape = read_by_shape(arguments.workloads, arguments.shape)
    if arguments.engine == "sparsegen":
        settings = CAPACITY | {"quantization": arguments.quantization}
        settings["prefill_density"] = arguments.prefill_density
        modes = [Options.for_job(mode, settings) for mode in arguments.modes]
    elif arguments.adapters or arguments.prefill_density:
        raise SetupError("--adapters and --prefill-density are for sparsegen only")
    elif len(by_shape) > 1:  # vLLM is sure to give the device back only when its process ends
        for workloads in by_shape.values():
            others = set(arguments.workloads) - set(workloads)
            words = [word for word in sys.argv[1:] if word not in others]
            subprocess.run([sys.executable, __file__, *words], check=True)
        return
    else:
        from vllm import LLM  # noqa: F401  # slow, so done before the wait

    records.wait_for_device()
    for shape, workloads in by_shape.items():
        vocabulary = read_shape(shape)["vocab_size"]
        jobs = [
            draw_job(records.short_name(name), workload, vocabulary, arguments.logprobs)
            for name, workload in workloads.items()
        ]
        gc.collect()
        gc.freeze()  # or a collection in a timed run would walk through every job's tokens
        if arguments.engine == "vllm":
            timings = time_vllm(shape, jobs, arguments.quantization)
        else:
            timings = time_sparsegen(shape, jobs, modes, arguments.adapters)
        for timing in timings:
            record(timing, shape, arguments)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
