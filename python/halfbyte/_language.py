"""Language models."""

import json
import operator
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from halfbyte import _core
from halfbyte._answers.parts import Parser, Part, Text, text_of
from halfbyte._answers.reader import AnswerReader
from halfbyte._answers.syntax import Syntax
from halfbyte._calls import Layer, Progress, Report, folder_of, refuse_unknown
from halfbyte._core import Error
from halfbyte._text import Message, Tokenizer, limit_prompt, read_tokenizer_files

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Prompt = str | Sequence[Message] | Iterable[int]


class BatchOptions(TypedDict, total=False):
    """See `LanguageModel.generate_batch`."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    drafts: int | None
    seed: int
    stop: str | Sequence[str] | None
    generation_config: Mapping[str, Any] | None
    template_variables: Mapping[str, Any] | None
    progress: Progress | None


class GenerateOptions(BatchOptions, total=False):
    """See `LanguageModel.generate`."""

    on_text: Callable[[str], object] | None
    on_reasoning: Callable[[str], object] | None


class LanguageModel:
    """A language model on its device, from `halfbyte.load`. Threads may share it; their calls take turns.

    Each job returns what its command prints under `--json`.
    """

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        asked: _core.LoadOptions,
        progress: Progress | None = None,
        loras: Sequence[tuple[str, float]] = (),
    ) -> None:
        self._path = Path(checkpoint.path())
        self._folder = folder_of(self._path)
        self._tokenizer_files = read_tokenizer_files(self._folder)
        self._native = _core.LanguageModel(checkpoint, asked, progress, loras)
        self._lock = threading.RLock()

    def __repr__(self) -> str:
        with self._lock:
            run = self._native.describe_run()
        return f"<halfbyte.LanguageModel {self._path} on {run['device']}, {run['dtype']}, {run['precision']}>"

    def generate(self, prompt: Prompt, *, raw: bool = False, **options: Unpack[GenerateOptions]) -> Report:
        """Answers `prompt`, until the model stops or `max_tokens` are written.

        A string is a user's message, or, with `raw` or without a chat template, a text to continue. A list of
        `{"role": ..., "content": ...}` is a conversation. Token ids are continued as they are and need no tokenizer;
        without one, "text" is None.

        The model's generation_config.json applies, under the keys of `generation_config` and then the named options.
        `seed` defaults to 0. `on_text` gets the answer piece by piece. `template_variables` go to the chat template,
        such as Qwen3's `enable_thinking`. The text ends before the first of the strings `stop`. gpt-oss's reasoning is
        no part of it, and goes to "reasoning" and `on_reasoning`.

        `logit_bias` maps token ids to what is added to their logits. With `logprobs=n`, "logprobs" has each new token's
        log-probability and those of the n likeliest. `drafts` is how many guessed tokens a step verifies; by default,
        as many as pay.
        """
        with self._lock:
            return self._generate(_core.Generator(self._native), prompt, raw, options)[0]

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        *,
        raw: bool = False,
        batch: int = 16,
        per_prompt: Sequence[BatchOptions] | None = None,
        **options: Unpack[BatchOptions],
    ) -> Report:
        """Answers each prompt as `generate` would, decoding up to `batch` of them together.

        "generations" holds their reports, in the prompts' order. `progress` counts the answers that have ended.
        `per_prompt` has, for each prompt, options that overrule the others.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts is one string; pass a list of prompts")
        prompts = list(prompts)
        overrides = [BatchOptions()] * len(prompts) if per_prompt is None else per_prompt
        if len(overrides) != len(prompts):
            raise Error(f"per_prompt has {len(overrides)} entries for {len(prompts)} prompts")
        for each in (options, *overrides):
            refuse_unknown(each, BatchOptions)
        with self._lock:
            answers = [
                _Answer(self, prompt, raw, options | own) for prompt, own in zip(prompts, overrides, strict=True)
            ]
            reports = _core.generate_batch(
                self._native,
                [answer.prompt_ids for answer in answers],
                [answer.settings for answer in answers],
                batch,
                lambda index, token_id: answers[index].push(token_id),
                options.get("progress"),
            )
            generations = [answer.finish(report) for answer, report in zip(answers, reports, strict=True)]
            return {"generations": generations, "run": self._native.describe_run()}

    def chat(self, *, system: str | None = None) -> "Chat":
        """Starts a conversation, which keeps its cache from turn to turn."""
        return Chat(self, system)

    def perplexity(
        self,
        text: str | Iterable[int],
        *,
        reference: "LanguageModel | None" = None,
        context: int | None = None,
        max_tokens: int | None = None,
        progress: Progress | None = None,
    ) -> Report:
        """Scores a text or token ids in windows of `context` tokens, with the KL divergence from any `reference`."""
        if max_tokens is not None and max_tokens < 1:
            raise Error(f"max_tokens must be at least 1, not {max_tokens}")
        most = None if max_tokens is None else max_tokens + 1
        ids = self._tokenizer.encode(text, most=most) if isinstance(text, str) else _token_ids(text)[:most]
        opening_id = self._tokenizer.opening_id() if isinstance(text, str) else None
        if reference and isinstance(text, str) and reference._has_tokenizer:
            theirs = reference._tokenizer.encode(text, most=most)
            if theirs[: len(ids)] != ids:
                raise Error(f"{self._path} and {reference._path} split this text into different tokens")
        with ExitStack() as held:
            for model in sorted({self, reference or self}, key=id):
                held.enter_context(model._lock)
            native = reference._native if reference else None
            return dict(self._native.perplexity(ids, context or 0, opening_id, native, progress))

    def bench(
        self,
        *,
        prompt_tokens: int = 512,
        new_tokens: int = 128,
        repeats: int = 3,
        batch: int = 1,
        drafts: int = 0,
        progress: Progress | None = None,
    ) -> Report:
        """Measures prefill and decode speed, summed over `batch` sequences, and memory. Each step verifies `drafts`."""
        with self._lock:
            return dict(self._native.bench(prompt_tokens, new_tokens, repeats, batch, drafts, progress))

    def logits(self, token_ids: Iterable[int]) -> "NDArray[np.float32]":
        """[tokens, vocabulary]: row i predicts the token after `token_ids[i]`."""
        with self._lock:
            logits: NDArray[np.float32] = self._native.logits(_token_ids(token_ids), None)
        return logits

    def layer_names(self) -> list[str]:
        """The names that `layer` takes."""
        return self._native.layers()

    def layer(self, *names: str) -> Layer:
        """A copy of one linear layer, or of several that read the same input, running as this model does."""
        native = _core.SingleLayer(self._native, names)
        return Layer(native, native.weight, threading.Lock())

    @property
    def _has_tokenizer(self) -> bool:
        return "tokenizer.json" in self._tokenizer_files

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder, self._tokenizer_files)

    @cached_property
    def _syntax(self) -> Syntax:
        return Syntax(self._tokenizer)

    def _encode(self, prompt: Any, raw: bool, variables: Mapping[str, Any] | None) -> tuple[list[int], bool]:
        """The prompt's ids, and whether it went through the chat template."""
        if isinstance(prompt, str):
            if raw or not self._tokenizer.has_chat_template:
                return self._tokenizer.encode(limit_prompt(prompt)), False
            prompt = [{"role": "user", "content": prompt}]
        items = list(prompt)
        if items and isinstance(items[0], Mapping):
            return self._tokenizer.encode(self._tokenizer.render_chat(items, variables), add_special=False), True
        return _token_ids(items), False

    def _generate(
        self, generator: _core.Generator, prompt: Any, raw: bool, options: GenerateOptions
    ) -> "tuple[Report, _Answer]":
        refuse_unknown(options, GenerateOptions)
        answer = _Answer(self, prompt, raw, options, options.get("on_text"), options.get("on_reasoning"))
        report = generator.generate(answer.prompt_ids, answer.settings, answer.push, options.get("progress"))
        return {**answer.finish(report), "run": self._native.describe_run()}, answer


