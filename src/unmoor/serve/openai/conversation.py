"""A chat request's messages and tools, in the shapes that chat templates read."""

from collections.abc import Sequence
from typing import Annotated, Literal

import orjson
from msgspec import Meta, Struct

from unmoor.errors import RequestError
from unmoor.serve.json_input import Object, convert, parse_object
from unmoor.serve.openai.fields import ChatFields, ContentPart, Message, ToolCall
from unmoor.text.tools import FUNCTION_NAME, ToolChoice

MAX_TOOLS_BYTES = 1 << 20  # a template may write them out at a hundred times the size


class _Function(Struct):
    name: Annotated[str, Meta(pattern=rf"\A{FUNCTION_NAME}\Z")]
    parameters: Object | None = None


class _Tool(Struct):
    type: Literal["function"]
    function: _Function


class _Allowed(Struct):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


def read_messages(messages: Sequence[Message]) -> list[Object]:
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def _message(message: Message, path: str) -> Object:
    if message.content is None and message.role != "assistant":
        raise RequestError(f"`{path}.content` is required.", f"{path}.content")
    parts = {
        "role": "system" if message.role == "developer" else message.role,
        "content": _text(message.content or "", f"{path}.content"),
        "name": message.name,
        "reasoning_content": message.reasoning_content,
        "tool_call_id": message.tool_call_id,
        "tool_calls": [_call(call, f"{path}.tool_calls") for call in message.tool_calls or ()] or None,
    }
    return {name: value for name, value in parts.items() if value is not None}  # templates test for a key's presence


def _text(content: str | list[ContentPart], path: str) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type != "text" or part.text is None:
            raise RequestError(f"`{path}` has a part of type {part.type!r} with no text; only text is supported.", path)
    return "\n".join(part.text or "" for part in content)


def _call(call: ToolCall, path: str) -> Object:
    arguments = call.function.arguments or {}
    if isinstance(arguments, str):
        arguments = parse_object(arguments.encode(), f"The text of the arguments in `{path}`")
    return {"id": call.id or "", "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def read_tool_choice(fields: ChatFields) -> tuple[ToolChoice, list[Object]]:
    """Whether the reply may or must make a call, and the functions that it may call."""
    if len(orjson.dumps(fields.tools)) > MAX_TOOLS_BYTES:
        raise RequestError(f"The `tools` may take at most {MAX_TOOLS_BYTES >> 20} MiB as JSON.", "tools")
    names = [tool.function.name for tool in convert(fields.tools, list[_Tool], "tools")]
    functions = {name: tool["function"] for name, tool in zip(names, fields.tools, strict=True)}
    if len(functions) < len(names):
        raise RequestError("Two of the `tools` have the same name.", "tools")

    choice: ToolChoice
    if isinstance(wish := fields.tool_choice, str):
        choice = wish
    elif wish.get("type") == "allowed_tools":
        allowed = convert(wish.get("allowed_tools"), _Allowed, "tool_choice.allowed_tools")
        choice, names = allowed.mode, [tool.function.name for tool in allowed.tools]
    else:
        choice, names = "required", [convert(wish, _Tool, "tool_choice").function.name]

    if unknown := [name for name in names if name not in functions]:
        raise RequestError(f"`tool_choice` names {unknown[0]!r}, which is not in `tools`.", "tool_choice")
    if choice == "required" and not names:
        raise RequestError("`tool_choice` requires a call, but there are no `tools` to call.", "tool_choice")
    return (choice, [functions[name] for name in dict.fromkeys(names)]) if names and choice != "none" else ("none", [])
