"""What clients of `halfbyte serve` see: their rate beside `bench`'s, a chat's later turns, and a long prompt's stall.

MODEL is a folder, and needs no tokenizer. Needs the extra [serve].
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path

from serving_common import CHAT, COMPLETIONS, Client, Stream, decode_rate, random_words, serving, with_word_tokenizer

import halfbyte

Words = Callable[[int], str]
TURNS = 10
BYSTANDERS = 4


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, metavar="MODEL")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--prompt-tokens", type=int, default=128, help="of each stream, and of each turn of the chat")
    parser.add_argument("--new-tokens", type=int, default=192)
    parser.add_argument("--long-tokens", type=int, default=30_000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--threads", type=int, default=0)
    return parser.parse_args()


def bench_rates(args: argparse.Namespace) -> dict[int, float]:
    model = halfbyte.load(args.model, threads=args.threads)
    bench = partial(model.bench, prompt_tokens=args.prompt_tokens, new_tokens=args.new_tokens, repeats=args.rounds)
    return {count: bench(batch=count, drafts=0)["decode_tokens_per_second"] for count in args.streams}


def client_rate(client: Client, words: Words, count: int, args: argparse.Namespace) -> float:
    def measure(new_tokens: int) -> list[Stream]:
        messages = ([{"role": "user", "content": words(args.prompt_tokens)}] for _ in range(count))
        return client.together(CHAT, [{"messages": each, "max_tokens": new_tokens} for each in messages])

    measure(args.new_tokens)  # as `bench` warms up
    return statistics.median(decode_rate(measure(args.new_tokens)) for _ in range(args.rounds))


def chat_turns(client: Client, words: Words, args: argparse.Namespace) -> list[Stream]:
    messages, turns = [], []
    for _ in range(TURNS):
        messages.append({"role": "user", "content": words(args.prompt_tokens)})
        turns.append(client.stream(CHAT, {"messages": messages, "max_tokens": 16}))
        messages.append({"role": "assistant", "content": turns[-1].text})
    return turns


def first_token_seconds(stream: Stream) -> float:
    return stream.times[0] - stream.sent


def long_prompt(client: Client, words: Words, args: argparse.Namespace) -> tuple[float, float]:
    """Its time to the first token, and the longest that another stream waits for a token meanwhile."""
    others = [Stream() for _ in range(BYSTANDERS)]
    body = {"messages": [{"role": "user", "content": words(args.long_tokens)}], "max_tokens": 1}
    with ThreadPoolExecutor(BYSTANDERS) as pool:
        runs = [pool.submit(client.stream, COMPLETIONS, {"prompt": words(8), "max_tokens": 10**9}, s) for s in others]

        def wait_for_tokens(after: float) -> None:
            while not all(stream.times and stream.times[-1] > after for stream in others):
                for run in filter(lambda run: run.done(), runs):
                    run.result()  # an endless stream ends only by failing
                time.sleep(0.01)

        try:
            wait_for_tokens(0)
            long = client.stream(CHAT, body)
            wait_for_tokens(long.times[0])
        finally:
            for stream in others:
                stream.should_leave = True
    gaps = (late - early for stream in others for early, late in pairwise(stream.times) if late > long.sent)
    return first_token_seconds(long), max(gaps)


def run(args: argparse.Namespace, folder: Path) -> None:
    words = partial(random_words, vocabulary=with_word_tokenizer(args.model, folder), draws=random.Random(0))
    alone = bench_rates(args)
    # Random weights repeat themselves, which drafts would turn into a speed that no real text has.
    flags = ("--batch", max(*args.streams, BYSTANDERS + 1), "--threads", args.threads, "--drafts", 0)
    with serving(folder, *flags) as (client, _):
        print(f"{'streams':>7}{'bench':>10}{'clients':>10}{'ratio':>7}   in tokens/s, over all streams", flush=True)
        for count in args.streams:
            rate = client_rate(client, words, count, args)
            print(f"{count:>7}{alone[count]:>10.1f}{rate:>10.1f}{rate / alone[count]:>7.3f}", flush=True)

        chats = [chat_turns(client, words, args) for _ in range(args.rounds + 1)]
        first, last = (statistics.median(first_token_seconds(chat[turn]) for chat in chats) for turn in (0, -1))
        usage = chats[-1][-1].usage
        cached = f"{usage['prompt_tokens_details']['cached_tokens']} of {usage['prompt_tokens']} tokens cached"
        print(f"first token of turn 1: {first * 1e3:.1f} ms; of turn {TURNS}: {last * 1e3:.1f} ms, ", end="")
        print(f"{last / first:.2f}x ({cached})", flush=True)

        seconds, stall = long_prompt(client, words, args)
        print(f"{args.long_tokens} prompt tokens: {seconds:.2f} s; the longest stall of other streams: {stall:.3f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        run(parse_arguments(), Path(temporary))
