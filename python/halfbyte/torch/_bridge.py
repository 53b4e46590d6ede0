"""Calls the library on PyTorch's tensors, on its current stream and with memory from its allocator."""

import atexit
import ctypes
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

# By the GPU's index and stream, or by -1 and the number of threads.
_contexts: dict[tuple[int, int], tuple[_core.ExternalContext, threading.Lock]] = {}
# A forked child has none of the pools' threads, so it can neither use nor join them.
_orphans: list[object] = []


def _abandon() -> None:
    _orphans.append(_contexts.copy())
    _contexts.clear()


os.register_at_fork(after_in_child=_abandon)
atexit.register(_contexts.clear)


def call(method: str, *arguments: Any) -> list[Any]:
    """The tensors that a method of `_core.ExternalContext` gives: None for an absent one, and `...` for an operand."""
    first = next(argument for argument in arguments if isinstance(argument, torch.Tensor))
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return call(method, *arguments)
    context, lock = context_for(first)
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


def context_for(x: torch.Tensor) -> tuple[_core.ExternalContext, threading.Lock]:
    """The context for work on x, and the lock to hold while using it."""
    if x.is_cuda:
        index = x.get_device()
        # `torch.cuda.current_stream` takes as long as a kernel's launch.
        key = (index, torch._C._cuda_getCurrentRawStream(index))
    elif x.is_cpu:
        key = (-1, torch.get_num_threads())
    else:
        raise Error(f"halfbyte runs on cpu and cuda, not on {x.device}")
    return _contexts.get(key) or _contexts.setdefault(key, (_new_context(x.device, key[1]), threading.Lock()))


def _new_context(device: torch.device, stream_or_threads: int) -> _core.ExternalContext:
    def allocate(size: int) -> tuple[torch.Tensor, int]:
        piece = torch.empty(size, dtype=torch.uint8, device=device)
        return piece, piece.data_ptr()

    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if is_gpu(device):
        return _core.ExternalContext(str(device), stream_or_threads, 1, 0, allocate, exchange)
    return _core.ExternalContext("cpu", 0, stream_or_threads, _openmp_entry(), allocate, exchange)


def _openmp_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP that PyTorch runs on, or 0. It would hang in a forked child."""
    if _orphans or not torch.backends.openmp.is_available():
        return 0
    entry = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0)
    return ctypes.cast(entry, ctypes.c_void_p).value or 0


def is_watched() -> bool:
    """True while something must see each operator: a compiler, a tracer, a mode or a transform such as vmap."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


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
    kind = "cuda" if x.is_cuda else "cpu"
    is_on = torch.is_autocast_enabled(kind) and not x.is_meta
    return x.to(torch.get_autocast_dtype(kind)) if is_on else x
