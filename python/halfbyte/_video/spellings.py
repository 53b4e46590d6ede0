"""Values that a flag and a file of prompts spell alike."""

import os
import re

from halfbyte._core import Error

MOST_SEEDS = 10_000
_RANGE = re.compile(r"\s*(\d{1,19})\s*(?:-\s*(\d{1,19})\s*)?", re.ASCII)


def lora(text: str) -> tuple[str, float]:
    """FILE[:STRENGTH]"""
    path, strength = _split(text, "1")
    try:
        return path, float(strength)
    except ValueError:
        raise Error(f"{text} is no file, and {strength!r} is no strength") from None


def guide(text: str) -> tuple[str, int]:
    """FILE[:FRAME]"""
    path, frame = _split(text, "0")
    if not re.fullmatch(r"-?[0-9]{1,9}", frame):
        raise Error(f"{text} is no file, and {frame!r} is no frame number")
    return path, int(frame)


def frame_range(text: str) -> tuple[int, int]:
    """FIRST[-LAST]"""
    return _range(text, "frames such as 48-95", 2**31)


def seeds(text: str) -> list[int]:
    """Numbers and ranges, between commas."""
    ranges = [_range(part, "seeds such as 1,2,10-15", 2**63) for part in text.split(",")]
    if sum(last - first + 1 for first, last in ranges) > MOST_SEEDS:
        raise Error(f"a sweep takes up to {MOST_SEEDS:,} seeds")
    return list(dict.fromkeys(seed for first, last in ranges for seed in range(first, last + 1)))


def _split(text: str, usual: str) -> tuple[str, str]:
    path, _, value = text.rpartition(":")
    return (text, usual) if not path or os.path.exists(text) else (path, value)  # noqa: PTH110 (never raises)


def _range(text: str, example: str, limit: int) -> tuple[int, int]:
    match = _RANGE.fullmatch(text)
    if match is None or not int(match[1]) <= int(match[2] or match[1]) < limit:
        raise Error(f"expected {example}, not {text!r}")
    return int(match[1]), int(match[2] or match[1])
