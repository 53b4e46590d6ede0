"""Prefill and decode of a language model on the CPU: halfbyte's w4a8 beside llama.cpp's MXFP4.

The model is a Llama of 500 M weights, or with `--experts` a few layers of Qwen3-30B-A3B.

Needs `gguf`, `safetensors`, `torch`, and `llama-cpp-python` built from source on this machine.
"""

import argparse
import json
import shutil
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from checks import relative_error
from common import synthesize
from cpu_common import MemoryReader, check, interleave, parser_for, processor_name, run_in_folder
from gguf_twin import read_tensors, write_gguf
from llama_cpp_peer import LlamaCpp, Settings, build_description
from numpy.typing import NDArray
from safetensors.torch import save_file

import halfbyte

FORMATS = ("mxfp4", "nvfp4")
# llama.cpp runs in each of these, and its best prefill and its best decode count, even if they are not the same run.
PEERS = {
    "bf16 head, batches of 128": (torch.bfloat16, Settings(flash_attention=False, batch_rows=128)),
    "f16 head, flash attention": (torch.float16, Settings(flash_attention=True, batch_rows=512)),
    "f16 head, plain attention": (torch.float16, Settings(flash_attention=False, batch_rows=512)),
}
# Activations in 8 bits move each layer's output by 0.6%. A wrong scale or row order moves the logits by about 100%.
LOGIT_BOUND = 0.05
QWEN_LAYERS, KEPT_LAYERS = 48, 4


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--experts", action="store_true")
    return parser.parse_args()


def synthesize_qwen(path: Path, format_name: str) -> Path:
    """The vocabulary shrinks with the layers, so that the head has the share of a step that it has in the model."""
    if path.exists():
        return path
    whole = synthesize("qwen3-30b-a3b", path.with_suffix(".whole"), "--to", format_name, "--layers", KEPT_LAYERS)
    config, tensors = json.loads((whole / "config.json").read_text()), read_tensors(whole)
    config["vocab_size"] = config["vocab_size"] * KEPT_LAYERS // QWEN_LAYERS // 128 * 128
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][: config["vocab_size"]]
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(config))
    shutil.rmtree(whole)
    return path


def load_peer(checkpoint: Path, name: str, args: argparse.Namespace) -> LlamaCpp:
    dense_dtype, settings = PEERS[name]
    path = checkpoint.with_name(f"{checkpoint.name}-{str(dense_dtype).removeprefix('torch.')}.gguf")
    if not path.exists():
        write_gguf(checkpoint, path, dense_dtype)
    return LlamaCpp(path, settings, args.threads, args.prompt_tokens + args.new_tokens)


def last_rows(model: halfbyte.LanguageModel, prompts: list[list[int]]) -> list[NDArray[np.float32]]:
    return [model.logits(prompt)[-1] for prompt in prompts]


def our_rates(model: halfbyte.LanguageModel, args: argparse.Namespace) -> tuple[float, float]:
    report = model.bench(prompt_tokens=args.prompt_tokens, new_tokens=args.new_tokens, repeats=1)
    return report["prefill_tokens_per_second"], report["decode_tokens_per_second"]


def step_bytes(model: halfbyte.LanguageModel, args: argparse.Namespace) -> float:
    """What a decode step reads on average: every weight, as the head is tied, and the filled part of the cache."""
    report = model.bench(prompt_tokens=255, new_tokens=1, repeats=1)
    return float(report["weight_bytes"] + report["cache_bytes"] / 256 * (args.prompt_tokens + args.new_tokens / 2))


def run(folder: Path, args: argparse.Namespace) -> None:
    if args.experts:
        paths = {name: synthesize_qwen(folder / f"qwen-{name}", name) for name in FORMATS}
    else:
        paths = {name: synthesize("llama-500m", folder / name, "--to", name) for name in FORMATS}
    load = partial(halfbyte.load, device="cpu", threads=args.threads)
    ours = {name: load(path, precision="w4a8") for name, path in paths.items()}
    peers = {name: load_peer(paths["mxfp4"], name, args) for name in PEERS}
    vocabulary = json.loads((paths["mxfp4"] / "config.json").read_text())["vocab_size"]
    prompt = np.random.default_rng(0).integers(vocabulary, size=args.prompt_tokens).tolist()

    print(f"{processor_name()}, {args.threads} threads; {build_description()}")
    # With experts, rounding changes a token's choice now and then, so the median of many short prompts counts.
    samples = [prompt[first : first + 2] for first in range(15)] if args.experts else [prompt[:16]]
    exact = {name: last_rows(load(path, precision="w4a16", dtype="f32"), samples) for name, path in paths.items()}
    for name, model in ours.items():
        errors = map(relative_error, last_rows(model, samples), exact[name])
        check(f"halfbyte {name} against w4a16", statistics.median(errors), LOGIT_BOUND)
    for name, peer in peers.items():
        errors = map(relative_error, map(peer.last_logits, samples), exact["mxfp4"])
        check(f"llama.cpp ({name})", statistics.median(errors), LOGIT_BOUND)

    reader = MemoryReader(args.threads)
    contestants: dict[str, Callable[[], Sequence[float]]] = {"memory": lambda: [reader.bytes_per_second()]}
    contestants |= {name: partial(peer.rates, prompt, args.new_tokens) for name, peer in peers.items()}
    contestants |= {name: partial(our_rates, model, args) for name, model in ours.items()}
    medians = interleave(contestants, args.rounds)

    (bandwidth,) = medians["memory"]
    best_prefill, best_decode = (max(medians[name][figure] for name in PEERS) for figure in (0, 1))
    print(f"\n{args.prompt_tokens} prompt tokens, {args.new_tokens} new; medians of {args.rounds}, in tokens/s")
    print(f"{'':<46}{'prefill':>9}{'ratio':>7}{'decode':>9}{'ratio':>7}  share of {bandwidth / 1e9:.1f} GB/s")
    for name in (*PEERS, *FORMATS):
        prefill, decode = medians[name]
        label = f"halfbyte {name}" if name in ours else f"llama.cpp mxfp4, {name}"
        share = f"{decode * step_bytes(ours[name], args) / bandwidth:.0%}" if name in ours and not args.experts else ""
        speeds = f"{prefill:>9.1f}{prefill / best_prefill:>7.2f}{decode:>9.1f}{decode / best_decode:>7.2f}"
        print(f"{label:<46}{speeds}  {share}")


if __name__ == "__main__":
    run_in_folder(run, parse_arguments())
