"""One request on its way through the engine: from prompt to tokens, and from tokens to result."""

from hashlib import blake2b

import msgspec

from ...models.errors import TemplateError
from ...models.model import Model
from ..errors import RowError
from ..planning.plan import Draw
from ..planning.sequence import Sequence
from ..settings import Sampling, explain
from .rows import Failure, Request, Result


def failed(request: Request, line: int, error: RowError) -> Result:
    identity = line if request.id is None else request.id
    return Result(id=identity, line=line, meta=request.meta, error=Failure(error.code, str(error)))


class Generation:
    def __init__(
        self,
        request: Request,
        line: int,
        model: Model,
        job: Sampling,
        max_len: int,
        cache_tokens: int,
    ) -> None:
        """Raises RowError for a request that cannot be served."""
        try:
            fields = msgspec.structs.asdict(request)
            request, sampling = msgspec.convert(fields, Request), job.updated(fields)
        except msgspec.ValidationError as error:
            raise RowError("invalid_request", explain(error)) from None
        prompt = _prompt_tokens(request, model)
        if len(prompt) >= max_len:
            raise RowError(
                "prompt_too_long",
                f"{len(prompt):,} tokens, but the model holds {max_len:,}; "
                "shorten the prompt so that it leaves room for an answer",
            )
        self._request, self._line = request, line
        self._tokenizer = model.tokenizer
        self._cache_tokens = cache_tokens
        if len(prompt) > cache_tokens:
            raise self._cache_too_small(len(prompt))
        self._wanted = min(len(prompt) + sampling.max_tokens, max_len)

        # Without a seed of its own, repeated prompts differ and a rerun does not.
        origin = (sampling.seed, line) if request.seed is None else request.seed
        seed = int.from_bytes(blake2b(repr(origin).encode(), digest_size=8).digest())
        draw = Draw(sampling.temperature, sampling.top_p, max(sampling.top_k, 0), seed)
        # The last token is never fed, so it takes no place in the cache.
        self.sequence = Sequence(list(prompt), min(self._wanted, cache_tokens + 1), draw)

        self._stop_tokens = frozenset(sampling.stop_token_ids)
        if not sampling.ignore_eos:
            self._stop_tokens |= model.end_tokens
        self._stops = sampling.stop_strings
        self._stream = self._tokenizer.streamer(prompt) if self._tokenizer and self._stops else None
        self._recent_text = ""

    def take(self, token: int) -> Result | None:
        """Append a sampled token; returns the result if the row ends with it."""
        if token < 0:
            message = "the model's logits were not finite; try --dtype bfloat16 or float32"
            return failed(self._request, self._line, RowError("non_finite_logits", message))
        tokens = self.sequence.tokens
        tokens.append(token)
        if token in self._stop_tokens:
            return self.result(by_stop_token=True)
        if self._stream:
            text = self._recent_text + self._stream(token)
            if any(stop in text for stop in self._stops):
                return self.result()
            self._recent_text = text[-max(map(len, self._stops)) :]
        if len(tokens) < self.sequence.limit:
            return None
        if len(tokens) < self._wanted:
            return failed(self._request, self._line, self._cache_too_small(self._wanted))
        return self.result()

    def result(self, by_stop_token: bool = False) -> Result:
        split = self.sequence.prompt
        prompt, output = self.sequence.tokens[:split], self.sequence.tokens[split:]
        text = ""
        if self._tokenizer:
            text = self._tokenizer.continuation(prompt, output[:-1] if by_stop_token else output)
        cut = min((text.index(stop) for stop in self._stops if stop in text), default=None)
        return Result(
            id=self._line if self._request.id is None else self._request.id,
            line=self._line,
            text=text[:cut],
            token_ids=output,
            finish_reason="stop" if by_stop_token or cut is not None else "length",
            prompt_tokens=split,
            meta=self._request.meta,
        )

    def _cache_too_small(self, tokens: int) -> RowError:
        return RowError(
            "cache_too_small",
            f"the row needs {tokens:,} tokens, but the cache holds {self._cache_tokens:,}; "
            "raise --kv-cache-tokens or --gpu-memory-utilization",
        )


def _prompt_tokens(request: Request, model: Model) -> list[int]:
    forms = (request.prompt, request.messages, request.prompt_token_ids)
    if sum(form is not None for form in forms) != 1:
        raise RowError(
            "invalid_request", "give exactly one of prompt, messages and prompt_token_ids"
        )
    if not any(forms):
        raise RowError("empty_prompt", "the prompt is empty")
    tokens = request.prompt_token_ids or _encode(request, model)
    if not tokens:
        raise RowError("empty_prompt", "the prompt has no tokens")
    vocabulary = model.decoder.config.vocabulary
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocabulary:
            raise RowError(
                "invalid_token", f"token id {token} is outside the vocabulary of {vocabulary:,}"
            )
    return tokens


def _encode(request: Request, model: Model) -> list[int]:
    if model.tokenizer is None:
        raise RowError("invalid_request", "a shape has no tokenizer; give prompt_token_ids")
    for number, message in enumerate(request.messages or [], 1):
        has_content = isinstance(message.get("content"), str) or message.get("tool_calls")
        if not (isinstance(message.get("role"), str) and has_content):
            raise RowError("invalid_request", f"message {number} needs a role and text as content")
    try:
        if request.messages:
            return model.tokenizer.encode_chat(request.messages)
        return model.tokenizer.encode(request.prompt or "")
    except TemplateError as error:
        raise RowError("chat_template", str(error)) from None
    except TypeError:  # what the tokenizer raises for half of a surrogate pair
        raise RowError("invalid_request", "the prompt is not valid Unicode text") from None
