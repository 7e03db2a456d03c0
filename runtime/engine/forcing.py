"""Teacher forcing: given tokens go through the scheduler and kernels as if they were sampled."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from ..errors import SetupError
from ..requests.adapters import adapter_number
from ..requests.ordering import PlannedRequest
from ..requests.rows import Request
from ..scheduler.plan import Draw
from ..scheduler.sequence import Sequence
from .core import Engine


class Script(NamedTuple):
    line: int
    prompt: list[int]
    fed: list[int]
    lora_name: str | None = None


def forced_states(engine: Engine, scripts: list[Script]) -> Iterator[tuple[list[int], Tensor]]:
    """Step by step, the places of fed tokens and the final states [n, hidden] that predict them.

    Places count through all the scripts' fed tokens. In lossless mode the fed tokens are the drafts
    too, and the states are those of the pass that checks them.
    """
    scheduler, runner, room = engine.new_scheduler(), engine.runner, engine.row_room
    unfinished: dict[Sequence, tuple[Script, int]] = {}
    firsts = list(accumulate((len(script.fed) for script in scripts), initial=0))
    requests = (
        Request(prompt_token_ids=each.prompt, max_tokens=len(each.fed), lora_name=each.lora_name)
        for each in scripts
    )
    for request in engine.plan(requests):  # so that each is read as it would be in a job
        assert isinstance(request, PlannedRequest) and request.line
        script, first = scripts[request.line - 1], firsts[request.line - 1]
        if not script.fed:
            continue
        sequence = Sequence(list(script.prompt), len(script.prompt) + len(script.fed), Draw())
        sequence.outlook = request.outlook
        sequence.adapter = adapter_number(script.lora_name, engine.model)
        if sequence.limit - 1 > room.tokens and room.outgrowing_prompt is None:
            raise SetupError(
                f"line {script.line} and its reference take {sequence.limit:,} tokens, but the "
                f"cache holds {room.tokens:,}; raise --kv-cache-tokens"
            )
        unfinished[sequence] = script, first
        scheduler.add(sequence)

    while unfinished:
        step = scheduler.next_step()
        if not step.plan.spans:
            continue  # all it did was to preempt
        runner.collect(runner.launch(step.plan))
        tokens, rows, places = [], [], []
        for sequence, span in step.samplers:
            script, first = unfinished[sequence]
            last = span.start + span.length - sequence.prompt
            for index in range(last - span.checks, last + 1):
                if span.checks or not span.drafts:
                    rows.append(len(tokens))
                    places.append(first + index)
                tokens.append(script.fed[index])
        for sequence, row in scheduler.receive(step, tokens):
            sequence.tokens.append(tokens[row])
            if len(sequence.tokens) == sequence.limit:
                scheduler.end(sequence)
                del unfinished[sequence]
        if rows:
            yield places, runner.states[rows].cpu()
