"""Finds strings in a text that comes in pieces."""

import re
from collections.abc import Sequence


class Scanner:
    """However the text is cut, it finds the string that ends first, and of several such the longest."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._openings = re.compile("|".join({re.escape(string[0]) for string in strings}))
        self._held = ""

    def push(self, piece: str) -> tuple[str, str | None, str]:
        """The text that is certainly before any string; then the string found and what follows it, or None and ""."""
        if not self._strings:
            return piece, None, ""
        text, self._held = self._held + piece, ""
        if not self._openings.search(text):
            return text, None, ""
        if spans := [(start + len(string), start) for string in self._strings if (start := text.find(string)) >= 0]:
            end, start = min(spans)
            return text[:start], text[start:end], text[end:]
        for opening in self._openings.finditer(text):
            rest = text[opening.start() :]
            if any(string.startswith(rest) for string in self._strings):
                self._held = rest
                return text[: opening.start()], None, ""
        return text, None, ""

    def flush(self) -> str:
        """What was held back as the possible start of a string."""
        held, self._held = self._held, ""
        return held
