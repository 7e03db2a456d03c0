"""`gen run`."""

from pathlib import Path
from typing import Annotated

import typer

from . import flags


def run(
    context: typer.Context,
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A JSONL file, or - to read standard input.")
    ],
    output: Annotated[
        str | None,
        typer.Option(
            "-o",
            "--output",
            metavar="OUT",
            help="Result file, or -.  [default: INPUT with .out.jsonl]",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace earlier results.")
    ] = False,
    model: flags.Model = flags.DEFAULT_MODEL,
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
    """Generate a result for every row of a JSONL file. The default mode is --sparse."""
    from ..runtime.errors import SetupError
    from ..runtime.jobs.files import FileJob
    from ..runtime.jobs.reading import Reading
    from ..runtime.settings import read_preset
    from .console import console, reported_failures
    from .progress import RunDisplay

    with reported_failures():
        # A mode may be named beside a preset of that mode.
        *others, chosen = flags.chosen_presets(dense, sparse, preset) or ["sparse"]
        if others not in ([], [read_preset(chosen).mode]):
            raise SetupError(f"gen run takes one mode, but got {', '.join(others)} and {chosen}")
        if output is None:
            output = "-" if source == "-" else source.removesuffix(".jsonl") + ".out.jsonl"
        paths = (None if name == "-" else Path(name) for name in (source, output))
        job = FileJob(
            *paths, reading=Reading(prompt_field, chat, system), limit=limit, overwrite=overwrite
        )

        from ..runtime.engine import Engine

        with console.status("Loading the model"):
            engine = Engine.load(model, preset=chosen, **flags.engine_settings(context.params))
        with RunDisplay(job, engine) as display:
            stats = job.run(engine, display.note)
        display.summarize(stats)
    raise typer.Exit(1 if stats.failed_rows else 0)
