"""`halfbyte train --probe`."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
from checkpoint_files import read_tensors, write_tensors
from halfbyte import _cli

STEP_KEYS = {"loss", "adapter_grad_norm", "input_grad_norm", "adapter_grad_distance", "input_grad_distance", "seconds"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("h3") / "tiny.safetensors"
    assert _cli.main(["synth", "h3-tiny", "-o", str(path)]) == 0
    return path


@pytest.fixture
def block():
    """Block 1 alone, as it would be cut from MiniMax's shards."""
    import tiny_h3

    tensors = tiny_h3.original_tensors(tiny_h3.make_model(), interleaved=True)
    return {name: tensor for name, tensor in tensors.items() if name.startswith("blocks.1.")}


def save(tensors, folder):
    import tiny_h3

    return tiny_h3.save(tensors, folder / "block.safetensors")


def figures(report):
    return [{key: value for key, value in step.items() if key != "seconds"} for step in report["steps"]]


def test_it_reports_and_writes_an_adapter_that_loads(command, tmp_path, model, device):
    report = command("train", model, "--probe", "-o", tmp_path, "--json", "--device", device).json()
    ours = halfbyte.load(model, device="cpu")
    hidden, inner = ours.info["hidden"], ours.info["heads"] * ours.info["head_dim"]
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert (report["passed"], report["run"]["precision"]) == (True, "w4a16")
    assert [set(step) for step in report["steps"]] == [STEP_KEYS] * 2
    assert report["steps"][1]["loss"] <= report["steps"][0]["loss"] * 1.001
    assert max(step["adapter_grad_distance"] for step in report["steps"]) <= (1e-5 if device == "cpu" else 0.03)
    assert report["trained_parameters"] == 2 * 4 * (hidden + inner)
    weights = [ours.tensor(f"{name}.weight") for name in report["key_mapping"]]
    assert report["frozen_parameters"] == sum(weight.size for weight in weights) + 18 * hidden
    assert report["peak_bytes"] > 0
    assert report["versions"]["halfbyte"] == halfbyte.__version__

    for dialect, path in report["files"].items():
        assert [group["scale"] for group in ours.load_lora(path, name=dialect)["groups"]] == [2]
    rows = np.random.default_rng(0).standard_normal((3, hidden), np.float32)
    outputs = []
    for strengths in ({}, {"comfyui": 1e4}, {"diffusers": 1e4}):
        ours.set_loras(strengths)
        outputs.append(ours.layer("blocks.0.attn.qkv_proj")(rows).reshape(3, 3, inner))
    assert (outputs[1] != outputs[0]).any(axis=(0, 2)).tolist() == [True, False, True]  # q and v, and not k
    np.testing.assert_array_equal(outputs[1], outputs[2])
    up = load_file(report["files"]["diffusers"])["transformer.transformer_blocks.0.attn.to_v.lora_B.weight"]
    assert np.median(np.abs(up)) == pytest.approx(2e-4, rel=0.02)  # two steps of Adam, each of the rate


def test_the_seed_decides_the_figures(command, tmp_path, model):
    first, again, other = (
        figures(command("train", model, "--probe", "-o", tmp_path, "--json", "--seed", seed).json())
        for seed in (1, 1, 2)
    )
    assert first == again != other


def test_one_block_alone_needs_its_qkv_order(command, tmp_path, block):
    import tiny_h3

    words = ("--probe", "-o", tmp_path / "out", "--json", "--device", "cpu")
    path = save(block, tmp_path)
    assert command("train", path, *words).refused("--qkv-order")
    right, wrong = (command("train", path, *words, "--qkv-order", order).json() for order in ("interleaved", "banded"))
    whole = tiny_h3.save_as(tiny_h3.make_model(), "diffusers", tmp_path)
    assert figures(right) == figures(command("train", whole, *words, "--block", 1).json()) != figures(wrong)
    assert right["block"] == 1
    assert right["key_mapping"]["blocks.1.attn.qkv_proj"]["rows_reordered"]


def test_a_block_cut_from_a_pruned_file_gives_that_files_figures(command, tmp_path, model):
    cut = tmp_path / "block.safetensors"
    tensors = read_tensors(model.parent)
    write_tensors(cut, {name: held for name, held in tensors.items() if name.startswith("blocks.1.")}, {})
    words = ("--probe", "-o", tmp_path / "out", "--json", "--device", "cpu", "--block", 1, "--qkv-order", "banded")
    assert figures(command("train", cut, *words).json()) == figures(command("train", model, *words).json())


@pytest.mark.parametrize(
    ("change", "flags", "words"),
    [
        (lambda block: block.pop("blocks.1.attn.k_norm.weight"), (), ["lacks", "blocks.1.attn.k_norm"]),
        (lambda block: block.update({"blocks.1.extra": block["blocks.1.norm1.weight"] + 1}), (), ["blocks.1.extra"]),
        (lambda block: None, ("--block", 0), ["lacks", "block 0"]),
        (lambda block: None, ("--block", 7), ["no block 7"]),
    ],
)
def test_keys_are_strict(command, tmp_path, block, change, flags, words):
    change(block)
    outcome = command(
        "train", save(block, tmp_path), "--probe", "-o", tmp_path / "out", "--qkv-order", "banded", *flags
    )
    assert outcome.refused(*words), outcome.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("factor", "failure"), [(0, "zero"), (1e38, "not finite")])
def test_it_fails_on_a_gradient_that_is_zero_or_not_finite(command, tmp_path, block, factor, failure):
    block["blocks.1.attn.out_proj.weight"] *= factor
    outcome = command("train", save(block, tmp_path), "--probe", "-o", tmp_path / "out", "--qkv-order", "banded")
    assert outcome.status == 1
    assert failure in json.loads((tmp_path / "out/report.json").read_text())["failure"]
    assert not (tmp_path / "out/lora.safetensors").exists()
    assert "not finite" in outcome.stdout  # a distance from a gradient of zero is 0 / 0
