"""One request on its way through the engine: its samples, and the result that they make."""

from hashlib import blake2b
from typing import TYPE_CHECKING

from msgspec.structs import asdict

from ...models.model import Outline
from ..config.settings import Sampling
from ..errors import RowError
from ..scheduler.cache_manager import RowRoom
from ..scheduler.plan import Draw, LogitRules
from ..scheduler.sequence import Outlook, Sequence
from .adapters import adapter_number
from .continuation import Continuation
from .failures import row_error
from .logprobs import Logprobs
from .ordering import PlannedRequest
from .prompts import check_token_ids
from .rows import Request, Result, failed, result_of
from .stops import special_stop_tokens

if TYPE_CHECKING:
    from .guides import Guide
    from .replies import Reply


class Generation:
    def __init__(
        self,
        request: Request,
        sampling: Sampling,
        prompt: list[int],
        reply: "Reply | None",
        guides: "list[Guide] | None",
        outline: Outline,
        max_len: int,
        room: RowRoom,
    ) -> None:
        """Raises RowError for a request that cannot be served."""
        cache_tokens, longest_prompt = room
        self.request, self.prompt = request, prompt
        self._reply, self._returns_prompt = reply, sampling.return_prompt_token_ids
        self.wanted = min(len(prompt) + sampling.max_tokens, max_len)  # tokens in each sample
        if longest_prompt is not None:
            if len(prompt) > max(cache_tokens, longest_prompt):
                raise RowError(
                    "cache_too_small",
                    f"the prompt has {len(prompt):,} tokens, but the cache holds {cache_tokens:,} "
                    f"and the host's memory {longest_prompt:,}; add --compress-prompts",
                )
            cache_tokens = max_len
        self._cache_tokens, self._config = cache_tokens, outline.config
        if len(prompt) > cache_tokens:
            raise self._cache_too_small(len(prompt))
        stop_tokens = frozenset(sampling.stop_token_ids)
        stop_tokens |= special_stop_tokens(sampling.stop_strings, outline.tokenizer)
        if not sampling.ignore_eos:
            stop_tokens |= outline.end_tokens | reply.end_tokens if reply else outline.end_tokens
        logit_rules = _logit_rules(
            sampling, len(prompt), stop_tokens, bool(guides), outline.vocabulary
        )
        top_count = sampling.prompt_logprobs
        self.prompt_logprobs = None if top_count is None else Logprobs(top_count, outline.tokenizer)

        # Without a seed of its own, repeated prompts differ and a rerun does not.
        origin = (sampling.seed, request.line) if request.seed is None else request.seed
        outlook = request.outlook if isinstance(request, PlannedRequest) else Outlook()
        outlook = outlook._replace(shared=1 - (1 - outlook.shared) / sampling.n)
        adapter = adapter_number(request.lora_name, outline)
        self.continuations = [
            Continuation(
                Sequence(
                    list(prompt),
                    # Scoring alone takes a step, whose token is dropped. The last token is never
                    # fed, so it takes no place in the cache.
                    limit=min(max(self.wanted, len(prompt) + 1), cache_tokens + 1),
                    draw=_draw(sampling, origin, index),
                    logit_rules=logit_rules,
                    logprobs=sampling.logprobs,
                    prompt_logprobs=None if index else top_count,
                    adapter=adapter,
                    kin=str(request.line).encode() if sampling.n > 1 else b"",
                    counts_hits=not index,
                    outlook=outlook,
                ),
                sampling,
                stop_tokens,
                outline,
                guides[index] if guides else None,
            )
            for index in range(sampling.n)
        ]
        self.generates = self.wanted > len(prompt)
        # The samples that need the engine.
        self.unfinished = self.continuations[
            : sampling.n if self.generates else top_count is not None
        ]

    def finish(self, continuation: Continuation) -> Result | None:
        """Note that a sample has ended; returns the result if it was the last."""
        is_short = len(continuation.sequence.tokens) < self.wanted
        if is_short and not continuation.is_stopped:
            raise self._cache_too_small(self.wanted)
        self.unfinished.remove(continuation)
        return None if self.unfinished else self.result()

    def result(self) -> Result:
        try:
            return self._result()
        except BaseException as error:
            return failed(self.request, row_error(error))

    def _result(self) -> Result:
        samples = [each.sample(self._reply, n) for n, each in enumerate(self.continuations)]
        result = result_of(self.request, prompt_tokens=len(self.prompt), **asdict(samples[0]))
        if len(samples) > 1:
            result.samples = samples
        if self._returns_prompt:
            result.prompt_token_ids = self.prompt
        if scores := self.prompt_logprobs:  # nothing predicts the first token
            result.prompt_logprobs, top = [None, *scores.chosen()], scores.top()
            result.prompt_top_logprobs = None if top is None else [None, *top]
        return result

    def _cache_too_small(self, tokens: int) -> RowError:
        evict = ", or use --evict with a smaller --kv-budget" if self._config.can_evict else ""
        return RowError(
            "cache_too_small",
            f"the row needs {tokens:,} tokens, but the cache holds {self._cache_tokens:,}; "
            f"raise --kv-cache-tokens or --gpu-memory-utilization{evict}",
        )


def _draw(sampling: Sampling, origin: object, sample: int) -> Draw:
    digest = blake2b(repr(origin).encode(), digest_size=8, salt=sample.to_bytes(16)).digest()
    cuts = sampling.top_p or 1.0, sampling.min_p, max(sampling.top_k, 0)
    temperature = sampling.temperature if sampling.top_p else 0.0  # an empty nucleus is greedy
    return Draw(temperature, *cuts, seed=int.from_bytes(digest))


def _logit_rules(
    sampling: Sampling, prompt: int, stop_tokens: frozenset[int], is_guided: bool, vocabulary: int
) -> LogitRules | None:
    if sampling.min_tokens > sampling.max_tokens:
        raise RowError(
            "invalid_request",
            f"min_tokens is {sampling.min_tokens:,}, but max_tokens is {sampling.max_tokens:,}",
        )
    check_token_ids(list(sampling.logit_bias), vocabulary)
    penalties = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
    held_back = [token for token in stop_tokens if sampling.min_tokens and token < vocabulary]
    if penalties == (1, 0, 0) and not (sampling.logit_bias or held_back or is_guided):
        return None
    earliest_end = prompt + sampling.min_tokens
    return LogitRules(penalties, sampling.logit_bias, held_back, earliest_end, is_guided)
