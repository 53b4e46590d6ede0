"""From an answer's tokens to its parts, as they come."""

from collections.abc import Sequence

from halfbyte._answers.parts import Parser, Part, Text, ToolCall
from halfbyte._answers.scanner import Scanner
from halfbyte._core import Error
from halfbyte._text import StopStrings, TextStream, Tokenizer


class AnswerReader:
    """Decodes, parses, and ends the answer before the first of the strings `stop` in its content.

    A tag that the vocabulary has as one token counts only as that token, so a model can quote it from a document.
    `config_stops` are the generation config's stop strings, which stay in the text.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        parser: Parser,
        prompt_ids: Sequence[int] = (),
        *,
        continues_prompt: bool = False,
        stop: Sequence[str] = (),
        config_stops: Sequence[str] = (),
        stops_at_call: bool = False,
    ) -> None:
        if not all(stop):
            raise Error("a stop string must not be empty")
        ids = {string: tokenizer.token_id(string) for string in (*parser.tags, *stop)}
        self._stream, self._parser = TextStream(tokenizer, prompt_ids if continues_prompt else ()), parser
        self._tags = {ids[tag]: tag for tag in parser.tags}
        self._spelled_tags = Scanner([tag for tag in parser.tags if ids[tag] is None])
        self._stops, self._stops_at_call = Scanner(stop), stops_at_call
        self._config_stops = StopStrings(tokenizer, config_stops, prompt_ids) if config_stops else None
        # Tags and special tokens never reach the content.
        tokens = (token_id for string in stop if (token_id := ids[string]) is not None)
        self._stop_ids = {token_id for token_id in tokens if token_id in self._tags or not tokenizer.decode([token_id])}
        self._is_cut = False
        self.is_stopped = False  # then the model should write no more

    def push(self, token_id: int) -> list[Part]:
        if token_id in self._stop_ids:
            self.is_stopped = True
            return []
        if self._config_stops and self._config_stops.completes(token_id):
            self.is_stopped = True
        if tag := self._tags.get(token_id):
            return self._until_stop(self._flush() + self._parser.tag(tag))
        return self._until_stop(self._parse(self._stream.push(token_id)))

    def push_stop_token(self, token_id: int) -> list[Part]:
        """It is no text, but may be a tag that closes a part."""
        return self.push(token_id) if token_id in self._tags else []

    def finish(self) -> list[Part]:
        """What is still held back."""
        parts = self._until_stop(self._flush() + self._parser.finish())
        return [*parts, Text("content", held)] if (held := self._stops.flush()) else parts

    def _parse(self, piece: str) -> list[Part]:
        parts = []
        while piece:
            text, tag, piece = self._spelled_tags.push(piece)
            if text:
                parts += self._parser.text(text)
            if tag:
                parts += self._parser.tag(tag)
        return parts

    def _flush(self) -> list[Part]:
        parts = self._parse(self._stream.finish())
        return parts + self._parser.text(held) if (held := self._spelled_tags.flush()) else parts

    def _until_stop(self, parts: list[Part]) -> list[Part]:
        kept: list[Part] = []
        for part in parts:
            if self._is_cut:
                break
            if isinstance(part, ToolCall):
                kept.append(part)
                self._is_cut = self._stops_at_call
            elif part.field == "reasoning":
                kept.append(part)
            else:
                text, found, _ = self._stops.push(part.text)
                kept += [Text("content", text)] if text else []
                self._is_cut = found is not None
        self.is_stopped |= self._is_cut
        return kept
