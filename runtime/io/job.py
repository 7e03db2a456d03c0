"""A job from a file of prompts to a file of results."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import msgspec

from ...models.model import Outline
from ..engine.stats import Stats
from ..requests.rows import Request, Result
from .batch_api import Call, answer
from .destination import Destination
from .source import Source
from .writing import plain_answer


class Producer(Protocol):
    """An engine, or a pool of replicas."""

    @property
    def model(self) -> Outline: ...

    @property
    def stats(self) -> Stats: ...

    def generate(self, requests: Iterable[Request]) -> Iterator[Result]: ...


def run_file(
    source: Source,
    destination: Destination,
    job: dict[str, Any],
    engine: Producer,
    on_result: Callable[[Result], None],
) -> Stats:
    """Generate the rows that the progress file lacks, then put all of them in order."""
    progress, model = destination.progress, engine.model
    assert model.tokenizer, "a file is run on a checkpoint"
    spell, calls, unreadable = model.tokenizer.spell, dict[int, Call](), 0

    def save(result: Result) -> None:
        call = calls.pop(result.line, None)
        line = answer(call, result, model.name, spell) if call else plain_answer(result)
        progress.append(result, msgspec.json.encode(line))
        on_result(result)

    def requests() -> Iterator[Request]:
        nonlocal unreadable
        for row, call in source.rows(skips=progress.has):
            if call:
                calls[row.line or 0] = call
            if isinstance(row, Request):
                yield row
            else:
                unreadable += 1
                save(row)

    progress.begin(job)
    for result in engine.generate(requests()):
        save(result)
    stats, resumed = engine.stats, progress.resumed
    stats.resumed_rows = resumed.rows
    stats.rows += resumed.rows + unreadable
    stats.failed_rows += unreadable
    stats.truncated_rows += resumed.truncated_rows
    stats.prompt_tokens += resumed.prompt_tokens
    stats.output_tokens += resumed.output_tokens
    stats.input_lines = zlib.compress(source.row_flags) if source.shard else None
    destination.finish(stats)
    return stats
