"""Log-probabilities, in the forms of the two endpoints."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from halfbyte._text import Tokenizer

Score = tuple[float, list[tuple[int, float]]]  # a token's log-probability, and the likeliest tokens with theirs

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(0x100)) - set(_PRINTABLE)))
}


class TokenTexts(dict[int, tuple[str, bytes]]):
    """Each token's text and bytes. The text of a part of a character is like `bytes:\\xe2\\x80`, as in OpenAI's API."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def __missing__(self, token_id: int) -> tuple[str, bytes]:
        data = self._bytes(token_id)
        try:
            text = data.decode()
        except UnicodeDecodeError:
            text = "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        self[token_id] = text, data
        return text, data

    def is_left_out(self, token_id: int) -> bool:
        """Of an answer's text, as special tokens are."""
        return not self._tokenizer.decode([token_id] * 2)

    def _bytes(self, token_id: int) -> bytes:
        once, twice = (self._tokenizer.decode([token_id] * count, keep_special=True) for count in (1, 2))
        if _INCOMPLETE in once:
            spelling = self._tokenizer.spelling(token_id)
            if byte := re.fullmatch("<0x([0-9A-Fa-f]{2})>", spelling):
                return bytes.fromhex(byte[1])
            if all(letter in _BYTE_OF for letter in spelling):
                return bytes(map(_BYTE_OF.__getitem__, spelling))
        return twice.removeprefix(once).encode()  # a decoder may drop the space that begins a text


def chat_logprobs(texts: TokenTexts, ids: Sequence[int], scores: Sequence[Score]) -> dict[str, Any]:
    def entry(token_id: int, logprob: float) -> dict[str, Any]:
        text, data = texts[token_id]
        return {"token": text, "logprob": logprob, "bytes": list(data)}

    content = [
        entry(token_id, logprob) | {"top_logprobs": [entry(*rival) for rival in top]}
        for token_id, (logprob, top) in zip(ids, scores, strict=True)
    ]
    return {"content": content, "refusal": None}


class CompletionLogprobs:
    """One choice's, piece by piece. Offsets count the characters of the prompt and then of the answer."""

    def __init__(self, texts: TokenTexts, prompt: str) -> None:
        self._texts, self._offset = texts, len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def describe_prompt(self, ids: Sequence[int], scores: Sequence[Score]) -> dict[str, list[Any]]:
        """It comes before any of the answer. The first token has no score."""
        end = self._offset
        described = self.describe(ids, [None, *scores], is_prompt=True)
        # Counted back from the end, since the tokenizer may have put a start token or a space before the text.
        described["text_offset"] = [max(0, end + offset - self._offset) for offset in described["text_offset"]]
        self._offset = end
        return described

    def describe(
        self, ids: Sequence[int], scores: Sequence[Score | None], *, is_prompt: bool = False
    ) -> dict[str, list[Any]]:
        offsets = []
        for token_id in ids:
            offsets.append(self._offset)
            if is_prompt or not self._texts.is_left_out(token_id):
                self._offset += len(self._decoder.decode(self._texts[token_id][1]))
        return {
            "tokens": [self._texts[token_id][0] for token_id in ids],
            "token_logprobs": [score and score[0] for score in scores],
            "top_logprobs": [score and self._top(token_id, score) for token_id, score in zip(ids, scores, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token_id: int, score: Score) -> dict[str, float]:
        """With the token itself. Of two tokens with one text, the likelier stays."""
        top: dict[str, float] = {}
        for rival, logprob in (*score[1], (token_id, score[0])):
            top.setdefault(self._texts[rival][0], logprob)
        return top
