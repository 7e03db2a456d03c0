"""Checks and tokenises requests, on a thread beside the engine's loop."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import cached_property
from importlib.util import find_spec
from itertools import groupby
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import asdict, replace

from ...models.model import Outline
from ..config.options import Options
from ..config.settings import Sampling, explain
from ..errors import RowError, SetupError
from ..scheduler.cache_manager import RowRoom
from .constraints import constraint_of
from .failures import row_error
from .generation import Generation
from .ordering import PlannedRequest, in_windows
from .prompts import Prompts, check_token_ids
from .rows import Request, Result, failed

if TYPE_CHECKING:
    from .grammar import Grammars, Guide

# A chunk is enough to tokenise on several cores, and its Python work fits within a step.
CHUNK_ROWS, CHUNK_SIZE = 32, 1 << 20


class NoRow(Enum):
    YET = "yet"


NO_ROW_YET = NoRow.YET  # in a stream of requests: there is none for now, but more may come


class Intake:
    def __init__(self, outline: Outline, options: Options) -> None:
        """Raises SetupError for options that the model cannot serve."""
        context = outline.config.context
        self.sampling = options.sampling_over(outline.generation_config)
        self.max_len = options.capacity.max_model_len or context
        if self.max_len > context:
            raise SetupError(
                f"--max-model-len is {self.max_len:,}, but the model holds {context:,} tokens"
            )
        self._outline, self._prompts = outline, Prompts(outline, self.max_len)
        try:  # what is wrong for the whole job gets one message, and not one for each row
            check_token_ids(list(self.sampling.logit_bias), outline.vocabulary)
            self._guides(self.sampling)
        except BaseException as error:
            raise SetupError(f"the job's sampling: {row_error(error)}") from None

    @cached_property
    def grammars(self) -> "Grammars":
        if self._outline.tokenizer is None:
            raise RowError("response_format", "a shape has no tokenizer, so it cannot write JSON")
        if not find_spec("llguidance"):
            raise SetupError(
                "response_format needs llguidance; install it, or this package's `json` extra"
            )
        from .grammar import Grammars

        return Grammars(self._outline.tokenizer, self._outline.end_tokens)

    def plan(self, requests: Iterable[Request], reorders: bool) -> Iterator[Request | Result]:
        """Numbered, each with its outlook. A file's requests have theirs, and come in order."""
        misfits: list[Result] = []
        context = self._outline.config.context
        for is_planned, run in groupby(_numbered(requests, misfits), _is_planned):
            for request in run if is_planned else in_windows(run, self.sampling, context, reorders):
                yield request
                while misfits:
                    yield misfits.pop()
        yield from misfits

    def stream(
        self, requests: Iterable[Request | Result | NoRow], room: RowRoom
    ) -> Iterator[Generation | Result | None]:
        """In order, with a Result for a request that cannot be served.

        The thread only works ahead, so what runs together never depends on its timing. `requests`
        is read on the caller's thread. NO_ROW_YET becomes None, after the rows that are ready.
        """
        with ThreadPoolExecutor(1) as thread:
            chunks = deque()
            for chunk in _chunks(requests, self.sampling.n):
                if chunk is None:
                    while chunks and chunks[0].done():
                        yield from chunks.popleft().result()
                    yield None
                    continue
                chunks.append(thread.submit(self.start, chunk, room))
                if len(chunks) > 2:
                    yield from chunks.popleft().result()
            while chunks:
                yield from chunks.popleft().result()

    def start(self, requests: list[Request | Result], room: RowRoom) -> list[Generation | Result]:
        rows: dict[int, Generation | Result] = {}
        checked, prompts = [], []
        for index, request in enumerate(requests):
            if isinstance(request, Result):
                rows[index] = request
                continue
            try:
                request, sampling = self._checked(request)
                prompts.append(self._prompts.render(request, sampling))
                checked.append((index, request, sampling))
            except BaseException as error:
                rows[index] = failed(request, row_error(error))
        encoded = self._prompts.encode(prompts)
        for (index, request, sampling), tokens in zip(checked, encoded, strict=True):
            try:
                if isinstance(tokens, RowError):
                    raise tokens
                prompt, guides = self._prompts.fit(tokens, sampling), self._guides(sampling)
                limits = self.max_len, room
                rows[index] = Generation(request, sampling, prompt, guides, self._outline, *limits)
            except BaseException as error:
                rows[index] = failed(request, row_error(error))
        return [rows[index] for index in range(len(requests))]

    def _checked(self, request: Request) -> tuple[Request, Sampling]:
        fields, kind = asdict(request), PlannedRequest if _is_planned(request) else Request
        try:
            return msgspec.convert(fields, kind, strict=False), self.sampling.for_row(fields)
        except msgspec.ValidationError as error:
            raise RowError("invalid_request", explain(error)) from None

    def _guides(self, sampling: Sampling) -> "list[Guide] | None":
        if not (constraint := constraint_of(sampling)):
            return None
        for name in ("stop", "stop_token_ids", "min_tokens", "ignore_eos"):
            if getattr(sampling, name):
                message = f"a row with {constraint.field} ends where its answer does; remove {name}"
                raise RowError("invalid_request", message)
        return [self.grammars.guide(constraint) for _ in range(sampling.n)]


def _is_planned(request: Request) -> bool:
    return isinstance(request, PlannedRequest)


def _numbered(requests: Iterable[Request], misfits: list[Result]) -> Iterator[Request]:
    for place, request in enumerate(requests, 1):
        if isinstance(request, Request):
            yield request if request.line else replace(request, line=place)
        else:
            error = RowError("invalid_request", f"expected a Request, got {type(request).__name__}")
            misfits.append(failed(Request(line=place), error))


def _chunks(
    requests: Iterable[Request | Result | NoRow], usual_n: int
) -> Iterator[list[Request | Result] | None]:
    chunk, size = [], 0
    for request in requests:
        if request is NO_ROW_YET:
            yield from [chunk, None] if chunk else [None]
            chunk, size = [], 0
            continue
        chunk.append(request)
        if isinstance(request, Request):  # each sample gets a copy of the prompt
            size += _rough_size(request) * (request.n if isinstance(request.n, int) else usual_n)
        if len(chunk) == CHUNK_ROWS or size > CHUNK_SIZE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _rough_size(request: Request) -> int:
    """In characters or tokens, of a request that has not been checked."""
    if isinstance(request.prompt_token_ids, list):
        return len(request.prompt_token_ids)
    try:
        return len(str(request.prompt or request.messages))
    except Exception:  # checking it will say what is wrong
        return 0
