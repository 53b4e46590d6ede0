"""gpt-oss's answers: messages of the form `<|start|>assistant<|channel|>CHANNEL to=RECIPIENT<|message|>TEXT<|end|>`."""

import re

from halfbyte._answers.parts import Field, Parser, Part, Text
from halfbyte._answers.tool_calls import parse_json, tool_call

CHANNEL = "<|channel|>"
_CALL = "<|call|>"
LAST_TAGS = ("<|return|>", _CALL)
_START, _CONSTRAIN, _MESSAGE, _END = "<|start|>", "<|constrain|>", "<|message|>", "<|end|>"
_FUNCTION = re.compile(r"\bto=functions\.([^\s<]+)")
_ANALYSIS = re.compile(rf"{re.escape(CHANNEL)}\s*analysis")


class HarmonyParser(Parser):
    """The channel `analysis` is reasoning, and the others are content. A malformed call is its channel's text."""

    def __init__(self, has_tools: bool) -> None:
        super().__init__((_START, CHANNEL, _CONSTRAIN, _MESSAGE, _END, *LAST_TAGS))
        self._has_tools = has_tools
        self._field: Field | None = None  # None in a header, where the prompt ends
        self._function: str | None = None
        self._held: list[str] = []  # a header, or a call's arguments
        self._has_tags = False
        self._written: set[Field] = set()
        self._is_new_message = True

    def text(self, piece: str) -> list[Part]:
        if self._field and not self._function:
            return self._write(self._field, piece)
        self._held.append(piece)
        return []

    def tag(self, tag: str) -> list[Part]:
        if tag == _MESSAGE and self._field is None:
            header, self._held = "".join(self._held), []
            self._field = "reasoning" if _ANALYSIS.search(header) else "content"
            self._function = found[1] if self._has_tools and (found := _FUNCTION.search(header)) else None
        if tag == _CALL and self._function and not "".join(self._held).strip():
            self._held = ["{}"]  # without this tag, the arguments may have been cut off
        parts = [] if tag == _MESSAGE or (tag in (CHANNEL, _CONSTRAIN) and self._field is None) else self.finish()
        self._has_tags = True
        if self._field is None:
            self._held.append(tag)
        return parts

    def finish(self) -> list[Part]:
        """Ends the message under way."""
        field, function, held = self._field, self._function, "".join(self._held)
        self._field, self._function, self._held = None, None, []
        parts: list[Part] = []
        if field and function:
            call = tool_call(function, parse_json(held))
            parts = [call] if call else self._write(field, held)
        elif not self._has_tags:  # the model wrote no header
            parts = self._write("content", held)
        self._is_new_message = True
        return parts

    def _write(self, field: Field, piece: str) -> list[Part]:
        if not piece:
            return []
        gap = "\n" if self._is_new_message and field in self._written else ""
        self._written.add(field)
        self._is_new_message = False
        return [Text(field, gap + piece)]
