"""halfbyte.torch's operators beside the same kernels called natively: eager at large M, and in CUDA graphs at M = 1."""

import argparse
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from checks import relative_error, require
from gpu_common import Fp4Weight, normal, print_gpu, replay_us, sustained_ms
from safetensors.torch import save_file

import halfbyte.torch
from halfbyte_testing import Matrix, Ops

RECIPES = ["wide", "e4m3-token", "int8-hadamard"]
COPIES = 8  # of a weight, so that at M = 1 none is found in L2


def layer_of(weight: Fp4Weight, recipe: str) -> halfbyte.torch.Linear:
    tensors = {
        "layer.weight": weight.codes,
        "layer.weight_scale": weight.block_scales.view(torch.float8_e4m3fn),
        "layer.weight_scale_2": torch.tensor(weight.global_scale),
    }
    with tempfile.TemporaryDirectory() as folder:
        save_file(tensors, Path(folder, "model.safetensors"))
        Path(folder, "config.json").write_text('{"quantization_config": {"quant_algo": "NVFP4"}}')
        chosen = None if recipe == "wide" else recipe
        return halfbyte.torch.Linear.from_checkpoint(folder, "layer", device="cuda", recipe=chosen)


def compare(name: str, ours: partial, native: partial, seconds: float) -> None:
    """In many short turns, since the GPU's clock swings as it meets its power limit."""
    turns = [native, ours, ours, native] * 4
    times = [(work, sustained_ms(work, 2 * seconds / len(turns))) for work in turns]
    ours_ms, native_ms = (statistics.mean(ms for work, ms in times if work is side) for side in (ours, native))
    print(f"{name:46} torch {ours_ms:8.3f} ms  native {native_ms:8.3f} ms  time ratio {ours_ms / native_ms:.3f}")


def compare_graphs(ops: Ops, layer: halfbyte.torch.Linear, packed: Matrix, recipe: str) -> None:
    x, out = normal(1, layer.in_features), normal(1, layer.out_features)
    layers = [halfbyte.torch.Linear(layer.weight.clone()) for _ in range(COPIES)]
    weights = [packed.to("cuda") for _ in range(COPIES)]  # a graph does not keep them alive
    native = ops.record_linears(weights, recipe, x, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [copy(x) for copy in layers]
    ours_us, native_us = replay_us(graph.replay) / COPIES, replay_us(native) / COPIES
    require(relative_error(results[-1], out), 0, f"the graph of {recipe}")
    name = f"linear {recipe}, M = 1, in a graph"
    print(f"{name:46} torch {ours_us:8.1f} us  native {native_us:8.1f} us  time ratio {ours_us / native_us:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[2048, 16384])
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    args = parser.parse_args()
    print_gpu()
    ops = Ops("cuda")
    outputs, inputs = 21504, 5376  # H3's qkv
    weight = Fp4Weight.quantize(normal(outputs, inputs))
    packed = weight.packed(ops)
    resident = packed.to("cuda")
    for recipe in RECIPES:
        layer = layer_of(weight, recipe)
        for rows in args.rows:
            x, out = normal(rows, inputs), normal(rows, outputs)
            native = partial(ops.linear, x, resident, recipe, out)
            native()
            require(relative_error(layer(x), out), 0, f"linear {recipe}")
            compare(f"linear {recipe}, M = {rows}", partial(layer, x), native, args.seconds)
        if recipe != "int8-hadamard":
            compare_graphs(ops, layer, packed, recipe)
    q, k, v = normal(3, args.rows[-1], 56, 128)
    for mode in ("exact", "int8-fp8"):
        ours = partial(halfbyte.torch.attention, q, k, v, mode=mode)
        native = partial(ops.attention, q.flatten(1), k.flatten(1), v.flatten(1), 128, mode)
        require(relative_error(ours().flatten(1), torch.from_dlpack(native())), 0, f"attention {mode}")
        compare(f"attention {mode}, {len(q)} rows", ours, native, args.seconds)


if __name__ == "__main__":
    main()
