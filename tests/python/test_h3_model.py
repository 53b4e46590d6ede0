"""The H3 denoiser against diffusers and comfy-kitchen, and the checkpoints that it must refuse."""

import json
import runpy
from pathlib import Path

import pytest

import halfbyte
import tiny_h3
from tiny_h3 import Case, diffusers, distance, torch

# Both sides are float32, so only the order of sums differs. The smallest real mistake is a thousand times this.
F32_BOUND = 2e-5
KEYFRAMES = [("first", (1, 4, 6), 0), ("last", (1, 4, 6), 0)]
REFERENCES = [("video", (6, 2, 4), 3), ("image", (1, 6, 2), 0), ("audio", None, 4), ("video", (1, 2, 2), 9)]
SEQUENCE = {
    "position_ids": torch.rand(45, 3) * 50,
    "timesteps": [0.2, 0.5],
    "segments": [(0, 5, 1), (5, 15, 5), (15, 45, 0)],
}


@pytest.fixture(scope="module")
def theirs():
    return tiny_h3.make_model()


@pytest.fixture(scope="module")
def kitchen():
    return pytest.importorskip("comfy_kitchen.backends.eager.quantization", reason="needs the [reference] extra")


def through_nvfp4(kitchen, values):
    """comfy-kitchen's stored tensors for `values`, and what they decode to."""
    scale = values.abs().max() / (448 * 6)
    codes, block_scales = kitchen.quantize_nvfp4(values, scale)
    stored = {"weight": codes, "weight_scale": block_scales, "weight_scale_2": scale}
    return stored, kitchen.dequantize_nvfp4(codes, scale, block_scales, torch.float32)


@pytest.fixture(scope="module")
def nvfp4(kitchen, tmp_path_factory):
    """A pruned file quantised by comfy-kitchen, and a diffusers model with the weights that it decodes to."""
    model = tiny_h3.make_model()
    tensors = tiny_h3.pruned_tensors(model)
    for index, block in enumerate(model.transformer_blocks):
        decoded = []
        for name in (f"blocks.{index}.{layer}" for layer in tiny_h3.BLOCK_LAYERS):
            stored, weight = through_nvfp4(kitchen, tensors[f"{name}.weight"])
            stored["comfy_quant"] = torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)
            tensors |= {f"{name}.{suffix}": value for suffix, value in stored.items()}
            decoded.append(weight)
        qkv, out, fc1, fc2 = decoded
        for layer, weight in zip(linears(block), [*qkv.chunk(3), out, fc1.roll(tiny_h3.FFN, 0), fc2], strict=True):
            layer.weight.copy_(weight)
    return tiny_h3.save(tensors, tmp_path_factory.mktemp("h3") / "nvfp4.safetensors"), model


def linears(block):
    attention = block.attn
    return [attention.to_q, attention.to_k, attention.to_v, attention.to_out[0], block.ff.net[0].proj, block.ff.net[2]]


@pytest.mark.parametrize(
    ("kind", "conditions"),
    [("diffusers", KEYFRAMES), ("original", REFERENCES), ("single", []), ("prefixed", []), ("pruned", REFERENCES)],
)
def test_every_layout_gives_diffusers_velocity(command, tmp_path, theirs, device, kind, conditions):
    case = Case(conditions)
    ours = case.our_velocity(command, tmp_path, tiny_h3.save_as(theirs, kind, tmp_path), "--device", device)
    assert distance(ours, case.their_velocity(theirs)) <= F32_BOUND


def test_heads_and_projections_join_their_chunks(command, tmp_path, device):
    shallow = tiny_h3.make_model()
    del shallow.transformer_blocks[1:]
    case = Case(size=(9, 60, 62))  # 8,370 video rows: one whole chunk and a part
    ours = case.our_velocity(command, tmp_path, tiny_h3.save_as(shallow, "single", tmp_path), "--device", device)
    assert distance(ours, case.their_velocity(shallow)) <= F32_BOUND


def test_nvfp4_file_gives_the_velocity_of_its_decoded_weights(command, tmp_path, nvfp4, device):
    path, decoded = nvfp4
    assert (
        distance(Case().our_velocity(command, tmp_path, path, "--device", device), Case().their_velocity(decoded))
        <= F32_BOUND
    )


