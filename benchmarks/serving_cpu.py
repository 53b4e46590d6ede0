"""What clients see of an MXFP4 Llama of 500 M weights on the CPU: `halfbyte serve` beside llama.cpp's server.

Needs the extra [serve], `gguf`, `safetensors`, `torch`, and a `llama-server` that was built for this CPU.
"""

import argparse
import json
import random
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from common import synthesize
from cpu_common import interleave, parser_for, processor_name, run_in_folder
from gguf_twin import write_gguf
from serving_common import COMPLETIONS, PATIENCE, Client, decode_rate, serving, stopping, with_word_tokenizer

# llama.cpp runs in each of these, and its best figure counts.
PEERS = {"flash attention": ("--flash-attn", "on"), "plain attention": ("--flash-attn", "off")}
FIRST_WORD = 259  # in both vocabularies


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--llama-server", default="llama-server", metavar="PROGRAM")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    return parser.parse_args()


@contextmanager
def llama_server(gguf: Path, args: argparse.Namespace, *flags: str) -> Iterator[Client]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    slots = max(args.streams)
    words = ["--model", gguf, "--host", "127.0.0.1", "--port", client.port, "--threads", args.threads, *flags]
    words += ["--parallel", slots, "--ctx-size", slots * 2 * (args.prompt_tokens + args.new_tokens), "--cache-ram", 0]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([args.llama_server, *map(str, words)], stdout=log, stderr=log)
        with stopping(process):
            deadline = time.monotonic() + PATIENCE
            while not is_healthy(client):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"llama-server did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            log.seek(0)
            require_vector_kernels(log.read())
            yield client


def require_vector_kernels(log: str) -> None:
    """Packages are often built for the oldest x86-64, and then run at a tenth of llama.cpp's speed."""
    features = "".join(re.findall(r"CPU : (.*)", log)[:1])
    if not re.search("(AVX2|NEON) = 1", features):
        raise SystemExit(f"this llama-server has neither AVX2 nor NEON, so it is no fair peer: {features}")


def is_healthy(client: Client) -> bool:
    with suppress(ConnectionError):
        return client.ask("/health")[0] == 200
    return False


def require_same_model(ours: Client, theirs: Client, prompt: list[int]) -> None:
    """Both round activations, so a near tie may fall either way. Other weights would miss 20 of all the tokens."""
    body = {"prompt": prompt, "max_tokens": 1, "temperature": 0}
    reply = json.loads(ours.ask(COMPLETIONS, json.dumps(body | {"logprobs": 20}).encode())[1])
    likeliest = {word.strip() for word in reply["choices"][0]["logprobs"]["top_logprobs"][0]}
    if (word := theirs.stream(COMPLETIONS, body).text.strip()) not in likeliest:
        raise SystemExit(f"llama.cpp wrote {word!r}, which is none of {likeliest}")


def run(folder: Path, args: argparse.Namespace) -> None:
    model, gguf = synthesize("llama-500m", folder / "mxfp4", "--to", "mxfp4"), folder / "served-mxfp4.gguf"
    if not gguf.exists():
        write_gguf(model, gguf, torch.float16)
    draws = random.Random(0)
    with ExitStack() as servers:
        linked = Path(servers.enter_context(tempfile.TemporaryDirectory()))
        ids = range(FIRST_WORD, with_word_tokenizer(model, linked))

        def rates(client: Client, count: int) -> tuple[float, float]:
            prompts = [draws.choices(ids, k=args.prompt_tokens) for _ in range(count)]
            streams = client.together(
                COMPLETIONS, [{"prompt": each, "max_tokens": args.new_tokens} for each in prompts]
            )
            seconds = max(stream.times[-1] for stream in streams) - min(stream.sent for stream in streams)
            return decode_rate(streams), count * args.new_tokens / seconds

        flags = ("--device", "cpu", "--threads", args.threads, "--drafts", 0)
        clients = {"halfbyte": servers.enter_context(serving(linked, *flags))[0]}
        for name, peer_flags in PEERS.items():
            clients[name] = servers.enter_context(llama_server(gguf, args, *peer_flags))
            require_same_model(clients["halfbyte"], clients[name], draws.choices(ids, k=16))

        print(f"{processor_name()}, {args.threads} threads; {args.prompt_tokens} prompt tokens, {args.new_tokens} new")
        print(
            f"{f'new tokens/s, medians of {args.rounds}':<42}{'decode':>8}{'ratio':>7}{'with prefill':>14}{'ratio':>7}"
        )
        for count in args.streams:
            medians = interleave({name: partial(rates, client, count) for name, client in clients.items()}, args.rounds)
            best_decode, best_whole = (max(medians[name][figure] for name in PEERS) for figure in (0, 1))
            for name, (decode, whole) in medians.items():
                label = f"{count} at once, {f'llama.cpp, {name}' if name in PEERS else name}"
                print(f"{label:<42}{decode:>8.1f}{decode / best_decode:>7.2f}{whole:>14.1f}{whole / best_whole:>7.2f}")


if __name__ == "__main__":
    run_in_folder(run, parse_arguments())
