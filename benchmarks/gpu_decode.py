"""Linear layers of language models on cold weights, beside cuBLAS in bf16 and, with --humming, Humming.

Each time is one graph that goes through at least 300 MB of copies of the weight, divided by the copies. Eight-bit
times include the quantiser.
"""

import argparse
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from checks import relative_error, require
from gpu_common import Fp4Weight, Fp8Weight, normal, print_gpu, replay_us

from halfbyte_testing import Ops

# Outputs by inputs: Qwen 27B's gate and up, down and out; DeepSeek-V4-Pro's q_a, q_b, o_b and one expert.
SHAPES = [(34816, 5120), (5120, 17408), (5120, 6144), (1536, 7168), (65536, 1536), (7168, 16384), (6144, 7168)]
COLD_BYTES = 300e6
# From exact inputs and weights: the result's bf16, or E4M3's 2.7% on x with 2.2% on NVFP4's weights.
WIDE_BOUND, E4M3_BOUND = 3e-3, 4e-2

Replay = Callable[[], None]
Recorder = Callable[[torch.Tensor, torch.Tensor], Replay]


def copies(weight_bytes: int) -> int:
    return max(4, math.ceil(COLD_BYTES / weight_bytes))


def record_torch(layers: list[Callable[..., torch.Tensor]], keyword: str, x: torch.Tensor, out: torch.Tensor) -> Replay:
    layers[0](x, **{keyword: out})
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for layer in layers:
            layer(x, **{keyword: out})
    return graph.replay


def contenders(
    ops: Ops, weight: Fp4Weight | Fp8Weight, args: argparse.Namespace
) -> Iterator[tuple[str, Recorder, int, float]]:
    """Each one's name, its maker of graphs, the layers in a graph, and its bound on the error."""
    dense = weight.dense().bfloat16()
    layers: list[Callable[..., torch.Tensor]]
    layers = [functools.partial(torch.mm, mat2=dense.clone().T) for _ in range(copies(dense.nbytes))]
    yield "cuBLAS bf16", functools.partial(record_torch, layers, "out"), len(layers), WIDE_BOUND
    packed = weight.packed(ops)
    ours = [packed.to("cuda") for _ in range(copies(packed.bytes()))]
    for recipe in args.recipes:
        record = functools.partial(ops.record_linears, ours, recipe)
        yield recipe, record, len(ours), WIDE_BOUND if recipe == "wide" else E4M3_BOUND
    if args.humming and isinstance(weight, Fp4Weight):
        from humming_peer import humming_layers

        # Its 8-bit path needs blocks of 32.
        eight_bit = weight.format == "mxfp4"
        record = functools.partial(record_torch, humming_layers(weight, eight_bit, len(ours), args.rows), "outputs")
        yield "Humming e4m3" if eight_bit else "Humming bf16", record, len(ours), E4M3_BOUND if eight_bit else 6e-3


def measure(ops: Ops, format: str, args: argparse.Namespace) -> dict[int, dict[str, list[float]]]:
    """Microseconds by rows, contender and shape."""
    times: dict[int, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for outputs, inputs in SHAPES:
        values = normal(outputs, inputs)
        weight = Fp8Weight(values) if format == "fp8" else Fp4Weight.quantize(values, format)
        dense, entrants = weight.dense(), list(contenders(ops, weight, args))
        for rows in args.rows:
            x = normal(rows, inputs)
            expected = x[-64:].float() @ dense.T
            for name, record, count, bound in entrants:
                out = normal(rows, outputs)
                times[rows][name].append(replay_us(record(x, out)) / count)
                require(relative_error(out[-64:], expected), bound, f"{name} on {outputs}x{inputs} at {rows} rows")
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4", "fp8"])
    parser.add_argument("--recipes", nargs="+", default=["wide", "e4m3-token"])
    parser.add_argument("--humming", action="store_true", help="needs the humming-kernels package")
    parser.add_argument("--kernels", default="best")
    args = parser.parse_args()
    print_gpu()
    ops = Ops("cuda", args.kernels)
    for format in args.formats:
        print(f"{format + ', microseconds':24}" + "".join(f"{f'{n}x{k}':>12}" for n, k in SHAPES) + "     sum  ratio")
        for rows, by_name in measure(ops, format, args).items():
            for name, times in by_name.items():
                summary = f"{sum(times):8.1f}{sum(by_name['cuBLAS bf16']) / sum(times):7.2f}"
                print(f"{rows:4} rows, {name:13}" + "".join(f"{us:12.1f}" for us in times) + summary)


if __name__ == "__main__":
    main()
