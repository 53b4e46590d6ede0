"""H3's attention (56 heads of 128, no mask) in each mode, quantisers included, beside cuDNN and FlashAttention-2."""

import argparse
from collections.abc import Callable

import torch
from checks import relative_error, require
from gpu_common import normal, print_gpu, sustained_ms
from torch.nn.attention import SDPBackend, sdpa_kernel

from halfbyte_testing import Ops

HEADS, HEAD_DIM = 56, 128
OUTLIERS = [19, 34, 67, 82]
PEERS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
ERROR_BOUNDS = {"cudnn": 0.005, "flash": 0.005, "exact": 0.005, "int8": 0.03, "int8-fp8": 0.05}


def split_heads(x: torch.Tensor) -> torch.Tensor:
    return x.unflatten(1, (HEADS, HEAD_DIM)).transpose(0, 1)


def attention(ops: Ops | None, qkv: torch.Tensor, mode: str) -> Callable[[], torch.Tensor]:
    q, k, v = qkv.chunk(3, 1)

    def peer() -> torch.Tensor:
        with sdpa_kernel(PEERS[mode]):
            heads = torch.nn.functional.scaled_dot_product_attention(*(split_heads(x)[None] for x in (q, k, v)))
        return heads[0].transpose(0, 1).flatten(1)

    return peer if mode in PEERS else lambda: torch.from_dlpack(ops.attention(q, k, v, HEAD_DIM, mode))


def sampled_error(qkv: torch.Tensor, result: torch.Tensor) -> float:
    """Against float64, on 2,048 rows up to the last of every eleventh head."""
    rows = torch.linspace(0, len(qkv) - 1, 2048).long()
    q, k, v = (split_heads(x)[::11].double() for x in qkv.chunk(3, 1))
    exact = torch.softmax(q[:, rows] @ k.mT / HEAD_DIM**0.5, -1) @ v
    return relative_error(split_heads(result)[::11, rows], exact)


def with_outliers(qkv: torch.Tensor) -> torch.Tensor:
    """The same logits, from four channels of k that are 25 times larger, as reported of H3's last block."""
    factors = torch.ones(3, HEADS, HEAD_DIM, device=qkv.device)
    factors[0, :, OUTLIERS], factors[1, :, OUTLIERS] = 1 / 25, 25
    return (qkv * factors.flatten()).to(qkv.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[37810, 15499, 4096])
    parser.add_argument("--modes", nargs="+", default=["exact", "int8", "int8-fp8"])
    parser.add_argument("--kernels", nargs="+", default=["best", "portable"])
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    args = parser.parse_args()
    print_gpu()
    ops = {kernels: Ops("cuda", kernels) for kernels in args.kernels}
    contenders = [("torch", peer) for peer in PEERS] + [(kernels, mode) for kernels in ops for mode in args.modes]
    speed = f"{'ms':>8}{'cudnn':>7}{'flash':>7}{'TFLOP/s':>9}"
    print(f"{'rows':>6} {'kernels':9}{'mode':9}{speed}  error at logit deviation 1 / 4 / 4 with outliers")
    for rows in args.rows:
        mild = normal(rows, 3 * HEADS * HEAD_DIM)
        sharp = mild.clone()
        sharp[:, : HEADS * HEAD_DIM] *= 4
        inputs = (mild, sharp, with_outliers(sharp))
        times = {}
        for kernels, mode in contenders:
            runs = [attention(ops.get(kernels), qkv, mode) for qkv in inputs]
            errors = [sampled_error(qkv, run()) for qkv, run in zip(inputs, runs, strict=True)]
            for error in errors:
                require(error, ERROR_BOUNDS[mode], f"{kernels} {mode} attention")
            ms = times[mode] = sustained_ms(runs[0], args.seconds)
            ratios = "".join(f"{times[peer] / ms:7.2f}" if peer in times else " " * 7 for peer in PEERS)
            speed = f"{ms:8.2f}{ratios}{4 * rows**2 * HEADS * HEAD_DIM / ms / 1e9:9.0f}"
            print(f"{rows:6} {kernels:9}{mode:9}{speed} ", " / ".join(f"{e:.2%}" for e in errors), flush=True)


if __name__ == "__main__":
    main()
