"""Random FP4 weights, timers and error measures for the GPU benchmarks."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from halfbyte_testing import Matrix, Ops

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@dataclass
class Fp4Weight:
    """Codes with the even column in the low nibble, and row-major scale bytes, on the GPU."""

    format: str
    codes: torch.Tensor
    block_scales: torch.Tensor
    global_scale: float

    @staticmethod
    def quantize(weights: torch.Tensor, format: str = "nvfp4") -> "Fp4Weight":
        """Plain absmax, so that codes and scales are distributed as in a real file."""
        blocks = weights.float().unflatten(1, (-1, 16 if format == "nvfp4" else 32))
        amax = blocks.abs().amax(-1)
        if format == "nvfp4":
            global_scale = amax.max().item() / (6 * 448)
            stored = (amax / 6 / global_scale).to(torch.float8_e4m3fn)
        else:
            global_scale = 1.0
            stored = (amax / 6).log2().ceil().exp2().to(torch.float8_e8m0fnu)
        scaled = (blocks / (stored.float() * global_scale)[..., None]).flatten(1)
        midpoints = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=weights.device)
        codes = (torch.bucketize(scaled.abs(), midpoints) + 8 * (scaled < 0)).to(torch.uint8)
        return Fp4Weight(format, codes[:, 0::2] | codes[:, 1::2] << 4, stored.view(torch.uint8), global_scale)

    def dense(self) -> torch.Tensor:
        """The dequantised weights in float32."""
        codes = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1)
        values = torch.tensor(E2M1, device=codes.device)[codes.int()].unflatten(1, (self.block_scales.shape[1], -1))
        scales = self.block_scales.view(torch.float8_e4m3fn if self.format == "nvfp4" else torch.float8_e8m0fnu)
        return (values * (scales.float() * self.global_scale)[..., None]).flatten(1)

    def packed(self, ops: Ops) -> Matrix:
        """halfbyte's own form, on the host."""
        return ops.pack(self.format, self.codes.cpu(), self.block_scales.cpu(), self.global_scale)


class Fp8Weight:
    """E4M3 with a scale for each row, and the methods of `Fp4Weight`."""

    format = "fp8"

    def __init__(self, weights: torch.Tensor) -> None:
        self.scales = weights.float().abs().amax(1) / 448
        self.codes = (weights / self.scales[:, None]).to(torch.float8_e4m3fn)

    def dense(self) -> torch.Tensor:
        return self.codes.float() * self.scales[:, None]

    def packed(self, ops: Ops) -> Matrix:
        return ops.pack_fp8(self.codes.view(torch.uint8).cpu(), self.scales.cpu())


def normal(*shape: int, mean: float = 0) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") + mean).bfloat16()


def seconds_per_call(work: Callable[[], object], calls: int = 1) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def sustained_ms(work: Callable[[], object], seconds: float) -> float:
    """The mean over the second half of `seconds` of calls, by when the GPU has settled at its power limit."""
    work()
    calls = max(2, round(seconds / 2 / seconds_per_call(work, 1)))
    seconds_per_call(work, calls)
    return 1e3 * seconds_per_call(work, calls)


def replay_us(replay: Callable[[], object]) -> float:
    """The median time of a graph, after a rest, over nine bursts of at most ten calls and about 5 ms."""
    replay()
    torch.cuda.synchronize()
    # The clocks take a moment to recover from heavy work, which would slow whoever is timed next.
    time.sleep(0.05)
    calls = min(10, math.ceil(5e-3 / seconds_per_call(replay, 1)))
    return 1e6 * statistics.median(seconds_per_call(replay, calls) for _ in range(9))


def print_gpu() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}")
