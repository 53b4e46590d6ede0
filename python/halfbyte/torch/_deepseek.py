"""The modules of transformers' DeepSeek-V4 that multiply by weights which are no plain linear layers."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as upstream

from halfbyte.torch._linear import Linear

# Takes the names of layers that read one input, the rows and columns of each, and optionally `rank` and `ranks`.
ReadLinear = Callable[..., Linear]


def adapt(name: str, module: torch.nn.Module, read: ReadLinear) -> torch.nn.Module | None:
    """What takes the place of `module`, with its matrices, or None if it needs nothing special."""
    if isinstance(module, upstream.DeepseekV4Experts | upstream.DeepseekV4MLP):
        module.limit = module.limit or math.inf  # by 0 DeepSeek means no clamp, but transformers would zero all
    if isinstance(module, upstream.DeepseekV4GroupedLinear):  # even a dense one, which PEFT takes for a plain layer
        count = module.n_groups
        return GroupedLinear(read([name], *module.weight.shape, rank=group, ranks=count) for group in range(count))
    return None


class GroupedLinear(torch.nn.ModuleList):
    """A layer for each group of x [..., groups, in_features]."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.stack([layer(group) for layer, group in zip(self, x.unbind(-2), strict=True)], dim=-2)
