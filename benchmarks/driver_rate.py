"""How many rows a second one driver can feed: `gen run`'s files and Ray, with stand-in engines.

python benchmarks/driver_rate.py [--rows 200000] [--replicas 4] [--room 256]

A row has 2,000 characters of prompt. Its result has 256 tokens and 1,000 characters.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from sparsegen.cli.flags import DEFAULT_MODEL
from sparsegen.runtime.config.options import Options
from sparsegen.runtime.engine.stats import Stats
from sparsegen.runtime.io.destination import Destination
from sparsegen.runtime.io.inputs import Input, open_reader
from sparsegen.runtime.io.job import Observer
from sparsegen.runtime.io.reading import Reading
from sparsegen.runtime.io.source import Source
from sparsegen.runtime.parallel.replicas.messages import ReplicaConfig, Reply
from sparsegen.runtime.requests.rows import Request, result_of


class StandIn:
    """Finishes every row within one exchange, and then has room for as many as its config says."""

    def start(self, config: ReplicaConfig) -> Reply:
        self._stats = Stats(model=config.model, mode="", settings={}, device="", backend="")
        tokens = random.Random(0).choices(range(50_000), k=256)
        self._answer = {"token_ids": tokens, "finish_reason": "length", "prompt_tokens": 500}
        self._room, self._exchange_s = config.rows, config.exchange_s
        return Reply([], self._room, self._stats)

    def exchange(self, requests: list[Request]) -> Reply:
        time.sleep(self._exchange_s)
        results = [
            result_of(row, text=(row.prompt or "")[:1000], **self._answer) for row in requests
        ]
        return Reply(results, self._room, self._stats)


def main() -> None:
    from sparsegen.runtime.engine.loading import read_outline
    from sparsegen.runtime.io.running import run_file
    from sparsegen.runtime.parallel.replicas.cluster import Cluster
    from sparsegen.runtime.parallel.replicas.pool import ReplicaPool
    from sparsegen.runtime.requests.intake import Intake

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--replicas", type=int, default=4)
    parser.add_argument("--room", type=int, default=256, help="rows in an exchange")
    asked = parser.parse_args()
    options = Options.resolve("dense", {"device": "cpu"})
    outline = read_outline(DEFAULT_MODEL, options.placement)

    with tempfile.TemporaryDirectory() as folder:
        prompts, results = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with prompts.open("w") as file:
            for row in range(asked.rows):
                print(json.dumps({"id": f"row-{row}", "prompt": f"{row:>9} " * 200}), file=file)
        with (
            open_reader(Input.of(prompts), frozenset()) as reader,
            Destination(results, [prompts], overwrite=False) as destination,
            Cluster(None, asked.replicas) as cluster,
        ):
            source, intake = Source(reader, Reading(), None), Intake(outline, options)
            config = ReplicaConfig.of(outline, "", options, 0, cluster)._replace(rows=asked.room)
            pool = ReplicaPool(cluster, outline, config, StandIn)
            began, cpu = time.perf_counter(), time.process_time()
            stats = run_file(source, destination, {}, pool, intake, Observer())
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(
        f"{stats.rows:,} rows: {stats.rows / stats.elapsed_s:,.0f} rows/s while generating, "
        f"{stats.rows / seconds:,.0f} with the ordered file written; "
        f"{1e6 * cpu / stats.rows:.0f} µs of the driver's CPU a row"
    )


if __name__ == "__main__":
    main()
