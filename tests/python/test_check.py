"""`halfbyte check`."""

import json
from pathlib import Path
from typing import Any

import pytest

import tiny_language
from checkpoint_files import read_tensors, write_tensors
from halfbyte import _cli, _hub
from other_runtime import Model

MODES = [
    "--dtype f32 --precision w4a16",
    "--dtype bf16 --precision w4a16",
    "--dtype f32 --recipe int8-block",
    "--dtype f32 --recipe int8-hadamard",
    "--dtype bf16 --recipe int8-hadamard",
    "--dtype bf16 --recipe e4m3-token",
    "--dtype f32 --precision w4a4",
    "--dtype bf16 --precision w4a4",
]


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> dict[str, Path]:
    folder = tmp_path_factory.mktemp("check")
    assert _cli.main(["synth", "h3-tiny", "-o", str(folder / "h3.safetensors"), "--layers", "2"]) == 0
    return {"h3": folder / "h3.safetensors"} | {
        name: Model(name, folder / name).path.parent for name in ("llama", "qwen3")
    }


@pytest.mark.parametrize("family", ["h3", "llama", "qwen3"])
@pytest.mark.parametrize("mode", MODES)
def test_the_fast_path_raises_no_alarm(command: Any, models: Any, device: str, family: str, mode: str) -> None:
    outcome = command("check", models[family], "--layers", "0", "--device", device, "--json", *mode.split())
    assert outcome.status == 0, outcome.stderr + outcome.stdout
    stages = {stage["name"].split(".")[-1]: stage for stage in outcome.json()["stages"]}
    assert {"norm1", "qkv", "attention", "fc1", "activated", "fc2", "out", "fused"} <= set(stages)
    # The figures show what the precision costs, while the verdict's floor stays near the dtype's.
    assert (stages["fc1"]["relative"] > 0.05) == ("w4a4" in mode)
    assert stages["fc1"]["own"]["noise_floor"] < 0.005


@pytest.mark.parametrize("attention", ["int8", "int8-fp8"])
def test_eight_bit_attention_raises_no_alarm(command: Any, models: Any, device: str, attention: str) -> None:
    kernels = "reference" if device == "cpu" else "best"
    flags = ["--device", device, "--dtype", "bf16", "--kernels", kernels, "--attention", attention, "--json"]
    outcome = command("check", models["h3"], "--layers", "1", *flags)
    if outcome.refused("needs an NVIDIA GPU"):
        pytest.skip("this device lacks the mode")
    mixed = next(stage for stage in outcome.json()["stages"] if stage["name"] == "blocks.1.mixed")
    assert 0.004 < mixed["own"]["relative"] < 1.5 * mixed["own"]["noise_floor"]


def shard(folder: Path, count: int) -> None:
    """Cuts the sorted tensors into `count` shards, without regard to layers."""
    tensors = read_tensors(folder)
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index * count // len(tensors)}.safetensors" for index, name in enumerate(sorted(tensors))}
    for part in set(places.values()):
        write_tensors(folder / part, {name: tensors[name] for name in tensors if places[name] == part})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_a_folder_with_some_of_its_shards_is_checked(command: Any, tmp_path: Path) -> None:
    folder = tiny_language.write_model(tmp_path, num_hidden_layers=4)
    tiny_language.quantise(folder, tiny_language.projections(folder))
    shard(folder, 3)
    assert command("check", folder, "--json").json()["layers"] == [0, 1, 2, 3]
    assert _hub.weight_patterns(folder, lambda tensor: _hub._is_in(range(3, 4), tensor)) == ["part-2.safetensors"]
    (folder / "part-0.safetensors").unlink()
    assert command("check", folder, "--json").json()["layers"] == [2, 3]
    assert command("check", folder, "--layers", "3", "--json").json()["layers"] == [3]
    assert command("check", folder, "--layers", "1-2").refused("layer 1", "shard")
    assert command("check", folder, "--layers", "3-2").refused("--layers")
    assert command("bench", folder).refused("part-0.safetensors", "missing")


def test_an_h3_block_is_checked_without_the_time_embedder(command: Any, torch: Any, tmp_path: Path) -> None:
    import tiny_h3

    folder = tiny_h3.save_as(tiny_h3.make_model(), "original", tmp_path)
    tensors = read_tensors(folder)
    kept = [name for name in tensors if name.startswith(("blocks.1.", "blocks.0.attn"))]
    (folder / "model.safetensors").unlink()
    write_tensors(folder / "here.safetensors", {name: tensors[name] for name in kept})
    places = {name: "here.safetensors" if name in kept else "absent.safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    assert command("check", folder, "--json").json()["layers"] == [1]
