"""`check` and `diff --model` on FastH3's gates, Sol and PDD's banks of heads."""

import json

import numpy as np
import pytest

from checkpoint_files import f32, read_tensors, write_tensors
from halfbyte import _cli
from test_check import MODES
from tiny_language import write_case

BLOCKS, HIDDEN, INNER = 2, 256, 384
FILE = "model.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fast")
    for preset in ("h3-tiny", "h3-tiny-fast"):
        (folder / preset).mkdir()
        assert _cli.main(["synth", preset, "-o", str(folder / preset / FILE), "--layers", str(BLOCKS)]) == 0
    normal = np.random.default_rng(0).standard_normal
    gates = {f"blocks.{i}.attn.to_gate_compress.set_weight": f32(normal((INNER, HIDDEN)) / 16) for i in range(BLOCKS)}
    write_tensors(folder / "gates.safetensors", gates)
    bank = {}
    for name, rows in (("proj_out", 96), ("audio_proj_out", 32)):
        bank |= {f"{name}.weight": f32(normal((4, rows, HIDDEN)) / 16), f"{name}.bias": f32(normal((4, rows)))}
    write_tensors(folder / "pdd.safetensors", bank, {"pdd_num_steps": "4", "pdd_block_size": "2"})
    return folder


@pytest.mark.parametrize("mode", MODES)
def test_check_runs_an_adapter_s_gates_and_banks(command, folder, device, mode):
    loras = ["--lora", folder / "gates.safetensors", "--lora", folder / "pdd.safetensors"]
    flags = ["--layers", 1, "--device", device, "--json", *mode.split()]
    report = command("check", folder / "h3-tiny" / FILE, *loras, *flags).json()
    assert report["run"]["sparse"] == "vsa"
    names = {stage["name"] for stage in report["stages"]}
    assert {"blocks.1.gate_compress", "blocks.1.mixed", "velocity.video", "velocity.audio", "blocks.1.fused"} <= names
    # Whatever the precision, the verdict allows only a few steps in bf16, of 3.3e-3 each.
    assert max(stage.get("own", stage)["noise_floor"] for stage in report["stages"]) < 0.007


@pytest.fixture
def trace(command, tmp_path):
    def run(model, roles, **options):
        order = ["position_ids", "timesteps", "adaln_rows", "hidden", *(f"blocks.0.{role}" for role in roles)]
        options |= {"kind": "forward", "sigma": 0.8}
        normal = np.random.default_rng(1).standard_normal
        inputs = {"video": (1, 24, 5, 20, 24), "audio": (1, 32, 2, 6), "text": (7, HIDDEN)}
        description = {"family": "h3", "model": str(model), "order": order, "options": options}
        case = write_case(tmp_path / "case", description, **{k: normal(v, np.float32) for k, v in inputs.items()})
        assert command("trace", case, "-o", tmp_path / "trace.safetensors", "--json").json()["run"]["sparse"] != "none"
        return tmp_path / "trace.safetensors"

    return run


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("h3-tiny-fast", {"vsa_sparsity": 0.7}),
        ("h3-tiny", {"sol": {"min_rows": 0, "dense_steps": 0, "dense_blocks": 0}}),
    ],
)
@pytest.mark.parametrize("roles", [["qkv", "mixed", "attention", "fc1", "out"], ["qkv", "norm2", "fc1", "fc2"]])
def test_diff_takes_sparse_attention_as_it_was_captured(command, folder, trace, tmp_path, preset, options, roles):
    model = folder / preset / FILE
    captures = trace(model, roles, **options)
    report = command("diff", captures, "--model", model, "--json").json()
    assert report["skipped"] == [f"blocks.0.{roles[1]}"]
    assert [stage["name"] for stage in report["stages"]] == [roles[0], *roles[2:]]

    tensors = read_tensors(model.parent)
    name = "blocks.0.mlp.fc1.weight_scale_2"
    write_tensors(tmp_path / "wrong.safetensors", tensors | {name: f32(tensors[name][1] * 1.02)})
    wrong = command("diff", captures, "--model", tmp_path / "wrong.safetensors", "--json")
    assert json.loads(wrong.stdout)["first_divergence"] == "fc1"


def test_diff_refuses_sparse_captures_with_nothing_after_attention_to_go_on_from(command, folder, trace):
    model = folder / "h3-tiny-fast" / FILE
    assert command("diff", trace(model, ["out"], vsa_sparsity=0.7), "--model", model).refused("sparse", "mixed")
