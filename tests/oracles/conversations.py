"""Conversations for the chat-template oracles, and transformers' rendering of a template."""

from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template

Json = dict[str, Any]


def reference(source: str, variables: Json) -> str | None:
    """What Jinja renders in transformers' environment; None if it raises."""
    try:
        return _compile_jinja_template(source).render(**variables)
    except Exception:
        return None


def say(role: str, content: Any, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(number: int, name: str, arguments: Any) -> Json:
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def answer(number: int, name: str, content: Any) -> Json:
    return say("tool", content, name=name, tool_call_id=f"call{number:05}")


def tool(name: str, description: str, properties: Json, required: list[str]) -> Json:
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TIDE = {
    "port": {"type": "string", "description": 'A "port" such as Tromsø & <others>'},
    "unit": {"type": "string", "description": "It's the unit.", "enum": ["m", "ft"], "default": "m"},
    "depth": {"type": "number", "description": "Least\ndepth", "minimum": 0.0, "maximum": 1e-07, "nullable": True},
    "hours": {"type": "array", "description": "When", "items": {"type": "integer", "maximum": 2**64 - 1}},
    "boat": {"type": "object", "description": "潮", "properties": {"keel": {"type": "boolean"}}, "required": []},
}
TOOLS = [tool("tide", "Gives the tide.", TIDE, ["port"]), tool("clock", "Gives the time.", {}, [])]

ARGUMENTS = {"port": "Tromsø", "depth": 2.0, "hours": [1, 13], "boat": {"keel": True, "name": None}, "note": 'a\n"b"'}
ASK = say("user", "When is high tide?")
AWKWARD = " \u00a0\n\t{{ x }} {% raw %} \\n 'é' \"😀\" ß\u2028<b>&\x01\r\n\u3000 "

CHATS: dict[str, list[Json]] = {
    "one question": [ASK],
    "answered": [ASK, say("assistant", "At noon.")],
    "several turns": [ASK, say("assistant", "Noon.\n"), say("user", "\nAnd low?"), say("assistant", "Six."), ASK],
    "awkward text": [say("user", AWKWARD), say("assistant", AWKWARD), say("user", "")],
    "two users running": [ASK, ASK],
    "late system": [ASK, say("assistant", "Noon."), say("system", "Now be formal."), ASK],
    "thinking in tags": [
        ASK,
        say("assistant", "<think>\nThe moon.\n</think>\n\nNoon."),
        say("user", "Sure?"),
        say("assistant", "<think>\n\nAgain.\n\n</think>\n\n\nYes."),
    ],
    "thinking in fields": [
        ASK,
        say("assistant", "Noon.", reasoning_content="The moon.", thinking="The moon."),
        say("user", "Sure?"),
        say("assistant", "\nYes.", reasoning_content="\nAgain.\n", thinking="\nAgain.\n"),
    ],
    "one call": [
        ASK,
        say("assistant", "", tool_calls=[call(1, "tide", ARGUMENTS)]),
        answer(1, "tide", '{"high": "12:00"}'),
        say("assistant", "At noon."),
    ],
    "two calls": [
        ASK,
        say(
            "assistant",
            "Asking.",
            reasoning_content="Both.",
            tool_calls=[call(1, "tide", ARGUMENTS), call(2, "clock", {})],
        ),
        answer(2, "clock", "09:00"),
        answer(1, "tide", "12:00"),
    ],
    "arguments as text": [ASK, say("assistant", "", tool_calls=[call(1, "tide", '{"port": "Cork"}')])],
    "call without content": [ASK, {"role": "assistant", "tool_calls": [call(1, "clock", {})]}, answer(1, "clock", "9")],
    "content of none": [ASK, say("assistant", None, tool_calls=[call(1, "tide", {"port": "Cork"})])],
    "structured result": [ASK, say("assistant", "", tool_calls=[call(1, "clock", {})]), answer(1, "clock", {"h": 9.0})],
    "result as a user": [ASK, say("assistant", "Asking."), say("user", "<tool_response>\n9\n</tool_response>")],
    "content in parts": [
        say("user", [{"type": "image"}, {"type": "text", "text": " What is this? "}]),
        say("assistant", [{"type": "text", "text": "A quay."}]),
    ],
    "no turns": [],
}
