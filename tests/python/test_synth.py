"""`synth`, for language models."""

import json

import numpy as np
import pytest

import halfbyte
from checkpoint_files import read_tensors, trace_layer


@pytest.mark.parametrize("target", ["nvfp4", "mxfp4", "bf16"])
def test_a_model_runs_and_its_layers_keep_the_size_of_their_input(command, tmp_path, target):
    model, layer = tmp_path / "model", "model.layers.0.mlp.down_proj"
    assert command("synth", "smollm2-135m", "--layers", 2, "--to", target, "-o", model).status == 0
    report = command("inspect", model, "--verify", "--json").json()
    assert (report["layers"][1]["format"], report["notes"]) == (target, [])
    weight = trace_layer(command, model, layer, np.ones((1, 1536)))["weight"]
    assert weight.std() == pytest.approx(1536**-0.5, rel=0.02)
    assert abs(weight.mean()) <= 0.01 * weight.std()
    logits = halfbyte.load(model, device="cpu").logits([1, 2, 3])
    assert 0.1 <= logits.std() <= 10


def test_a_preset_has_the_names_and_shapes_that_transformers_gives_its_config(command, tmp_path, torch, transformers):
    assert command("synth", "smollm2-135m", "--layers", 1, "--to", "bf16", "-o", tmp_path).status == 0
    config = json.loads((tmp_path / "config.json").read_text())
    with torch.device("meta"):
        one, whole = (
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**config | {"num_hidden_layers": layers}))
            for layers in (1, 30)
        )
    shapes = {name: values.shape for name, (_, values) in read_tensors(tmp_path).items()}
    assert shapes == {name: values.shape for name, values in one.named_parameters()}
    assert whole.num_parameters() == 134_515_008  # the published model's


def test_the_seed_alone_decides_the_bytes(command, tmp_path):
    def written(seed, threads):
        folder = tmp_path / f"{seed}-{threads}"
        assert command(
            "synth", "smollm2-135m", "--layers", 1, "--seed", seed, "--threads", threads, "-o", folder
        ).stdout
        return hash((folder / "model.safetensors").read_bytes())

    assert written(0, 1) == written(0, 3) != written(1, 3)


def test_bad_requests_are_refused(command, tmp_path):
    (tmp_path / "mine").touch()
    assert command("synth", "llama-9t", "-o", tmp_path / "out").refused("llama-9t", "qwen3-32b")
    assert command("synth", "qwen3-8b", "-o", tmp_path).refused("already exists")
    assert command("synth", "qwen3-8b", "-o", tmp_path / "out.safetensors").refused("name a folder")
    assert command("synth", "qwen3-8b", "--layers", 0, "-o", tmp_path / "out").refused("--layers")
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]
