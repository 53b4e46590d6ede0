"""Tokenises a long text piece by piece, since a tokenizer takes some hundred bytes for each character."""

from collections.abc import Callable, Iterator

Encode = Callable[[str], list[int]]

PIECE = 65_536  # characters
_CONTEXT = 960  # has many divisors, so that a fresh start inside a long run, such as of digits, keeps in step
_CUTS_TRIED = 128


def encode_in_pieces(encode: Encode, text: str) -> Iterator[list[int]]:
    """Runs of ids that together are `encode(text)`, which must add no special tokens.

    A tokenizer treats the two ends of its input differently from the middle. So each piece is encoded with some text on
    both sides, whose tokens are dropped. Where no clean cut is found, the piece grows.
    """
    start, repeated, size = 0, 0, PIECE
    while start + size < len(text):
        ids = encode(text[start : start + size])
        if cut := _find_cut(encode, text, start + size, ids):
            start, before, after = cut
            yield ids[repeated:-after]
            repeated, size = before, PIECE
        else:
            size *= 2
    yield encode(text[start:])[repeated:]


def _find_cut(encode: Encode, text: str, end: int, ids: list[int]) -> tuple[int, int, int] | None:
    """A place between two of `ids`, which stop at `end`, after which a fresh start a little before it agrees with them.

    Returns that start, and the numbers of tokens from it to the cut and from the cut to `end`.
    """
    for cut in range(end - _CONTEXT, end - _CONTEXT - _CUTS_TRIED, -1):
        before, both = encode(text[cut - _CONTEXT : cut]), encode(text[cut - _CONTEXT : end])
        after = len(both) - len(before)
        if before and after > 0 and both[: len(before)] == before and ids[-after - 1 :] == both[-after - 1 :]:
            return cut - _CONTEXT, len(before), after
    return None
