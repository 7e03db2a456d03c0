"""A row going in and a row coming out."""

from typing import Any, Literal

from msgspec import Struct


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
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    meta: dict[str, Any] = {}


class Failure(Struct):
    code: str
    message: str


class Result(Struct, kw_only=True):
    """A finished row, or else one with an `error`."""

    id: Any
    line: int
    text: str = ""
    token_ids: list[int] = []
    finish_reason: Literal["stop", "length"] | None = None
    prompt_tokens: int = 0
    meta: dict[str, Any] = {}
    error: Failure | None = None
