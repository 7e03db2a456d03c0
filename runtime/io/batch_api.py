"""OpenAI's Batch format: the envelope of a request, and the answer that goes with it."""

from typing import TYPE_CHECKING, Any, NamedTuple, Self

from ..errors import RowError
from ..requests.rows import Failure, Request, Result, Sample, output_tokens
from .batch_logprobs import Scored, chat_logprobs, text_logprobs

if TYPE_CHECKING:
    from ...models.model import Outline
    from ...models.tokenizer import Tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENVELOPE = ("custom_id", "method", "url", "body")
ID_PREFIX = "batch_req_"  # of an answer, before its input line
MOST_PROMPTS = 2048

Prompt = str | list[int]


class Call(NamedTuple):
    """The form of a Batch line."""

    custom_id: Any = None
    is_chat: bool = True
    model: str | None = None
    body_names: tuple[str, ...] = ()
    prompts: int = 1
    echoed: tuple[Prompt, ...] = ()  # with `echo`, each prompt
    hides_prompt_ids: bool = False  # which only the echo has asked for

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self:
        body = row.get("body")
        body = body if isinstance(body, dict) else {}
        is_chat = _url(row) == CHAT if _url(row) else body.get("messages") is not None
        model = body["model"] if isinstance(body.get("model"), str) else None
        return cls(row.get("custom_id"), is_chat, model, tuple(body))

    def asking(self, requests: list[Request], echoes: bool) -> Self:
        """The call that makes these requests. An echo with logprobs has them score the prompt."""
        if not echoes:
            return self._replace(prompts=len(requests))
        hides = not requests[0].return_prompt_token_ids
        for request in requests:
            request.echo, request.return_prompt_token_ids = False, True
            if request.messages:
                raise RowError("unsupported", "echo needs a plain prompt, and no --chat")
            if request.logprobs is not None:
                request.prompt_logprobs = max(request.logprobs, request.prompt_logprobs or 0)
        echoed = tuple(request.prompt or request.prompt_token_ids or "" for request in requests)
        return self._replace(prompts=len(requests), echoed=echoed, hides_prompt_ids=hides)

    def answer(self, results: list[Result], model: "Outline") -> dict[str, Any]:
        """Ids come from the line number and `created` is 0, so a rerun gives the same bytes."""
        line, meta = results[0].line, {"meta": results[0].meta} if results[0].meta else {}
        envelope = {"id": f"{ID_PREFIX}{line}", "custom_id": self.custom_id}
        if error := first_failure(results):
            return envelope | {"response": None, "error": error} | meta
        assert model.tokenizer, "a file is run on a checkpoint"
        choices = [
            choice
            for index, result in enumerate(results)
            for choice in self._choices(index, result, model.tokenizer)
        ]
        prompt = sum(result.prompt_tokens for result in results)
        output = sum(map(output_tokens, results))
        body = {
            "id": f"chatcmpl-{line}" if self.is_chat else f"cmpl-{line}",
            "object": "chat.completion" if self.is_chat else "text_completion",
            "created": 0,
            "model": self.model or model.name,
            "choices": [{"index": index} | choice for index, choice in enumerate(choices)],
            "usage": {
                "prompt_tokens": prompt,
                "completion_tokens": output,
                "total_tokens": prompt + output,
            },
        }
        if len(results) == 1:
            body |= self._of_prompt(results[0])
        response = {"status_code": 200, "request_id": f"req_{line}", "body": body}
        return envelope | {"response": response, "error": None} | meta

    def _choices(self, index: int, result: Result, tokenizer: "Tokenizer") -> list[dict[str, Any]]:
        echo = _echo(self.echoed[index], result, tokenizer) if self.echoed else None
        scores = self._of_prompt(result) if self.prompts > 1 else {}
        return [
            (_chat(sample, tokenizer) if self.is_chat else _text(sample, echo, tokenizer))
            | {"finish_reason": self._finish_reason(sample)}
            | scores
            for sample in result.samples or [result]
        ]

    def _finish_reason(self, sample: Sample | Result) -> str | None:
        """A completion has only text, in which any calls stay."""
        return sample.finish_reason if self.is_chat or sample.finish_reason == "length" else "stop"

    def _of_prompt(self, result: Result) -> dict[str, Any]:
        names = ["prompt_logprobs", "prompt_top_logprobs"]
        names += [] if self.hides_prompt_ids else ["prompt_token_ids"]
        return {name: value for name in names if (value := getattr(result, name))}


def body_of(row: dict[str, Any]) -> dict[str, Any]:
    """The line as a plain row."""
    if _url(row) not in ("", CHAT, COMPLETIONS):
        raise RowError("unsupported", f"url must be {CHAT} or {COMPLETIONS}")
    if str(row.get("method") or "POST").strip().upper() != "POST":
        raise RowError("invalid_request", "method must be POST")
    if not isinstance(row.get("body"), dict):
        raise RowError("invalid_request", "body must be a JSON object")
    extra = {name: value for name, value in row.items() if name not in ENVELOPE}
    return extra | {name: value for name, value in row["body"].items() if name != "model"}


def prompts_of(prompt: Any) -> list[Any]:
    """A completion may have a list of texts, or of lists of token ids."""
    if not (isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)):
        return [prompt]
    if len(prompt) > MOST_PROMPTS:
        message = f"a body may have {MOST_PROMPTS:,} prompts, and this has {len(prompt):,}"
        raise RowError("invalid_request", message)
    return prompt


def first_failure(results: list[Result]) -> Failure | None:
    """A row fails if any of its prompts does."""
    for number, result in enumerate(results, 1):
        if error := result.error:
            which = f"prompt {number}: " if len(results) > 1 else ""
            return Failure(error.code, which + error.message)
    return None


def _url(row: dict[str, Any]) -> str:
    return str(row.get("url") or "").strip().lower().rstrip("/")


def _echo(prompt: Prompt, result: Result, tokenizer: "Tokenizer") -> Scored:
    """The prompt as it was fed, which is a part of it if it was truncated."""
    fed = result.prompt_token_ids or []
    is_whole = isinstance(prompt, str) and any(
        fed == tokenizer.encode_all([prompt], adds_special)[0] for adds_special in (True, False)
    )
    text = str(prompt) if is_whole else tokenizer.continuation([], fed)
    return Scored(text, fed, result.prompt_logprobs, result.prompt_top_logprobs)


def _scored(sample: Sample | Result) -> Scored:
    return Scored(sample.text, sample.token_ids, sample.logprobs, sample.top_logprobs)


def _chat(sample: Sample | Result, tokenizer: "Tokenizer") -> dict[str, Any]:
    logprobs = None if sample.logprobs is None else chat_logprobs(_scored(sample), tokenizer)
    parts = {name: part for name in ("reasoning", "tool_calls") if (part := getattr(sample, name))}
    content = sample.text if sample.content is None else sample.content
    message = {"role": "assistant", "content": content if content or not parts else None}
    return {"message": message | parts, "logprobs": logprobs}


def _text(sample: Sample | Result, echo: Scored | None, tokenizer: "Tokenizer") -> dict[str, Any]:
    parts = [echo, _scored(sample)] if echo else [_scored(sample)]
    logprobs = None if sample.logprobs is None else text_logprobs(parts, tokenizer)
    return {"text": "".join(part.text for part in parts), "logprobs": logprobs}
