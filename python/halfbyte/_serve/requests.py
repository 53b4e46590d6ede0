"""The bodies that the API takes. A parameter that is not here is refused by name, unless it asks for nothing."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_core import from_json

from halfbyte._core import MOST_TOP_TOKENS
from halfbyte._serve.errors import ApiError, bad

MOST_CHOICES = 128
_MOST_BRACKETS = 250_000  # parsing holds the GIL, and a million tokens of JSON in a prompt have fewer
Item = TypeVar("Item")
List = Annotated[list[Item], Field(fail_fast=True)]  # otherwise a million bad items would make a million errors
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**63)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=MOST_TOP_TOKENS)]


class _UnsupportedError(ValueError):
    def __init__(self, key: str, usual: tuple[object, ...]) -> None:
        super().__init__("only its default is supported" if usual else "this parameter is not supported")
        self.key = key


class _Object(BaseModel):
    """Null is the same as absent."""

    model_config = ConfigDict(strict=True)
    defaults: ClassVar[
        dict[str, tuple[object, ...]]
    ] = {}  # unsupported parameters, with the values that ask for nothing
    ignores_unknown: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _keep_supported(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("expected an object")
        fields = cls.model_fields
        for key, value in given.items():
            usual = cls.defaults.get(key, ())
            if not (key in fields or value is None or value in usual or (cls.ignores_unknown and not usual)):
                raise _UnsupportedError(key, usual)
        return {key: given[key] for key in fields if given.get(key) is not None}


class StreamOptions(_Object):
    defaults = {"include_obfuscation": (False,), "continuous_usage_stats": (False,)}
    include_usage: bool = False


class Request(_Object):
    """What both endpoints take. Open settings come from the model's generation config."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    max_tokens: Count | None = None
    stop: Annotated[List[Annotated[str, Field(max_length=256)]], Field(max_length=64)] = []
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    temperature: Annotated[float, Field(ge=0)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    # As in vLLM and llama.cpp.
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    ignore_eos: bool = False
    # Labels, which have no bearing on an answer.
    user: Any = None
    metadata: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        return [string for string in (stop if isinstance(stop, list) else [stop]) if string != ""]

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _limit_biases(cls, biases: Any) -> Any:
        if isinstance(biases, dict) and len(biases) > 1024:
            raise ValueError("expected at most 1,024 tokens")
        return biases

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if body.count(b"{") + body.count(b"[") > _MOST_BRACKETS:
            raise ApiError(413, f"the body has more than {_MOST_BRACKETS:,} opening brackets")
        try:
            document = from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(document)
        except ValidationError as errors:
            first = errors.errors(include_input=False, include_url=False)[0]
        cause = first.get("ctx", {}).get("error")
        path = [*first["loc"], cause.key] if isinstance(cause, _UnsupportedError) else first["loc"]
        raise bad(".".join(map(str, path)) or "the body", str(cause or first["msg"]))


class _Prompts(_Object):
    texts: List[str] = []
    ids: List[List[TokenId]] = []


class CompletionRequest(Request):
    defaults = {"best_of": (1,), "suffix": ("",)}
    prompt: _Prompts
    max_tokens: Count = 16
    echo: bool = False
    logprobs: TopCount | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        """One text, one list of token ids, or a list of either."""
        is_several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = prompt if is_several else [prompt]
        if len(prompts) > MOST_CHOICES:
            raise ValueError(f"expected at most {MOST_CHOICES} prompts")
        return {"texts" if isinstance(prompts[0], str) else "ids": prompts}


class Function(_Object):
    defaults = {"strict": (False,)}
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class _CalledFunction(_Object):
    ignores_unknown = True
    name: str
    arguments: str | dict[str, Any] = ""


class Call(_Object):
    ignores_unknown = True
    id: str = ""
    function: _CalledFunction


class ChatMessage(_Object):
    """Clients send an answer back with whatever they have noted on it."""

    ignores_unknown = True
    defaults = {"function_call": (None,), "audio": (None,), "images": ([],), "prefix": (False,), "partial": (False,)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    tool_calls: List[Call] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [
            part.get("text") if isinstance(part, dict) and part.get("type") == "text" else None for part in content
        ]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError('only parts of the form {"type": "text", "text": "..."} are supported')
        return "\n".join(map(str, texts))


class ChatRequest(Request):
    defaults = {
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none",),
    }
    messages: Annotated[List[ChatMessage], Field(min_length=1, max_length=10_000)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: Annotated[List[Tool], Field(max_length=1024)] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
