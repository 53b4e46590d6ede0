"""H3's block-sparse attention (56 heads of 128), beside comfy-kitchen's and cuDNN's dense attention.

Every time includes routing and quantisers. halfbyte's also includes the norm and RoPE of q and k, and for VSA the
gathering of cubes, which comfy-kitchen is spared. The error is against the method's own formula in float64.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import comfy_kitchen
import torch
from checks import relative_error, require
from gpu_common import normal, print_gpu, sustained_ms
from h3_heads import BLOCK, CLIPS, HEAD_DIM, HEADS, Clip, attend_block, blocks_in_order, choose_blocks, structured_heads
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfbyte.torch
from halfbyte_testing import Ops

ERROR_BOUNDS = {"exact": 0.005, "int8": 0.02, "int8-fp8": 0.05}
CHECKED_HEADS = (0, 29, 55)


@dataclass
class Method:
    """Sol with a `tau`, or VSA with a `top_k` and a gate."""

    qkv: torch.Tensor
    tiles: torch.Tensor
    prefix: int
    tau: float = 1.0
    top_k: int = 0
    gate: torch.Tensor | None = None

    @staticmethod
    def named(name: str, clip: Clip, qkv: torch.Tensor) -> "Method":
        kind, number = name.split(":")
        if kind == "sol":
            return Method(qkv, blocks_in_order(clip.tokens), math.ceil(clip.prefix / BLOCK), tau=float(number))
        tiles, prefix = clip.tiles()
        top_k = math.ceil((1 - float(number)) * (len(tiles) - prefix))
        return Method(qkv, tiles, prefix, top_k=top_k, gate=normal(clip.tokens, HEADS * HEAD_DIM))

    def ours(self, ops: Ops, mode: str, chosen: torch.Tensor | None = None) -> Callable[[], object]:
        """A run that reports its `chosen` blocks takes q and k as they are. A timed one turns them by zero angles."""
        turns = torch.tensor([1.0, 0.0], device="cuda").repeat(self.qkv.shape[1], 48, 1)
        transform = (torch.full((HEAD_DIM,), 1.35, device="cuda"), turns) if chosen is None else (None, None)
        routing = (self.prefix, self.tau, self.top_k, self.gate, self.tiles if self.top_k else None, chosen)
        torch.cuda.synchronize()
        return lambda: ops.routed_attention(*self.qkv.flatten(2), mode, *routing, *transform)

    def error_and_density(self, ops: Ops, mode: str) -> tuple[float, float]:
        count, tiles = len(self.tiles), self.tiles.long()
        chosen = torch.empty(HEADS, count, count, dtype=torch.uint8, device="cuda")
        run = self.ours(ops, mode, chosen)
        out = torch.from_dlpack(run())
        torch.cuda.synchronize()
        actual, expected = [], []
        for head in CHECKED_HEADS:
            qkv, listed = self.qkv[:, :, head].double(), chosen[head].bool()
            mask = choose_blocks(qkv[0], qkv[1], tiles, self.prefix, self.top_k or self.tau)
            require((mask != listed).double().mean().item(), 1e-4, "the chosen blocks")  # ties within f32's rounding
            own = slice(head * HEAD_DIM, (head + 1) * HEAD_DIM)
            gate = None if self.gate is None else self.gate[:, own]
            for block in torch.linspace(0, count - 1, 12).long().tolist():
                expected.append(attend_block(qkv, tiles, block, listed[block], sol=not self.top_k, gate=gate))
                actual.append(out[tiles[block][tiles[block] >= 0], own])
        pairs = chosen.sum(dtype=torch.int64).item()
        return relative_error(torch.cat(actual), torch.cat(expected)), pairs / HEADS / math.ceil(len(out) / BLOCK) ** 2

    def kitchen(self) -> Callable[[], object]:
        prefix = {"sink_blocks": [0, self.prefix], "sink_q": [0, self.prefix]}
        if self.gate is None:
            return lambda: comfy_kitchen.sol_attn(*self.qkv[:, None], tau=self.tau, **prefix)
        order, live = self.tiles.flatten().long(), self.tiles >= 0
        q, k, v, gate = (
            (x[order] * live.view(-1, 1, 1))[None] for x in (*self.qkv, self.gate.unflatten(1, (HEADS, HEAD_DIM)))
        )
        ratio = self.top_k / (len(self.tiles) - self.prefix)
        options = {"topk_ratio": ratio, "tail": False, "block_len": live.sum(1).int(), "coarse_gate": gate}
        return lambda: comfy_kitchen.sol_attn(q, k, v, **options, **prefix)


def cudnn(qkv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(*qkv.transpose(1, 2)[:, None])


def time_uneven_heads(qkv: torch.Tensor, seconds: float) -> None:
    """Through `halfbyte.torch`, with each head's best blocks, from 3% of them in the first head to 90% in the last."""
    tiles = blocks_in_order(qkv.shape[1])
    counts = (torch.logspace(math.log10(0.03), math.log10(0.9), HEADS) * len(tiles)).long().tolist()
    blocks = torch.stack(
        [choose_blocks(*qkv[:2, :, head].float(), tiles, 0, count) for head, count in enumerate(counts)]
    )
    ms = sustained_ms(lambda: halfbyte.torch.attention(*qkv, mode="int8-fp8", blocks=blocks), seconds)
    print(f"{qkv.shape[1]:6} uneven heads, int8-fp8: {ms:.2f} ms at a density of {blocks.float().mean():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--thousands", type=int, nargs="+", choices=CLIPS, default=[38, 15, 104], help="of tokens")
    parser.add_argument("--methods", nargs="+", default=["sol:1.0", "vsa:0.8", "vsa:0.9"])
    parser.add_argument("--modes", nargs="+", default=["int8-fp8", "int8", "exact"])
    parser.add_argument("--kernels", nargs="+", default=["best", "portable"])
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    args = parser.parse_args()
    print_gpu()
    torch.manual_seed(0)
    print("tokens method   kernels  mode      density      ms kitchen  cuDNN   error")
    for clip in map(CLIPS.get, args.thousands):
        qkv = structured_heads(clip)
        dense = sustained_ms(partial(cudnn, qkv), args.seconds)
        print(f"{clip.tokens:6} {'dense':9}{'cuDNN':18}{1:8.3f}{dense:8.2f}")
        for name in args.methods:
            method = Method.named(name, clip, qkv)
            peer = sustained_ms(method.kitchen(), args.seconds)
            print(f"{clip.tokens:6} {name:9}{'comfy-kitchen':26}{peer:8.2f}")
            for kernels, mode in product(args.kernels, args.modes):
                ops = Ops("cuda", kernels)
                error, density = method.error_and_density(ops, mode)
                require(error, ERROR_BOUNDS[mode], f"{kernels} {mode} {name}")
                ms = sustained_ms(method.ours(ops, mode), args.seconds)
                speed = f"{density:8.3f}{ms:8.2f}{peer / ms:8.2f}{dense / ms:7.2f}"
                print(f"{clip.tokens:6} {name:9}{kernels:9}{mode:9}{speed}{error:8.2%}", flush=True)
        time_uneven_heads(qkv, args.seconds)


if __name__ == "__main__":
    main()
