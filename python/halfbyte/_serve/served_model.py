"""From a request's body to the sequences that it asks of the model. This is slow, and runs off the event loop."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from halfbyte import _core
from halfbyte._answers.parts import Parser
from halfbyte._answers.reader import AnswerReader
from halfbyte._core import Error
from halfbyte._language import LanguageModel
from halfbyte._serve import conversation
from halfbyte._serve.chat_encoder import ChatEncoder
from halfbyte._serve.choice import Choice
from halfbyte._serve.errors import ApiError, bad
from halfbyte._serve.logprobs import TokenTexts
from halfbyte._serve.replies import ChatReply, CompletionReply, Reply
from halfbyte._serve.requests import MOST_CHOICES, ChatRequest, CompletionRequest, Request

MOST_ECHOED_SCORES = 1_000_000


@dataclass(frozen=True)
class Defaults:
    """The operator's settings, which a request's overrule."""

    generation_config: Mapping[str, Any]
    template_variables: Mapping[str, Any]
    drafts: int | None


class ServedModel:
    def __init__(self, model: LanguageModel, names: Sequence[str], max_context: int, defaults: Defaults) -> None:
        """It answers to all `names`, and goes by the first."""
        self.name, self.max_context = names[0], max_context
        self._model, self._names, self._defaults = model, names, defaults
        self._tokenizer = model._tokenizer
        self._texts, self._syntax = TokenTexts(self._tokenizer), model._syntax
        self._encoder: ChatEncoder | None = None
        self.why_no_chat = "this model has no chat template"
        if self._tokenizer.has_chat_template:
            try:
                self._variable_names = self._tokenizer.template_variables
                self._encoder = ChatEncoder(self._tokenizer, self.name)
                self.why_no_chat = ""
            except Error as error:
                self.why_no_chat = str(error)

    def default_settings(self) -> _core.GenerateSettings:
        """Those of a request that asks for one token and nothing else."""
        return self._settings(Request(max_tokens=1), 0)

    def require_name(self, name: str | None) -> None:
        if name is not None and name not in self._names:
            message = f"this server has the model {self.name!r}, not {name[:200]!r}"
            raise ApiError(404, message, param="model", code="model_not_found")

    def without_paths(self, message: str) -> str:
        """For a client, who knows the model only by its name. The model's path must be absolute."""
        paths = "|".join(re.escape(str(path)) for path in (self._model._path, self._model._folder))
        return re.sub(paths, lambda _: self.name, message)

    def chat(self, body: bytes) -> Reply:
        request = ChatRequest.parse(body)
        self.require_name(request.model)
        if self._encoder is None:
            raise Error(f"{self.why_no_chat}; use /v1/completions")
        if request.top_logprobs and not request.logprobs:
            raise bad("top_logprobs", "needs logprobs to be true")
        if request.max_completion_tokens is not None:
            request.max_tokens = request.max_completion_tokens
        messages = conversation.template_messages(request.messages, self._syntax)
        variables = conversation.template_variables(request, self._syntax, self._variable_names)
        ids = self._encoder.encode(messages, {**self._defaults.template_variables, **variables}, self.max_context + 1)
        self._require_room(ids, "messages")
        tools = {tool.function.name: tool.function.parameters or {} for tool in conversation.offered_tools(request)}
        choices = []
        for index in range(request.n):
            settings = self._settings(request, index, logprobs=request.top_logprobs if request.logprobs else None)
            if not request.ignore_eos:
                settings.stop_ids = [*settings.stop_ids, *self._syntax.stop_ids]
            parser, one_call = self._syntax.parser(ids, tools), not request.parallel_tool_calls
            reader = self._reader(request, ids, settings, parser, stops_at_call=one_call)
            choices.append(Choice(index, ids, settings, reader, scores_stop_token=False))
        return ChatReply(request, self.name, choices, self._texts)

    def completion(self, body: bytes) -> Reply:
        request = CompletionRequest.parse(body)
        self.require_name(request.model)
        if len(request.prompt.texts or request.prompt.ids) * request.n > MOST_CHOICES:
            raise bad("n", f"a request may ask for at most {MOST_CHOICES} choices over all its prompts")
        encode = partial(self._tokenizer.encode, most=self.max_context + 1, frees_gil=True)
        prompts = []
        for ids in request.prompt.ids or map(encode, request.prompt.texts):
            self._require_room(ids, "prompt")
            prompts.append(ids)
        scores_prompt = request.echo and request.logprobs is not None
        if scores_prompt and sum(map(len, prompts)) * request.n * (1 + (request.logprobs or 0)) > MOST_ECHOED_SCORES:
            raise bad("logprobs", f"a request may echo at most {MOST_ECHOED_SCORES:,} log-probabilities")
        needs_texts = request.echo or request.logprobs is not None
        texts = request.prompt.texts or [
            self._tokenizer.decode(ids, keep_special=True) if needs_texts else "" for ids in prompts
        ]
        choices: list[Choice] = []
        for ids in prompts:
            for draw in range(request.n):
                settings = self._settings(request, draw, logprobs=request.logprobs, prompt_logprobs=scores_prompt)
                reader = self._reader(request, ids, settings, Parser(), continues_prompt=True)
                choices.append(Choice(len(choices), ids, settings, reader, scores_stop_token=True))
        each_text = [text for text in texts for _ in range(request.n)]
        return CompletionReply(request, self.name, choices, self._texts, each_text)

    def _require_room(self, ids: Sequence[int], param: str) -> None:
        if len(ids) > self.max_context:
            reason = f"the prompt is longer than the maximum context length of {self.max_context} tokens"
            raise bad(param, reason, "context_length_exceeded")

    def _settings(self, request: Request, draw: int, **scoring: Any) -> _core.GenerateSettings:
        """Each `draw` for one prompt takes the next seed."""
        seed = secrets.randbits(63) if request.seed is None else request.seed + draw
        settings = _core.GenerateSettings(
            self._model._native,
            temperature=request.temperature,
            top_k=request.top_k and max(request.top_k, 0),
            top_p=request.top_p,
            min_p=request.min_p,
            seed=seed % 2**63,
            repetition_penalty=request.repetition_penalty,
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=[(int(token_id), bias) for token_id, bias in request.logit_bias.items()],
            generation_config=json.dumps(dict(self._defaults.generation_config)),
            max_tokens=request.max_tokens,
            drafts=self._defaults.drafts,
            **scoring,
        )
        if request.ignore_eos:
            settings.stop_ids = []
        return settings

    def _reader(
        self, request: Request, ids: list[int], settings: _core.GenerateSettings, parser: Parser, **options: Any
    ) -> AnswerReader:
        return AnswerReader(
            self._tokenizer, parser, ids, stop=request.stop, config_stops=settings.stop_strings, **options
        )
