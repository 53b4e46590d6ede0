"""H3's tokenizer: any Qwen2-style vocabulary, with the added tokens put right."""

import json
import re
from pathlib import Path
from typing import Any

from halfbyte._core import Error
from halfbyte._text import encode_text, limit_prompt, parse_tokenizer, read_text

# Numbered from the end of the vocabulary. Older Qwen tokenizers lack the later ones, and none has H3's seven.
_ADDED = (
    *("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>"),
    *("<|box_end|>", "<|quad_start|>", "<|quad_end|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>"),
    *("<|image_pad|>", "<|video_pad|>", "<tool_call>", "</tool_call>", "<|fim_prefix|>", "<|fim_middle|>"),
    *("<|fim_suffix|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<tool_response>", "</tool_response>"),
    *("<think>", "</think>"),
    *("<d>", "</d>", "<|cutoff|>", "<|lyrics_start|>", "<|lyrics_end|>", "<|caption_start|>", "<|caption_end|>"),
)
_ANY_ADDED = re.compile(f"({'|'.join(map(re.escape, _ADDED))})")
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class PromptTokenizer:
    """Reads a `tokenizer.json`, or a folder with one or with `vocab.json` and `merges.txt`."""

    def __init__(self, path: Path) -> None:
        whole = path / "tokenizer.json" if path.is_dir() else path
        if not whole.exists() and not (path / "vocab.json").exists():
            raise Error(f"{path} has neither a tokenizer.json nor a vocab.json")
        try:
            if whole.exists() and whole.name != "vocab.json":
                self._tokenizer = parse_tokenizer(read_text(whole))
                end = self._tokenizer.token_to_id(_ADDED[0])
            else:
                description = _describe(whole.parent)
                vocabulary = description["model"]["vocab"]
                self._tokenizer = parse_tokenizer(json.dumps(description))
                end = vocabulary.get(_ADDED[0], len(vocabulary))
        except (Error, OSError):
            raise
        except Exception as error:  # the library has no narrower type
            raise Error(f"{path} is not a tokenizer: {error}") from None
        if end is None:
            raise Error(f"{path} is not a Qwen tokenizer: it has no {_ADDED[0]}")
        self._added = {token: end + index for index, token in enumerate(_ADDED)}

    def __call__(self, text: str) -> list[int]:
        ids: list[int] = []
        for piece in filter(None, _ANY_ADDED.split(limit_prompt(text))):
            known = piece in self._added
            ids += [self._added[piece]] if known else encode_text(self._tokenizer, piece)
        return ids


def _describe(folder: Path) -> dict[str, Any]:
    """The `tokenizer.json` of a Qwen2 vocabulary."""
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines[lines[0].startswith("#version") :] if line]
    split = {"type": "Split", "pattern": {"Regex": _WORDS}, "behavior": "Isolated", "invert": False}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, as_bytes]},
        "model": {"type": "BPE", "vocab": json.loads(read_text(folder / "vocab.json")), "merges": merges},
    }
