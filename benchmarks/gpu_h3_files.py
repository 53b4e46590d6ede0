"""One real-size H3 block from each kind of file that ComfyUI's users hold, beside a block on ComfyUI's kernels.

    python benchmarks/gpu_h3_files.py FOLDER

comfy-kitchen quantises one random block into FOLDER. The peer has its INT8 ConvRot linears, with the rest under
`torch.compile`, and cuDNN's attention or comfy-kitchen's Sol. The error is that of what the block adds to its input,
against `w4a16` on the same file.
"""

import argparse
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import h3_torch
import torch
from checks import relative_error, require
from comfy_kitchen import tensor as layouts
from common import synthesize
from gpu_common import print_gpu, sustained_ms
from gpu_h3_block import kitchen_sol, smooth_rows, with_linears
from h3_heads import BLOCK
from kitchen_peer import CONVROT, KitchenLinear
from safetensors.torch import load_file, save_file
from torch.nn.attention import SDPBackend, sdpa_kernel

import halfbyte

KINDS = {
    "int8_tensorwise": (layouts.TensorWiseINT8Layout, CONVROT),
    "float8_e4m3fn": (layouts.TensorCoreFP8Layout, {}),
    "w6a8_int8": (layouts.AsymW4A8Int8Layout, {"bits": 6, "scale_search": False}),
    "asym_w4a8_int8": (layouts.AsymW4A8Int8Layout, {}),
    "convrot_w4a4": (layouts.TensorCoreConvRotW4A4Layout, {}),
}
LAYERS = ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"]
MODES = {"exact": ("exact", None), "int8-fp8": ("int8-fp8", None), "Sol": ("int8-fp8", 1.0)}


def write_files(folder: Path, kinds: Sequence[str], blocks: int) -> None:
    base = synthesize("h3", folder / "nvfp4.safetensors", "--layers", blocks)
    model = halfbyte.load(base, device="cpu")
    weights = {layer: torch.from_numpy(model.tensor(f"blocks.0.{layer}.weight")).cuda().bfloat16() for layer in LAYERS}
    replaced = tuple(f"blocks.{block}.{layer}" for block in range(blocks) for layer in LAYERS)
    rest = {name: tensor for name, tensor in load_file(base).items() if not name.startswith(replaced)}
    for kind in KINDS.keys() & kinds:
        layout, options = KINDS[kind]
        marker = json.dumps({"format": kind, "convrot": "convrot" in options}).encode()
        tensors = dict(rest)
        for layer, weight in weights.items():
            parts = layout.state_dict_tensors(*layout.quantize(weight, **options))
            for name in (f"blocks.{block}.{layer}" for block in range(blocks)):
                tensors |= {f"{name}.weight{suffix}": part.cpu().contiguous() for suffix, part in parts.items()}
                tensors[f"{name}.comfy_quant"] = torch.tensor(list(marker), dtype=torch.uint8)
        save_file(tensors, folder / f"{kind}.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=37810)
    parser.add_argument("--kinds", nargs="+", default=["nvfp4", *KINDS])
    parser.add_argument("--blocks", type=int, default=1, help="of each file; 50 make a whole denoiser")
    parser.add_argument("--kernels", default="best")
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    args = parser.parse_args()
    print_gpu()
    if not args.folder.exists():
        write_files(args.folder, args.kinds, args.blocks)
    load = partial(halfbyte.load, device="cuda", kernels=args.kernels)
    sequence = h3_torch.sequence_of(args.rows)
    source = load(args.folder / "nvfp4.safetensors")
    x = smooth_rows(args.rows, source.info["hidden"])
    peer = with_linears(h3_torch.Block(source, 0, **sequence, device="cuda"), KitchenLinear)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        dense = sustained_ms(partial(torch.compile(peer, dynamic=False), x), args.seconds)
    peer.attend = partial(kitchen_sol, -(-sequence["segments"][-1][0] // BLOCK))
    sparse = sustained_ms(partial(torch.compile(peer, dynamic=False), x), args.seconds)
    print(f"{'ms':18}" + "".join(f"{name:>10}" for name in MODES) + "   error")
    print(f"{'ComfyUI kernels':18}{dense:10.2f}{'':10}{sparse:10.2f}")
    for kind in args.kinds:
        path = args.folder / f"{kind}.safetensors"
        blocks = [load(path, attention=mode).block(0, **sequence, sol_tau=tau) for mode, tau in MODES.values()]
        wide = load(path, precision="w4a16").block(0, **sequence)
        error = relative_error(*(torch.from_dlpack(block(x)).float() - x for block in (blocks[0], wide)))
        require(error, 0.04, kind)
        times = [sustained_ms(partial(block, x), args.seconds) for block in blocks]
        print(f"{kind:18}" + "".join(f"{ms:10.2f}" for ms in times) + f"{error:8.2%}", flush=True)


if __name__ == "__main__":
    main()
