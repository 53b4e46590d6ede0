"""Calls the library on PyTorch's tensors, on its current stream and with memory from its allocator."""

import atexit
import os
import threading
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from halfbyte import _core
from halfbyte._core import Error

# The 8-bit floats cross as bytes.
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "i8": torch.int8} | dict.fromkeys(
    ["u8", "e4m3", "e8m0"], torch.uint8
)
_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16"}

# By device, and by stream or number of threads.
_contexts: dict[tuple[torch.device, int], tuple[_core.ExternalContext, threading.Lock]] = {}
# A forked child has none of the pools' threads, so it can neither use nor join them.
_orphans: list[object] = []


def _abandon() -> None:
    _orphans.append(_contexts.copy())
    _contexts.clear()


os.register_at_fork(after_in_child=_abandon)
atexit.register(_contexts.clear)


def call(method: str, *arguments: Any) -> list[Any]:
    """The tensors that a method of `_core.ExternalContext` gives: None for an absent one, and `...` for an operand."""
    device = next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):
            return call(method, *arguments)
    context, lock = _context_for(device)
    shared = [share(argument) if isinstance(argument, torch.Tensor) else argument for argument in arguments]
    with lock:
        return [result and _adopt(*result) for result in getattr(context, method)(*shared)]


def is_gpu(device: torch.device) -> bool:
    """PyTorch for ROCm calls its GPUs "cuda" too. It brings its own HIP runtime, whose streams ours cannot use."""
    if device.type != "cuda":
        return False
    if torch.version.hip:
        raise Error(
            "halfbyte.torch does not run on AMD GPUs: keep the model on the CPU, or use the halfbyte command or "
            "halfbyte.load with the device hip"
        )
    return True


def stream_of(device: torch.device) -> int | None:
    """PyTorch's current stream there; None on the CPU."""
    return torch.cuda.current_stream(device).cuda_stream if is_gpu(device) else None


def is_hooked(module: torch.nn.Module) -> bool:
    """True if calling `module` does more than its class's `forward`."""
    is_replaced = getattr(module.forward, "__func__", None) is not type(module).forward
    return is_replaced or bool(module._forward_hooks or module._forward_pre_hooks)


def _context_for(device: torch.device) -> tuple[_core.ExternalContext, threading.Lock]:
    if device.type not in ("cpu", "cuda"):
        raise Error(f"halfbyte runs on cpu and cuda, not on {device}")
    on_gpu = is_gpu(device)
    key = (device, torch.cuda.current_stream(device).cuda_stream if on_gpu else torch.get_num_threads())
    if key in _contexts:
        return _contexts[key]

    def allocate(size: int) -> tuple[torch.Tensor, int]:
        piece = torch.empty(size, dtype=torch.uint8, device=device)
        return piece, piece.data_ptr()

    stream, threads = (key[1], 1) if on_gpu else (0, key[1])
    context = _core.ExternalContext(str(device) if on_gpu else "cpu", stream, threads, allocate)
    return _contexts.setdefault(key, (context, threading.Lock()))


def _adopt(piece: torch.Tensor | None, dtype: str, shape: list[int]) -> Any:
    if piece is None:
        return ...
    # Not a view, which autograd would forbid the caller to write to.
    return piece.new_empty(0, dtype=DTYPES[dtype]).set_(piece.untyped_storage(), 0, shape)


def share(tensor: torch.Tensor | None) -> Any:
    """A capsule, since `__dlpack__` may order the tensor's stream with another one, which a graph cannot record."""
    return None if tensor is None else to_dlpack(tensor.detach())


def compute_dtype(x: torch.Tensor) -> torch.dtype:
    """The kernels have no float16, and only float32 holds all its values."""
    if x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Error(f"halfbyte takes float32, bfloat16 and float16 activations, not {x.dtype}")
    return torch.float32 if x.dtype == torch.float16 else x.dtype


def dtype_name(x: torch.Tensor) -> str:
    return _NAMES[compute_dtype(x)]


def rows(x: torch.Tensor, width: int | None = None) -> torch.Tensor:
    """x as a matrix for the kernels. Rows may lie apart, so a slice of a merged layer's output is not copied."""
    matrix = x.reshape(-1, width or x.shape[-1]).to(compute_dtype(x))
    is_readable = matrix.stride(1) == 1 and matrix.stride(0) >= matrix.shape[1]
    return matrix if is_readable else matrix.contiguous()


def floats(vector: torch.Tensor | None) -> torch.Tensor | None:
    return None if vector is None else vector.float().contiguous()


def autocast(x: torch.Tensor) -> torch.Tensor:
    """x as autocast would hand it to a GEMM."""
    kind = x.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x
