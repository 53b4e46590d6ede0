"""Qwen3-Coder often leaves out the `<tool_call>` before a call, most of all after a sentence."""

import re

from halfbyte._answers.parts import Parser, Part, Text
from halfbyte._answers.think import END_CALL
from halfbyte._answers.tool_calls import Schemas, read_xml_call

_LINE_START = re.compile(r"\n+|\A")


class BareCallsParser(Parser):
    """Finds such calls in the content that `usual` reads.

    One must begin a line, name an offered tool and end in its closing tag, so that prose about the syntax stays text.
    """

    def __init__(self, usual: Parser, schemas: Schemas) -> None:
        super().__init__(usual.tags)
        self._usual, self._schemas = usual, schemas
        self._openings = tuple(f"<function={name}>" for name in schemas)
        self._held = ""  # what may be a call, with the newlines before it
        self._follows_text = False
        self._follows_call = False

    def text(self, piece: str) -> list[Part]:
        return self._sift(self._usual.text(piece))

    def tag(self, tag: str) -> list[Part]:
        parts = self._sift(self._usual.tag(tag))
        is_closed = tag == END_CALL and self._held.endswith(END_CALL)
        if is_closed and (call := read_xml_call(self._held.removesuffix(END_CALL), self._schemas)):
            self._held, self._follows_text, self._follows_call = "", False, True
            parts.append(call)
        return parts

    def finish(self) -> list[Part]:
        return self._sift(self._usual.finish()) + self._release(len(self._held))

    def _sift(self, parts: list[Part]) -> list[Part]:
        kept: list[Part] = []
        for part in parts:
            if isinstance(part, Text) and part.field == "content":
                self._held += part.text.lstrip("\n") if self._follows_call else part.text
                self._follows_call &= not self._held
                kept += self._release(self._call_start())
            else:
                kept += [*self._release(len(self._held)), part]
                self._follows_text = False
        return kept

    def _call_start(self) -> int:
        for line in _LINE_START.finditer(self._held):
            if line[0] or not self._follows_text:
                rest = self._held[line.end() :]
                if rest.startswith(self._openings) or any(opening.startswith(rest) for opening in self._openings):
                    return line.start()
        return len(self._held)

    def _release(self, length: int) -> list[Part]:
        text, self._held = self._held[:length], self._held[length:]
        self._follows_text |= bool(text)
        return [Text("content", text)] if text else []