def test_w4a4_layers_round_their_input_as_comfy_kitchen_does(nvfp4, kitchen, device):
    model = halfbyte.load(nvfp4[0], device=device, dtype="f32", precision="w4a4")
    torch.manual_seed(2)
    for name in (f"blocks.1.{layer}" for layer in tiny_h3.BLOCK_LAYERS):
        weight = torch.from_numpy(model.tensor(f"{name}.weight"))
        x = torch.randn(37, weight.shape[1]) * torch.rand(37, 1) * 4
        assert distance(model.layer(name)(x), through_nvfp4(kitchen, x)[1] @ weight.T) <= F32_BOUND


def test_w4a4_run_follows_diffusers_with_comfy_kitchen_before_each_layer(command, tmp_path, nvfp4, kitchen):
    path, decoded = nvfp4
    exact = Case().their_velocity(decoded)
    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs: through_nvfp4(kitchen, inputs[0][0])[1][None])
        for block in decoded.transformer_blocks
        for layer in linears(block)
    ]
    rounded = Case().their_velocity(decoded)
    for hook in hooks:
        hook.remove()
    ours = Case().our_velocity(command, tmp_path, path, "--precision", "w4a4")
    # A last-bit difference may move a value across a rounding boundary, so the runs agree closely and not exactly.
    assert distance(ours, rounded) <= 0.25 * distance(exact, rounded)


@pytest.mark.parametrize("steps", [3, 70])  # more steps than one set of AdaLN tables covers
def test_euler_follows_two_diffusers_schedulers(command, tmp_path, theirs, steps):
    case = Case(KEYFRAMES[:1])
    rows = [tiny_h3.video_rows(case.inputs["video"]), tiny_h3.audio_rows(case.inputs["audio"])]
    schedulers = [diffusers.MiniMaxH3Scheduler(shift=shift) for shift in (6, 2)]
    for scheduler in schedulers:
        scheduler.set_timesteps(steps + 1)
    for times in zip(*(scheduler.timesteps for scheduler in schedulers), strict=True):
        velocities = case.call(theirs, *rows, *map(float, times))
        rows = [s.step(v, t, x).prev_sample for s, v, t, x in zip(schedulers, velocities, times, rows, strict=True)]
    options = {"kind": "sample", "sampler": "euler", "steps": steps, "shift_video": 6, "shift_audio": 2}
    ours = case.trace(command, tmp_path, tiny_h3.save_as(theirs, "single", tmp_path), ["video", "audio"], **options)
    assert distance(tiny_h3.joined(**ours), torch.cat([part.flatten() for part in rows])) <= F32_BOUND


def test_a_block_matches_the_plain_pytorch_block_of_the_benchmarks(nvfp4, device):
    plain = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "h3_torch.py"))
    hidden = torch.randn(45, tiny_h3.HIDDEN, device=device)
    for name, dtype, bound in [("f32", torch.float32, F32_BOUND), ("bf16", torch.bfloat16, 1e-2)]:
        model = halfbyte.load(nvfp4[0], device=device, dtype=name, precision="w4a16")
        x = hidden.to(dtype)
        before = x.clone()
        ours = torch.from_dlpack(model.block(1, **SEQUENCE)(x))
        assert (ours.dtype, ours.device) == (dtype, x.device)
        assert torch.equal(x, before)
        block = plain["Block"](model, 1, **SEQUENCE, device=device, dtype=dtype)
        assert distance(ours, block(x)) <= bound
        assert distance(ours[-7:], block.last_rows(x, 7)) <= bound


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"segments": [(0, 40, 0)]}, "cover 40 of 45"),
        ({"segments": [(0, 5, 0), (6, 45, 0)]}, "must start at 5"),
        ({"segments": [(0, 45, 6)]}, "no AdaLN row 6"),
        ({"timesteps": [200.0, 500.0]}, "1 - sigma"),
        ({"position_ids": torch.zeros(45, 2)}, "position_ids is"),
    ],
)
def test_a_block_refuses_a_sequence_that_does_not_add_up(nvfp4, change, words):
    with pytest.raises(halfbyte.Error, match=words):
        halfbyte.load(nvfp4[0]).block(0, **(SEQUENCE | change))


