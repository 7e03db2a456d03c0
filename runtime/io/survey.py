"""`--dry-run`: what a job would need, found without its weights."""

import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ...models.model import Outline
from ..config.options import Options
from ..engine.core import check_options
from ..modes.table import settle_mode
from ..requests.adapters import adapter_number
from ..requests.intake import Intake
from ..requests.rows import Request, Result
from ..requests.scoring import Scoring
from .forms import PROMPT_STRIDE
from .prefix_counts import PrefixCounts
from .source import Source


@dataclass
class Survey:
    max_seqs: int
    token_bytes: float  # of one rank's cache, with any summaries
    rows: int = 0
    bad_rows: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0  # of those, the ones that the prefix cache would serve
    longest_prompt: int = 0
    most_output_tokens: int = 0
    least_cache: int = 0  # tokens, for the longest row alone
    ample_cache: int = 0  # and for the longest of them to fill all request slots
    first_prompt: tuple[int, str] | None = None  # its line, and its text as the model gets it
    shared_cache: int | None = None  # for neighbours to fill them, if they share prefixes


def survey(
    source: Source, outline: Outline, options: Options, on_bad_row: Callable[[Result], None]
) -> Survey:
    blueprint = check_options(outline, settle_mode(options, outline))
    intake, max_seqs = Intake(outline, options), blueprint.limits.max_seqs
    capacity = options.capacity
    counts = PrefixCounts(blueprint.layout.page_size, max_seqs, capacity.kv_cache_tokens)
    source.plan(intake.sampling, outline.config.context, capacity.prefix_caching)
    found = Survey(max_seqs, blueprint.token_bytes, rows=len(source))

    firsts: list[tuple[int, list[int]]] = []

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
        for row in filter(None, intake.stream(requests(), blueprint.asked_room())):
            if isinstance(row, Result):
                note_bad(row)
                continue
            prompt = len(row.prompt)
            firsts[:] = [min([*firsts, (row.request.line or 0, row.prompt)])]
            found.prompt_tokens += prompt
            found.longest_prompt = max(found.longest_prompt, prompt)
            adapter = adapter_number(row.request.lora_name, outline)
            if isinstance(row, Scoring):
                held = max(blueprint.cache_tokens_for(x.prompt, x.prompt) for x in row.sequences)
                shared = row.prompt if capacity.prefix_caching else []
                counts.add(shared, held, len(row.sequences), adapter)
                yield from [held] * len(row.sequences)
                continue
            samples = len(row.continuations)
            found.most_output_tokens += samples * (row.wanted - prompt)
            held = blueprint.cache_tokens_for(prompt, row.wanted)
            shares = capacity.prefix_caching and row.prompt_logprobs is None
            whole = blueprint.mode.peak_entries(prompt, prompt)  # read before any is evicted
            counts.add(row.prompt[:whole] if shares else [], held, samples, adapter)
            yield from [held] * samples

    longest = heapq.nlargest(max_seqs, sample_lengths())
    found.least_cache, found.ample_cache = max(longest, default=0), sum(longest)
    found.cached_tokens = counts.cached_tokens
    found.shared_cache = counts.peak_tokens if counts.cached_tokens else None
    if firsts and (tokenizer := outline.tokenizer):
        [(line, tokens)] = firsts
        text = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="replace")
        found.first_prompt = line % PROMPT_STRIDE, text
    return found
