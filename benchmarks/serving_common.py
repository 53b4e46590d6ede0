"""What the server's benchmarks share: a running server, a client that times a stream, and a tokenizer for any model."""

import http.client
import json
import os
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from common import HALFBYTE

PATIENCE = 300  # seconds
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# As in Qwen3.5's, a prompt ends in tokens that the next turn's history lacks.
_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }} {{ message.content }}<|end|>{% endfor %}"
    "<|start|>assistant <think></think>"
)
_TAGS = ("<|start|>", "<|end|>", "<think>", "</think>")
_ROLES = ("user", "assistant")
FIRST_WORD = len(_TAGS) + len(_ROLES)


def with_word_tokenizer(model: Path, folder: Path) -> int:
    """Links a model's files into `folder`, beside a tokenizer in which each id is a word. Returns their number."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (model / "config.json", *model.glob("*.safetensors*"), *model.glob("*quant*.json")):
        (folder / file.name).symlink_to(file.resolve())
    config = json.loads((model / "config.json").read_text())
    size: int = config.get("text_config", config)["vocab_size"]
    words = [*_TAGS, *_ROLES, *(f"w{token_id}" for token_id in range(FIRST_WORD, size))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    tokenizer = {
        "added_tokens": [{"id": token_id, "content": tag, **flags} for token_id, tag in enumerate(_TAGS)],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: i for i, word in enumerate(words)}, "unk_token": "user"},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    return size


def random_words(count: int, vocabulary: int, draws: random.Random) -> str:
    return " ".join(f"w{draws.randrange(FIRST_WORD, vocabulary)}" for _ in range(count))


@dataclass
class Stream:
    sent: float = 0
    times: list[float] = field(default_factory=list)  # of each chunk with a choice
    text: str = ""
    usage: dict[str, Any] = field(default_factory=dict)
    should_leave: bool = False


@dataclass
class Client:
    port: int

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)

    def ask(self, path: str, data: bytes | None = None) -> tuple[int, str]:
        with closing(self.connect()) as connection:
            connection.request("GET" if data is None else "POST", path, data)
            response = connection.getresponse()
            return response.status, response.read().decode()

    def stream(self, path: str, body: dict[str, Any], stream: Stream | None = None) -> Stream:
        """A greedy answer of exactly `max_tokens`. Other threads may watch `stream` grow, and end it."""
        stream = stream or Stream()
        usual = {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        data = json.dumps(usual | body).encode()
        with closing(self.connect()) as connection:
            stream.sent = time.perf_counter()
            connection.request("POST", path, data, {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise SystemExit(f"the server answered {response.status}: {response.read().decode()}")
                for line in response:
                    if stream.should_leave:
                        return stream
                    if line.startswith(b"data: {"):
                        _note(stream, json.loads(line[6:]))
        if stream.usage.get("completion_tokens") != body["max_tokens"]:
            raise SystemExit(f"asked for {body['max_tokens']} tokens, and got {stream.usage}")
        return stream

    def together(self, path: str, bodies: list[dict[str, Any]]) -> list[Stream]:
        with ThreadPoolExecutor(len(bodies)) as clients:
            return list(clients.map(lambda body: self.stream(path, body), bodies))


def _note(stream: Stream, chunk: dict[str, Any]) -> None:
    if "error" in chunk:
        raise SystemExit(f"the server ended a stream with {chunk['error']}")
    stream.usage = chunk.get("usage") or stream.usage
    for choice in chunk.get("choices", ()):
        stream.times.append(time.perf_counter())
        stream.text += choice.get("text") or choice.get("delta", {}).get("content") or ""


def decode_rate(streams: list[Stream]) -> float:
    """Tokens a second over all streams, from when the last has begun until the first ends.

    Like `bench`'s rate, it holds no prefill. A stream's chunks are taken to share its tokens equally.
    """
    start, end = max(stream.times[0] for stream in streams), min(stream.times[-1] for stream in streams)
    if end <= start:
        raise SystemExit("the streams did not overlap; ask for more new tokens")
    tokens = sum(
        sum(start < at <= end for at in stream.times)
        * (stream.usage["completion_tokens"] - 1)
        / (len(stream.times) - 1)
        for stream in streams
    )
    return tokens / (end - start)


@contextmanager
def stopping(process: "subprocess.Popen[Any]") -> Iterator[None]:
    with process:
        try:
            yield
        finally:
            process.terminate()


@contextmanager
def serving(model: object, *flags: object) -> Iterator[tuple[Client, dict[str, Any]]]:
    """`halfbyte serve` on a free port of the loopback address, and its report."""
    words = [*HALFBYTE, "serve", *map(str, (model, "--port", 0, "--json", *flags))]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, env=_without_key())
    with stopping(process):
        if not (process.stdout and (line := process.stdout.readline())):
            raise SystemExit("halfbyte serve did not start")
        report = json.loads(line)
        yield Client(urlsplit(report["url"]).port or 0), report


def _without_key() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "HALFBYTE_API_KEY"}
