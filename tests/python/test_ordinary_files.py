"""Checkpoints as tools really leave them give the logits of clean ones, and changed ones give no other answer."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import halfbyte
import tiny_deepseek
import tiny_language as tiny
from checkpoint_files import E2M1, read_tensors
from halfbyte import _core

IDS = tiny.random_ids(7)
INDEX = "model.safetensors.index.json"


def logits(folder):
    return halfbyte.load(folder, device="cpu", precision="w4a16").logits(IDS)


def write_shards(folder, weights):
    for number in (1, 2):
        save_file(dict(list(weights.items())[number - 1 :: 2]), folder / f"model-0000{number}-of-00002.safetensors")


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("has_stale_index", [False, True])
def test_stray_files_and_a_stale_index_are_passed_over(command, tmp_path, is_sharded, has_stale_index):
    folder = tiny.write_model(tmp_path / "model")
    expected, weights = logits(folder), tiny.read_weights(folder)
    if is_sharded:
        (folder / "model.safetensors").unlink()
        write_shards(folder, weights)
    if has_stale_index:
        tiny.edit_json(folder / INDEX, weight_map=dict.fromkeys(weights, "model-00001-of-00003.safetensors"))
    save_file({name: 2 * values for name, values in weights.items()}, folder / "model_ema.safetensors")
    save_file({"base_model.model.lm_head.lora_A.weight": np.ones((2, 96))}, folder / "adapter_model.safetensors")
    save_file({"mtp.fc.weight": np.ones((2, 96))}, folder / "model_mtp.safetensors")
    (folder / "optimizer.safetensors").write_bytes(b"")
    assert np.array_equal(logits(folder), expected)
    report = command("inspect", folder, "--json").json()
    assert (report["tensors"], len(report["notes"])) == (len(weights) + 1, 3 + has_stale_index)


def test_an_index_that_was_copied_from_the_base_model_still_gives_the_shards(tmp_path):
    folder = tiny.write_model(tmp_path)
    names = [*tiny.read_weights(folder), "mtp.fc.weight"]
    tiny.quantise(folder, tiny.projections(folder))
    expected = logits(folder)
    tiny.edit_json(folder / INDEX, weight_map=dict.fromkeys(names, "model.safetensors"))
    assert np.array_equal(logits(folder), expected)


def test_model_safetensors_comes_before_an_index_as_in_transformers(tmp_path):
    folder, older = tiny.write_model(tmp_path / "model"), tiny.write_model(tmp_path / "older", seed=1)
    expected = logits(folder)
    shutil.copy(older / "model.safetensors", folder / "shard.safetensors")
    tiny.edit_json(folder / INDEX, weight_map=dict.fromkeys(tiny.read_weights(older), "shard.safetensors"))
    assert np.array_equal(logits(folder), expected)
    assert np.array_equal(logits(folder / INDEX), logits(older))


def test_what_calibration_leaves_changes_nothing(tmp_path):
    folder = tiny.write_model(tmp_path / "model")
    leftovers = ["q_proj.output_scale", "prob_output_scale", "k_scale", "v_zero_point", "k_proj.k_bias"]
    leftovers += ["o_proj.input_quantizer._amax", "rotary_emb.cos_cached", "k_global_scale"]
    logits_by_case = []
    for names in ([], leftovers):
        tiny.write_model(folder)
        tiny.edit_weights(folder, {f"model.layers.0.self_attn.{name}": np.array([0.3], "f4") for name in names})
        tiny.quantise(folder, tiny.projections(folder))
        logits_by_case.append(logits(folder))
    assert np.array_equal(*logits_by_case)


@pytest.mark.parametrize("root", ["model.language_model.", "model.language_model.language_model.language_model."])
def test_a_nested_vision_tower_is_passed_over(tmp_path, root):
    folder = tiny.write_model(tmp_path, **tiny.HYBRID)
    expected = logits(folder)
    weights = {name.replace("model.", root, 1): values for name, values in tiny.read_weights(folder).items()}
    save_file(weights | {"model.language_model.visual.pos_embed.weight": np.ones((4, 8))}, folder / "model.safetensors")
    assert np.array_equal(logits(folder), expected)


def test_qwen3_5_as_mlx_saves_it(tmp_path, torch, transformers):
    import halfbyte.torch

    folder = tiny.write_model(tmp_path, **tiny.HYBRID)
    expected, weights = logits(folder), {}
    for name, values in tiny.read_weights(folder).items():
        is_offset = name.endswith("norm.weight") and "linear_attn" not in name
        saved = values.swapaxes(1, 2) if "conv1d" in name else values + np.float32(is_offset)
        weights[f"language_model.{name}"] = np.ascontiguousarray(saved)
    save_file(weights, folder / "model.safetensors", {"format": "mlx"})
    assert np.array_equal(logits(folder), expected)
    theirs = halfbyte.torch.load(folder)(torch.tensor([IDS])).logits[0].detach().numpy()
    assert tiny.relative_error(theirs, expected) <= 1e-4  # f32 sums in another order


@pytest.mark.parametrize(
    "setting", [{"is_causal": False}, {"rope_traditional": True}, {"layer_types": ["sliding_attention"] * 2}]
)
def test_a_setting_that_changes_the_maths_is_not_dropped(tmp_path, setting):
    with pytest.raises(halfbyte.Error, match=next(iter(setting))):
        logits(tiny.write_model(tmp_path, **setting))


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(path.stat().st_size // 4))


CHANGES = [overwrite, lambda path: os.truncate(path, 0)]


@pytest.mark.parametrize("change", CHANGES)
def test_a_loaded_language_model_does_not_notice_its_file_change(tmp_path, change):
    model = halfbyte.load(tiny.write_model(tmp_path), device="cpu")
    expected = model.logits(IDS)
    change(tmp_path / "model.safetensors")
    assert np.array_equal(model.logits(IDS), expected)


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_reads_on_demand_refuses_a_changed_file_but_not_a_replaced_one(command, tmp_path, change):
    path, name = tmp_path / "h3.safetensors", "blocks.0.mlp.fc1.weight"
    command("synth", "h3-tiny", "-o", path)
    first = halfbyte.load(path, device="cpu")
    expected = first.tensor(name)
    shutil.copy(path, tmp_path / "newer").replace(path)
    second = halfbyte.load(path, device="cpu")
    change(path)
    assert np.array_equal(first.tensor(name), expected)
    with pytest.raises(halfbyte.Error, match="has changed since it was opened"):
        second.tensor(name)


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_copy_that_keeps_the_time_is_noticed_but_a_new_link_or_mode_is_harmless(command, tmp_path, is_moved):
    path, other, name = tmp_path / "h3.safetensors", tmp_path / "other.safetensors", "blocks.0.mlp.fc1.weight"
    for seed, file in enumerate((path, other)):
        command("synth", "h3-tiny", "--seed", seed, "-o", file)
        os.utime(file, (0, 0))
    model = halfbyte.load(path, device="cpu")
    expected = model.tensor(name)
    (tmp_path / "link").hardlink_to(path)
    path.chmod(0o600)
    if is_moved:
        path = path.rename(tmp_path / "moved")
    assert np.array_equal(model.tensor(name), expected)
    shutil.copy2(other, path)
    with pytest.raises(halfbyte.Error, match="has changed since it was opened"):
        model.tensor(name)


def assert_same_or_refused(run, paths, change):
    expected = run()
    for path in paths:
        change(path)
    try:
        is_right = np.array_equal(run(), expected)
    except halfbyte.Error as error:
        is_right = "has changed since it was opened" in str(error)
    assert is_right


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("max_memory", [None, "2M"])
def test_deepseek_gives_no_other_answer_from_a_changed_file(tmp_path, change, max_memory):
    model = halfbyte.load(tiny_deepseek.write_model(tmp_path, "nvfp4"), device="cpu", max_memory=max_memory)
    assert_same_or_refused(lambda: model.logits(IDS), tmp_path.glob("*.safetensors"), change)


@pytest.mark.parametrize("part", ["denoiser", "text_encoder", "video_vae", "audio_vae"])
def test_the_pipeline_gives_no_other_clip_from_a_changed_part(command, tmp_path, monkeypatch, part):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    command("synth", "h3-pipeline-tiny", "--layers", 1, "-o", tmp_path / "models")
    pipeline = halfbyte.load(tmp_path / "models", device="cpu")

    def run():
        shutil.rmtree(tmp_path / "cache", ignore_errors=True)
        clip = pipeline.video("a cat", width=32, height=32, frames=5, steps=1)
        return np.concatenate([clip["pixels"].ravel(), clip["waveform"].ravel()])

    assert_same_or_refused(run, [Path(pipeline.parts[part])], overwrite)


def convert_meanwhile(source, output, event):
    """Calls `event` once, when the conversion is under way."""
    events = [event]
    _core.convert(str(source), str(output), _core.LoadOptions(threads=1), progress=lambda *_: events and events.pop()())


@pytest.mark.parametrize("change", CHANGES)
def test_convert_writes_nothing_from_a_source_that_changes(tmp_path, change):
    source = tiny.write_model(tmp_path / "model")
    with pytest.raises(halfbyte.Error, match="has changed"):
        convert_meanwhile(source, tmp_path / "out", lambda: change(source / "model.safetensors"))
    assert list(tmp_path.iterdir()) == [source]


@pytest.mark.parametrize(("output", "rival"), [("out.safetensors", "out.safetensors"), ("out", "out/config.json")])
def test_convert_does_not_replace_what_a_faster_run_wrote(tmp_path, output, rival):
    def finish_first():
        (tmp_path / rival).parent.mkdir(exist_ok=True)
        (tmp_path / rival).write_text("first")

    with pytest.raises(halfbyte.Error, match="already exists"):
        convert_meanwhile(tiny.write_model(tmp_path / "model"), tmp_path / output, finish_first)
    assert (tmp_path / rival).read_text() == "first"


def write_experts(folder, gate_up, down):
    tiny.write_model(folder)
    stacks = {"gate_up_proj": gate_up, "down_proj": down}
    tiny.edit_weights(folder, {f"model.layers.1.mlp.experts.{name}": stack.copy() for name, stack in stacks.items()})
    return folder


def test_stacked_experts_are_quantised_one_by_one_or_said_to_stay_dense(command, tmp_path):
    random = np.random.default_rng(0)
    gate_up, down = (random.choice(E2M1, shape).astype("f4") for shape in [(3, 2 * 32, 96), (3, 96, 32)])
    gate_up[..., ::16] = down[..., ::16] = 6  # so that MXFP4 holds them exactly
    command("convert", write_experts(tmp_path / "model", gate_up, down), "-o", tmp_path / "out", "--to", "mxfp4")
    written = read_tensors(tmp_path / "out")
    assert not any(name.endswith("_proj") for name in written)
    for expert in range(3):
        parts = {"gate_proj": gate_up[expert, :32], "up_proj": gate_up[expert, 32:], "down_proj": down[expert]}
        for name, expected in parts.items():
            layer = f"model.layers.1.mlp.experts.{expert}.{name}"
            codes, scales = (written[f"{layer}.{suffix}"][1] for suffix in ("weight_packed", "weight_scale"))
            values = E2M1[np.stack([codes & 15, codes >> 4], -1)].reshape(len(codes), -1)
            assert np.array_equal(values * np.repeat(2.0 ** (scales - 127.0), 32, 1), expected)

    transposed = write_experts(tmp_path / "transposed", gate_up.swapaxes(1, 2), down.swapaxes(1, 2))
    assert "2 stack(s) of experts stay dense" in command("convert", transposed, "-o", tmp_path / "other").stderr


def test_h3s_text_encoder_gets_comfyuis_names(command, tmp_path):
    names = ["language_model.layers.0.self_attn.q_norm.weight", "visual.deepstack_merger_list.0.norm.weight"]
    tensors = {f"model.{name}": np.ones(32, "f4") for name in names}
    tensors["model.language_model.layers.0.self_attn.q_proj.weight"] = np.ones((32, 32), "f4")
    save_file(tensors, tmp_path / "encoder.safetensors")
    assert (
        command("convert", tmp_path / "encoder.safetensors", "-o", tmp_path / "out", "--dialect", "comfy").status == 0
    )
    assert {name.rpartition(".")[0] for name in read_tensors(tmp_path / "out")} == {
        "model.layers.0.self_attn.q_norm",
        "model.layers.0.self_attn.q_proj",
        "visual.deepstack_merger_list.0.norm",
    }


def test_the_records_of_how_h3_was_pruned_change_nothing(command, tmp_path):
    (tmp_path / "model").mkdir()
    command("synth", "h3-tiny", "-o", tmp_path / "model" / "h3.safetensors")
    clip = {"width": 32, "height": 32, "frames": 5, "steps": 1, "text_tokens": 4}
    expected = halfbyte.load(tmp_path / "model", device="cpu").sample(**clip)
    save_file({"adaln_basis": np.ones((8, 64)), "adaln_mean": np.ones(64)}, tmp_path / "model" / "more.safetensors")
    assert np.array_equal(halfbyte.load(tmp_path / "model", device="cpu").sample(**clip)["video"], expected["video"])


def test_diff_meets_a_delta_nets_stages_in_their_order(command, tmp_path):
    stages = ["norm1", "qkvz", "delta", "gated", "attention_out", "fc2"]
    values = np.random.default_rng(0).normal(size=(4, 32)).astype("f4")
    for side in "ab":
        (tmp_path / side).mkdir()
        for stage in stages:
            np.save(
                tmp_path / side / f"layers.0.{stage}.npy", values[::-1] if side == "b" and stage != "norm1" else values
            )
    report = json.loads(command("diff", tmp_path / "a", tmp_path / "b", "--json").stdout)
    assert [stage["name"].rpartition(".")[2] for stage in report["stages"]] == stages
    assert report["first_divergence"] == "layers.0.qkvz"
