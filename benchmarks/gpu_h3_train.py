"""One real-size H3 block's forward and backward pass with a LoRA, beside checkpointed PyTorch in bf16.

    halfbyte synth h3 --layers 1 -o block.safetensors
    python benchmarks/gpu_h3_train.py block.safetensors

The rival holds dense bf16 weights, runs eagerly with cuDNN's attention, and keeps only the block's input. Ours holds
NVFP4, and also keeps attention's output and log-sum-exp. Both sets of gradients are first held against float32 autograd
at a size where that fits, and at each timed size against each other.
"""

import argparse
from collections.abc import Callable
from typing import Any

import h3_torch
import torch
from checks import relative_error, require
from gpu_common import normal, print_gpu, sustained_ms
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import halfbyte
from halfbyte import _core
from halfbyte_testing import Ops, TrainedLora

LAYERS = ("qkv", "out_proj", "fc1", "fc2")
HEAD_DIM = 128
CHECKED_ROWS = 2100
ATTENTION_PEERS = {
    "best": ("cuDNN", SDPBackend.CUDNN_ATTENTION),
    "portable": ("FlashAttention-2", SDPBackend.FLASH_ATTENTION),
}
Gradients = tuple[Tensor, Tensor]  # of the input, and of all the factors


class Adapted(nn.Module):
    """Float32 factors that run in the input's dtype, as under autocast. Alpha equals the rank."""

    def __init__(self, base: nn.Module, down: Any, up: Any) -> None:
        super().__init__()
        self.base = base
        self.down, self.up = (nn.Parameter(torch.tensor(factor, device="cuda")) for factor in (down, up))

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + linear(linear(x, self.down.to(x.dtype)), self.up.to(x.dtype))


class Contest:
    def __init__(self, path: str, rank: int, kernels: str) -> None:
        self.model = halfbyte.load(path, device="cuda", precision="w4a16", kernels=kernels)
        self.lora = TrainedLora(self.model._native, 0, rank, rank)
        for factor in map(torch.from_numpy, self.lora.values):
            factor.normal_(0, 0.3 * factor.shape[1] ** -0.5)
        self.lora.send_values()

    def ours(self, x: Tensor, dy: Tensor) -> Callable[[], Any]:
        sequence = h3_torch.sequence_of(len(x))
        block = _core.H3Block(self.model._native, 0, *(torch.as_tensor(part) for part in sequence.values()))
        return lambda: self.lora.forward_and_backward(block, x, dy)

    def our_gradients(self, run: Callable[[], Any]) -> Gradients:
        self.lora.collect_gradients()
        dx = torch.from_dlpack(run()).clone()
        self.lora.collect_gradients()
        return dx, torch.cat([torch.from_numpy(part).flatten() for part in self.lora.gradients]).cuda()

    def theirs(self, dtype: torch.dtype) -> Callable[[Tensor, Tensor], Gradients]:
        blocks: dict[int, h3_torch.Block] = {}

        def run(x: Tensor, dy: Tensor) -> Gradients:
            if len(x) not in blocks:
                blocks[len(x)] = self._adapted_block(len(x), dtype)
            block = blocks[len(x)]
            x = x.detach().to(dtype).requires_grad_()
            factors = [factor for factor in block.parameters() if factor.requires_grad]
            dx, *rest = torch.autograd.grad(checkpoint(block, x, use_reentrant=False), [x, *factors], dy.to(dtype))
            return dx, torch.cat([part.flatten() for part in rest])

        return run

    def _adapted_block(self, rows: int, dtype: torch.dtype) -> h3_torch.Block:
        block = h3_torch.Block(self.model, 0, **h3_torch.sequence_of(rows), device="cuda", dtype=dtype)
        for index, name in enumerate(LAYERS):
            setattr(block, name, Adapted(getattr(block, name), *self.lora.values[2 * index : 2 * index + 2]))
        return block


def errors(actual: Gradients, expected: Gradients, dy: Tensor, what: str) -> str:
    """The input's gradient is judged without dy, which the residual path hands through."""
    through_layers = relative_error(actual[0].float() - dy, expected[0].float() - dy)
    of_factors = relative_error(actual[1], expected[1])
    require(through_layers, 0.05, f"{what}: the input's gradient")
    require(of_factors, 0.05, f"{what}: the LoRA's gradient")
    return f"{what}: input gradient {through_layers:.2%}, LoRA gradient {of_factors:.2%}"


def time_attention(rows: int, heads: int, kernels: str, seconds: float) -> None:
    q, k, v, dy = (normal(rows, heads * HEAD_DIM) for _ in range(4))
    gradients = torch.empty(rows, 3 * heads * HEAD_DIM, dtype=torch.bfloat16, device="cuda")
    ops = Ops("cuda", kernels)
    ours = ops.attention_backward(q, k, v, HEAD_DIM, dy, gradients)
    *inputs, d_out = (part.view(1, rows, heads, HEAD_DIM).transpose(1, 2) for part in (q, k, v, dy))
    peer, backend = ATTENTION_PEERS[kernels]
    with sdpa_kernel(backend):
        out = scaled_dot_product_attention(*(part.requires_grad_() for part in inputs))

    def theirs() -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)

    ours()
    expected = torch.cat([part.transpose(1, 2).reshape(rows, -1) for part in theirs()], 1)
    require(relative_error(gradients, expected), 0.01, "attention's backward pass")
    our_ms, their_ms = sustained_ms(ours, seconds), sustained_ms(theirs, seconds)
    print(f"{rows:6} attention backward: {our_ms:7.2f} ms, {peer} {their_ms:7.2f} ms, {their_ms / our_ms:.2f}x")


def time_block(contest: Contest, rows: int, seconds: float) -> None:
    x, dy = (normal(rows, contest.model.info["hidden"]) for _ in range(2))
    ours, theirs = contest.ours(x, dy), contest.theirs(torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        first = contest.our_gradients(ours)
        print(errors(first, theirs(x, dy), dy, f"{rows:6} against PyTorch"))
        if not all(map(torch.equal, first, contest.our_gradients(ours))):
            raise SystemExit("two runs gave different gradients")
        our_ms, their_ms = sustained_ms(ours, seconds), sustained_ms(lambda: theirs(x, dy), seconds)
    print(f"{rows:6} block: {our_ms:7.2f} ms, PyTorch {their_ms:7.2f} ms, {their_ms / our_ms:.2f}x", flush=True)


def check_against_float32(contest: Contest) -> None:
    x, dy = (normal(CHECKED_ROWS, contest.model.info["hidden"]) for _ in range(2))
    exact = contest.theirs(torch.float32)(x, dy)
    print(errors(contest.our_gradients(contest.ours(x, dy)), exact, dy, "ours against float32"))
    print(errors(contest.theirs(torch.bfloat16)(x, dy), exact, dy, "PyTorch against float32"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--rows", type=int, nargs="+", default=[37810, 4096])
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--kernels", default="best", choices=["best", "portable"])
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement")
    args = parser.parse_args()
    print_gpu()
    contest = Contest(args.model, args.rank, args.kernels)
    check_against_float32(contest)
    for rows in args.rows:
        time_attention(rows, contest.model.info["heads"], args.kernels, args.seconds)
        time_block(contest, rows, args.seconds)


if __name__ == "__main__":
    main()
