"""A tool's JSON schema, from its type hints and its Google-style docstring, as transformers' get_json_schema has it."""

from __future__ import annotations

import enum
import inspect
import json
import re
import types
import typing
from typing import Any, Callable

from rille_worker.files import Refusal

SCALARS = {int: "integer", float: "number", str: "string", bool: "boolean", type(None): "null"}
CONTAINERS = {list: "array", tuple: "array", dict: "object"}
UNIONS = (typing.Union, getattr(types, "UnionType", typing.Union))

ARGUMENT = re.compile(r"([ \t]*)(\w+)[ \t]*(?:\([^()]*\))?:(.*)")


def one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def of_choices(choices: list) -> dict:
    if not choices or any(type(choice) not in SCALARS for choice in choices):
        raise Refusal(f"the choices {choices} must be numbers, strings, booleans or None")
    names = dict.fromkeys(SCALARS[type(choice)] for choice in choices)
    return {"type": one_or_all(list(names)), "enum": choices}


def of_union(members: tuple) -> dict:
    options = [of_hint(member) for member in members if member is not type(None)]
    if len(options) == 1:
        schema = options[0]
    elif all(list(option) == ["type"] and isinstance(option["type"], str) for option in options):
        schema = {"type": one_or_all(sorted({option["type"] for option in options}))}
    else:
        schema = {"anyOf": options}
    return {**schema, "nullable": True} if len(options) < len(members) else schema


def of_hint(hint: Any) -> dict:
    outer, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint is Any:
        return {}
    if outer in UNIONS:
        return of_union(inner)
    if outer is typing.Literal:
        return of_choices(list(inner))
    if isinstance(hint, enum.EnumMeta):
        return of_choices([member.value for member in hint])
    if outer in SCALARS or outer in CONTAINERS and not inner:
        return {"type": {**SCALARS, **CONTAINERS}[outer]}
    if outer is list:
        return {"type": "array", "items": of_hint(inner[0])}
    if outer is dict:
        return {"type": "object", "additionalProperties": of_hint(inner[-1])}
    if outer is tuple and len(inner) > 1 and ... not in inner:
        return {"type": "array", "prefixItems": [of_hint(item) for item in inner]}
    raise Refusal(f"{hint!r} has no JSON schema; use basic types, Enum, Literal, or lists, dicts and unions of those")


def section(docstring: str, heading: str, ends: str) -> str | None:
    """What follows a heading that has a line to itself, up to one of the words that end it."""
    parts = re.split(rf"\n\s*{heading}:\n", docstring, maxsplit=1)
    return re.split(ends, parts[1])[0] if len(parts) == 2 else None


def arguments_in(text: str) -> dict[str, str]:
    """A line that is indented further than its argument's, or that names none, goes on with the description."""
    lines: dict[str, list[str]] = {}
    name = indent = None
    for line in text.split("\n"):
        match = ARGUMENT.match(line)
        if match and (name is None or not re.match(rf"{indent}[ \t]", line)):
            indent, name = match[1], match[2]
            lines[name] = [match[3]]
        elif name:
            lines[name].append(line)
    return {name: " ".join(filter(None, map(str.strip, parts))) for name, parts in lines.items()}


def of_argument(hint: Any, description: str) -> dict:
    schema = of_hint(hint)
    choices = re.search(r"\(choices:(.*)\)$", description, re.IGNORECASE)
    if choices:
        schema["enum"] = [choice.strip() if isinstance(choice, str) else choice for choice in json.loads(choices[1])]
        description = description[: choices.start()].strip()
    return {**schema, "description": description}


def of_parameters(function: Callable, hints: dict, descriptions: dict[str, str]) -> dict:
    schema: dict[str, Any] = {"type": "object", "properties": {}}
    for name, parameter in inspect.signature(function).parameters.items():
        if name not in hints:
            raise Refusal(f'its argument "{name}" has no type hint')
        if name not in descriptions:
            raise Refusal(f'its docstring does not describe the argument "{name}" under "Args:"')
        schema["properties"][name] = of_argument(hints[name], descriptions[name])
        if parameter.default is parameter.empty:
            schema.setdefault("required", []).append(name)
    return schema


def of_function(function: Callable) -> dict:
    docstring = (inspect.getdoc(function) or "").strip()
    hints = typing.get_type_hints(function)
    try:
        if not docstring:
            raise Refusal("it has no docstring")
        descriptions = arguments_in(section(docstring, "Args", "Returns:|Raises:") or "")
        described = {
            "name": function.__name__,
            "description": re.split("Args:|Returns:|Raises:", docstring)[0].strip(),
            "parameters": of_parameters(function, hints, descriptions),
        }
    except Refusal as cause:
        advice = "a method that is no tool needs a name that starts with _"
        raise Refusal(f"the tool {function.__name__} cannot be shown to the model: {cause} ({advice})") from None
    try:
        described["return"] = of_hint(hints["return"])
    except (KeyError, Refusal):  # the model never has to write a result
        return {"type": "function", "function": described}
    returns = section(docstring, "Returns", "Raises:")
    if returns is not None:
        described["return"]["description"] = returns.strip()
    return {"type": "function", "function": described}
