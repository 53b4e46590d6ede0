"""transformers' stacks of experts, as lists of packed layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfbyte._core import Error
from halfbyte.torch._linear import Linear

# Takes the name of one of a stack's matrices, an expert's number, and that expert's outputs and inputs.
ReadExpert = Callable[[str, int, int, int], Linear]

# Each stacked matrix, with the layers that a checkpoint usually has for it under each expert.
USUAL_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "up_proj": ("up_proj",), "down_proj": ("down_proj",)}


def is_stack(module: torch.nn.Module) -> bool:
    """True for a module that follows transformers' interface for experts."""
    return hasattr(module, "has_gate") and isinstance(getattr(module, "down_proj", None), Tensor)


def is_router(module: torch.nn.Module) -> bool:
    """True for a router that holds its matrix as a plain parameter."""
    return type(module).__name__.endswith("Router") and isinstance(getattr(module, "weight", None), Tensor)


def unstack(name: str, stack: Any, read: ReadExpert) -> "Experts":
    """What takes the place of `stack`, which is left with its activation alone."""
    shapes = {}
    for matrix in ("gate_up_proj" if stack.has_gate else "up_proj", "down_proj"):
        count, *shape = getattr(stack, matrix).shape
        shapes[matrix] = shape[::-1] if stack.is_transposed else shape
        setattr(stack, matrix, None)
        setattr(stack, f"{matrix}_bias", None)
    if stack.state_dict() or getattr(stack, "has_post_expert_norm", False):
        raise Error(f"{name} cannot stay packed: a {type(stack).__name__} is more than two matrices for each expert")
    return Experts(
        Expert({matrix: read(matrix, index, *shape) for matrix, shape in shapes.items()}, stack)
        for index in range(count)
    )


class Expert(torch.nn.Module):
    """One expert of a stack, with the stack's own activation."""

    def __init__(self, layers: dict[str, Linear], stack: Any) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self._first = next(iter(layers))
        self._activate = stack._apply_gate if stack.has_gate else stack.act_fn

    def forward(self, x: Tensor) -> Tensor:
        return self.get_submodule("down_proj")(self._activate(self.get_submodule(self._first)(x)))


class Experts(torch.nn.ModuleList):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            tokens, places = torch.where(top_k_index == index)
            total.index_add_(
                0, tokens, self[index](hidden_states[tokens]).float() * top_k_weights[tokens, places, None]
            )
        return total.to(hidden_states.dtype)
