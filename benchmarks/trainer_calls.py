"""Times what a trainer asks of the engine on a GPU: an update, sleep and wake.

python benchmarks/trainer_calls.py 7b
"""

import argparse
import sys
import time
from collections.abc import Callable

import records
import torch

from sparsegen.runtime import Engine, SetupError
from sparsegen.runtime.bench.workloads import random_requests, read_shape
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.loading import load_weights, read_outline

ROWS, PROMPT = 16, 64


def seconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return round(time.perf_counter() - began, 3)


def measure(shape: str, options: Options) -> dict[str, float]:
    placement = options.placement
    model = load_weights(read_outline(shape, placement, read_shape(shape)), placement)
    entries = (entry for each in model.decoder.destinations.each for entry in each.entries)
    like = {"dtype": model.dtype, "device": model.device}
    new = {entry.name: torch.randn(entry.shape, **like).mul_(0.02) for entry in entries}
    engine = Engine(model, options)

    def decode_a_step() -> None:
        engine.complete(random_requests([(PROMPT, 2)] * ROWS, model.vocabulary))

    def wake_and_decode() -> None:
        engine.wake()
        decode_a_step()

    decode_a_step()
    figures = {"update_s": seconds(lambda: engine.update_weights(new))}
    figures["first_sleep_s"] = seconds(engine.sleep)  # it pins the host's memory
    figures["update_asleep_s"] = seconds(lambda: engine.update_weights(new))
    new.clear()
    figures["wake_s"] = seconds(wake_and_decode)
    figures["sleep_s"] = seconds(engine.sleep)
    free, total = torch.cuda.mem_get_info()
    return figures | {"asleep_gib": round((total - free) / 2**30, 3)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shape")
    arguments = records.parse_arguments(parser, records.TRAINER_CALLS, records.Record, "auto")
    settings = {"device": "cuda", "quantization": arguments.quantization}
    modes = [Options.for_job(mode, settings) for mode in arguments.modes]
    records.wait_for_device()
    for options in modes:
        figures = measure(arguments.shape, options)
        print(f"{arguments.shape}, {options.name}:", figures, flush=True)
        shape, how = records.short_name(arguments.shape), records.circumstances(arguments)
        result = records.Record(shape=shape, mode=options.name, stats=figures, **how)
        records.add_record(arguments.output, result)


if __name__ == "__main__":
    try:
        main()
    except SetupError as error:
        sys.exit(str(error))
