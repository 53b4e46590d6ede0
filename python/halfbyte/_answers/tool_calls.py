"""The body of a tool call, in each family's syntax. Each reader gives None for one that is malformed."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from halfbyte._answers.parts import ToolCall

Schemas = Mapping[str, Mapping[str, Any]]  # the JSON Schema of each tool's arguments, by its name

_NOT_JSON = object()
_FUNCTION = re.compile(r"<function=([^>\n]+)>\s*+(.*)</function>", re.DOTALL)
# A value may hold the closing tag, so only one before the next parameter or the end counts.
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|\Z)", re.DOTALL)
# In a value, this shows that a closing tag is missing, and that the value has run on into the next.
_OPENING = re.compile(r"(?:^|</function>|<tool_call>)<(?:parameter|function)=", re.MULTILINE)
# The templates print earlier calls' values as Python does, and models follow them.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_NO_VALUE = ("", "none")  # where no string can be meant
_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}


def parse_json(text: str) -> Any:
    """The value, or something of no JSON type if there is none that every client could read.

    Models that copy source code often leave its tabs and newlines unescaped, which can mean only themselves.
    """
    try:
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return _NOT_JSON
    return value


def tool_call(name: object, arguments: object) -> ToolCall | None:
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


def read_json_call(body: str, schemas: Schemas) -> ToolCall | None:
    """Qwen3's and Hermes': `{"name": NAME, "arguments": {...}}`."""
    call = parse_json(body)
    if not isinstance(call, dict) or call.keys() - {"name", "arguments"}:
        return None
    if (arguments := call.get("arguments")) in (None, ""):
        arguments = {}
    return tool_call(call.get("name"), parse_json(arguments) if isinstance(arguments, str) else arguments)


def read_xml_call(body: str, schemas: Schemas) -> ToolCall | None:
    """Qwen3.5's: `<function=NAME><parameter=KEY>VALUE</parameter>...</function>`, where strings have no quotes."""
    if not (function := _FUNCTION.fullmatch(body.strip())):
        return None
    name, parameters = function.groups()
    schema = schemas.get(name, {})
    arguments, position = {}, 0
    while position < len(parameters):
        if not (parameter := _PARAMETER.match(parameters, position)) or _OPENING.search(parameter[2]):
            return None
        key, text = parameter.groups()
        allowed = set(_type_names(_member(schema, "properties", key), schema))
        if not allowed or "string" in allowed or text.strip() not in _NO_VALUE:
            arguments[key] = _typed(text, allowed)
        elif "null" in allowed:
            arguments[key] = None
        position = parameter.end()
    return tool_call(name, arguments)


def _typed(text: str, allowed: set[str]) -> Any:
    """What the text spells in JSON, unless the schema allows a string and not that."""
    value = parse_json(_PYTHON_WORDS.get(text.strip(), text))
    if value is _NOT_JSON and "string" not in allowed and allowed & {"array", "object"}:
        value = _parse_python(text)
    if value is _NOT_JSON or isinstance(value, str):
        return text
    return text if "string" in allowed and not allowed & _TYPE_NAMES[type(value)] else value


def _parse_python(text: str) -> Any:
    """As `parse_json`, for a literal such as `['a', None]`. Nothing in it is run."""
    try:
        with warnings.catch_warnings(action="ignore"):  # of unknown escapes, as in '\d'
            return parse_json(json.dumps(ast.literal_eval(text.strip())))
    except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
        return _NOT_JSON


def _type_names(schema: Any, root: Any) -> Iterator[str]:
    pending, seen = [schema], set()
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield from (name for name in _listed(schema, "type") if isinstance(name, str))
        for value in _listed(schema, "enum") + _listed(schema, "const"):
            yield from _TYPE_NAMES[type(value)]
        pending += [option for key in ("anyOf", "oneOf", "allOf") for option in _listed(schema, key)]
        if isinstance(reference := schema.get("$ref"), str):
            pending.append(_member(root, *reference.split("/")[1:]))


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]


def _member(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
