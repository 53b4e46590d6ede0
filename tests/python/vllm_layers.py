"""One rank of test_vllm.py: vLLM's own layers and loaders, against the shares that halfbyte cuts for itself."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins

import halfbyte.torch

ATTENTION, DELTA, MLP = "model.layers.1.self_attn.", "model.layers.0.linear_attn.", "model.layers.0.mlp."


def fill(layer, tensors, shards):
    for stored, shard in shards.items():
        for name, tensor in tensors.items():
            if name.rpartition(".")[0] == stored:
                parameter = getattr(layer, name.rpartition(".")[2])
                parameter.weight_loader(parameter, tensor, *([] if shard is None else [shard]))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def check(folder, method, rank, ranks):
    tensors = load_file(Path(folder, "model.safetensors"))
    settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    common = {"quant_config": get_quantization_config(method).from_config(settings), "return_bias": False}
    precision = "w4a8" if method == "paroquant_mxfp4" else "w4a16"
    x = torch.randn(5, 512, generator=torch.Generator().manual_seed(0))
    rows = x[:, :256]

    def whole(name, **share):
        return halfbyte.torch.Linear.from_checkpoint(folder, name, precision=precision, **share)

    def own(y):
        return y.chunk(ranks, -1)[rank]

    def same(actual, *expected):
        torch.testing.assert_close(actual, torch.cat(expected, -1), rtol=1e-5, atol=1e-5)

    # Every rank holds the one key head.
    qkv = linear.QKVParallelLinear(256, 64, 8, 1, **common)
    q, k, v = (whole(f"{ATTENTION}{part}_proj")(rows) for part in "qkv")
    same(fill(qkv, tensors, {f"{ATTENTION}{part}_proj": part for part in "qkv"})(rows), own(q), k, v)

    def merged(*sizes):
        return linear.MergedColumnParallelLinear(256, list(sizes), bias=False, **common)

    shards = {MLP + "up_proj": 1, MLP + "gate_proj": 0}
    same(fill(merged(512, 512), tensors, shards)(rows), *(own(whole(name)(rows)) for name in sorted(shards)))

    shards = {DELTA + "in_proj_qkv": (0, 1, 2), DELTA + "in_proj_z": 3}
    parts = torch.cat([whole(name)(rows) for name in shards], -1).split([64, 64, 256, 256], -1)
    same(fill(merged(64, 64, 256, 256), tensors, shards)(rows), *map(own, parts))

    dense = {"b.weight": x[:4, :256] / 256, "a.weight": x[1:, 256:] / 256}
    same(fill(merged(4, 4), dense, {"b": 0, "a": 1})(rows), *(own(rows @ weight.T) for weight in dense.values()))

    for name, inputs, bias in [(MLP + "down_proj", 512, False), (ATTENTION + "o_proj", 256, True)]:
        layer = fill(linear.RowParallelLinear(inputs, 256, bias=bias, **common), tensors, {name: None})
        pieces = x[:, :inputs].chunk(ranks, -1)
        total = sum(whole(name, rank=index, tp=ranks, split="inputs")(piece) for index, piece in enumerate(pieces))
        same(layer(pieces[rank]), total)

    with pytest.raises(halfbyte.Error, match="the checkpoint has no"):
        fill(merged(512, 512), tensors, {MLP + "up_proj": 1})
    damaged = "pairs" if precision == "w4a8" else "weight_scale"
    tensors[f"{MLP}up_proj.{damaged}"].view(torch.uint8).fill_(0xFF)
    with pytest.raises(halfbyte.Error, match=r"out of range|NaN"):
        fill(merged(512), tensors, {MLP + "up_proj": 0})


def main(rank, ranks, store, models):
    load_general_plugins()
    with set_current_vllm_config(VllmConfig()), torch.no_grad():
        distributed.init_distributed_environment(ranks, rank, f"file://{store}", rank, backend="gloo")
        distributed.initialize_model_parallel(ranks)
        for folder, method in models.items():
            check(folder, method, rank, ranks)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], json.loads(sys.argv[4]))
