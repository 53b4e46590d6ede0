"""The order of H3's q, k and v rows: told from trained weights, never stated without proof, and right for ComfyUI."""

import json

import numpy as np
import pytest

import halfbyte
import tiny_h3
from checkpoint_files import f32, read_tensors, write_tensors
from tiny_language import edit_json, relative_error

ORDERS = ["banded", "interleaved"]


def write_blocks(path, layers, order):
    """`layers` are [3, heads, head_dim, inputs]. The file is as much of a denoiser as it takes to be one."""
    tensors = {}
    for index, qkv in enumerate(layers):
        rows = qkv if order == "banded" else qkv.swapaxes(0, 1)
        tensors[f"blocks.{index}.attn.qkv_proj.weight"] = f32(rows.reshape(-1, qkv.shape[-1]))
        tensors[f"blocks.{index}.attn.q_norm.weight"] = f32(np.ones(qkv.shape[2]))
    path.parent.mkdir(exist_ok=True)
    write_tensors(path, tensors | {"blocks.0.adaln_proj.linear.weight": f32(np.ones((2, 8)))})
    return path


def order_found(command, path):
    output = path.with_name(f"{path.stem}-out")
    outcome = command("convert", path, "-o", output, "--dialect", "comfy", "--json")
    return None if outcome.refused("in doubt") else next(note for note in outcome.json()["notes"] if "QKV" in note)


@pytest.mark.parametrize("order", ORDERS)
def test_smollm2s_weights_tell_how_they_were_joined(command, smollm, tmp_path, order):
    stored = tiny_h3.files.load_file(smollm / "model.safetensors")
    layers = []
    for index in range(30):
        q, k, v = (stored[f"model.layers.{index}.self_attn.{part}_proj.weight"].float().numpy() for part in "qkv")
        # H3 has a query head for each key head, so one of each group of three is taken.
        layers.append(np.stack([q.reshape(9, 64, -1)[::3], k.reshape(3, 64, -1), v.reshape(3, 64, -1)]))
    assert f"is {order} (the statistics" in order_found(
        command, write_blocks(tmp_path / "a.safetensors", layers, order)
    )


@pytest.mark.parametrize(("heads", "blocks"), [(1, 3), (2, 40), (7, 20), (56, 2)])
def test_random_weights_tell_nothing(command, tmp_path, heads, blocks):
    layers = np.random.default_rng(heads).normal(size=(blocks, 3, heads, 8, 32))
    assert order_found(command, write_blocks(tmp_path / "a.safetensors", layers, "banded")) is None


@pytest.fixture(scope="module")
def trained():
    """Its values are larger than its queries and keys, as after training."""
    model = tiny_h3.make_model()
    for name, weight in model.named_parameters():
        if ".to_v." in name:
            weight *= 2
    return model


def qkv_of(path, **choices):
    return halfbyte.load(path, **choices).tensor("blocks.1.attn.qkv_proj.weight")


def banded_qkv(model):
    return tiny_h3.original_tensors(model)["blocks.1.attn.qkv_proj.weight"].numpy()


@pytest.mark.parametrize("order", ORDERS)
def test_joined_shards_run_and_convert_in_their_own_order(command, tmp_path, trained, order):
    path = tiny_h3.save(
        tiny_h3.original_tensors(trained, interleaved=order == "interleaved"), tmp_path / "a.safetensors"
    )
    assert np.array_equal(qkv_of(path), banded_qkv(trained))
    for name, flags in {"comfy.safetensors": (), "folder": ("--dialect", "modelopt")}.items():
        assert command("convert", path, "-o", tmp_path / name, *flags).status == 0
        assert relative_error(qkv_of(tmp_path / name, qkv_order="banded"), banded_qkv(trained)) <= 0.1  # NVFP4's 0.08
        assert "agree" in halfbyte.load(tmp_path / name).info["qkv_evidence"]


def test_weights_that_contradict_the_config_are_refused_until_the_order_is_chosen(command, tmp_path, trained):
    folder = tiny_h3.save(tiny_h3.original_tensors(trained), tmp_path / "model" / "model.safetensors").parent
    edit_json(folder / "config.json", _class_name="MiniMaxH3DiTModel")
    with pytest.raises(halfbyte.Error, match=r"should be interleaved .* show it to be banded.*--qkv-order"):
        halfbyte.load(folder)
    assert command("convert", folder, "-o", tmp_path / "out").refused("--qkv-order")
    assert command("convert", folder, "-o", tmp_path / "out", "--qkv-order", "banded").status == 0
    assert halfbyte.load(tmp_path / "out").info["qkv_order"] == "banded"


def test_an_assumption_stays_one_through_convert(command, tmp_path):
    model = tiny_h3.make_model()
    path = tiny_h3.save(tiny_h3.original_tensors(model, interleaved=True), tmp_path / "a.safetensors")
    assert "assumed" in command("convert", path, "-o", tmp_path / "b.safetensors").stderr
    assert halfbyte.load(tmp_path / "b.safetensors").info["qkv_evidence"].startswith("assumed")
    command("convert", tmp_path / "b.safetensors", "-o", tmp_path / "c.safetensors", "--qkv-order", "interleaved")
    assert relative_error(qkv_of(tmp_path / "c.safetensors"), banded_qkv(model)) <= 0.1
    assert "header" in halfbyte.load(tmp_path / "c.safetensors").info["qkv_evidence"]


def test_diffusers_names_become_comfyuis(command, tmp_path):
    model = tiny_h3.make_model()
    source = tiny_h3.save_as(model, "diffusers", tmp_path)
    edit_json(source / "config.json", norm_eps=0.25)

    def convert(path, name, *flags):
        assert command("convert", path, "-o", tmp_path / name, *flags).status == 0
        return read_tensors(tmp_path / name)

    dense = convert(source, "dense", "--to", "bf16", "--dialect", "comfy")
    expected = tiny_h3.original_tensors(model)
    assert dense.keys() == expected.keys()
    path = next((tmp_path / "dense").iterdir())
    for name, weight in tiny_h3.files.load_file(path).items():
        assert tiny_h3.torch.allclose(weight, expected[name].to(weight.dtype), 1e-6, 0), name
    with tiny_h3.files.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["config"]) == {"transformer": {"norm_eps": 0.25}}

    # The same bytes as from ComfyUI's own layout, whether the weights are quantised before or after.
    direct = convert(tiny_h3.save_as(model, "single", tmp_path), "direct", "--dialect", "comfy")
    convert(source, "modelopt", "--dialect", "modelopt")
    for name, path in {"after": source, "before": tmp_path / "modelopt"}.items():
        written = convert(path, name, "--dialect", "comfy")
        assert written.keys() == direct.keys()
        assert all(np.array_equal(written[key][1], direct[key][1]) for key in direct if key != "rope.inv_freq")
    velocities = [tiny_h3.Case().our_velocity(command, tmp_path, tmp_path / name) for name in ("before", "modelopt")]
    assert relative_error(*velocities) <= 1e-5  # the same weights and norm_eps, summed in another order
