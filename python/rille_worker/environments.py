"""TRL's environments. As there, instances are made when none is free, and reset for each episode."""

from __future__ import annotations

import asyncio
import inspect
from typing import Any

from rille_worker import files, schemas, seeds, values

MEDIA = ("image", "image_url", "audio", "video")

free: dict[str, list] = {}

# By the number that Rille gave its episode.
in_use: dict[int, Any] = {}


def methods_of(instance: Any) -> list[str]:
    """Those of its class, since looking at the instance would evaluate its properties."""
    return [name for name, _ in inspect.getmembers(type(instance), inspect.isfunction) if not name.startswith("_")]


def tools_of(instance: Any) -> dict[str, Any]:
    tools = [getattr(instance, name) for name in methods_of(instance) if name not in ("reset", "get_reward")]
    return {tool.__name__: tool for tool in tools}


def describe(key: str) -> dict:
    spare = free.setdefault(key, [])
    if not spare:
        spare.append(files.found[key]())
    instance, methods = spare[-1], methods_of(spare[-1])
    if "reset" not in methods:
        raise files.Refusal(f"the environment {type(instance).__name__} must have a method `reset`")
    tools = tools_of(instance)
    return {
        "name": type(instance).__name__,
        "tools": [schemas.of_function(tool) for tool in tools.values()],
        "is_async": {name: inspect.iscoroutinefunction(getattr(instance, name)) for name in methods},
        "has_reward": "get_reward" in methods,
    }


def text_of(value: Any) -> str | None:
    """The text of a string, or of a list of text parts."""
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        if any(part["type"] in MEDIA and part["type"] in part for part in value):
            raise files.Refusal("it gave a part that is not text, and Rille trains on text only")
        if all(part["type"] == "text" and isinstance(part.get("text"), str) for part in value):
            return "".join(part["text"] for part in value)
    return value if isinstance(value, str) else None


def observation(value: Any) -> str | None:
    if value is not None and text_of(value) is None:
        raise files.Refusal(f"reset must return text or None, not {value!r:.100}")
    return text_of(value)


def reset(key: str, number: int, row: dict, released: list[int]) -> Any:
    """Also takes back the instances that Rille has finished with."""
    spare = free.setdefault(key, [])
    spare.extend(in_use.pop(other) for other in released if other in in_use)
    if number not in in_use:
        in_use[number] = spare.pop() if spare else files.found[key]()
        seeds.rewind()  # a new instance must draw what a used one would
    return files.then(in_use[number].reset(**row), observation)


def start(number: int, call: dict) -> Any:
    tool = tools_of(in_use[number]).get(call["name"])
    if tool is None:
        raise ValueError(f"Tool {call['name']} not found.")
    return tool(**call["arguments"])


def content(result: Any) -> str:
    """What the model is told. A tool's exception is its result."""
    if isinstance(result, Exception):
        return str({"error": str(result)})
    text = text_of(result)
    return str(result) if text is None else text


def call_tools(number: int, calls: list[dict]) -> list[str]:
    results = []
    for call in calls:
        try:
            results.append(start(number, call))
        except Exception as error:
            results.append(error)
    return [content(result) for result in results]


async def call_async_tools(number: int, calls: list[dict]) -> list[str]:
    async def result_of(call: dict) -> Any:
        try:
            return await start(number, call)
        except Exception as error:
            return error

    return [content(result) for result in await asyncio.gather(*map(result_of, calls))]


def get_reward(number: int) -> Any:
    return files.then(in_use[number].get_reward(), values.score)


HANDLERS = [describe, reset, call_tools, call_async_tools, get_reward]
