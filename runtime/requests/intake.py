"""Checks and tokenises requests, on a thread beside the engine's loop."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from itertools import groupby

import msgspec
from msgspec.structs import asdict, replace

from ...models.errors import TemplateError
from ...models.model import Outline
from ..config.options import Options
from ..config.settings import Sampling, explain
from ..config.spellings import plain
from ..errors import RowError, SetupError
from ..scheduler.cache_manager import RowRoom
from .failures import Warnings, row_error
from .fields import FIELDS, Asked, as_request, data_of
from .generation import Generation
from .guides import Guides
from .ordering import PlannedRequest, in_windows
from .prompts import Prompts, check_token_ids
from .replies import Replies
from .rows import Request, Result, failed
from .scored_texts import ScoredTexts
from .scoring import Scoring

Row = Generation | Scoring | Result  # the result says why there is nothing to run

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
        self._outline, warnings = outline, Warnings()
        self._prompts = Prompts(outline, self.max_len, warnings)
        self._scored_texts = ScoredTexts(outline, self._prompts, self.max_len)
        self._replies = Replies(outline.tokenizer, self.sampling, warnings)
        self.guides = Guides(outline)
        self._check_job()

    def plan(self, requests: Iterable[Asked], reorders: bool) -> Iterator[Request | Result]:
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
    ) -> Iterator[Row | None]:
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

    def start(self, requests: list[Request | Result], room: RowRoom) -> list[Row]:
        rows: dict[int, Row] = {}
        checked, prompts = [], []
        for index, request in enumerate(requests):
            if isinstance(request, Result):
                rows[index] = request
                continue
            try:
                request, sampling = self._checked(request)
                if request.score_continuations is not None:
                    rows[index] = self._scored_texts.start(request, sampling, room)
                    continue
                prompts.append(self._prompts.render(request, sampling))
                checked.append((index, request, sampling))
            except BaseException as error:
                rows[index] = failed(request, row_error(error))
        encoded = self._prompts.encode(prompts)
        for (index, request, sampling), tokens in zip(checked, encoded, strict=True):
            try:
                if isinstance(tokens, RowError):
                    raise tokens
                prompt = self._prompts.fit(tokens, sampling)
                reply = self._replies.of_row(request, sampling, prompt, len(prompt) < len(tokens))
                guides = self.guides.of_row(sampling, reply) if reply else None
                limits = self._outline, self.max_len, room
                rows[index] = Generation(request, sampling, prompt, reply, guides, *limits)
            except BaseException as error:
                rows[index] = failed(request, row_error(error))
        return [rows[index] for index in range(len(requests))]

    def _checked(self, request: Request) -> tuple[Request, Sampling]:
        kind = PlannedRequest if _is_planned(request) else Request
        fields = {name: value for name, value in asdict(request).items() if value is not None}
        try:
            try:
                request = msgspec.convert(fields, kind, strict=False)
            except msgspec.ValidationError:  # a list may hold NumPy's integers
                fields |= {name: plain(fields[name]) for name in FIELDS.intersection(fields)}
                request = msgspec.convert(fields, kind, strict=False)
            return request, self.sampling.for_row(fields)
        except msgspec.ValidationError as error:
            raise RowError("invalid_request", explain(error)) from None

    def _check_job(self) -> None:
        """What is wrong for the whole job gets one message, and not one for each row."""
        sampling, tokenizer = self.sampling, self._outline.tokenizer
        try:
            check_token_ids(list(sampling.logit_bias), self._outline.vocabulary)
            if sampling.chat_template and tokenizer:
                tokenizer.template.check(sampling.chat_template)
            any_chat = Request(messages=[{"role": "user", "content": ""}])
            if reply := Replies(tokenizer, sampling, Warnings(are_shown=False)).of_row(
                any_chat, sampling, [], False
            ):
                self.guides.of_row(sampling, reply)
        except TemplateError as error:
            raise SetupError(f"--chat-template: {error}") from None
        except BaseException as error:
            raise SetupError(f"the job's sampling: {row_error(error)}") from None


def _is_planned(request: Request) -> bool:
    return isinstance(request, PlannedRequest)


def _numbered(requests: Iterable[Asked], misfits: list[Result]) -> Iterator[Request]:
    for place, given in enumerate([requests] if isinstance(requests, Asked) else requests, 1):
        try:
            request = given if isinstance(given, PlannedRequest) else as_request(given)
        except BaseException as error:
            row = given if isinstance(given, dict) else {}
            bare = Request(line=place, id=row.get("id"), meta=data_of(row))
            misfits.append(failed(bare, row_error(error)))
        else:
            yield request if request.line else replace(request, line=place)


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
        if isinstance(request, Request):  # each sample or continuation gets a copy of the prompt
            if isinstance(texts := request.score_continuations, list):
                size += _rough_size(request) * len(texts)
                size += sum(len(text) for text in texts if isinstance(text, str | list))
            else:
                copies = request.n if isinstance(request.n, int) else usual_n
                size += _rough_size(request) * copies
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
