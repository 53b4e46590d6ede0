"""The operators of packed layers: `weight` is the bytes, and `layout` what they mean (interop/flat_linear.h)."""

import atexit
import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from halfbyte import _core
from halfbyte._core import Error
from halfbyte.torch import _bridge

_LENGTH_BYTES = 8
_PLAIN = (Tensor, torch.nn.Parameter)


@cache
def parsed(layout: str) -> _core.FlatLinear:
    return _core.FlatLinear(layout)


atexit.register(parsed.cache_clear)


def layout_of(weight: Tensor) -> str:
    """The text at the end of a layer's bytes."""
    if weight.dtype == torch.uint8 and weight.ndim == 1:
        length = int.from_bytes(bytes(weight[-_LENGTH_BYTES:].tolist()), "little")
        if 0 < length < len(weight):
            return bytes(weight[-_LENGTH_BYTES - length : -_LENGTH_BYTES].tolist()).decode("ascii", "replace")
    raise Error(f"a {weight.dtype} tensor of shape {list(weight.shape)} is not the weight of a packed layer")


def _require_width(name: str, x: Tensor, width: int) -> None:
    if x.ndim == 0 or x.shape[-1] != width:
        raise Error(f"{name} is {list(x.shape)}, but the layer needs a last axis of {width}")


