"""Fuzzes the readers of reasoning and tool calls with atheris: answers.py CORPUS [libFuzzer's flags].

An input's first byte picks the syntax, and its second the length of the tokens. A later byte above 127 stands for a
word of some syntax, so that mutations keep the tags whole.
"""

import json
import sys
from functools import partial
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

from coverage_of import instrument

from halfbyte._answers.bare_calls import BareCallsParser
from halfbyte._answers.harmony import HarmonyParser
from halfbyte._answers.last_calls import LastCallsParser
from halfbyte._answers.parts import Text, ToolCall
from halfbyte._answers.reader import AnswerReader
from halfbyte._answers.tool_calls import read_json_call, read_xml_call

_SCHEMAS = {
    "f": {"properties": {"a": {"type": "string"}, "b": {"anyOf": [{"type": ["integer", "array"]}, {"$ref": "#"}]}}}
}
_PARSERS = [
    partial(LastCallsParser, False, partial(read_json_call, schemas=_SCHEMAS)),
    lambda: BareCallsParser(LastCallsParser(True, partial(read_xml_call, schemas=_SCHEMAS)), _SCHEMAS),
    partial(HarmonyParser, has_tools=True),
]
_WORDS = [
    *dict.fromkeys(tag for parser in _PARSERS for tag in parser().tags),
    *("<function=f>", "</function>", "<parameter=a>", "<parameter=b>", "</parameter>", " to=functions.f", "analysis"),
    *('{"name": "f", "arguments": ', '{"a": ', "\\ud800", "1e999", "NaN", "None", "9" * 5000, "[" * 500, "é", "😀"),
]
_SEEDS = [
    '<think>a</think>b<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>',
    "a</think><tool_call><function=f><parameter=a>1</parameter><parameter=b>2</parameter></function></tool_call>",
    '<|channel|>analysis<|message|>a<|end|><|start|><|channel|> to=functions.f<|message|>{"a": 1}<|call|>',
]


def seeds():
    """A call in each syntax."""
    for syntax, text in enumerate(_SEEDS):
        data = text.encode()
        for index, word in enumerate(_WORDS):
            data = data.replace(word.encode(), bytes([128 + index]))
        yield bytes([syntax, 2]) + data


def _parts(pieces, parser):
    tokenizer = SimpleNamespace(decode=lambda ids: "".join(pieces[each] for each in ids), token_id=lambda _: None)
    reader = AnswerReader(tokenizer, parser)
    parts = [part for token_id in range(len(pieces)) for part in reader.push(token_id)] + reader.finish()
    runs = groupby(parts, lambda part: isinstance(part, Text) and part.field)
    return [each for field, run in runs for each in ([Text(field, "".join(p.text for p in run))] if field else run)]


def read(data):
    """Any exception is a fault, since a model may write anything."""
    syntax, length = data[:2].ljust(2)
    parser = _PARSERS[syntax % len(_PARSERS)]
    text = "".join(chr(byte) if byte < 128 else _WORDS[(byte - 128) % len(_WORDS)] for byte in data[2:])
    length = 1 + length % 16 + len(text) // 200
    parts = _parts([text], parser())
    assert _parts([text[start : start + length] for start in range(0, len(text), length)], parser()) == parts
    for call in (part for part in parts if isinstance(part, ToolCall)):
        arguments = json.loads(call.arguments.encode())
        assert isinstance(arguments, dict)
        json.dumps(arguments, allow_nan=False)
    return parts


def main():
    import atheris

    for module in [module for name, module in sys.modules.items() if name.startswith("halfbyte._answers.")]:
        instrument(module)
    for index, seed in enumerate(seeds()):
        Path(sys.argv[1], f"seed-{index}").write_bytes(seed)
    atheris.Setup(sys.argv, read)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
