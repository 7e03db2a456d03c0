"""From a row with `score_continuations` to their tokens, as lm-evaluation-harness splits them."""

from ...models.model import Outline
from ...models.tokenizer import Tokenizer
from ..config.settings import CONSTRAINT_FIELDS, Sampling
from ..errors import RowError
from ..scheduler.cache_manager import RowRoom
from .prompts import Prompts, Text, check_token_ids, truncated
from .rows import Request
from .scoring import Scoring

MOST_CONTINUATIONS = 1024
MOST_SIZE = 1 << 24  # characters or ids, with the prompt counted for each continuation


def start_token(outline: Outline) -> int:
    """What a text with no prompt follows. Raises RowError if the model names no such token."""
    if tokenizer := outline.tokenizer:
        for name in ("bos_token", "eos_token"):
            text = tokenizer.template.special_tokens.get(name, "")
            if len(ids := tokenizer.encode_all([text], False)[0]) == 1:
                return ids[0]
    if not outline.end_tokens:
        message = "the prompt is empty, and the model has no start or end token to stand for it"
        raise RowError("empty_prompt", message)
    return min(outline.end_tokens)


class ScoredTexts:
    def __init__(self, outline: Outline, prompts: Prompts, max_len: int) -> None:
        self._outline, self._prompts, self._max_len = outline, prompts, max_len

    def start(self, request: Request, sampling: Sampling, room: RowRoom) -> Scoring:
        """Raises RowError for a request that cannot be served."""
        given = request.score_continuations or []
        _check_options(request, len(given))
        rendered = self._rendered(request, sampling)
        _check_size(rendered.text if isinstance(rendered, Text) else rendered, given)
        prompt, continuations = self._tokens(rendered, given)
        for number, tokens in enumerate(continuations, 1):
            if not tokens:
                raise RowError(
                    "invalid_request",
                    f"continuation {number} adds no token to the prompt: it is empty, or it "
                    "merges into the prompt's last token",
                )
            check_token_ids(tokens, self._outline.vocabulary)
        check_token_ids(prompt, self._outline.config.vocabulary)
        if prompt:
            prompt = self._fitted(prompt, max(map(len, continuations)), sampling)
        else:  # the continuations are whole texts, and may take many windows
            prompt = [start_token(self._outline)]
        returns = sampling.return_prompt_token_ids
        row = Scoring(request, prompt, continuations, self._max_len, returns, self._outline)
        longest, most = max(each.prompt for each in row.sequences), max(filter(None, room))
        if longest > most:
            raise RowError(
                "cache_too_small",
                f"the row needs {longest:,} tokens, but the cache holds {most:,}; raise "
                "--kv-cache-tokens or --gpu-memory-utilization, or lower --max-model-len",
            )
        return row

    @property
    def _tokenizer(self) -> Tokenizer:
        if self._outline.tokenizer is None:
            raise RowError("invalid_request", "a shape has no tokenizer; give token ids")
        return self._outline.tokenizer

    def _rendered(self, request: Request, sampling: Sampling) -> Text | list[int]:
        if (request.prompt, request.messages, request.prompt_token_ids) == ("", None, None):
            return []
        return self._prompts.render(request, sampling)

    def _tokens(
        self, rendered: Text | list[int], given: list[str | list[int]]
    ) -> tuple[list[int], list[list[int]]]:
        text, prompt = ("", rendered) if isinstance(rendered, list) else (rendered.text, [])
        # Without a prompt, the start token stands for what the tokenizer would add.
        adds_special = isinstance(rendered, Text) and rendered.adds_special and bool(text.strip())
        if text:
            # White space belongs to the next word, unless ids leave it nowhere to go.
            are_texts = all(isinstance(each, str) for each in given)
            own = text.rstrip() if are_texts else text
            [prompt] = self._tokenizer.encode_all([own], adds_special)

        def tokens_of(continuation: str | list[int]) -> list[int]:
            if isinstance(continuation, list):
                return continuation
            continuation.encode()  # a lone surrogate raises here
            if prompt and not text:
                return self._tokenizer.encode_continuation(prompt, continuation)
            return self._tokenizer.encode_all([text + continuation], adds_special)[0][len(prompt) :]

        return prompt, list(map(tokens_of, given))

    def _fitted(self, prompt: list[int], longest: int, sampling: Sampling) -> list[int]:
        room = self._max_len + 1 - longest  # a continuation's last token is not fed
        if room > 0 and sampling.truncate_prompt_tokens:
            prompt = truncated(prompt, sampling, room)
        if len(prompt) > room:
            raise RowError(
                "prompt_too_long",
                f"the prompt has {len(prompt):,} tokens and its longest continuation {longest:,}, "
                f"but the context holds {self._max_len:,}; set truncate_prompt_tokens, or score "
                "the whole text in windows, as the continuation of an empty prompt",
            )
        return prompt


def _check_options(request: Request, count: int) -> None:
    if not 0 < count <= MOST_CONTINUATIONS:
        message = f"score_continuations takes 1 to {MOST_CONTINUATIONS:,} texts, not {count:,}"
        raise RowError("invalid_request", message)
    asked = [name for name in (*CONSTRAINT_FIELDS, "echo") if getattr(request, name)]
    asked += [
        name for name in ("logprobs", "prompt_logprobs") if getattr(request, name) is not None
    ]
    asked += ["n"] if (request.n or 1) > 1 else []
    if asked:
        message = f"a row with score_continuations gives only their scores; remove {asked[0]}"
        raise RowError("invalid_request", message)


def _check_size(prompt: str | list[int], given: list[str | list[int]]) -> None:
    if (size := len(prompt) * len(given) + sum(map(len, given))) > MOST_SIZE:
        raise RowError(
            "invalid_request",
            f"the continuations, each with its prompt, have {size:,} characters or ids, and a row "
            f"may have {MOST_SIZE:,}; split the row",
        )
