"""Tool definitions, and what the schemas of their parameters say of a value's type."""

from typing import Any
from urllib.parse import unquote

Tools = dict[str, dict[str, Any]]  # the JSON schema of each tool's parameters, by its name

TYPES: dict[str, set[type]] = {
    "string": {str},
    "integer": {int},
    "number": {int, float},
    "boolean": {bool},
    "null": {type(None)},
    "array": {list},
    "object": {dict},
}
ANY_TYPE = set[type]().union(*TYPES.values())


def usual_tools(definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """In the form of OpenAI's chat API, which templates expect. Data sets often keep only the
    inner half. Raises ValueError for what is no function."""
    tools, names = [], set[str]()
    for number, tool in enumerate(definitions, 1):
        function = tool.get("function") or {key: tool[key] for key in tool if key != "type"}
        name = function.get("name") if isinstance(function, dict) else None
        if tool.get("type") not in (None, "function") or not (name and isinstance(name, str)):
            raise ValueError(
                f'tool {number} must be {{"type": "function", "function": {{"name": ...}}}}'
            )
        if not isinstance(function.get("parameters") or {}, dict):
            raise ValueError(f"the parameters of tool {number} must be a JSON schema")
        if name in names:
            raise ValueError(f"two tools are named {name[:64]!r}")
        names.add(name)
        tools.append({"type": "function", "function": function})
    return tools


def parameters_by_name(tools: list[dict[str, Any]]) -> Tools:
    """Of usual tools."""
    return {tool["function"]["name"]: tool["function"].get("parameters") or {} for tool in tools}


def target_of(root: dict[str, Any], ref: str) -> Any:
    """What a JSON pointer names, or None."""
    part: Any = root
    for step in unquote(ref.partition("#")[2]).split("/")[1:]:
        if isinstance(part, list):
            part = part[int(step)] if step.isdecimal() and int(step) < len(part) else None
        elif isinstance(part, dict):
            part = part.get(step.replace("~1", "/").replace("~0", "~"))
    return part


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """Schemas of which a value meets one. None of them is a reference or has several types."""
    found, seen, pending = [], set[int](), [schema]
    while pending:
        part = pending.pop()
        if not isinstance(part, dict):
            found += [] if part is False else [{}]
        elif id(part) not in seen:
            seen.add(id(part))
            match part:
                case {"$ref": str(ref)}:
                    pending.append(target_of(root, ref))
                case {"anyOf": [*options]} | {"oneOf": [*options]} | {"allOf": [_] as options}:
                    pending += reversed(options)
                case {"type": [*types]}:
                    found += [part | {"type": kind} for kind in types]
                case _:
                    found.append(part)
    return found


def listed_values(schema: dict[str, Any]) -> list[Any] | None:
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    return values if isinstance(values, list) else None


def property_of(parameters: dict[str, Any], key: str) -> Any:
    """The schema of one argument, or None."""
    for option in alternatives(parameters, parameters):
        if isinstance(properties := option.get("properties"), dict) and key in properties:
            return properties[key]
    return None


def types_of(schema: Any, root: dict[str, Any]) -> set[type]:
    types = set[type]()
    for option in alternatives(schema, root):
        values = listed_values(option)
        types |= {*map(type, values)} if values else TYPES.get(str(option.get("type")), ANY_TYPE)
    return types
