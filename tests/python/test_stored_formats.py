"""Files that earlier releases wrote still open, and those of a later format are refused."""

import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import halfbyte
from tiny_language import relative_error
from write_stored import CHECKPOINTS, ROWS, STORED, WEIGHT, write_product_case, write_sources

# FP4 leaves about a tenth. Any misreading of codes, scales or rotations leaves more than half.
FP4_BOUND = 0.2


@pytest.fixture(params=sorted(STORED.iterdir()), ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return folder, write_sources(folder)


def newer(path, folder):
    with safe_open(path, "np") as file:
        save_file(load_file(path), folder / path.name, file.metadata() | {"format_version": "1000"})
    return folder / path.name


@pytest.mark.parametrize("dialect", CHECKPOINTS)
def test_a_converted_checkpoint_gives_its_sources_product(command, release, dialect, tmp_path):
    assert command("inspect", release / dialect, "--verify", "--json").json()["dialect"] == dialect
    write_product_case(tmp_path, release / dialect)
    command("trace", tmp_path, "-o", tmp_path / "y.safetensors", "--json").json()
    assert relative_error(load_file(tmp_path / "y.safetensors")["y"], ROWS @ WEIGHT.T) <= FP4_BOUND


def test_a_packed_state_dict_gives_its_sources_weight(release, torch):
    packed = load_file(release / "state_dict.safetensors")["weight"]
    assert relative_error(halfbyte.torch.Linear(torch.tensor(packed)).dequantize(), WEIGHT) <= FP4_BOUND
    later = np.frombuffer(packed.tobytes().replace(b'"version":1', b'"version":9'), np.uint8)
    with pytest.raises(halfbyte.Error, match="version 9, which needs a newer halfbyte"):
        halfbyte.torch.Linear(torch.tensor(later))


def test_a_trace_agrees_with_todays(command, release, sources, tmp_path):
    stored, today = release / "trace.safetensors", tmp_path / "today.safetensors"
    command("trace", sources[0] / "case", "-o", today, "--json").json()
    report = command("diff", stored, today, "--json").json()
    assert ([stage["name"] for stage in report["stages"]], report["first_divergence"]) == (["y"], None)
    assert command("diff", newer(stored, tmp_path), today).refused("version 1000", "newer halfbyte")


def test_latents_decode(release, sources, tmp_path):
    pipeline = halfbyte.load(sources[0] / "h3", device="cpu", cache=False)
    clip = pipeline.decode(release / "latents.safetensors")
    assert clip["pixels"].shape == (5, 32, 32, 3)
    with pytest.raises(halfbyte.Error, match="version 1000, which needs a newer halfbyte"):
        pipeline.decode(newer(release / "latents.safetensors", tmp_path))


def test_both_exports_of_an_adapter_add_the_trained_product(release, sources):
    factors, name = load_file(release / "state.safetensors"), "blocks.0.mlp.fc2"
    update = factors[f"{name}.b"] @ factors[f"{name}.a"]
    rows = np.eye(update.shape[1], dtype=np.float32)
    for export in ("lora.safetensors", "pytorch_lora_weights.safetensors"):
        pipeline = halfbyte.load(sources[0] / "h3", device="cpu", precision="w4a16", lora=release / export)
        layer = pipeline.denoiser.layer(name)
        # The update is small beside the weight, whose f32 rounding remains.
        assert relative_error(layer(rows).T - layer.weight(), update) <= 1e-3


def test_a_training_run_goes_on_as_an_unbroken_one(command, release, sources, tmp_path):
    (tmp_path / "resumed").mkdir()
    shutil.copy(release / "state.safetensors", tmp_path / "resumed")
    resumed = command(*sources[1], "-o", tmp_path / "resumed", "--steps", 2, "--resume", "--json")
    assert "from step 1 to 2" in resumed.stderr
    unbroken = command(*sources[1], "-o", tmp_path / "unbroken", "--steps", 2, "--json")
    # Another processor adds in another order.
    for key in ("loss", "adapter_grad_norm"):
        assert resumed.json()["steps"][-1][key] == pytest.approx(unbroken.json()["steps"][-1][key], rel=1e-3)
