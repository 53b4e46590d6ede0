"""The `humming-kernels` package as a peer, on the same codes and scales as halfbyte."""

import copy
import functools
import json
from collections.abc import Callable

import torch
from gpu_common import Fp4Weight
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config


def humming_layers(
    weight: Fp4Weight, eight_bit: bool, count: int, rows: list[int]
) -> list[Callable[..., torch.Tensor]]:
    """`count` copies of the layer, each taking x and `outputs`. With `eight_bit` they quantise x to E4M3 per token."""
    is_nvfp4 = weight.format == "nvfp4"
    config = {"dtype": "float4e2m1", "group_size": 16 if is_nvfp4 else 32}
    config |= {"scale_dtype": "float8e4m3", "scale_2_type": "tensor"} if is_nvfp4 else {"scale_dtype": "float8e8m0"}
    with torch.device("cuda"):
        layer = HummingLayer(
            shape_n=weight.codes.shape[0],
            shape_k=2 * weight.codes.shape[1],
            weight_config=config,
            input_config={"dtype": "float8e4m3"} if eight_bit else None,
            torch_dtype=torch.bfloat16,
        )
    layer.weight.data = weight.codes.view(torch.int32).clone()
    layer.weight_scale.data = weight.block_scales.view(layer.weight_scale.dtype).clone()
    if is_nvfp4:
        layer.weight_scale_2.data.fill_(weight.global_scale)
    layer.transform()
    # Its own choices, of which only those for these numbers of rows need compiling.
    choices = get_heuristics_config(layer.humming_config)
    tuning = json.dumps([choice for choice in choices if any(choice[0] < m <= choice[1] for m in rows)])
    copies = [copy.copy(layer) for _ in range(count)]
    for duplicate in copies:
        duplicate._parameters = {name: tensor.clone() for name, tensor in layer.named_parameters()}
    return [functools.partial(duplicate.forward, tuning_config=tuning, use_pdl=True) for duplicate in copies]
