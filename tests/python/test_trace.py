"""`trace` for linear layers and language models."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from tiny_language import edit_json, quantise, random_ids, read_weights, relative_error, write_case, write_model

LAYER = "model.layers.0.mlp.up_proj"


@pytest.fixture
def traced(tmp_path, command, device):
    def run():
        outcome = command("trace", tmp_path, "-o", tmp_path / "trace.safetensors", "--device", device, "--json")
        assert {"dtype": "f32", "precision": "w4a16"}.items() <= outcome.json()["run"].items()
        return load_file(tmp_path / "trace.safetensors")

    return run


def test_a_linear_case_gives_the_exact_and_the_rounded_product(tmp_path, traced):
    weight = quantise(write_model(tmp_path / "model"), [LAYER])[f"{LAYER}.weight"]
    x = np.random.default_rng(0).normal(size=(5, 96)).astype(np.float32)
    order = ["weight", "y", "act_global_scale", "act_block_scales", "act_values", "y_w4a4"]
    options = {"layer": LAYER, "precision": "w4a4"}
    write_case(tmp_path, {"family": "linear", "model": "model", "order": order, "options": options}, x=x)
    stages = traced()
    assert relative_error(stages["weight"], weight) <= 1e-7
    assert relative_error(stages["y"], x.astype(np.float64) @ weight.T) <= 1e-6
    assert stages["act_global_scale"] == pytest.approx([np.abs(x).max() / (6 * 448)])
    rounded = stages["act_values"] * np.repeat(stages["act_block_scales"], 16, 1) * stages["act_global_scale"]
    assert relative_error(rounded, x) <= 0.11  # NVFP4 loses 0.095 of Gaussian values
    assert relative_error(stages["y_w4a4"], rounded.astype(np.float64) @ weight.T) <= 1e-6


def test_the_stages_of_a_layer_follow_from_each_other(tmp_path, traced):
    weights = read_weights(write_model(tmp_path / "model"))
    inner = ["norm1", "qkv", "q", "k", "attention", "attention_out", "norm2", "fc1", "activated", "fc2", "out"]
    order = ["embedded", *(f"layers.0.{name}" for name in inner), "norm", "logits"]
    ids = np.array(random_ids(9))
    write_case(tmp_path, {"family": "lm", "model": "model", "order": order, "options": {"prefill": 5}}, input_ids=ids)
    stages = {name.removeprefix("layers.0."): values for name, values in traced().items()}
    with safe_open(tmp_path / "trace.safetensors", "np") as file:
        assert json.loads(file.metadata()["order"]) == order

    gate, up = np.split(stages["fc1"], 2, axis=1)
    assert np.array_equal(stages["embedded"], weights["model.embed_tokens.weight"][ids])
    assert np.array_equal(stages["q"][0], stages["qkv"][0, :96])  # position 0 is not turned
    assert relative_error(stages["activated"], gate / (1 + np.exp(-gate)) * up) <= 1e-6
    assert relative_error(stages["out"], stages["embedded"] + stages["attention_out"] + stages["fc2"]) <= 1e-6
    assert relative_error(stages["logits"], stages["norm"] @ weights["lm_head.weight"].T) <= 1e-6

    # Watching a stage unfuses it, and on a GPU leaves the graph unused. Neither changes a bit.
    edit_json(tmp_path / "case.json", order=["logits"])
    assert np.array_equal(traced()["logits"], stages["logits"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"family": "speech"}, ["speech", "linear, lm"]),
        ({"order": ["layers.2.out"]}, ["layers.2.out"]),
        ({"order": []}, ["order"]),
        ({"options": {"prefill": 4}}, ["prefill", "3 tokens"]),
        ({"model": "elsewhere"}, ["elsewhere"]),
        ({"family": "linear", "options": {"layer": LAYER}}, ["inputs.safetensors", "'x'"]),
    ],
)
def test_a_faulty_case_is_refused_and_writes_nothing(changes, words, tmp_path, command):
    write_model(tmp_path / "model")
    write_case(tmp_path, {"family": "lm", "model": "model", "order": ["logits"]} | changes, input_ids=np.arange(3))
    outcome = command("trace", tmp_path, "-o", tmp_path / "trace.safetensors")
    assert outcome.refused(*words), outcome
    assert sorted(path.name for path in tmp_path.iterdir()) == ["case.json", "inputs.safetensors", "model"]


@pytest.mark.parametrize("output", ["inputs.safetensors", "model/model.safetensors"])
def test_a_trace_never_replaces_its_input(output, tmp_path, command):
    write_model(tmp_path / "model")
    write_case(tmp_path, {"family": "lm", "model": "model", "order": ["logits"]}, input_ids=np.arange(3))
    assert command("trace", tmp_path, "-o", tmp_path / output).refused("is an input")