def _shaped(matrix: Tensor, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return matrix.resize_(*like.shape[:-1], matrix.shape[-1]).to(dtype or like.dtype)


def _empty_output(x: Tensor, weight: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    _require_width("x", x, parsed(layout).inputs())
    return x.new_empty((*x.shape[:-1], parsed(layout).outputs()))


def _try_linear(x: Tensor, weight: Tensor, layout: str, bias: Tensor | None) -> Tensor | None:
    """`linear` in one native call, for operands that the kernels can read as they lie. None for any others."""
    if not (x.get_device() == torch._C._cuda_getDevice() if x.is_cuda else x.is_cpu):
        return None
    context, lock = _bridge.context_for(x)
    with lock:
        return context.try_linear(parsed(layout), x, weight, None if bias is None else bias.float())


def apply_linear(x: Tensor, weight: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    """`linear`. PyTorch's dispatch takes longer than a token's GEMM, so a call that needs none of it goes around it."""
    if (
        not _bridge.is_watched()
        and type(x) in _PLAIN
        and type(weight) in _PLAIN
        and (bias is None or type(bias) in _PLAIN)
        and not (torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)))
        and (out := _try_linear(x, weight, layout, bias)) is not None
    ):
        return out
    return linear(x, weight, layout, bias)


@torch.library.custom_op("halfbyte::linear", mutates_args=())
def linear(x: Tensor, weight: Tensor, layout: str, bias: Tensor | None) -> Tensor:
    """x W^T + bias."""
    if (out := _try_linear(x, weight, layout, bias)) is not None:
        return out
    if x.numel() == 0:
        return _empty_output(x, weight, layout, bias)
    _require_width("x", x, parsed(layout).inputs())
    return _shaped(_bridge.call("linear", parsed(layout), weight, _bridge.rows(x), _bridge.floats(bias))[0], x)


def _empty_gradient(dy: Tensor, weight: Tensor, layout: str) -> Tensor:
    return dy.new_empty((*dy.shape[:-1], parsed(layout).inputs()))


@torch.library.custom_op("halfbyte::linear_backward", mutates_args=())
def linear_backward(dy: Tensor, weight: Tensor, layout: str) -> Tensor:
    """dy W. Rounding the input counts as the identity."""
    if dy.numel() == 0:
        return _empty_gradient(dy, weight, layout)
    return _shaped(_bridge.call("backward", parsed(layout), weight, _bridge.rows(dy))[0], dy)


def _keep_layer(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, ctx.layout, bias = inputs
    ctx.save_for_backward(weight)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _gradients(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx = linear_backward(dy, ctx.saved_tensors[0], ctx.layout) if ctx.needs_input_grad[0] else None
    trains_bias = ctx.bias_dtype is not None and ctx.needs_input_grad[3]
    return dx, None, None, dy.reshape(-1, dy.shape[-1]).sum(0, dtype=ctx.bias_dtype) if trains_bias else None


linear.register_fake(_empty_output)
linear.register_autograd(_gradients, setup_context=_keep_layer)
linear_backward.register_fake(_empty_gradient)


@cache
def _prepared_shape(layout: str, dtype: str) -> Any:
    return parsed(layout).prepared_shape(dtype)


def _empty_prepared(
    producer: str, x: Tensor, other: Tensor | None, gain: Tensor | None, eps: float, weight: Tensor, layout: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    copies, parts = _prepared_shape(layout, _bridge.dtype_name(x))
    rows = copies * math.prod(x.shape[:-1])
    values, block_scales, row_scales = (
        x.new_empty((rows, *part[1]), dtype=_bridge.DTYPES[part[0]]) if part else x.new_empty(0) for part in parts
    )
    return values, block_scales, row_scales, x.new_empty(x.shape if producer == "add_norm" else 0)


@torch.library.custom_op("halfbyte::prepare", mutates_args=())
def prepare(
    producer: str, x: Tensor, other: Tensor | None, gain: Tensor | None, eps: float, weight: Tensor, layout: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A producer's rows as the layer reads them: values, block scales, row scales, and add_norm's sum.

    What a recipe or a producer lacks is empty.
    """
    _require_width("x", x, parsed(layout).inputs() * (2 if producer == "swiglu" else 1))
    if other is not None and other.shape != x.shape:
        raise Error(f"{producer}: x is {list(x.shape)}, but its second operand is {list(other.shape)}")
    if x.numel() == 0:
        return _empty_prepared(producer, x, other, gain, eps, weight, layout)
    matrix, second = _bridge.rows(x), None if other is None else _bridge.rows(other)
    *parts, total = _bridge.call("prepare", parsed(layout), weight, producer, matrix, second, _bridge.floats(gain), eps)
    if parts[0] is ...:  # rows that need no work, but an operator may not return its operand
        parts[0] = matrix.clone(memory_format=torch.contiguous_format)
    values, block_scales, row_scales = (x.new_empty(0) if part is None else part for part in parts)
    return values, block_scales, row_scales, x.new_empty(0) if total is None else _shaped(total, x)


prepare.register_fake(_empty_prepared)


def _empty_prepared_output(
    values: Tensor,
    block_scales: Tensor,
    row_scales: Tensor,
    dtype: torch.dtype,
    weight: Tensor,
    layout: str,
    bias: Tensor | None,
) -> Tensor:
    copies, _ = _prepared_shape(layout, "f32")
    return values.new_empty((values.shape[0] // copies, parsed(layout).outputs()), dtype=dtype)


@torch.library.custom_op("halfbyte::linear_prepared", mutates_args=())
def linear_prepared(
    values: Tensor,
    block_scales: Tensor,
    row_scales: Tensor,
    dtype: torch.dtype,
    weight: Tensor,
    layout: str,
    bias: Tensor | None,
) -> Tensor:
    """[rows, outputs] for what `prepare` gave on this device, from rows of `dtype`."""
    if values.numel() == 0:
        return _empty_prepared_output(values, block_scales, row_scales, dtype, weight, layout, bias)
    name = _bridge.dtype_name(values.new_empty(0, dtype=dtype))
    parts = []
    for tensor, part in zip((values, block_scales, row_scales), _prepared_shape(layout, name)[1], strict=True):
        # The kernels trust these sizes.
        if part and (tensor.dtype, list(tensor.shape)) != (_bridge.DTYPES[part[0]], [len(values), *part[1]]):
            raise Error(f"{tensor.dtype} {list(tensor.shape)} was not prepared for this layer, which needs {part}")
        parts.append(tensor.contiguous() if part else None)
    return _bridge.call("multiply", parsed(layout), weight, name, *parts, _bridge.floats(bias))[0].to(dtype)


linear_prepared.register_fake(_empty_prepared_output)


def _empty_embedded(ids: Tensor, weight: Tensor, layout: str) -> Tensor:
    return ids.new_empty((*ids.shape, parsed(layout).inputs()), dtype=torch.float32)


@torch.library.custom_op("halfbyte::embedding", mutates_args=())
def embedding(ids: Tensor, weight: Tensor, layout: str) -> Tensor:
    """The rows `ids` of W, in float32."""
    if ids.numel() == 0:
        return _empty_embedded(ids, weight, layout)
    count = parsed(layout).outputs()
    inside = ids.clamp(0, count - 1)
    torch._assert_async((inside == ids).all(), f"a token id is outside the embedding's {count} rows")
    found = _bridge.call("embed", parsed(layout), weight, inside.int().flatten().contiguous())[0]
    return found.resize_(*ids.shape, found.shape[-1])


embedding.register_fake(_empty_embedded)
