"""Measures one workload in one mode."""

from dataclasses import dataclass
from statistics import mean, median

import torch

from ..engine.core import Engine
from ..engine.instruments import Instruments
from ..requests.rows import Request
from .floor import decode_floor_s, prefill_floor_s
from .profile import profile_step
from .report import Ceilings, Measurement
from .runs import Run, longest_prompt, run_apart, run_whole, warm_up
from .sharing import share_prefixes
from .workloads import Workload, cut_short, random_requests

PROBE_STEPS = 64  # for a profile, or a point of the curve
PROBE_PROMPT = 16_384  # for warming prefill up


@dataclass(frozen=True)
class Extras:
    random_cache: bool = False
    profile: bool = False
    curve: bool = False
    kernels: bool = False


def measure(
    name: str,
    workload: Workload,
    requests: list[Request],
    warm_ups: list[list[Request]],
    engine: Engine,
    ceilings: Ceilings,
    extras: Extras,
) -> Measurement:
    decoder = engine.model.decoder
    if decoder.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(decoder.device)
    if workload.apart:
        prefill_s, runs = _time_apart(workload, requests, engine, extras.random_cache)
    else:
        prefill_s, runs = _time_whole(workload, requests, warm_ups, engine)
    stats, rows = engine.stats, runs[0].rows
    seconds = [run.seconds for run in runs]
    prompts, row_steps = zip(*rows, strict=True)
    # The fewest steps that could do it: rectification and waiting add to the time, not the count.
    steps = max(*row_steps, -(-sum(row_steps) // stats.settings["max_num_seqs"]))

    timed_s = median(seconds)
    tokens = list(map(Instruments(engine).tokenize, requests))
    work = share_prefixes([tokens[place] for place in runs[0].sources], row_steps)
    floor_s = decode_floor_s(decoder, work, steps, ceilings, stats.settings["kv_cache_dtype"])
    if workload.apart:
        job_s, decode_s = prefill_s + timed_s, timed_s
    else:
        job_s, decode_s = timed_s, timed_s - prefill_s
        floor_s += prefill_floor_s(decoder, work, ceilings)
    skips_in_decoding = stats.evictions or (stats.sparse_tokens and not stats.draft_rounds)
    measurement = Measurement(
        workload=name,
        mode=stats.settings["preset"],
        model=stats.model,
        settings=stats.settings,
        random_cache=extras.random_cache,
        prompt_tokens=sum(prompts),
        output_tokens=runs[0].output_tokens,
        output_tokens_per_s=None if extras.random_cache else runs[0].output_tokens / job_s,
        prefill_tokens_per_s=None if extras.random_cache else sum(prompts) / prefill_s,
        decode_ms_per_step=1000 * decode_s / steps if steps and decode_s > 0 else None,
        floor_ratio=timed_s / floor_s,
        seconds=seconds,
        spread=(max(seconds) - min(seconds)) / timed_s,
        kv_read_fraction=stats.kv_read_fraction,
        prefill_read_fraction=stats.prefill_read_fraction,
        changes_outputs=bool(skips_in_decoding or stats.prefill_read_fraction < 1),
        peak_memory_bytes=stats.peak_memory_bytes,
        peak_row_tokens=stats.peak_row_tokens,
        peak_running_rows=stats.peak_running_rows,
        eviction_share=stats.eviction_s / seconds[-1] if stats.evictions else None,
        acceptance=stats.acceptance,
        tokens_per_round=stats.tokens_per_round,
    )
    if workload.apart and stats.draft_rounds and stats.settings["draft_tokens"]:
        measurement.ms_per_round = 1000 * timed_s * len(rows) / stats.draft_rounds
    if extras.profile:
        halfway = sum(prompt + steps // 2 for prompt, steps in rows) // len(rows)
        probes = _probes(engine, len(rows), halfway)
        measurement.profile_ms = profile_step(engine, probes, _probe_steps(engine))
    if extras.curve:
        longest = max(prompts) if workload.apart else max(map(sum, rows))
        measurement.step_ms_by_context = _curve(engine, len(rows), longest)
    return measurement


def _time_whole(
    workload: Workload, requests: list[Request], warm_ups: list[list[Request]], engine: Engine
) -> tuple[float, list[Run]]:
    """Prefill is mixed with decoding in a job, so it is also timed alone."""
    warm_up(engine, warm_ups)
    prefill_s = run_whole(engine, cut_short(requests, 1)).seconds
    return prefill_s, [run_whole(engine, requests) for _ in range(workload.repeats)]


def _time_apart(
    workload: Workload, requests: list[Request], engine: Engine, random_cache: bool
) -> tuple[float, list[Run]]:
    steps = max(row.max_tokens or 1 for row in requests)
    can_skip = Instruments(engine).can_skip_prefill(longest_prompt(requests))
    skips_prefill = random_cache or (can_skip and not workload.prefix_len)
    run_apart(engine, requests, min(steps, workload.warm_up_len or PROBE_STEPS), skips_prefill)
    if not random_cache:
        chunk = min(len(requests[0].prompt_token_ids or ()), PROBE_PROMPT)
        # Twice: the second shares the pages, and is a short pass, as a prompt's tail may be.
        run_whole(engine, 2 * random_requests([(chunk, 1)], engine.model.vocabulary))
    timings = [run_apart(engine, requests, steps, random_cache) for _ in range(workload.repeats)]
    return median(prefill_s for prefill_s, _ in timings), [run for _, run in timings]


def _probe_steps(engine: Engine) -> int:
    """A whole number of the stretches between the mode's rounds of upkeep."""
    interval = Instruments(engine).upkeep_every
    return -(-PROBE_STEPS // interval) * interval


def _probes(engine: Engine, rows: int, context: int) -> list[Request]:
    """As many of `rows` requests of about this length as can decode together."""
    instruments, steps = Instruments(engine), _probe_steps(engine)
    context = instruments.held_context(max(1, min(context, instruments.max_len - steps - 2)))
    rows = max(1, min(rows, instruments.fitting_rows(context + steps + 2)))
    return random_requests([(context, steps)] * rows, engine.model.vocabulary)


def _curve(engine: Engine, rows: int, longest: int) -> dict[int, float]:
    """Milliseconds a step as the context halves, over a cache of random values."""
    widest = _probes(engine, rows, longest)
    longest = len(widest[0].prompt_token_ids or ())
    curve = {}
    for context in sorted({max(1, longest >> halvings) for halvings in range(6)}):
        probes = _probes(engine, len(widest), context)
        run_apart(engine, probes, _probe_steps(engine), random_cache=True)
        _, run = run_apart(engine, probes, _probe_steps(engine), random_cache=True)
        curve[context] = 1000 * run.seconds / mean(steps for _, steps in run.rows)
    return curve
