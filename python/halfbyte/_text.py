"""Between text and token ids: the tokenizer, the chat template and streaming."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from halfbyte._chat_template import ChatTemplate, TemplateError
from halfbyte._core import Error
from halfbyte._pieces import encode_in_pieces

Message = Mapping[str, Any]

# Eight characters for each token of a context of a million.
LONGEST_PROMPT = 8_000_000

# Chat templates, by model_type, for releases that come without one.
_OWN_TEMPLATES = {"deepseek_v4": "_deepseek_v4.jinja"}

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("chat_template.jinja", "chat_template.json", "config.json"),
)


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, without any byte-order mark and with every kind of line ending as a newline."""
    if b"\0" in data:
        raise Error(f"{origin} holds zero bytes, so it is binary or UTF-16; save it as UTF-8")
    try:
        # Files that were joined have a mark at the start of each.
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read().replace("\n\ufeff", "\n")
    except UnicodeDecodeError as error:
        cause = "it may be UTF-16 or in a Windows code page"
        raise Error(f"{origin} is not UTF-8 text (at byte {error.start}): {cause}; save it as UTF-8") from None


def read_text(path: Path) -> str:
    return decode_text(path.read_bytes(), path)


def filled_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def read_tokenizer_files(folder: Path) -> dict[str, bytes]:
    """Read when a model is loaded and parsed when needed, so that a folder replaced meanwhile changes nothing."""
    return {name: (folder / name).read_bytes() for name in _TOKENIZER_FILES if (folder / name).is_file()}


def limit_prompt(text: str) -> str:
    if len(text) > LONGEST_PROMPT:
        raise Error(f"the prompt has {len(text):,} characters, and the limit is {LONGEST_PROMPT:,}")
    return text


def parse_tokenizer(source: str) -> Any:
    """Without the truncation and padding that calibration scripts often save, which would change a prompt silently."""
    import tokenizers

    tokenizer: Any = tokenizers.Tokenizer.from_str(source)
    if hasattr(tokenizer, "compile"):  # tokenizers 1.0 and later
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile()
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def encode_text(tokenizer: Any, text: str, most: int | None = None, *, frees_gil: bool = False) -> list[int]:
    """The first `most` ids, with no special tokens around them. Only as much text as they need is tokenised.

    The library frees the GIL only for a batch, but then also starts threads, which a later fork does not survive.
    """

    def encode(piece: str) -> list[int]:
        if frees_gil:
            return list(tokenizer.encode_batch([piece], add_special_tokens=False)[0].ids)
        return list(tokenizer.encode(piece, add_special_tokens=False).ids)

    return list(islice(chain.from_iterable(encode_in_pieces(encode, text)), most))


