"""How a model writes its answers, as its chat template shows."""

import re
from collections.abc import Sequence
from functools import partial

from halfbyte._answers.bare_calls import BareCallsParser
from halfbyte._answers.harmony import CHANNEL, LAST_TAGS, HarmonyParser
from halfbyte._answers.last_calls import LastCallsParser
from halfbyte._answers.parts import Parser, text_of
from halfbyte._answers.reader import AnswerReader
from halfbyte._answers.think import CALL, END_THINK, THINK, ThinkParser
from halfbyte._answers.tool_calls import Schemas, read_json_call, read_xml_call
from halfbyte._text import Message, Tokenizer

# Where templates look for a message's reasoning.
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")


class Syntax:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        source = tokenizer.template_source or ""
        self.has_channels = CHANNEL in source
        self.has_think_tags = END_THINK in source
        self.has_tool_calls = self.has_channels or CALL in source
        self._read_call = read_xml_call if "<function=" in source else read_json_call
        read = (name for name in REASONING_FIELDS if re.search(rf"""(\.|\[["']|\(["']){name}\b""", source))
        self.reasoning_field = next(read, None)
        # Some models name the end of a turn only in their tokenizer's settings, or omit the end of a call.
        ends = [tokenizer.end_id(), *map(tokenizer.token_id, LAST_TAGS if self.has_channels else ())]
        self.stop_ids = [token_id for token_id in ends if token_id is not None]

    def parser(self, prompt_ids: Sequence[int], tools: Schemas | None = None) -> Parser:
        """For the answer to a conversation."""
        if self.has_channels:
            return HarmonyParser(bool(tools))
        is_reasoning = self._tokenizer.decode(prompt_ids[-16:], keep_special=True).rstrip().endswith(THINK)
        if tools:
            parser = LastCallsParser(is_reasoning, partial(self._read_call, schemas=tools))
            return BareCallsParser(parser, tools) if self._read_call is read_xml_call else parser
        return ThinkParser(is_reasoning)

    def answer_message(self, prompt_ids: Sequence[int], ids: Sequence[int], stop: Sequence[str] = ()) -> Message:
        """An answer as history: its reasoning goes to the field that the template reads, or else stays in place."""
        field = self.reasoning_field
        parser = self.parser(prompt_ids) if field or self.has_channels else Parser((THINK, END_THINK))
        reader = AnswerReader(self._tokenizer, parser, stop=stop)
        parts = [part for token_id in ids for part in reader.push(token_id)] + reader.finish()
        message = {"role": "assistant", "content": text_of(parts, "content")}
        return message | {field: reasoning} if field and (reasoning := text_of(parts, "reasoning")) else message
