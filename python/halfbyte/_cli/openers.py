"""Beginnings for a model to go on from when it writes its own calibration text.

Left to random tokens, a model writes mostly web prose. These lead it to the other things that it is used for.
"""

from itertools import cycle

from halfbyte._core import Error
from halfbyte._text import Tokenizer

_DOCUMENTS = (
    "Chapter 1\n\n",
    "import",
    "In mathematics, a",
    '"You cannot mean it," she',
    "#include <",
    "The city was founded in",
    "It was late in the evening when",
    "class",
    "Die Geschichte der",
    "function",
    "Question:",
    "Once there was a",
    "def",
    "This section describes",
    "Il y a",
    '{\n  "',
    "He had never",
    "Abstract\n\nWe",
    "中国的",
    "Officials said on",
)
_REQUESTS = ("How", "Write", "I", "What", "Can you", "Explain", "Hi", "Why", "Please", "My")
_MARK = "HALFBYTE"
# Some templates tell the date, which would make another day's output differ.
_VARIABLES = {"fixed_date": "2026-01-01"}


def _before_a_request(tokenizer: Tokenizer) -> str | None:
    """What the chat template puts before a user's first words, if there is one that works."""
    try:
        before, mark, _ = tokenizer.render_chat([{"role": "user", "content": _MARK}], _VARIABLES).partition(_MARK)
    except Error:
        return None
    return before if mark else None


def encode_openers(tokenizer: Tokenizer) -> list[list[int]]:
    """Documents and chats in equal numbers, and each kind at odd and at even places."""
    documents = [tokenizer.encode(text) for text in _DOCUMENTS]
    before = _before_a_request(tokenizer)
    if before is None:
        return documents
    chats = cycle([tokenizer.encode(before + words, add_special=False) for words in _REQUESTS])
    pairs = zip(documents[::2], documents[1::2], strict=True)
    return [opener for first, second in pairs for opener in (first, next(chats), next(chats), second)]
