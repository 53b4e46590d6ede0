"""Qwen3.5 often writes a call before it has closed its reasoning, and then ends the turn."""

from collections.abc import Callable

from halfbyte._answers.parts import Parser, Part, Text, ToolCall
from halfbyte._answers.think import CALL, END_THINK, ThinkParser


class LastCallsParser(Parser):
    """As `ThinkParser`, but calls in the reasoning count if nothing follows them. Otherwise they were only drafts."""

    def __init__(self, is_reasoning: bool, read_call: Callable[[str], ToolCall | None]) -> None:
        self._usual, self._read_call = ThinkParser(is_reasoning, read_call), read_call
        super().__init__(self._usual.tags)
        self._trial: ThinkParser | None = None  # reads on from such a call as if the reasoning had ended before it
        self._held: list[Part] = []  # the usual reading meanwhile
        self._calls: list[Part] = []

    def text(self, piece: str) -> list[Part]:
        self._held += self._usual.text(piece)
        return self._weigh(self._trial.text(piece)) if self._trial else self._release()

    def tag(self, tag: str) -> list[Part]:
        was_reasoning = self._usual.is_reasoning
        self._held += self._usual.tag(tag)
        if was_reasoning and tag == CALL:
            self._trial = self._trial or ThinkParser(False, self._read_call)
        if not (self._trial and was_reasoning) or (tag == END_THINK and self._trial.is_in_call):
            return self._release()
        return [] if tag == END_THINK else self._weigh(self._trial.tag(tag))

    def finish(self) -> list[Part]:
        return self._calls if self._trial and not self._trial.is_in_call else self._release() + self._usual.finish()

    def _weigh(self, tried: list[Part]) -> list[Part]:
        if any(isinstance(part, Text) and part.text.strip() for part in tried):
            return self._release()
        self._calls += [part for part in tried if isinstance(part, ToolCall)]
        return []

    def _release(self) -> list[Part]:
        held, self._held, self._calls, self._trial = self._held, [], [], None
        return held
