"""The four linear layers of an H3 block from NVFP4, expansion and quantiser included.

The peers are cuBLAS in bf16 and comfy-kitchen on INT8 ConvRot weights.
"""

import argparse
from collections.abc import Callable

import torch
from checks import relative_error, require
from gpu_common import Fp4Weight, normal, print_gpu, sustained_ms
from kitchen_peer import KitchenLinear

from halfbyte_testing import Ops

SHAPES = {"qkv": (21504, 5376), "out": (5376, 7168), "fc1": (28672, 5376), "fc2": (5376, 14336)}


class Layer:
    def __init__(self, ops: Ops, shape: tuple[int, int], rows: int, mean: float = 0) -> None:
        weight = Fp4Weight.quantize(normal(*shape, mean=mean))
        self.ops = ops
        self.host = weight.packed(ops)
        self.packed = self.host.to("cuda")
        self.dense = weight.dense().bfloat16()
        self.kitchen = KitchenLinear(self.dense)
        self.x = normal(rows, shape[1], mean=mean)
        self.out = torch.empty(rows, shape[0], dtype=torch.bfloat16, device="cuda")

    def run(self, recipe: str) -> None:
        if recipe == "cublas":
            torch.mm(self.x, self.dense.T, out=self.out)
        elif recipe == "comfy-kitchen":
            self.kitchen(self.x)
        else:
            self.ops.linear(self.x, self.packed, recipe, self.out)

    def accumulation_error(self, recipe: str) -> float:
        """The last rows against float64 sums of the same quantised operands."""
        self.run(recipe)
        exact = torch.empty(4, self.out.shape[1])
        Ops("cpu", "reference").linear(self.x[-4:].cpu(), self.host, recipe, exact)
        return relative_error(self.out[-4:], exact)


def run_all(layers: list[Layer], recipe: str) -> Callable[[], None]:
    def run() -> None:
        for layer in layers:
            layer.run(recipe)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=37810)
    parser.add_argument("--recipes", nargs="+", default=["wide", "int8-hadamard", "e4m3-token"])
    parser.add_argument("--kernels", default="best")
    parser.add_argument("--seconds", type=float, default=1.5, help="of each measurement")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    print_gpu()
    ops = Ops("cuda", args.kernels)
    deepest = Layer(ops, SHAPES["fc2"], args.rows, mean=1)
    errors = {recipe: deepest.accumulation_error(recipe) for recipe in args.recipes}
    for recipe, error in errors.items():
        require(error, 5e-3, f"{recipe} on operands with a mean")

    layers = [Layer(ops, shape, args.rows) for shape in SHAPES.values()]
    times = dict.fromkeys(["cublas", "comfy-kitchen", *args.recipes], 0.0)
    for _ in range(args.rounds):
        for recipe in times:
            times[recipe] += sustained_ms(run_all(layers, recipe), args.seconds) / args.rounds
    work = 2 * args.rows * sum(n * k for n, k in SHAPES.values())
    print(f"{args.rows} rows{'ms':>14}{'ratio':>8}{'TFLOP/s':>9}  error of the sums, with a mean")
    for recipe, ms in times.items():
        error_text = f"{100 * errors[recipe]:.2f}%" if recipe in errors else ""
        print(f"{recipe:16}{ms:8.2f}{times['cublas'] / ms:8.3f}{work / ms / 1e9:9.0f}  {error_text}")


if __name__ == "__main__":
    main()
