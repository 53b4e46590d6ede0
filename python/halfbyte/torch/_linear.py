"""Modules whose weights stay packed."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfbyte import _core, _hub
from halfbyte._core import Error
from halfbyte.torch import _bridge, _operators


def open_weights(
    model: str | os.PathLike[str], revision: str | None, device: torch.device, **asked: Any
) -> _core.FrameworkWeights:
    place = f"cuda:{torch.cuda.device(device).idx}" if _bridge.is_gpu(device) else "cpu"
    how = _core.LoadOptions(device=place, threads=torch.get_num_threads(), **asked)
    return _core.FrameworkWeights(str(_hub.resolve(model, revision)), how)


def own(array: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy of one of the library's tensors, which may be a view of a file, or memory that it will use again."""
    return torch.from_dlpack(array).to(device, dtype, copy=True)


def _frozen(tensor: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


class Prepared(NamedTuple):
    """Rows as `layer` reads them: rotated and quantised. Pass it on whole: its fields may change in any release."""

    layer: "Linear"
    values: Tensor
    block_scales: Tensor
    row_scales: Tensor
    leading: tuple[int, ...]
    dtype: torch.dtype


class _Packed(torch.nn.Module):
    """A module whose `weight` is the bytes of a layer, which end with their own `layout`."""

    def _hold(self, weight: Tensor, layout: str | None = None) -> _core.FlatLinear:
        self.layout = layout or _operators.layout_of(weight)
        self.weight = weight if isinstance(weight, torch.nn.Parameter) else _frozen(weight)
        return _operators.parsed(self.layout)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        incoming = state_dict.get(prefix + "weight")
        if incoming is not None:
            layout = _operators.layout_of(incoming)
            found, ours = ([flat.outputs(), flat.inputs()] for flat in map(_operators.parsed, (layout, self.layout)))
            if found != ours:
                raise Error(f"{prefix}weight holds a packed layer of {found}, but the module is {ours}")
            if incoming.shape != self.weight.shape:
                self.weight.data = self.weight.new_empty(incoming.shape)
            self.layout = layout
            # A view of a file need not be aligned as the kernels want it, and `assign` would keep it.
            state_dict[prefix + "weight"] = incoming.clone() if incoming.data_ptr() % 64 else incoming
        super()._load_from_state_dict(state_dict, prefix, *others)


class Linear(_Packed, torch.nn.Linear):
    """A frozen linear layer whose weight stays quantised. Gradients reach its input and its bias.

    `weight` is opaque uint8 that holds every code, scale and rotation, so `.to(dtype)` leaves it alone. The
    constructor takes that of another `Linear`, or of its `state_dict`; layers come from `from_checkpoint` or `load`.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._set_up(weight, bias, None)

    @classmethod
    def _with_layout(cls, weight: Tensor, bias: Tensor | None, layout: str) -> "Linear":
        """Reading the layout from the weight would wait for a GPU."""
        layer = cls.__new__(cls)
        layer._set_up(weight, bias, layout)
        return layer

    def _set_up(self, weight: Tensor, bias: Tensor | None, layout: str | None) -> None:
        torch.nn.Module.__init__(self)
        flat = self._hold(weight, layout)
        self.in_features, self.out_features = flat.inputs(), flat.outputs()
        self.register_parameter("bias", None if bias is None else _frozen(bias))

    @classmethod
    def from_checkpoint(
        cls,
        model: str | os.PathLike[str],
        layers: str | Sequence[str],
        *,
        device: str | torch.device = "cpu",
        precision: str | None = None,
        recipe: str | None = None,
        tp: int = 1,
        rank: int = 0,
        split: str = "outputs",
        layout: str | None = None,
        revision: str | None = None,
    ) -> "Linear":
        """One layer of a checkpoint, or several that read one input, with their outputs side by side.

        Among `tp` tensor-parallel ranks, it is the share of `rank` in each layer's "outputs", or in the "inputs", whose
        results are to be summed. The other options are those of `halfbyte.torch.load`.
        """
        if split not in ("outputs", "inputs"):
            raise Error(f"split is {split!r}, but must be 'outputs' or 'inputs'")
        device = torch.device(device)
        weights = open_weights(model, revision, device, precision=precision, recipe=recipe, layout=layout)
        names = [layers] if isinstance(layers, str) else list(layers)
        weight, _, bias = weights.packed(names, rank=rank, ranks=tp, splits_inputs=split == "inputs")
        return cls(own(weight, device), None if bias is None else own(bias, device))

    def reset_parameters(self) -> None:
        """Does nothing: the weight is a checkpoint's."""

    def forward(self, x: "Tensor | Prepared") -> Tensor:
        """x W^T + bias in x's dtype, for rows [..., in_features] or for what one of the `prepare` methods gave."""
        if not isinstance(x, Prepared):
            return _operators.apply_linear(_bridge.autocast(x), self.weight, self.layout, self.bias)
        if x.layer is not self:
            raise Error("these rows were prepared by another layer")
        y = _operators.linear_prepared(
            x.values, x.block_scales, x.row_scales, x.dtype, self.weight, self.layout, self.bias
        )
        return y.view(*x.leading, self.out_features)

    def dequantize(self) -> Tensor:
        """W in float32, [out_features, in_features], with any rotation and input scales folded in."""
        dense = _operators.parsed(self.layout).dense(_bridge.share(self.weight.cpu()), torch.get_num_threads())
        return torch.from_dlpack(dense).to(self.weight.device)

    def prepare(self, x: Tensor) -> Prepared:
        """x as this layer reads it. No gradient passes through this or the producers below."""
        return self._produce("plain", x)[0]

    def prepare_norm(self, x: Tensor, gain: Tensor, eps: float) -> Prepared:
        """x / sqrt(mean(x^2) + eps) * gain."""
        return self._produce("norm", x, None, gain, eps)[0]

    def prepare_add_norm(self, x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Prepared, Tensor]:
        """That norm of the unrounded x + residual, and the sum itself."""
        return self._produce("add_norm", x, residual, gain, eps)

    def prepare_swiglu(self, x: Tensor) -> Prepared:
        """silu(gate) * value, for x = [gate | value]."""
        return self._produce("swiglu", x)[0]

    def prepare_gate(self, x: Tensor, gate: Tensor) -> Prepared:
        """x * sigmoid(gate)."""
        return self._produce("gate", x, gate)[0]

    def prepare_gated_norm(self, x: Tensor, gate: Tensor, gain: Tensor, eps: float) -> Prepared:
        """The norm of each head of x, times silu(gate). `gain` is one head wide."""
        return self._produce("gated_norm", x, gate, gain, eps)[0]

    def _produce(
        self, producer: str, x: Tensor, other: Tensor | None = None, gain: Tensor | None = None, eps: float = 0.0
    ) -> tuple[Prepared, Tensor]:
        x, other = _bridge.autocast(x), None if other is None else _bridge.autocast(other)
        values, block_scales, row_scales, total = _operators.prepare(
            producer, x, other, gain, eps, self.weight, self.layout
        )
        return Prepared(self, values, block_scales, row_scales, tuple(x.shape[:-1]), x.dtype), total

    def extra_repr(self) -> str:
        parts = _operators.parsed(self.layout).describe()
        return f"{super().extra_repr()}, format={'+'.join(parts['formats'])}, recipe={'+'.join(parts['recipes'])}"


class Embedding(_Packed):
    """A quantised embedding table."""

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        flat = self._hold(weight)
        self.num_embeddings, self.embedding_dim = flat.outputs(), flat.inputs()
        # Empty, and only here to follow `.to(dtype)`.
        self.register_buffer("result", weight.new_empty(0, dtype=dtype), persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        return _operators.embedding(ids, self.weight, self.layout).to(self.result.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}"
