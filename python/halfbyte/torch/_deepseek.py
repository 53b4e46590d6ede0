"""The modules of transformers' DeepSeek-V4 that multiply by weights which are no plain linear layers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as upstream

from halfbyte import _core
from halfbyte.torch._linear import Linear

# Takes the names of layers that read one input, the rows and columns of each, and optionally `rank` and `ranks`.
ReadLinear = Callable[..., Linear]


def adapt(
    name: str, module: torch.nn.Module, weights: _core.FrameworkWeights, read: ReadLinear, dtype: torch.dtype
) -> torch.nn.Module | None:
    """What takes the place of `module`, with its matrices, or None if it needs nothing special."""
    if isinstance(module, upstream.DeepseekV4Experts | upstream.DeepseekV4MLP):
        module.limit = module.limit or math.inf  # by 0 DeepSeek means no clamp, but transformers would zero all
    if isinstance(module, upstream.DeepseekV4Experts):
        return Experts(Expert(f"{name}.{index}", module, read) for index in range(module.num_experts))
    if isinstance(module, upstream.DeepseekV4GroupedLinear):  # even a dense one, which PEFT takes for a plain layer
        count = module.n_groups
        return GroupedLinear(read([name], *module.weight.shape, rank=group, ranks=count) for group in range(count))
    if isinstance(module, upstream.DeepseekV4TopKRouter | upstream.DeepseekV4HashRouter) and weights.is_packed(name):
        # A router reads its small matrix itself, and its input must never be quantised.
        module.weight = torch.nn.Parameter(read([name], *module.weight.shape).dequantize().to(dtype))
        return module
    return None


class Expert(torch.nn.Module):
    """One expert of the stack, with the stack's own activation and clamp."""

    _apply_gate = upstream.DeepseekV4Experts._apply_gate

    def __init__(self, name: str, stack: upstream.DeepseekV4Experts, read: ReadLinear) -> None:
        super().__init__()
        self.act_fn, self.limit = stack.act_fn, stack.limit
        self.gate_up_proj = read([f"{name}.gate_proj", f"{name}.up_proj"], stack.intermediate_dim, stack.hidden_dim)
        self.down_proj = read([f"{name}.down_proj"], stack.hidden_dim, stack.intermediate_dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self._apply_gate(self.gate_up_proj(x)))


class Experts(torch.nn.ModuleList):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index.unique().tolist():
            tokens, places = torch.where(top_k_index == index)
            total.index_add_(
                0, tokens, self[index](hidden_states[tokens]).float() * top_k_weights[tokens, places, None]
            )
        return total.to(hidden_states.dtype)


class GroupedLinear(torch.nn.ModuleList):
    """A layer for each group of x [..., groups, in_features]."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(group) for layer, group in zip(self, x.unbind(-2), strict=True)], dim=-2)
