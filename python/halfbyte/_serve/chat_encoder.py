"""Tokenises a conversation so that only the chat template can write control tokens, such as `<|im_start|>`.

Searching the messages for them would miss those that the template puts together from several strings. So the template's
own get a secret mark in front, in its source, and a copy of the tokenizer knows them only with that mark.
"""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfbyte._core import Error
from halfbyte._text import Message, Tokenizer

# Qwen's `<tool_call>` and DeepSeek's roles are not special tokens, while an added run of spaces is ordinary text.
_TAG = re.compile(r"<.+>|\[.+\]")
_PROBE = [{"role": "user", "content": "a"}]


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, name: str) -> None:
        """`name` stands for the model in messages."""
        self._mark = mark = f"hb{secrets.token_hex(8)}"
        description = tokenizer.description()
        added = description["added_tokens"]
        spellings = [token["content"] for token in added]
        controls = [token for token in added if token.get("special") or _TAG.fullmatch(token["content"])]
        any_control = "|".join(re.escape(token["content"]) for token in controls) or "(?!)"
        for token in controls:
            token.update(content=mark + token["content"], normalized=False, single_word=False)

        # Some templates write '<|' + role + '|>'.
        openings = re.compile(rf"(?={any_control}|<\|)")
        self._stray_marks = re.compile(f"{mark}(?!{any_control})")
        named = {key: openings.sub(mark, token) for key, token in tokenizer.special_tokens().items()}
        files = {
            "tokenizer.json": json.dumps(description),
            "tokenizer_config.json": json.dumps(named),
            "chat_template.jinja": openings.sub(mark, tokenizer.template_source or ""),
        }
        self._marked = Tokenizer(Path(name), {file: text.encode() for file, text in files.items()})
        self._true_ids = {
            self._marked.token_id(token["content"]): true_id
            for token, spelling in zip(added, spellings, strict=True)
            if (true_id := tokenizer.token_id(spelling)) is not None
        }
        if missed := re.search(f"(?<!{mark})(?:{any_control})", self._render(_PROBE, {})):
            raise Error(f"the chat template computes the token {missed[0]}, which cannot be told from a user's text")

    def encode(self, messages: Sequence[Message], variables: Mapping[str, Any], most: int) -> list[int]:
        """The first `most` ids."""
        ids = self._marked.encode(self._render(messages, variables), add_special=False, most=most, frees_gil=True)
        return list(map(self._true_ids.get, ids, ids))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self._stray_marks.sub("", self._marked.render_chat(messages, variables))
        except Error as error:
            raise Error(str(error).replace(self._mark, "")) from None
