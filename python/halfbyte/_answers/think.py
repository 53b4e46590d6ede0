"""Answers of the form `<think>REASONING</think>CONTENT<tool_call>CALL</tool_call>...`, as Qwen's models write them."""

from collections.abc import Callable
from enum import Enum, auto

from halfbyte._answers.parts import Field, Parser, Part, Text, ToolCall

THINK, END_THINK = "<think>", "</think>"
CALL, END_CALL = "<tool_call>", "</tool_call>"


class _In(Enum):
    NOTHING_YET = auto()
    REASONING = auto()
    CONTENT = auto()
    CALL = auto()


class ThinkParser(Parser):
    """A tag out of place is text, and so is a malformed call. The newlines around the tags belong to no part."""

    _state: _In
    _follows_tag: bool
    _held: str  # white space that a tag may follow

    def __init__(self, is_reasoning: bool, read_call: Callable[[str], ToolCall | None] | None = None) -> None:
        """`is_reasoning` if the prompt has opened the reasoning. Without `read_call`, there are no calls."""
        super().__init__((THINK, END_THINK, CALL, END_CALL) if read_call else (THINK, END_THINK))
        self._read_call = read_call
        self._call: list[str] = []
        self._enter(_In.REASONING if is_reasoning else _In.NOTHING_YET)

    @property
    def is_reasoning(self) -> bool:
        return self._state is _In.REASONING

    @property
    def is_in_call(self) -> bool:
        return self._state is _In.CALL

    def text(self, piece: str) -> list[Part]:
        if self._state is _In.CALL:
            self._call.append(piece)
            return []
        if self._follows_tag:
            piece = piece.lstrip("\n")
            self._follows_tag = not piece
        text = self._held + piece
        if self._state is _In.NOTHING_YET:
            if not text.strip():
                self._held = text
                return []
            self._state = _In.CONTENT
        field: Field = "reasoning" if self._state is _In.REASONING else "content"
        shown = text.rstrip("\n") if field == "reasoning" or self._read_call else text
        self._held = text[len(shown) :]
        return [Text(field, shown)] if shown else []

    def tag(self, tag: str) -> list[Part]:
        state = self._state
        if tag == THINK and (state is _In.NOTHING_YET or (state is _In.REASONING and self._follows_tag)):
            self._enter(_In.REASONING)
        elif tag == END_THINK and state is _In.REASONING:
            self._enter(_In.CONTENT)
        elif tag == CALL and state in (_In.NOTHING_YET, _In.CONTENT):
            self._state, self._call = _In.CALL, []
        # An argument may hold the closing tag, so one after which the call is not whole does not end it.
        elif tag == END_CALL and state is _In.CALL and (call := self._whole_call()):
            parts: list[Part] = [Text("content", spaces)] if (spaces := self._held.rstrip("\n")) else []
            self._enter(_In.CONTENT)
            return [*parts, call]
        else:
            return self.text(tag)
        return []

    def finish(self) -> list[Part]:
        if self._state is _In.CALL:
            return (
                self.tag(END_CALL) if self._whole_call() else [Text("content", self._held + CALL + "".join(self._call))]
            )
        return [Text("content", self._held)] if self._held and self._state is not _In.REASONING else []

    def _enter(self, state: _In) -> None:
        self._state = state
        self._follows_tag = state is not _In.NOTHING_YET
        self._held = ""

    def _whole_call(self) -> ToolCall | None:
        return self._read_call("".join(self._call)) if self._read_call else None
