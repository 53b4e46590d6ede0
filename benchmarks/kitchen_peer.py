"""comfy-kitchen's INT8 ConvRot linear layer as a peer."""

import comfy_kitchen
import torch
from comfy_kitchen.tensor import TensorWiseINT8Layout
from torch import Tensor, nn

CONVROT = {"is_weight": True, "per_channel": True, "convrot": True}


class KitchenLinear(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.codes, settings = TensorWiseINT8Layout.quantize(weight, **CONVROT)
        self.scales = settings.scale

    @torch.compiler.disable
    def forward(self, x: Tensor) -> Tensor:
        return comfy_kitchen.int8_linear(x, self.codes, self.scales, convrot=True)
