"""Thousands of mixed requests to `halfbyte serve`, with bad ones and clients that leave, on a tiny model.

Fails if a good request does not get the answer that it gets alone, or if the server's memory grows. Needs the extras
[serve] and [dev].
"""

import argparse
import json
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from serving_common import CHAT, COMPLETIONS, Client, random_words, serving, with_word_tokenizer

Request = tuple[str, dict[str, Any]]
ROUNDS = 10
# The allocator's slack. A request that left 1 KiB behind would pass it within the 4,000 after the warm-up.
MOST_GROWTH_BYTES = 4_000_000
BAD = (
    (b'{"prompt": ', 400),
    (b'{"prompt": "w9", "best_of": 3}', 400),
    (b'{"prompt": [[9], [999999999]], "max_tokens": 500, "stream": true}', 400),
    (b'{"prompt": "w9", "model": "other"}', 404),
    (json.dumps({"prompt": [9] * 40_000}).encode(), 400),
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL", nargs="?", help="a folder; default: a tiny random one")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=24)
    parser.add_argument("--seconds", type=int, default=600, help="the time after which it gives up")
    return parser.parse_args()


def tiny_model(folder: Path) -> Path:
    """The tests' Qwen3.5, which has both attention and delta nets."""
    sys.path.append(str(Path(__file__).parents[1] / "tests" / "python"))
    from tiny_language import HYBRID, write_model

    return write_model(folder, **HYBRID, max_position_embeddings=32_768)


def good_request(draws: random.Random, vocabulary: int) -> Request:
    opening = random_words(draws.choice((0, 40)), vocabulary, random.Random(0))  # shared, as a system message is
    text = f"{opening} {random_words(draws.choice((1, 5, 30, 150)), vocabulary, draws)}"
    body = {"max_tokens": draws.randint(1, 12), "temperature": draws.choice((0, 1)), "seed": draws.randrange(99)}
    body |= {"stream": draws.random() < 0.5, "stop": draws.choice((None, "7 w")), "n": draws.choice((1, 1, 1, 2))}
    if draws.random() < 0.5:
        return CHAT, body | {"messages": [{"role": "user", "content": text}]}
    return COMPLETIONS, body | {"prompt": text} | draws.choice(({}, {}, {"echo": True, "logprobs": 2}))


def answer(client: Client, request: Request) -> dict[int, tuple[str, str]]:
    """Each choice's text and finish reason."""
    path, body = request
    status, text = client.ask(path, json.dumps(body).encode())
    if status != 200 or (body["stream"] and not text.endswith("data: [DONE]\n\n")):
        raise SystemExit(f"a good request got {status}: {text[-300:]}")
    choices: dict[int, tuple[str, str]] = {}
    for reply in re.findall(r"data: (\{.*)", text) if body["stream"] else [text]:
        for choice in json.loads(reply)["choices"]:
            piece = choice.get("text") or choice.get("delta", choice.get("message", {})).get("content") or ""
            choices[choice["index"]] = choices.get(choice["index"], ("",))[0] + piece, choice["finish_reason"]
    return choices


def leave(client: Client, request: Request, draws: random.Random) -> None:
    """In mid-body, at once, or after the first token."""
    path, body = request
    data, moment = json.dumps(body | {"max_tokens": 10**6, "ignore_eos": True}).encode(), draws.randrange(3)
    with closing(client.connect()) as connection:
        connection.request("POST", path, data[:-1] if moment == 0 else data, {"Content-Length": str(len(data))})
        if moment == 2 and body["stream"]:
            with connection.getresponse() as response:
                response.readline()
        elif moment == 2:
            time.sleep(0.02)


def act(client: Client, known: list[tuple[Request, Any]], deadline: float, seed: int) -> str:
    if time.monotonic() > deadline:
        raise SystemExit("out of time")
    draws = random.Random(seed)
    kind, (request, expected) = draws.choices(("good", "bad", "left"), (7, 1.5, 1.5))[0], draws.choice(known)
    if kind == "left":
        leave(client, request, draws)
    elif kind == "bad":
        data, status = draws.choice(BAD)
        if (got := client.ask(COMPLETIONS, data))[0] != status:
            raise SystemExit(f"a bad request got {got}, not {status}")
    elif (answered := answer(client, request)) != expected:
        raise SystemExit(f"{request} got {answered}, but alone {expected}")
    return kind


def idle_metrics(client: Client, places: int, deadline: float) -> dict[str, float]:
    while time.monotonic() < deadline:
        samples = (line.rsplit(" ", 1) for line in client.ask("/metrics")[1].splitlines() if line[0] != "#")
        metrics = {name.removeprefix("halfbyte_"): float(value) for name, value in samples}
        if (metrics["running"], metrics["waiting"], metrics["free_places"]) == (0, 0, places):
            return metrics
        time.sleep(0.05)
    raise SystemExit("a request still holds its place")


def run(args: argparse.Namespace, folder: Path) -> None:
    deadline, draws = time.monotonic() + args.seconds, random.Random(0)
    vocabulary = with_word_tokenizer(args.model or tiny_model(folder / "model"), folder / "served")
    flags = ("--device", "cpu", "--threads", 1, "--batch", 16, "--queue", 240, "--cache-memory", "8M")
    with serving(folder / "served", *flags) as (client, _), ThreadPoolExecutor(args.clients) as pool:
        known = [
            (request, answer(client, request)) for request in (good_request(draws, vocabulary) for _ in range(200))
        ]
        kinds: Counter[str] = Counter()
        resident = []
        for round_ in range(ROUNDS):
            kinds.update(pool.map(partial(act, client, known, deadline), range(round_, args.requests, ROUNDS)))
            metrics = idle_metrics(client, 256, deadline)
            resident.append(metrics["process_resident_memory_bytes"])
            held = f"{resident[-1] / 1e6:.1f} MB resident, {metrics['process_open_fds']:.0f} open files"
            print(f"{kinds.total():>6} requests: {held}, {metrics['evictions_total']:.0f} evictions", flush=True)
    growth = resident[-1] - resident[1]
    print(f"{dict(kinds)}: every answer was right, and memory grew by {growth / 1e6:.1f} MB after the first fifth")
    if growth > MOST_GROWTH_BYTES:
        raise SystemExit("the server's memory grows")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run(parse_arguments(), Path(temporary))
