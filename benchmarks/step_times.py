"""Times a decode step over a random cache, at each size of context and batch that fits.

python benchmarks/step_times.py 7b --modes auto,dense
"""

import argparse
import sys
from itertools import product
from statistics import mean

import records

from sparsegen.runtime import Engine, SetupError
from sparsegen.runtime.bench.runs import run_apart
from sparsegen.runtime.bench.workloads import random_requests, read_shape
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.instruments import Instruments
from sparsegen.runtime.engine.loading import load_weights, read_outline

WARM_UP_STEPS, STEPS = 32, 64  # one rectification of the sparse mode, and two
SPARE_TOKENS = STEPS + 2  # that a row needs beyond its context


def time_steps(engine: Engine, mode: str, arguments: argparse.Namespace) -> None:
    for context, rows in product(arguments.contexts, arguments.rows):
        title = f"{arguments.shape}, {mode}, {rows} x {context:,}:"
        if rows > Instruments(engine).fitting_rows(context + SPARE_TOKENS):
            print(title, "does not fit", flush=True)
            continue
        requests = random_requests([(context, STEPS)] * rows, engine.model.vocabulary)
        run_apart(engine, requests, WARM_UP_STEPS, random_cache=True)
        _, run = run_apart(engine, requests, STEPS, random_cache=True)
        result = records.StepTime(
            shape=records.short_name(arguments.shape),
            mode=mode,
            context=context,
            rows=rows,
            ms_per_step=round(1000 * run.seconds / mean(steps for _, steps in run.rows), 3),
            stats=records.kept_stats(engine.stats),
            **records.circumstances(arguments),
        )
        read = engine.stats.kv_read_fraction
        print(title, f"{result.ms_per_step:.2f} ms, {read:.0%} of the cache read", flush=True)
        records.add_record(arguments.output, result)


def counts(text: str) -> list[int]:
    return [int(word) for word in text.split(",")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape")
    parser.add_argument("--contexts", type=counts, default="1024,4096,16384,65536")
    parser.add_argument("--rows", type=counts, default="1,16,256")
    arguments = records.parse_arguments(parser, records.STEP_TIMES, records.StepTime, "auto,dense")
    longest = max(arguments.contexts) + SPARE_TOKENS
    settings = {"temperature": 0.6, "top_p": 0.9, "max_model_len": longest}
    settings["quantization"] = arguments.quantization
    modes = [Options.for_job(mode, settings) for mode in arguments.modes]
    config, placement = read_shape(arguments.shape, longest), modes[0].placement

    records.wait_for_device()
    model = load_weights(read_outline(arguments.shape, placement, config), placement)
    for options in modes:
        time_steps(Engine(model, options), options.name, arguments)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
