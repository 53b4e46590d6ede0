"""What surrounds a language model's step: sampling against greedy decoding, drafts, and the scheduler's waits.

Random weights give flat logits, which are top-p's hardest case, and accept no drafts, so only a step's cost shows.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import halfbyte
from halfbyte import _core

SEQUENCES = 16
STEPS = 40
SAMPLINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k 20, top-p 0.95": {"temperature": 1, "top_k": 20, "top_p": 0.95},
    "top-p 0.95 alone": {"temperature": 1, "top_k": 0, "top_p": 0.95},
    "the first, with penalties": {"temperature": 1, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5},
    "greedy, with 5 log-probabilities": {"temperature": 0, "logprobs": 5},
}


class Clients:
    def __init__(self, model: halfbyte.LanguageModel) -> None:
        self._native = model._native
        self.scheduler = _core.Scheduler(self._native, SEQUENCES)
        self.times: dict[int, list[float]] = {}
        self._random = np.random.default_rng(0)

    def ids(self, count: int) -> list[int]:
        return self._random.integers(30_000, size=count).tolist()

    def ask(self, prompt: list[int], **options: Any) -> int:
        settings = _core.GenerateSettings(self._native, drafts=0, **options)
        settings.stop_ids = []
        request = self.scheduler.submit(prompt, settings)
        self.times[request] = [time.perf_counter()]
        return request

    def run(self, until: Callable[[], bool] = lambda: False) -> None:
        while self.scheduler.has_work() and not until():
            for event in self.scheduler.step():
                if event.error:
                    raise SystemExit(event.error)
                self.times[event.request].append(time.perf_counter())

    def waits(self, request: int) -> list[float]:
        """For the first token, and then for each after it."""
        return [later - earlier for earlier, later in itertools.pairwise(self.times[request])]


def compare_samplings(clients: Clients, sequences: int) -> None:
    greedy = 0.0
    for name, options in SAMPLINGS.items():
        requests = [clients.ask(clients.ids(8), max_tokens=STEPS, seed=seed, **options) for seed in range(sequences)]
        clients.run()
        step = statistics.median(clients.waits(requests[-1])[1:])
        greedy = greedy or step
        print(f"{sequences:2} sequences, {name:33} {1e3 * step:7.3f} ms a step, {greedy / step:.3f}x", flush=True)


def compare_drafts(model: halfbyte.LanguageModel) -> None:
    plain = 0.0
    for drafts in (0, 1, 3, 7):
        step = model.bench(prompt_tokens=256, new_tokens=STEPS, repeats=1, drafts=drafts)["step_seconds"]
        plain = plain or step
        print(f"{drafts} drafts: {1e3 * step:.3f} ms a step, {step / plain:.2f} plain ones", flush=True)


def time_a_chat(clients: Clients) -> None:
    for _ in range(2):  # the first chat loads kernels and grows the cache
        history, waits = clients.ids(100), []
        for _turn in range(10):
            request = clients.ask([*history, 1, 2, 3], max_tokens=8)
            clients.run()
            waits.append(clients.waits(request)[0])
            history += clients.ids(100)
    print(f"a chat's first token: {1e3 * waits[0]:.1f} ms in turn 1, {1e3 * waits[-1]:.1f} ms in turn 10")


def time_a_long_prompt(clients: Clients, tokens: int) -> None:
    stream = clients.ask(clients.ids(8))
    clients.run(lambda: len(clients.times[stream]) > 4)
    beside = clients.ask(clients.ids(tokens), max_tokens=1)
    clients.run(lambda: len(clients.times[beside]) > 1 and clients.times[stream][-1] > clients.times[beside][-1])
    clients.scheduler.cancel(stream)
    alone = clients.ask(clients.ids(tokens), max_tokens=1)
    clients.run()
    rates = [tokens / clients.waits(request)[0] for request in (alone, beside)]
    print(f"{tokens:,} prompt tokens: {rates[0]:,.0f} a second alone, and {rates[1]:,.0f} beside a stream,", end=" ")
    print(f"which waits at most {max(clients.waits(stream)[4:]):.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="such as the output of `halfbyte synth qwen-27b --to paro-mxfp4`")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--long-prompt", type=int, default=30_000, metavar="TOKENS")
    args = parser.parse_args()
    model = halfbyte.load(args.model, device=args.device)
    compare_drafts(model)
    clients = Clients(model)
    for sequences in (SEQUENCES, 1):
        compare_samplings(clients, sequences)
    time_a_chat(clients)
    time_a_long_prompt(clients, min(args.long_prompt, clients.scheduler.max_context - 1))


if __name__ == "__main__":
    main()