def test_one_block_cut_from_a_checkpoint_is_refused_until_its_order_is_chosen(tmp_path, theirs):
    whole = tiny_h3.original_tensors(theirs, interleaved=True)
    path = tiny_h3.save({k: v for k, v in whole.items() if k.startswith("blocks.1.")}, tmp_path / "block.safetensors")
    with pytest.raises(halfbyte.Error, match="--qkv-order interleaved"):
        halfbyte.load(path)
    model = halfbyte.load(path, qkv_order="interleaved")
    name = "blocks.1.attn.qkv_proj.weight"
    assert torch.equal(torch.from_numpy(model.tensor(name)), tiny_h3.original_tensors(theirs)[name])
    with pytest.raises(halfbyte.Error, match="not a whole H3 denoiser"):
        model.sample()


def test_the_qkv_order_comes_with_its_evidence_and_can_be_overruled(command, tmp_path, theirs):
    assert "MiniMaxH3DiTModel" in halfbyte.load(tiny_h3.save_as(theirs, "original", tmp_path)).info["qkv_evidence"]
    path = tiny_h3.save(tiny_h3.original_tensors(theirs, interleaved=True), tmp_path / "merged.safetensors")
    assert halfbyte.load(path).info["qkv_order"] == "banded"
    assert halfbyte.load(path).info["qkv_evidence"].startswith("assumed")
    assert "against the evidence" in halfbyte.load(tmp_path / "original", qkv_order="banded").info["qkv_evidence"]
    expected = Case().their_velocity(theirs)
    assert distance(Case().our_velocity(command, tmp_path, path), expected) > 0.05
    assert distance(Case().our_velocity(command, tmp_path, path, "--qkv-order", "interleaved"), expected) <= F32_BOUND


@pytest.mark.parametrize("output", ["converted.safetensors", "converted"])
def test_converting_the_original_shards_keeps_their_meaning(command, tmp_path, theirs, output):
    command("convert", tiny_h3.save_as(theirs, "original", tmp_path), "-o", tmp_path / output, "--json").json()
    name = "blocks.0.attn.qkv_proj.weight"
    # NVFP4 moves a weight by a tenth; another order would move it by more than its size.
    assert distance(halfbyte.load(tmp_path / output).tensor(name), tiny_h3.original_tensors(theirs)[name]) <= 0.12


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"blocks.0.attn.to_gate_compress.weight": torch.zeros(256, 128)},
            ["blocks.1.attn.to_gate_compress", "missing"],
        ),
        ({"blocks.0.attn.to_out_linear.weight": torch.zeros(128, 256)}, ["VDN-H3"]),
        (
            {"final_layer.video_out.weight": torch.zeros(192, 128), "final_layer.video_out.bias": torch.zeros(192)},
            ["bank of 2"],
        ),
        ({"blocks.1.mlp.fc2.weight": torch.zeros(128, 64)}, ["blocks.1.mlp.fc2.weight", "[128, 64]", "[128, 192]"]),
        ({"blocks.1.norm2.weight": None}, ["blocks.1.norm2.weight", "missing"]),
        ({"blocks.1.adaln_proj.linear.bias": None}, ["blocks.1.adaln_proj.linear.bias", "missing"]),
        ({"blocks.0.cross_attn.weight": torch.zeros(4, 4)}, ["blocks.0.cross_attn.weight", "no tensor of an H3"]),
        ({"blocks.0.norm1.weight": torch.full((128,), torch.nan)}, ["blocks.0.norm1.weight"]),
        ({"blocks.1.mlp.fc2.weight": torch.full((128, 192), torch.inf)}, ["step 1", "NaN or infinity"]),
    ],
)
def test_a_damaged_or_unknown_checkpoint_is_refused_by_name(command, tmp_path, theirs, change, words):
    tensors = {name: value for name, value in (tiny_h3.pruned_tensors(theirs) | change).items() if value is not None}
    path = tiny_h3.save(tensors, tmp_path / "bad.safetensors")
    outcome = command("sample", path, "-o", tmp_path / "out", "--width", 32, "--height", 32, "--frames", 5)
    assert outcome.refused(*words), outcome.stderr
    assert not (tmp_path / "out").exists()


def test_a_folder_with_fewer_blocks_than_its_config_is_refused(tmp_path, theirs):
    folder = tiny_h3.save_as(theirs, "original", tmp_path)
    (folder / "config.json").write_text(json.dumps({"_class_name": "MiniMaxH3DiTModel", "num_layers": 3}))
    with pytest.raises(halfbyte.Error, match="holds 2 blocks"):
        halfbyte.load(folder).plan()
