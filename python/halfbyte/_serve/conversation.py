"""From the API's messages and tools to those that chat templates read. What a template would drop is refused."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from halfbyte._answers.syntax import REASONING_FIELDS, Syntax
from halfbyte._answers.think import END_THINK, THINK
from halfbyte._answers.tool_calls import parse_json
from halfbyte._serve.errors import bad
from halfbyte._serve.requests import Call, ChatMessage, ChatRequest, Tool

Json = dict[str, Any]

_OURS = ("messages", "tools", "add_generation_prompt")
_NO_TOOLS = "this model's chat template has no syntax for tool calls that halfbyte reads"


def offered_tools(request: ChatRequest) -> list[Tool]:
    return [] if request.tool_choice == "none" else request.tools


def template_variables(request: ChatRequest, syntax: Syntax, names: frozenset[str]) -> Json:
    """`names` are those that the template reads."""
    variables = dict(request.chat_template_kwargs)
    for name in variables:
        if name not in names or name in _OURS or name.endswith("_token"):
            raise bad(f"chat_template_kwargs.{name}", "this model's chat template has no such setting")
    if request.reasoning_effort == "none" and "enable_thinking" in names:
        variables["enable_thinking"] = False
    elif request.reasoning_effort is not None:
        if "reasoning_effort" not in names or request.reasoning_effort == "none":
            raise bad("reasoning_effort", "this model's chat template has no such setting")
        variables["reasoning_effort"] = request.reasoning_effort
    if tools := offered_tools(request):
        if not (syntax.has_tool_calls and "tools" in names):
            raise bad("tools", _NO_TOOLS)
        variables["tools"] = [_tool(tool, syntax) for tool in tools]
    return variables


def template_messages(given: Sequence[ChatMessage], syntax: Syntax) -> list[Json]:
    messages: list[Json] = []
    for index, each in enumerate(given):
        where = f"messages.{index}"
        message = _message(each, syntax, where)
        if message["role"] == "system" and messages:
            if len(messages) == 1 and messages[0]["role"] == "system":
                messages[0]["content"] += "\n\n" + message["content"]
                continue
            if syntax.has_channels:
                raise bad(where, "this model takes system messages only at the start")
        messages.append(message)
    return list(_one_call_each(messages)) if syntax.has_channels else messages


def _tool(tool: Tool, syntax: Syntax) -> Json:
    function = {key: value for key, value in tool.function if value is not None}
    if syntax.has_channels:
        function = {"description": ""} | function
        if isinstance(properties := function.get("parameters", {}).get("properties"), dict):
            spelled = {name: _with_spelled_default(schema) for name, schema in properties.items()}
            function["parameters"] = function["parameters"] | {"properties": spelled}
    return {"type": tool.type, "function": function}


def _with_spelled_default(schema: Any) -> Any:
    """gpt-oss's template fails on the default of a choice unless it is a string."""
    is_choice = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if is_choice and not isinstance(default := schema.get("default", ""), str):
        return schema | {"default": json.dumps(default, ensure_ascii=False)}
    return schema


def _message(given: ChatMessage, syntax: Syntax, where: str) -> Json:
    message: Json = {"role": "system" if given.role == "developer" else given.role, "content": given.content}
    message |= {key: value for key in ("name", "tool_call_id") if (value := getattr(given, key)) is not None}
    if given.role == "tool" and not syntax.has_tool_calls:
        raise bad(f"{where}.role", _NO_TOOLS)
    if given.role != "assistant":
        if given.tool_calls:
            raise bad(f"{where}.tool_calls", "only an assistant's message can have them")
        return message
    reasoning = next(filter(None, (getattr(given, field) for field in REASONING_FIELDS)), "")
    # The template would cut this off itself, were the tags in a message not mere text.
    if syntax.has_think_tags and given.content.lstrip().startswith(THINK) and END_THINK in given.content:
        inline, _, content = given.content.lstrip().removeprefix(THINK).partition(END_THINK)
        reasoning, message["content"] = reasoning or inline.strip("\n"), content.lstrip("\n")
    if reasoning and syntax.reasoning_field:
        message[syntax.reasoning_field] = reasoning
    if given.tool_calls:
        if not syntax.has_tool_calls:
            raise bad(f"{where}.tool_calls", _NO_TOOLS)
        message["tool_calls"] = [_call(call, f"{where}.tool_calls.{i}") for i, call in enumerate(given.tool_calls)]
    return message


def _call(call: Call, where: str) -> Json:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        arguments = parse_json(arguments or "{}")
    if not isinstance(arguments, dict):
        raise bad(f"{where}.function.arguments", "expected a JSON object")
    return {"id": call.id, "type": "function", "function": {"name": call.function.name, "arguments": arguments}}


def _one_call_each(messages: list[Json]) -> Iterator[Json]:
    """gpt-oss's template shows only a message's first call and one text beside it, and ignores the results' ids."""
    index = 0
    while index < len(messages):
        message, index = messages[index], index + 1
        if "tool_calls" not in message:
            yield message
            continue
        results: dict[str | None, list[Json]] = {}
        while index < len(messages) and messages[index]["role"] == "tool":
            results.setdefault(messages[index].get("tool_call_id"), []).append(messages[index])
            index += 1
        text = "\n".join(filter(None, (message.get("thinking"), message["content"])))
        for call in message["tool_calls"]:
            yield {"role": "assistant", "content": text, "tool_calls": [call]}
            yield from results.pop(call["id"], ())
            text = ""
        for unmatched in results.values():
            yield from unmatched
