"""`gen bench`."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from ..presets import shipped
from . import flags

Count = Annotated[int | None, Option(min=1, metavar="N", help="Overrides the workload's.")]


def bench(
    context: Context,
    source: Annotated[
        Path | None, Argument(metavar="[INPUT]", help="Time your own JSONL file of prompts.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        Option(metavar="NAME_OR_FILE", help=f"May be repeated: {', '.join(shipped('workloads'))}."),
    ] = None,
    model: Annotated[
        str | None, Option("-m", "--model", metavar="NAME", help="Hub name or folder.")
    ] = None,
    shape: Annotated[
        str | None,
        Option(metavar="NAME_OR_FILE", help=f"Random weights: {', '.join(shipped('shapes'))}."),
    ] = None,
    input_len: Count = None,
    output_len: Count = None,
    num_prompts: Count = None,
    repeats: Count = None,
    apart: Annotated[
        bool, Option("--apart", help="Prefill every row first, then time the decode steps.")
    ] = False,
    random_cache: Annotated[
        bool, Option("--random-cache", help="As --apart, with random values in place of prefill.")
    ] = False,
    kernels: Annotated[bool, Option("--kernels", help="Time each kernel alone.")] = False,
    profile: Annotated[bool, Option("--profile", help="Split a step by kind of work.")] = False,
    output_json: Annotated[Path | None, Option(metavar="FILE", help="Save the report.")] = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw step time against context length.")
    ] = None,
    revision: flags.Revision = None,
    dtype: flags.Dtype = None,
    device: flags.Device = None,
    backend: flags.Backend = None,
    sparse: flags.Sparse = False,
    dense: flags.Dense = False,
    preset: flags.Presets = None,
    prompt_field: flags.PromptField = "prompt",
    chat: flags.Chat = False,
    system: flags.System = None,
    limit: flags.Limit = None,
    max_tokens: flags.MaxTokens = None,
    temperature: flags.Temperature = None,
    top_p: flags.TopP = None,
    top_k: flags.TopK = None,
    seed: flags.Seed = None,
    stop: flags.Stop = None,
    ignore_eos: flags.IgnoreEos = None,
    sparse_ratio: flags.SparseRatio = None,
    block_size: flags.BlockSize = None,
    min_blocks: flags.MinBlocks = None,
    local_blocks: flags.LocalBlocks = None,
    sink_blocks: flags.SinkBlocks = None,
    rectify_every: flags.RectifyEvery = None,
    sparse_from: flags.SparseFrom = None,
    selector: flags.Selector = None,
    max_model_len: flags.MaxModelLen = None,
    max_num_seqs: flags.MaxNumSeqs = None,
    max_num_batched_tokens: flags.MaxNumBatchedTokens = None,
    gpu_memory_utilization: flags.GpuMemoryUtilization = None,
    kv_cache_tokens: flags.KvCacheTokens = None,
    no_prefix_caching: flags.NoPrefixCaching = False,
    enforce_eager: flags.EnforceEager = False,
) -> None:
    """Measure speed, in --dense and --sparse unless modes or presets are named."""
    from ..runtime.bench.measure import Extras
    from ..runtime.bench.selection import Choice
    from ..runtime.jobs.reading import Reading
    from .bench_report import check_destinations, run_and_report
    from .console import reported_failures

    with reported_failures():
        check_destinations(source, output_json, plot)
        choice = Choice(
            names=workload or [],
            presets=flags.chosen_presets(dense, sparse, preset) or ["dense", "sparse"],
            settings=flags.engine_settings(context.params),
            model=model,
            shape=shape,
            sizes={"input_len": input_len, "output_len": output_len, "num_prompts": num_prompts},
            repeats=repeats,
            apart=apart or random_cache,
            source=source,
            reading=Reading(prompt_field, chat, system),
            limit=limit,
            default_model=os.environ.get("GEN_MODEL") or flags.DEFAULT_MODEL,
        )
        run_and_report(
            choice, Extras(random_cache, profile, plot is not None), kernels, output_json, plot
        )
