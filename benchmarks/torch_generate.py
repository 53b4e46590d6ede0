"""transformers' `generate` through `halfbyte.torch.load` beside the same model with dense weights, on any device."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from checks import relative_error
from common import run_command, seconds, synthesize
from cpu_common import check, interleave, parser_for, processor_name, run_in_folder

import halfbyte.torch

# The dense twin's weights are rounded to bf16, as are a GPU's activations. A wrong layer gives about 100%.
LOGIT_BOUND = 0.05
CALLS = 300


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, rounds=5)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--preset", default="smollm2-135m")
    parser.add_argument("--layers", type=int, help="fewer than the preset has")
    parser.add_argument("--precision", default="w4a16")
    parser.add_argument("--prompt-tokens", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=32)
    return parser.parse_args()


def finish(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@torch.no_grad()
def measure(model: Any, prompt: torch.Tensor, new_tokens: int) -> tuple[float, float]:
    """Tokens a second in `generate`, and microseconds for one token's call of a small layer."""
    layer = model.model.layers[-1].self_attn.k_proj
    x = torch.randn(1, 1, layer.in_features, dtype=model.dtype, device=model.device)

    def call_layer() -> None:
        for _ in range(CALLS):
            layer(x)
        finish(model.device)

    def generate() -> None:
        model.generate(prompt, min_new_tokens=new_tokens, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)
        finish(model.device)

    return new_tokens / seconds(generate), seconds(call_layer) / CALLS * 1e6


def run(folder: Path, args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    flags = ("--layers", args.layers) if args.layers else ()
    packed = synthesize(args.preset, folder / f"{args.preset}-{args.layers or 'all'}", "--to", "nvfp4", *flags)
    wide = packed.with_name(f"{packed.name}-bf16")
    if not wide.exists():
        run_command("convert", packed, "-o", wide, "--to", "bf16")
    ours = halfbyte.torch.load(packed, device=args.device, precision=args.precision)
    dense = transformers.AutoModelForCausalLM.from_pretrained(wide, dtype=ours.dtype).to(args.device)
    prompt = torch.randint(1000, (1, args.prompt_tokens), generator=torch.Generator().manual_seed(0)).to(args.device)

    machine = torch.cuda.get_device_name(ours.device) if ours.device.type == "cuda" else processor_name()
    print(f"{machine}, {args.threads} threads; torch {torch.__version__}, transformers {transformers.__version__}")
    with torch.no_grad():
        check("halfbyte against dense", relative_error(ours(prompt).logits, dense(prompt).logits), LOGIT_BOUND)
    models = {f"dense {ours.dtype}": dense, f"halfbyte {args.precision}": ours}
    for model in models.values():
        measure(model, prompt, new_tokens=2)
    contestants = {name: partial(measure, model, prompt, args.new_tokens) for name, model in models.items()}
    medians = interleave(contestants, args.rounds)

    print(f"{args.preset}: {args.prompt_tokens} prompt tokens, {args.new_tokens} new; medians of {args.rounds}")
    dense_rate = next(iter(medians.values()))[0]
    for name, (rate, call_us) in medians.items():
        print(f"{name:<24}{rate:8.1f} tokens/s  {rate / dense_rate:5.2f}x  {call_us:6.1f} us a call")


if __name__ == "__main__":
    run_in_folder(run, parse_arguments())
