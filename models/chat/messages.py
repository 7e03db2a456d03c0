"""Messages as OpenAI's API takes them, turned into what templates expect. vLLM does the same."""

import json
import re
from hashlib import blake2b
from typing import Any

from ..errors import TemplateError

Message = dict[str, Any]


def without_developer(messages: list[Message]) -> list[Message]:
    return [
        message | {"role": "system"} if message.get("role") == "developer" else message
        for message in messages
    ]


def with_short_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only ids of nine letters and digits."""

    def shortened(entry: Any, key: str) -> Any:
        given = entry.get(key) if isinstance(entry, dict) else None
        if not isinstance(given, str) or re.fullmatch("[A-Za-z0-9]{9}", given):
            return entry
        return entry | {key: blake2b(given.encode()).hexdigest()[:9]}

    return [
        message | {"tool_calls": [shortened(call, "id") for call in _calls(message)]}
        if _calls(message)
        else shortened(message, "tool_call_id")
        for message in messages
    ]


def for_templates(messages: list[Message]) -> list[Message]:
    """Content is always text, and a tool call's arguments are an object, not the JSON of one."""
    return [_for_templates(*entry) for entry in enumerate(messages, 1)]


def as_in_the_api(messages: list[Message], no_content: str | None) -> list[Message]:
    """Of messages for templates: arguments are JSON again, and empty content is `no_content`."""

    def with_json(call: Any) -> Any:
        if not _has_function(call):
            return call
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return [
        message
        | {"content": message["content"] or no_content, "tool_calls": [*map(with_json, calls)]}
        if (calls := _calls(message))
        else message
        for message in messages
    ]


def called_names(messages: list[Message]) -> list[str]:
    calls = (call for message in messages for call in _calls(message))
    return [str(call["function"].get("name")) for call in calls if _has_function(call)]


def _for_templates(number: int, message: Message) -> Message:
    if message.get("content") is None:
        message = message | {"content": ""}
    if reasoning := message.get("reasoning") or message.get("reasoning_content"):
        # Families differ in its name. gpt-oss refuses it beside both a call and content.
        names = ["reasoning", "reasoning_content"]
        names += [] if message["content"] and _calls(message) else ["thinking"]
        message = dict.fromkeys(names, reasoning) | message
    if calls := _calls(message):
        return message | {"tool_calls": [_with_arguments(number, call) for call in calls]}
    if message.get("tool_calls") == []:  # templates test for the key
        return {name: value for name, value in message.items() if name != "tool_calls"}
    return message


def _calls(message: Message) -> list[Any]:
    calls = message.get("tool_calls")
    return calls if isinstance(calls, list) else []


def _has_function(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("function"), dict)


def _with_arguments(number: int, call: Any) -> Any:
    if not _has_function(call):
        return call
    arguments = call["function"].get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise TemplateError(
                f"message {number} has a tool call whose arguments are not JSON: {error}"
            ) from None
    return call | {"function": call["function"] | {"arguments": arguments or {}}}