class _Answer:
    """What one prompt asks of the model, and the text that comes back."""

    def __init__(
        self,
        model: LanguageModel,
        prompt: Prompt,
        raw: bool,
        options: BatchOptions,
        on_text: Callable[[str], object] | None = None,
        on_reasoning: Callable[[str], object] | None = None,
    ) -> None:
        self._model = model
        self.prompt_ids, is_chat = model._encode(prompt, raw, options.get("template_variables"))
        biases = options.get("logit_bias") or {}
        if not -(2**63) <= (seed := options.get("seed", 0)) < 2**63:
            raise Error(f"the seed must be from -2^63 to 2^63 - 1, not {seed}")
        self.settings = _core.GenerateSettings(
            model._native,
            temperature=options.get("temperature"),
            top_k=options.get("top_k"),
            top_p=options.get("top_p"),
            min_p=options.get("min_p"),
            seed=seed,
            repetition_penalty=options.get("repetition_penalty"),
            presence_penalty=options.get("presence_penalty") or 0,
            frequency_penalty=options.get("frequency_penalty") or 0,
            logit_bias=list(zip(_token_ids(biases), biases.values(), strict=True)),
            generation_config=json.dumps(dict(options.get("generation_config") or {})),
            max_tokens=options.get("max_tokens"),
            logprobs=options.get("logprobs"),
            drafts=options.get("drafts"),
        )
        if is_chat:
            self.settings.stop_ids = [*self.settings.stop_ids, *model._syntax.stop_ids]
        stop = options.get("stop")
        self.stop = [stop] if isinstance(stop, str) else list(stop or ())
        self._has_channels = is_chat and model._syntax.has_channels
        self._reader = None
        if model._has_tokenizer or self.stop or self.settings.stop_strings:
            self._reader = AnswerReader(
                model._tokenizer,
                model._syntax.parser(self.prompt_ids) if self._has_channels else Parser(),
                self.prompt_ids,
                continues_prompt=not is_chat,
                stop=self.stop,
                config_stops=self.settings.stop_strings,
            )
        self.ids: list[int] = []  # without a stop token
        self._parts: list[Part] = []
        self._listeners = {"content": on_text, "reasoning": on_reasoning}

    def push(self, token_id: int) -> bool:
        """Returns whether to go on."""
        self.ids.append(token_id)
        if not self._reader:
            return True
        self._emit(self._reader.push(token_id))
        return not self._reader.is_stopped

    def finish(self, report: Report) -> Report:
        if self._reader:
            self._emit(self._reader.finish())
        if report["finish_reason"] == "caller":
            report["finish_reason"] = "stop"
        for token in report.get("logprobs", ()):
            for entry in (token, *token["top"]):
                entry["text"] = self._text_of(entry["id"])
        reasoning = {"reasoning": text_of(self._parts, "reasoning")} if self._has_channels else {}
        return {"text": text_of(self._parts, "content") if self._reader else None, **reasoning, **report}

    def _text_of(self, token_id: int) -> str | None:
        return self._model._tokenizer.decode([token_id], keep_special=True) if self._model._has_tokenizer else None

    def _emit(self, parts: list[Part]) -> None:
        self._parts += parts
        for part in parts:
            if isinstance(part, Text) and (listener := self._listeners[part.field]):
                listener(part.text)


class Chat:
    """A conversation with a model. `messages` is its history, and may be edited between turns."""

    messages: list[Message]

    def __init__(self, model: LanguageModel, system: str | None) -> None:
        model._tokenizer.require_chat_template()
        self.messages = [] if system is None else [{"role": "system", "content": system}]
        self._model = model
        with model._lock:
            self._generator = _core.Generator(model._native, is_chat=True)

    def send(self, text: str, **options: Unpack[GenerateOptions]) -> Report:
        """Adds the user's `text` and the model's answer. A turn that fails or is interrupted adds nothing."""
        with self._model._lock:
            asked = [*self.messages, {"role": "user", "content": text}]
            report, answer = self._model._generate(self._generator, asked, False, options)
            self.messages = [*asked, self._model._syntax.answer_message(answer.prompt_ids, answer.ids, answer.stop)]
        return report


def _token_ids(values: Iterable[Any]) -> list[int]:
    ids = [operator.index(value) for value in values]
    if wrong := [value for value in ids if not 0 <= value < 2**31]:
        raise Error(f"{wrong[0]} is no token id")
    return ids
