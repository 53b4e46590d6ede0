"""One real-size H3 block in each mode, beside stock PyTorch and a compiled FP8 block.

    halfbyte synth h3 --layers 1 -o block.safetensors
    python benchmarks/gpu_h3_block.py block.safetensors

"Stock" keeps NVFP4 weights, expands one for each call, and runs eagerly in bf16 with cuDNN's attention. "Compiled"
keeps FP8 weights with a scale for each row, and runs under `torch.compile` with the same attention. The error is that
of what the block adds to its input, against float32 on the same weights and with the same sparsity, in the last rows.
The "Sol" peer is the compiled block with comfy-kitchen's attention.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import comfy_kitchen
import h3_torch
import torch
from checks import relative_error, require
from gpu_common import Fp4Weight, normal, print_gpu, sustained_ms
from h3_heads import BLOCK, attend_block, blocks_in_order, choose_blocks
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfbyte

MODES = [("w4a16", "exact"), ("w4a8", "exact"), ("w4a8", "int8"), ("w4a8", "int8-fp8")]
CHECKED_ROWS = 512


@torch.compile(dynamic=False)
def expand(codes: Tensor, block_scales: Tensor, global_scale: float) -> Tensor:
    """One fused pass, as a runtime's own kernel would make."""
    nibbles = torch.stack([codes & 15, codes >> 4], -1).to(torch.int16)
    values = ((nibbles & 7) << 9 | (nibbles & 8) << 12).view(torch.float16).float() * 2**14
    scales = block_scales.view(torch.float8_e4m3fn).float() * global_scale
    return (values.view(*scales.shape, 16) * scales[..., None]).bfloat16().flatten(1)


class ExpandingLinear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.stored = Fp4Weight.quantize(weight)

    def forward(self, x: Tensor) -> Tensor:
        return x @ expand(self.stored.codes, self.stored.block_scales, self.stored.global_scale).T


def to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = x.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / 448
    return (x / scales).to(torch.float8_e4m3fn), scales


class Fp8Linear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.codes, self.scales = to_fp8(weight)

    def forward(self, x: Tensor) -> Tensor:
        codes, scales = to_fp8(x)
        return torch._scaled_mm(codes, self.codes.T, scales, self.scales.T, out_dtype=x.dtype, use_fast_accum=True)


def with_linears(block: h3_torch.Block, make: Callable[[Tensor], nn.Module]) -> h3_torch.Block:
    changed = copy.deepcopy(block)
    for name, layer in block.named_children():
        setattr(changed, name, make(layer.get_parameter("weight").data))
    return changed


def smooth_rows(rows: int, width: int) -> Tensor:
    """Neighbouring tokens of a real clip are alike, which gives them like lists of blocks in sparse attention."""
    grid = (rows // (24 * 42) + 1, 24, 42)
    coarse = torch.randn(1, width, grid[0] // 8 + 2, 6, 9, device="cuda")
    field = nn.functional.interpolate(coarse, grid, mode="trilinear", align_corners=True)[0].flatten(1).T[:rows]
    return (0.84 * field / field.std() + 0.55 * normal(rows, width)).bfloat16().contiguous()


def sol_formula(prefix: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Computes only the blocks of the checked rows."""
    tiles, out = blocks_in_order(len(q)), torch.zeros_like(q)
    for head, qkv in enumerate(torch.stack([q, k, v]).unbind(2)):
        listed = choose_blocks(qkv[0], qkv[1], tiles, prefix, 1.0)
        for i in range((len(q) - CHECKED_ROWS) // BLOCK, len(tiles)):
            out[i * BLOCK : (i + 1) * BLOCK, head] = attend_block(qkv, tiles, i, listed[i], sol=True, gate=None)
    return out


@torch.compiler.disable
def kitchen_sol(prefix: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return comfy_kitchen.sol_attn(q[None], k[None], v[None], tau=1.0, sink_blocks=[0, prefix], sink_q=[0, prefix])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[37810, 15499, 4096])
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    parser.add_argument("--no-compiled", action="store_true", help="leave out the rival that takes long to compile")
    args = parser.parse_args()
    print_gpu()
    models = {mode: halfbyte.load(args.model, device="cuda", precision=mode[0], attention=mode[1]) for mode in MODES}
    weights = models[MODES[0]]
    print(f"{'rows':>6} {'block':18}{'ms':>8}{'ratio':>7}{'error':>8}")
    for rows in args.rows:
        sequence = h3_torch.sequence_of(rows)
        x = smooth_rows(rows, weights.info["hidden"])
        last = x[-CHECKED_ROWS:].float()
        in_f32 = h3_torch.Block(weights, 0, **sequence, device="cuda", dtype=torch.float32)
        added = in_f32.last_rows(x.float(), CHECKED_ROWS) - last
        prefix = -(-sequence["segments"][-1][0] // BLOCK)
        in_f32.attend = partial(sol_formula, prefix)
        added_by_sol = in_f32(x.float())[-CHECKED_ROWS:] - last
        dense = h3_torch.Block(weights, 0, **sequence, device="cuda")
        blocks: dict[str, Callable[[Tensor], Tensor]] = {"stock": with_linears(dense, ExpandingLinear)}
        if not args.no_compiled:
            blocks["compiled FP8"] = torch.compile(with_linears(dense, Fp8Linear), dynamic=False)
            sparse = with_linears(dense, Fp8Linear)
            sparse.attend = partial(kitchen_sol, prefix)
            blocks["compiled FP8 Sol"] = torch.compile(sparse, dynamic=False)
        for precision, attention in MODES:
            blocks[f"{precision} {attention}"] = models[precision, attention].block(0, **sequence)
        for precision, attention in MODES[1:]:
            blocks[f"{precision} {attention} Sol"] = models[precision, attention].block(0, **sequence, sol_tau=1.0)
        times = {}
        for name, block in blocks.items():
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                # Stock's weights were quantised a second time, so its arithmetic is judged on the first ones.
                result = torch.from_dlpack((dense if name == "stock" else block)(x))
                error = relative_error(result[-CHECKED_ROWS:].float() - last, added_by_sol if "Sol" in name else added)
                require(error, 0.1, name)
                times[name] = sustained_ms(partial(block, x), args.seconds)
            print(f"{rows:6} {name:18}{times[name]:8.2f}{times['stock'] / times[name]:7.2f}{error:8.2%}", flush=True)
        print(f"{rows:6} Sol's density: {blocks['w4a8 int8-fp8 Sol'].density:.3f}")


if __name__ == "__main__":
    main()
