"""One answer to one prompt, as it grows."""

from dataclasses import dataclass, field

from halfbyte import _core
from halfbyte._answers.parts import Part, ToolCall
from halfbyte._answers.reader import AnswerReader
from halfbyte._serve.engine import Event
from halfbyte._serve.logprobs import Score


@dataclass
class Delta:
    """What a choice has gained since it was last written."""

    parts: list[Part] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)  # only if they have `scores`
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)


@dataclass
class Choice:
    index: int
    prompt_ids: list[int]
    settings: _core.GenerateSettings
    reader: AnswerReader
    scores_stop_token: bool
    new_tokens: int = 0
    reused_tokens: int = 0
    has_calls: bool = False
    finish_reason: str | None = None
    delta: Delta = field(default_factory=Delta)

    def read(self, event: Event) -> None:
        ids, scores, parts = event.ids, event.logprobs, []
        self.reused_tokens = event.reused_tokens
        self.delta.prompt_scores += event.prompt_logprobs
        for place, token_id in enumerate(ids):
            self.new_tokens += 1
            is_stop_token = event.finish == "stop" and place == len(ids) - 1
            if scores and (self.scores_stop_token or not is_stop_token):
                self.delta.ids.append(token_id)
                self.delta.scores.append(scores[place])
            parts += self.reader.push_stop_token(token_id) if is_stop_token else self.reader.push(token_id)
            if self.reader.is_stopped:
                break
        has_ended = event.finish or self.reader.is_stopped
        if has_ended:
            parts += self.reader.finish()
        self.delta.parts += parts
        self.has_calls = self.has_calls or any(isinstance(part, ToolCall) for part in parts)
        if has_ended:
            is_whole = event.finish == "stop" or self.reader.is_stopped
            self.finish_reason = "length" if not is_whole else "tool_calls" if self.has_calls else "stop"

    def take_delta(self) -> Delta:
        delta, self.delta = self.delta, Delta()
        return delta
