"""Linear layers of a few rows on cold weights, beside cuBLAS in bf16.

Each time is one graph that goes through at least 300 MB of copies of the weight, divided by the copies.
"""

import argparse
import math
from collections.abc import Callable

import torch
from gpu_common import Fp4Weight, normal, print_card, relative_error, replay_us, require

from halfbyte import _core

# Outputs by inputs: Qwen 27B's gate and up, down and out; DeepSeek-V4-Pro's q_a, q_b, o_b and one expert.
SHAPES = [(34816, 5120), (5120, 17408), (5120, 6144), (1536, 7168), (65536, 1536), (7168, 16384), (6144, 7168)]
COLD_BYTES = 300e6


def copies(weight_bytes: int) -> int:
    return max(4, math.ceil(COLD_BYTES / weight_bytes))


def cublas_graph(x: torch.Tensor, weights: list[torch.Tensor], out: torch.Tensor) -> Callable[[], None]:
    torch.mm(x, weights[0].T, out=out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for weight in weights:
            torch.mm(x, weight.T, out=out)
    return graph.replay


def measure(
    ops: _core.Ops, shape: tuple[int, int], format: str, row_counts: list[int]
) -> dict[int, tuple[float, float]]:
    """Our time and cuBLAS's for each number of rows."""
    weight = Fp4Weight.quantize(normal(*shape), format)
    dense, packed = weight.dense(), weight.packed(ops)
    ours = [packed.to("cuda") for _ in range(copies(packed.bytes()))]
    theirs = [dense.bfloat16() for _ in range(copies(2 * dense.numel()))]
    times = {}
    for rows in row_counts:
        x, out = normal(rows, shape[1]), normal(rows, shape[0])
        own_us = replay_us(ops.record_linears(x, ours, "wide", out)) / len(ours)
        require(relative_error(out, x.float() @ dense.T), 2e-3, f"{shape} at {rows} rows")  # the result's bf16
        times[rows] = own_us, replay_us(cublas_graph(x, theirs, out)) / len(theirs)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 128, 256])
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4"])
    parser.add_argument("--kernels", default="best")
    args = parser.parse_args()
    print_card()
    ops = _core.Ops("cuda", args.kernels)
    print(
        f"{'microseconds':22}" + "".join(f"{f'{n}x{k}':>12}" for n, k in SHAPES) + f"{'sum':>8}{'ratio':>7}{'TB/s':>6}"
    )
    for format in args.formats:
        results = [measure(ops, shape, format, args.rows) for shape in SHAPES]
        read_bytes = sum(n * k for n, k in SHAPES) * (4.5 if format == "nvfp4" else 4.25) / 8
        for rows in args.rows:
            ours, theirs = zip(*(result[rows] for result in results), strict=True)
            print(f"{rows:4} rows, cuBLAS bf16" + "".join(f"{us:12.1f}" for us in theirs) + f"{sum(theirs):8.1f}")
            summary = f"{sum(ours):8.1f}{sum(theirs) / sum(ours):7.2f}{read_bytes / sum(ours) / 1e6:6.2f}"
            print(f"{rows:4} rows, {format:11}" + "".join(f"{us:12.1f}" for us in ours) + summary)


if __name__ == "__main__":
    main()
