"""transformers' stacks of experts, as lists of packed layers."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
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
    layers = ({matrix: read(matrix, index, *shape) for matrix, shape in shapes.items()} for index in range(count))
    return Experts(map(torch.nn.ModuleDict, layers), stack)


class Experts(torch.nn.ModuleList):
    """The layers of each expert of a stack, with the stack's own activation."""

    def __init__(self, experts: Iterable[torch.nn.ModuleDict], stack: Any) -> None:
        super().__init__(experts)
        self._first = "gate_up_proj" if stack.has_gate else "up_proj"
        # A module would count as one more expert.
        self._activate = partial(stack._apply_gate if stack.has_gate else stack.act_fn)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sorts the pairs of a token and a choice by expert, so that only the layers run once for each expert."""
        if top_k_index.numel() == 0:
            return torch.zeros_like(hidden_states)
        chosen, pairs = top_k_index.flatten().sort(stable=True)
        counts = Counter(chosen.tolist())
        experts: list[Any] = [self._modules[str(index)] for index in counts]

        def project(name: str, rows: Tensor) -> Tensor:
            shares = rows.split(list(counts.values()))
            return torch.cat([expert[name](share) for expert, share in zip(experts, shares, strict=True)])

        inner = self._activate(project(self._first, hidden_states[pairs // top_k_index.shape[-1]]))
        outputs = project("down_proj", inner)[pairs.argsort()].unflatten(0, top_k_index.shape)
        return (outputs.float() * top_k_weights[..., None]).sum(-2).to(hidden_states.dtype)
