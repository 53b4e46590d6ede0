"""One real-size MiniMax-H3 block on the CPU: halfbyte's w4a8 on NVFP4 beside diffusers on the same weights.

Needs `diffusers` and `torch`, and about 6 GB of memory.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import diffusers
import torch
from checks import relative_error
from common import seconds, synthesize
from cpu_common import check, interleave, parser_for, processor_name, run_in_folder
from diffusers.models.transformers.transformer_minimax_h3 import MiniMaxH3RotaryPosEmbed, MiniMaxH3TransformerBlock
from torch.utils.dlpack import from_dlpack

import halfbyte

HIDDEN = 5376
TEXT_ROWS = 100
AUDIO_ROWS = 156
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}
# Of what the block adds to its input. Two 8-bit GEMMs in a row give about 1.2%, and bf16 about as much again.
UPDATE_BOUND = 0.03
# A peer this much slower on a few rows cannot be the faster one, and would take minutes on all of them.
HOPELESS_RATIO = 2.0
TRIAL_ROWS = 64

Block = Callable[[torch.Tensor], torch.Tensor]


def parse_arguments() -> argparse.Namespace:
    parser = parser_for(__doc__, rounds=3)
    parser.add_argument("--rows", type=int, default=1024)
    return parser.parse_args()


def position_ids(rows: int) -> torch.Tensor:
    index = torch.arange(rows)
    return torch.stack([index // 256, index // 16 % 16, index % 16], dim=1).float()


def segments(rows: int) -> list[tuple[int, int, int]]:
    """Text, audio and video at one timestep, as (start, stop, AdaLN row)."""
    text_end = rows * TEXT_ROWS // 1024
    audio_end = rows * (TEXT_ROWS + AUDIO_ROWS) // 1024
    return [(0, text_end, 1), (text_end, audio_end, 2), (audio_end, rows, 0)]


def diffusers_weights(model: halfbyte.H3Model) -> dict[str, torch.Tensor]:
    def read(name: str) -> torch.Tensor:
        return torch.from_numpy(model.tensor(f"blocks.0.{name}"))

    q, k, v = read("attn.qkv_proj.weight").chunk(3)
    gate, value = read("mlp.fc1.weight").chunk(2)
    unchanged = ("norm1.weight", "norm2.weight", "adaln_proj.linear.weight", "adaln_proj.linear.bias")
    return {name: read(name) for name in unchanged} | {
        "attn.to_q.weight": q,
        "attn.to_k.weight": k,
        "attn.to_v.weight": v,
        "attn.norm_q.weight": read("attn.q_norm.weight"),
        "attn.norm_k.weight": read("attn.k_norm.weight"),
        "attn.to_out.0.weight": read("attn.out_proj.weight"),
        "ff.net.0.proj.weight": torch.cat([value, gate]),
        "ff.net.2.weight": read("mlp.fc2.weight"),
    }


def diffusers_block(weights: dict[str, torch.Tensor], time: torch.Tensor, dtype: torch.dtype, rows: int) -> Block:
    with torch.device("meta"):
        block = MiniMaxH3TransformerBlock(HIDDEN, 56, 128, 14336, time.shape[1], norm_eps=1e-5, qk_norm_eps=1e-5)
    block.load_state_dict({name: weight.to(dtype) for name, weight in weights.items()}, assign=True)
    # A pruned checkpoint's AdaLN reads its time coordinates as they are, without the SiLU that diffusers applies.
    block.adaln_proj.linear.register_forward_pre_hook(lambda _module, _inputs: time.to(dtype))
    adaln_rows = torch.cat([torch.full((stop - start,), row) for start, stop, row in segments(rows)])
    rotation = MiniMaxH3RotaryPosEmbed()(position_ids(rows))
    return lambda hidden: block(hidden[None].to(dtype), time, adaln_rows, rotation)[0]


def our_block(path: Path, dtype_name: str, args: argparse.Namespace) -> Block:
    model = halfbyte.load(path, device="cpu", dtype=dtype_name, precision="w4a8", threads=args.threads)
    block = model.block(0, position_ids=position_ids(args.rows), timesteps=[0.0], segments=segments(args.rows))
    return lambda hidden: from_dlpack(block(hidden.to(DTYPES[dtype_name])))


def worthwhile_peers(peer: Callable[[torch.dtype, int], Block], hidden: torch.Tensor) -> list[str]:
    trials = {name: partial(peer(dtype, TRIAL_ROWS), hidden[:TRIAL_ROWS]) for name, dtype in DTYPES.items()}
    times = {name: min(seconds(trial), seconds(trial)) for name, trial in trials.items()}
    print(f"diffusers on {TRIAL_ROWS} rows:", ", ".join(f"{name} {time:.2f} s" for name, time in times.items()))
    return [name for name, time in times.items() if name == "f32" or time < HOPELESS_RATIO * times["f32"]]


@torch.inference_mode()
def run(folder: Path, args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    print(f"{processor_name()}, {args.threads} threads; diffusers {diffusers.__version__}, torch {torch.__version__}")
    path = synthesize("h3", folder / "h3-block.safetensors", "--layers", "1")
    source = halfbyte.load(path, device="cpu", threads=args.threads)
    peer = partial(diffusers_block, diffusers_weights(source), torch.from_numpy(source.tensor("adaln_t_table"))[:1])
    hidden = torch.randn(args.rows, HIDDEN, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    peers = {f"diffusers {name}": peer(DTYPES[name], args.rows) for name in worthwhile_peers(peer, hidden)}
    blocks = peers | {f"halfbyte w4a8 {name}": our_block(path, name, args) for name in DTYPES}

    updates = {name: (block(hidden).float() - hidden).numpy() for name, block in blocks.items()}
    exact = updates.pop("diffusers f32")
    for name, update in updates.items():
        check(f"{name} against diffusers f32", relative_error(update, exact), UPDATE_BOUND)

    def measure(block: Block) -> list[float]:
        return [seconds(lambda: block(hidden))]

    medians = interleave({name: partial(measure, block) for name, block in blocks.items()}, args.rounds)
    fastest_peer = min(medians[name][0] for name in peers)
    print(f"\n{args.rows} rows; medians of {args.rounds}\n{'':<22}{'seconds':>9}{'ratio':>7}")
    for name, (median,) in medians.items():
        print(f"{name:<22}{median:>9.3f}{fastest_peer / median:>7.2f}")


if __name__ == "__main__":
    run_in_folder(run, parse_arguments())
