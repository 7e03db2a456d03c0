"""`--dry-run`: what a job would need, found without its weights."""

import heapq
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ...kernels.backend import Kernels
from ...models.model import Outline
from ..config.options import Options
from ..engine.assembly import DEFAULT_LIMITS
from ..engine.loading import check_ranks
from ..modes.table import budget_of, build_selector, settle_mode
from ..requests.intake import Intake
from ..requests.rows import Request, Result
from ..worker.cache import entry_tensors, token_bytes
from .source import Source


@dataclass
class Survey:
    request_slots: int
    token_bytes: float  # of one rank's cache, with any summaries
    rows: int = 0
    bad_rows: int = 0
    prompt_tokens: int = 0
    longest_prompt: int = 0
    most_output_tokens: int = 0
    least_cache: int = 0  # tokens, for the longest row alone
    ample_cache: int = 0  # and for the longest of them to fill all request slots


def survey(
    source: Source, outline: Outline, options: Options, on_bad_row: Callable[[Result], None]
) -> Survey:
    ranks = options.placement.tensor_parallel_size
    check_ranks(outline.config, ranks)
    outline = replace(outline, config=outline.config.of_one_rank(ranks))
    intake, config, capacity = Intake(outline, options), outline.config, options.capacity
    selector = build_selector(
        settle_mode(options, config), config, Kernels("torch"), intake.max_len
    )
    tensors = entry_tensors(config, options.placement.kv_cache_dtype)
    tensors += selector.tensors if selector else []
    request_slots = capacity.max_num_seqs or DEFAULT_LIMITS[outline.device.type].request_slots
    found = Survey(
        request_slots, token_bytes(tensors, outline.dtype, config.layers), rows=len(source)
    )

    budget = budget_of(options, intake.max_len)

    def note_bad(result: Result) -> None:
        found.bad_rows += 1
        on_bad_row(result)

    def requests() -> Iterator[Request]:
        for row, _ in source.rows():
            if isinstance(row, Request):
                yield row
            else:
                note_bad(row)

    def sample_lengths() -> Iterator[int]:
        for row in filter(None, intake.stream(requests(), capacity.kv_cache_tokens or sys.maxsize)):
            if isinstance(row, Result):
                note_bad(row)
                continue
            prompt, samples = len(row.prompt), len(row.continuations)
            found.prompt_tokens += prompt
            found.longest_prompt = max(found.longest_prompt, prompt)
            found.most_output_tokens += samples * (row.wanted - prompt)
            held = row.wanted
            if budget:
                whole = 0 if budget.compress_prompts else prompt
                held = min(held, max(budget.kv_budget, whole))
            yield from [held] * samples

    longest = heapq.nlargest(request_slots, sample_lengths())
    found.least_cache, found.ample_cache = max(longest, default=0), sum(longest)
    return found