class Tokenizer:
    """The tokenizer and chat template in a model's folder."""

    def __init__(self, folder: Path, files: Mapping[str, bytes] | None = None) -> None:
        self._folder, self._files = folder, read_tokenizer_files(folder) if files is None else files
        path = folder / "tokenizer.json"
        if path.name not in self._files:
            raise Error(f"{path} does not exist, and text needs it; copy it from the model's original repository")
        source = self._text(path.name)
        self._settings = self._read_settings("special_tokens_map.json") | self._read_settings("tokenizer_config.json")
        try:
            self._tokenizer = parse_tokenizer(source)
            self._missing = [token for token in self._declared_tokens() if self.token_id(token["content"]) is None]
            if self._missing:
                self._tokenizer = parse_tokenizer(json.dumps(self.description()))
        except Exception as error:  # the library has no narrower type
            raise Error(f"{path} is not a tokenizer: {error}") from None

    def _text(self, name: str) -> str:
        return decode_text(self._files[name], self._folder / name)

    def _read_settings(self, name: str) -> dict[str, Any]:
        if name not in self._files:
            return {}
        try:
            settings = json.loads(self._text(name))
        except (ValueError, RecursionError) as error:
            raise Error(f"{self._folder / name} is not valid JSON: {error}") from None
        if not isinstance(settings, dict):
            raise Error(f"{self._folder / name} should hold a JSON object")
        return settings

    def _declared_tokens(self) -> list[dict[str, Any]]:
        """tokenizer_config.json may add tokens that tokenizer.json lacks."""
        usual = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
        declared = {int(index): token for index, token in (self._settings.get("added_tokens_decoder") or {}).items()}
        return [usual | declared[index] | {"id": index} for index in sorted(declared)]

    def description(self) -> dict[str, Any]:
        """What tokenizer.json holds, with all added tokens."""
        description: dict[str, Any] = json.loads(self._text("tokenizer.json"))
        return description | {"added_tokens": [*description.get("added_tokens", ()), *self._missing]}

    def token_id(self, spelling: str) -> int | None:
        token_id: int | None = self._tokenizer.token_to_id(spelling)
        return token_id

    def spelling(self, token_id: int) -> str:
        """As in the vocabulary, which may write a byte as `Ġ` or `<0x20>`."""
        return str(self._tokenizer.id_to_token(token_id) or "")

    def encode(
        self, text: str, *, add_special: bool = True, most: int | None = None, frees_gil: bool = False
    ) -> list[int]:
        """With `most`, only that many ids."""
        if surrogate := re.search("[\ud800-\udfff]", text):
            raise Error(f"the text is not valid Unicode at character {surrogate.start()}")
        opening, closing = self._frame if add_special else ([], [])
        return [*opening, *encode_text(self._tokenizer, text, most, frees_gil=frees_gil), *closing][:most]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before and after every text."""
        bare, framed = (list(self._tokenizer.encode("a", add_special_tokens=add).ids) for add in (False, True))
        start = next((i for i in range(len(framed)) if framed[i : i + len(bare)] == bare), 0)
        return framed[:start], framed[start + len(bare) :]

    def decode(self, ids: Sequence[int], *, keep_special: bool = False) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not keep_special))

    def opening_id(self) -> int | None:
        """The token that `encode` puts before every text, if any."""
        return next(iter(self._frame[0]), None)

    def end_id(self) -> int | None:
        token = self.special_tokens().get("eos_token")
        return None if token is None else self.token_id(token)

    @property
    def has_chat_template(self) -> bool:
        return self.template_source is not None

    def require_chat_template(self) -> None:
        if self.template_source is None:
            raise Error(f"{self._folder} has no chat template, so it can only continue a plain prompt")

    def render_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> str:
        """The conversation as the model was trained to see it, up to the start of its next answer."""
        self.require_chat_template()
        given = {"tools": None, "documents": None, **self.special_tokens(), **(variables or {})}
        try:
            return self._template.render(given | {"messages": list(messages), "add_generation_prompt": True})
        except Exception as error:  # also a variable that cannot be sent to the template's process
            raise Error(f"the chat template of {self._folder} failed: {error}") from None

    @cached_property
    def template_variables(self) -> frozenset[str]:
        """The names of those that the chat template reads."""
        try:
            return self._template.variables()
        except TemplateError as error:
            raise Error(f"the chat template of {self._folder} failed: {error}") from None

    def special_tokens(self) -> dict[str, str]:
        named = {name: token for name, token in self._settings.items() if name.endswith("_token")}
        spelled = {name: token.get("content") if isinstance(token, dict) else token for name, token in named.items()}
        return {name: token for name, token in spelled.items() if isinstance(token, str)}

    @cached_property
    def template_source(self) -> str | None:
        if "chat_template.jinja" in self._files:
            return self._text("chat_template.jinja")
        source = self._settings.get("chat_template") or self._read_settings("chat_template.json").get("chat_template")
        if isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict) and entry.get("name") == "default")
            source = next(named, {}).get("template", source)
        if source is not None and not isinstance(source, str):
            raise Error(f"{self._folder}: chat_template should be a string, or a list with one named 'default'")
        if source is None:
            own = _OWN_TEMPLATES.get(str(self._read_settings("config.json").get("model_type")))
            return own and read_text(Path(__file__).with_name(own))
        return source

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.template_source or "", LONGEST_PROMPT)


class TextStream:
    """Turns tokens into text as they come, holding back the bytes of a character until it is whole.

    A token's text can depend on its neighbour (a leading space is dropped at the start of a text), so each piece is
    decoded behind the one before it. `context` is the text that the first piece follows.
    """

    _INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
    _MOST_HELD = 16
    _LONGEST_CONTEXT = 1024
    _LONGEST_CHARACTER = 4  # in tokens

    def __init__(self, tokenizer: Tokenizer, context: Sequence[int] = ()) -> None:
        self._decode = tokenizer.decode
        self._shown = list(context[-self._LONGEST_CONTEXT :])
        self._held: list[int] = []

    def push(self, token_id: int) -> str:
        self._held.append(token_id)
        piece = self._text_of(self._held)
        if not piece or piece.endswith(self._INCOMPLETE):
            return self._release_oldest(piece) if len(self._held) > self._MOST_HELD else ""
        self._shown, self._held = self._held, []
        return piece

    def finish(self) -> str:
        """What is still held; a character that was cut short comes as U+FFFD."""
        piece = self._text_of(self._held)
        self._held = []
        return piece

    def _release_oldest(self, whole: str) -> str:
        """Otherwise a long run of special tokens or bad bytes would be decoded again for each new one."""
        # Twice, since a decoder may drop a space that stands alone.
        self._held = [token_id for token_id in self._held if self._decode([token_id] * 2)]
        oldest, rest = self._held[: -self._LONGEST_CHARACTER], self._held[-self._LONGEST_CHARACTER :]
        piece = self._text_of(oldest)
        if not piece or piece + self._decode(rest) != whole:  # the cut would go through a character
            return ""
        self._shown, self._held = oldest, rest
        return piece

    def _text_of(self, held: list[int]) -> str:
        before, whole = self._decode(self._shown), self._decode(self._shown + held)
        # Some decoders spoil a whole run of byte tokens for one bad byte, and so the text already shown.
        return whole.removeprefix(before) if whole.startswith(before) else self._decode(held)


class StopStrings:
    """As in transformers, a string counts if it ends in a new token. It may begin in the prompt."""

    def __init__(self, tokenizer: Tokenizer, strings: Sequence[str], prompt_ids: Sequence[int]) -> None:
        self._tokenizer, self._strings = tokenizer, strings
        self._reach = max(len(string.encode()) for string in strings) + 4  # tokens, with a cut character before them
        self._tail = list(prompt_ids[-self._reach :])

    def completes(self, token_id: int) -> bool:
        before = self._tokenizer.decode(self._tail, keep_special=True)
        after = self._tokenizer.decode([*self._tail, token_id], keep_special=True)
        self._tail = [*self._tail, token_id][-self._reach :]
        old = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))
        return any(string in after[max(0, old - len(string) + 1) :] for string in self._strings)
