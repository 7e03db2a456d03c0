"""A row going in and a row coming out."""

from typing import Any, Literal

from msgspec import Struct

from ..errors import RowError

ROLES = ("system", "developer", "user", "assistant", "tool")
FinishReason = Literal["stop", "length", "tool_calls"]


class Request(Struct, kw_only=True):
    """One of `prompt`, `messages` and `prompt_token_ids`. A setting left None is the job's."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_token_ids: list[int] | None = None
    id: Any = None  # defaults to `line`
    line: int | None = None  # defaults to the request's 1-based place among those given
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    n: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    thinking_token_budget: int | None = None
    reasoning_effort: str | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    skip_special_tokens: bool | None = None
    echo: bool | None = None
    return_prompt_token_ids: bool | None = None
    lora_name: str | None = None
    score_continuations: list[str | list[int]] | None = None  # with them, nothing is generated
    meta: dict[str, Any] = {}


class Failure(Struct):
    code: str
    message: str


class TopLogprob(Struct, gc=False):
    """One of the likeliest tokens at a position."""

    token_id: int
    token: str
    logprob: float


class Score(Struct, gc=False):
    """Of one of a row's `score_continuations`."""

    logprob: float  # the sum over its tokens
    tokens: int
    greedy: bool  # each of them was the likeliest


class Sample(Struct, kw_only=True, omit_defaults=True):
    text: str
    token_ids: list[int]
    finish_reason: FinishReason
    reasoning: str | None = None
    content: str | None = None  # the answer: `text` without reasoning and calls
    # As in OpenAI's API: {"id", "type": "function", "function": {"name", "arguments"}}, all texts.
    tool_calls: list[dict[str, Any]] | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[TopLogprob]] | None = None


class Result(Struct, kw_only=True):
    """A finished row, or else one with an `error`. It repeats the fields of its first sample."""

    id: Any
    line: int
    text: str = ""
    token_ids: list[int] = []
    finish_reason: FinishReason | None = None
    reasoning: str | None = None
    content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    prompt_tokens: int = 0
    prompt_token_ids: list[int] | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[TopLogprob]] | None = None
    prompt_logprobs: list[float | None] | None = None
    prompt_top_logprobs: list[list[TopLogprob] | None] | None = None
    samples: list[Sample] | None = None  # if there are several
    continuations: list[Score] | None = None
    meta: dict[str, Any] = {}
    error: Failure | None = None


def usual_role(role: Any) -> Any:
    """A template would print "User" as it stands, and the model has never seen that."""
    usual = role.strip().lower() if isinstance(role, str) else None
    return usual if usual in ROLES else role


def result_of(request: Request, **fields: Any) -> Result:
    assert request.line, "a request is numbered before it is served"
    identity = request.line if request.id is None else request.id
    return Result(id=identity, line=request.line, meta=request.meta, **fields)


def failed(request: Request, error: RowError) -> Result:
    return result_of(request, error=Failure(error.code, str(error)))


def output_tokens(result: Result) -> int:
    return sum(len(sample.token_ids) for sample in result.samples or [result])


def is_truncated(result: Result) -> bool:
    return any(sample.finish_reason == "length" for sample in result.samples or [result])


def is_cut_off(result: Result) -> bool:
    """A row that asked for no tokens ends with `length` too, but lacks nothing."""
    return is_truncated(result) and output_tokens(result) > 0
