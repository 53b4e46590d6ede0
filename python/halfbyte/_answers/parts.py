"""The parts of an answer, and the parser that finds no structure in one."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Field = Literal["content", "reasoning"]


class Text(NamedTuple):
    field: Field
    text: str


class ToolCall(NamedTuple):
    name: str
    arguments: str  # a JSON object


Part = Text | ToolCall


def text_of(parts: Sequence[Part], field: Field) -> str:
    return "".join(part.text for part in parts if isinstance(part, Text) and part.field == field)


class Parser:
    """Is fed an answer's text and its `tags` in order, and returns parts as soon as they are certain.

    This one takes everything for content.
    """

    def __init__(self, tags: Sequence[str] = ()) -> None:
        self.tags = tags

    def text(self, piece: str) -> list[Part]:
        return [Text("content", piece)]

    def tag(self, tag: str) -> list[Part]:
        return self.text(tag)

    def finish(self) -> list[Part]:
        return []
