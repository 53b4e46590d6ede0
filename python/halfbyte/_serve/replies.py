"""The JSON of a reply, whole or in chunks, for each endpoint."""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from pydantic_core import to_json

from halfbyte._answers.parts import ToolCall, text_of
from halfbyte._serve.choice import Choice
from halfbyte._serve.logprobs import CompletionLogprobs, TokenTexts, chat_logprobs
from halfbyte._serve.requests import ChatRequest, CompletionRequest, Request

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"


def server_sent_event(data: Json) -> bytes:
    """Some clients split lines as Python's `str.splitlines` does, so every end of a line is escaped."""
    return b"data: " + to_json(data, ensure_ascii=True) + b"\n\n"


class Reply(ABC):
    _ID_PREFIX: ClassVar[str]
    _OBJECTS: ClassVar[tuple[str, str]]  # whole, and streamed

    def __init__(self, request: Request, model: str, choices: Sequence[Choice]) -> None:
        self.choices, self.is_streamed = choices, request.stream
        self._streams_usage = request.stream and request.stream_options.include_usage
        self._started: set[int] = set()
        self._head = {
            "id": f"{self._ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self._OBJECTS[request.stream],
            "created": int(time.time()),
            "model": model,
        } | ({"usage": None} if self._streams_usage else {})

    def whole(self) -> bytes:
        return to_json(self._head | {"choices": list(map(self._describe, self.choices)), "usage": self._usage()})

    def chunks(self, changed: Iterable[Choice]) -> bytes:
        news = [choice for choice in changed if self._has_news(choice)]
        return b"".join(server_sent_event(self._head | {"choices": [self._describe(choice)]}) for choice in news)

    def last_chunks(self) -> bytes:
        usage = server_sent_event(self._head | {"choices": [], "usage": self._usage()}) if self._streams_usage else b""
        return usage + DONE

    def _has_news(self, choice: Choice) -> bool:
        return bool(choice.delta.parts or choice.delta.ids or choice.finish_reason or choice.index not in self._started)

    def _describe(self, choice: Choice) -> Json:
        members = self._members(choice, choice.index not in self._started)
        self._started.add(choice.index)
        return {"index": choice.index, **members, "finish_reason": choice.finish_reason}

    @abstractmethod
    def _members(self, choice: Choice, is_first: bool) -> Json:
        """Takes the choice's delta."""

    def _usage(self) -> Json:
        prompts = {id(choice.prompt_ids): choice for choice in reversed(self.choices)}.values()  # `n` share one
        prompt_tokens = sum(len(choice.prompt_ids) for choice in prompts)
        new_tokens = sum(choice.new_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": new_tokens,
            "total_tokens": prompt_tokens + new_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(choice.reused_tokens for choice in prompts)},
        }


class ChatReply(Reply):
    _ID_PREFIX = "chatcmpl"
    _OBJECTS = ("chat.completion", "chat.completion.chunk")

    def __init__(self, request: ChatRequest, model: str, choices: Sequence[Choice], texts: TokenTexts) -> None:
        super().__init__(request, model, choices)
        self._texts = texts if request.logprobs else None
        self._calls: Counter[int] = Counter()

    def _members(self, choice: Choice, is_first: bool) -> Json:
        delta = choice.take_delta()
        message: Json = {"role": "assistant", "content": ""} if is_first else {}
        if content := text_of(delta.parts, "content"):
            message["content"] = content
        if reasoning := text_of(delta.parts, "reasoning"):
            message["reasoning_content"] = reasoning
        if calls := [self._call(choice, part) for part in delta.parts if isinstance(part, ToolCall)]:
            message["tool_calls"] = calls
            if not (self.is_streamed or content):
                message["content"] = None
        logprobs = None if self._texts is None else chat_logprobs(self._texts, delta.ids, delta.scores)
        return {"delta" if self.is_streamed else "message": message, "logprobs": logprobs}

    def _call(self, choice: Choice, call: ToolCall) -> Json:
        place = {"index": self._calls[choice.index]} if self.is_streamed else {}
        self._calls[choice.index] += 1
        return {**place, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": call._asdict()}


class CompletionReply(Reply):
    _ID_PREFIX = "cmpl"
    _OBJECTS = ("text_completion", "text_completion")

    def __init__(
        self, request: CompletionRequest, model: str, choices: Sequence[Choice], texts: TokenTexts, prompts: list[str]
    ) -> None:
        """`prompts` has the text of each choice's prompt."""
        super().__init__(request, model, choices)
        self._prompts, self._echoes = prompts, request.echo
        self._logprobs = [] if request.logprobs is None else [CompletionLogprobs(texts, prompt) for prompt in prompts]

    def _members(self, choice: Choice, is_first: bool) -> Json:
        delta, echoes, logprobs = choice.take_delta(), is_first and self._echoes, None
        if self._logprobs:
            own = self._logprobs[choice.index]
            before = own.describe_prompt(choice.prompt_ids, delta.prompt_scores) if echoes else {}
            logprobs = {key: before.get(key, []) + new for key, new in own.describe(delta.ids, delta.scores).items()}
        prompt = self._prompts[choice.index] if echoes else ""
        return {"text": prompt + text_of(delta.parts, "content"), "logprobs": logprobs}
