"""OpenAI's Batch format: the envelope of a request, and the answer that goes with it."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple, Self

from ..errors import RowError
from ..requests.rows import Result, Sample, output_tokens

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# In a plain row these names may be a data set's own, so they are refused only in a body.
UNSUPPORTED: dict[str, Any] = {
    "audio": None,
    "function_call": "none",
    "functions": [],
    "modalities": ["text"],
    "moderation": None,
    "reasoning_effort": None,
    "stream": False,
    "suffix": None,
    "tool_choice": "none",
    "verbosity": None,
    "web_search_options": None,
}
ENVELOPE = ("custom_id", "method", "url", "body")
Spell = Callable[[int], str]  # a token's text


class Call(NamedTuple):
    custom_id: Any = None
    is_chat: bool = True
    model: str | None = None

    @classmethod
    def of(cls, row: dict[str, Any]) -> Self:
        body = row.get("body")
        body = body if isinstance(body, dict) else {}
        is_chat = _url(row) == CHAT if _url(row) else body.get("messages") is not None
        model = body.get("model")
        return cls(row.get("custom_id"), is_chat, model if isinstance(model, str) else None)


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


def answer(call: Call, result: Result, model: str, spell: Spell) -> dict[str, Any]:
    """Ids come from the line number and `created` is 0, so that a rerun gives the same bytes."""
    line, meta = result.line, {"meta": result.meta} if result.meta else {}
    envelope = {"id": f"batch_req_{line}", "custom_id": call.custom_id}
    if result.error:
        return envelope | {"response": None, "error": result.error} | meta
    choice = _chat_choice if call.is_chat else _text_choice
    body = {
        "id": f"chatcmpl-{line}" if call.is_chat else f"cmpl-{line}",
        "object": "chat.completion" if call.is_chat else "text_completion",
        "created": 0,
        "model": call.model or model,
        "choices": [
            {"index": index, **choice(sample, spell), "finish_reason": sample.finish_reason}
            for index, sample in enumerate(result.samples or [result])
        ],
        "usage": {
            "prompt_tokens": result.prompt_tokens,
            "completion_tokens": output_tokens(result),
            "total_tokens": result.prompt_tokens + output_tokens(result),
        },
    }
    for name in ("prompt_logprobs", "prompt_top_logprobs"):
        if scores := getattr(result, name):
            body[name] = scores
    response = {"status_code": 200, "request_id": f"req_{line}", "body": body}
    return envelope | {"response": response, "error": None} | meta


def _url(row: dict[str, Any]) -> str:
    return str(row.get("url") or "").strip().lower().rstrip("/")


def _chat_choice(sample: Sample | Result, spell: Spell) -> dict[str, Any]:
    def entry(token: str, logprob: float) -> dict[str, Any]:
        utf8 = None if "\ufffd" in token else list(token.encode())  # else a part of a character
        return {"token": token, "logprob": logprob, "bytes": utf8}

    message = {"role": "assistant", "content": sample.text}
    if sample.logprobs is None:
        return {"message": message, "logprobs": None}
    tops = sample.top_logprobs or [[]] * len(sample.logprobs)
    content = [
        entry(spell(token), logprob)
        | {"top_logprobs": [entry(other.token, other.logprob) for other in top]}
        for token, logprob, top in zip(sample.token_ids, sample.logprobs, tops, strict=True)
    ]
    return {"message": message, "logprobs": {"content": content}}


def _text_choice(sample: Sample | Result, spell: Spell) -> dict[str, Any]:
    if sample.logprobs is None:
        return {"text": sample.text, "logprobs": None}
    tokens = list(map(spell, sample.token_ids))
    # Where two tokens are spelled alike, the likelier keeps the key.
    tops = [{r.token: r.logprob for r in reversed(top)} for top in sample.top_logprobs or []]
    logprobs = {
        "tokens": tokens,
        "token_logprobs": sample.logprobs,
        "top_logprobs": tops or None,
        "text_offset": list(accumulate(map(len, tokens), initial=0))[:-1],
    }
    return {"text": sample.text, "logprobs": logprobs}
