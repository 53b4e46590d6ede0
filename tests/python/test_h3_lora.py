"""LoRAs on H3, against diffusers' own loader, and the files that must be refused."""

import json

import pytest

import halfbyte
import tiny_h3
from tiny_h3 import Case, diffusers, distance, torch

F32_BOUND = 2e-5  # only the order of float32 sums differs
KEYS = {
    "comfy": ("diffusion_model.{}.lora_A.weight", "diffusion_model.{}.lora_B.weight"),
    "bare": ("{}.lora_A.weight", "{}.lora_B.weight"),
    "kohya": ("lora_unet_{}.lora_down.weight", "lora_unet_{}.lora_up.weight"),
    "diffsynth": ("{}.lora_A.default.weight", "{}.lora_B.default.weight"),
    "peft": ("{}.lora_A.default.weight", "{}.lora_B.default.weight"),
    "diffusers": ("transformer.{}.lora_A.weight", "transformer.{}.lora_B.weight"),
}
FC2 = "blocks.0.mlp.fc2"
PAIR = {f"{FC2}.lora_A.weight": torch.randn(4, 192), f"{FC2}.lora_B.weight": torch.randn(128, 4)}


@pytest.fixture
def theirs():
    pytest.importorskip("peft", reason="needs the [reference] extra")
    return tiny_h3.make_model()


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h3")
    return {kind: tiny_h3.save_as(tiny_h3.make_model(), kind, folder) for kind in ("diffusers", "original", "pruned")}


def random_lora(model, dialect, *, with_adaln=False):
    """Factors of two ranks on the blocks' and the refiner's layers, under the dialect's names."""
    weights = model.state_dict() if dialect in ("peft", "diffusers") else tiny_h3.original_tensors(model)
    tensors = {}
    for key, weight in weights.items():
        if weight.ndim == 2 and (with_adaln if "adaln" in key else "blocks." in key):
            name = key.removesuffix(".weight").replace(".", "_" if dialect == "kohya" else ".")
            rank = 3 if "attn" in key else 2
            down, up = (pattern.format(name) for pattern in KEYS[dialect])
            tensors[down] = torch.randn(rank, weight.shape[1]) * weight.shape[1] ** -0.5
            tensors[up] = torch.randn(weight.shape[0], rank) * 0.3
    return tensors


def attach(model, strengths):
    for index, path in enumerate(strengths):
        loader = diffusers.loaders.MiniMaxH3LoraLoaderMixin
        tensors, metadata = loader.lora_state_dict(str(path), return_lora_metadata=True)
        model.load_lora_adapter(tensors, prefix="transformer", metadata=metadata, adapter_name=f"lora{index}")
    model.set_adapters([f"lora{index}" for index in range(len(strengths))], list(strengths.values()))


@pytest.mark.parametrize("dialect", KEYS)
def test_each_dialect_acts_as_in_diffusers(command, tmp_path, theirs, paths, dialect):
    tensors = random_lora(theirs, dialect)
    if dialect == "kohya":
        tensors |= {key.split(".")[0] + ".alpha": torch.tensor(1.5) for key in tensors}
    path = tiny_h3.save(tensors, tmp_path / "lora.safetensors", {"alpha": "4"} if dialect == "peft" else None)
    base = Case().their_velocity(theirs)
    attach(theirs, {path: 0.7})
    expected = Case().their_velocity(theirs)
    assert distance(expected, base) > 0.05
    for kind in ("diffusers", "original"):
        ours = Case().our_velocity(command, tmp_path, paths[kind], loras=[{"file": str(path), "strength": 0.7}])
        assert distance(ours, expected) <= F32_BOUND
    receipt = halfbyte.load(paths["pruned"]).load_lora(path)
    assert (receipt["dialect"], receipt["tensors_bound"], receipt["tensors_found"]) == (dialect, *[len(tensors)] * 2)
    assert {group["rank"] for group in receipt["groups"]} == {2, 3}


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
def test_a_stack_with_full_width_adaln_pairs_runs_on_a_pruned_model(command, tmp_path, theirs, paths, device):
    wide = tiny_h3.save(random_lora(theirs, "bare", with_adaln=True), tmp_path / "wide.safetensors")
    split = tiny_h3.save(random_lora(theirs, "diffusers"), tmp_path / "split.safetensors")
    grid = tiny_h3.save({"silu_t_emb_grid": tiny_h3.time_grid(theirs)}, tmp_path / "grid.safetensors")
    attach(theirs, {wide: 0.9, split: -0.5})
    loras = [{"file": str(wide), "strength": 0.9, "time_grid": str(grid)}, {"file": str(split), "strength": -0.5}]
    for kind in ("pruned", "original"):
        ours = Case().our_velocity(command, tmp_path, paths[kind], "--device", device, loras=loras)
        assert distance(ours, Case().their_velocity(theirs)) <= F32_BOUND


def test_the_time_grid_comes_from_a_full_model_or_a_grid_nearby(command, tmp_path, theirs, paths):
    wide = tiny_h3.save(random_lora(theirs, "bare", with_adaln=True), tmp_path / "loras/wide.safetensors")
    pruned = tiny_h3.save_as(theirs, "pruned", tmp_path / "diffusion_models")
    with pytest.raises(halfbyte.Error, match="--time-grid"):
        halfbyte.load(pruned).load_lora(wide)
    tiny_h3.save_as(theirs, "single", pruned.parent).rename(pruned.with_name("a_ref2va.safetensors"))
    tiny_h3.save({"silu_t_emb_grid": tiny_h3.time_grid(theirs)}, wide.with_name("ref2va_grid.safetensors"))
    with pytest.raises(halfbyte.Error, match="--time-grid"):  # the other denoiser has another time embedder
        halfbyte.load(pruned).load_lora(wide)
    full = tiny_h3.save_as(theirs, "single", pruned.parent)
    assert halfbyte.load(pruned).load_lora("wide")["time_grid"] == str(full)
    attach(theirs, {wide: 1.0})
    ours = Case().our_velocity(command, tmp_path, pruned, loras=[{"file": str(wide), "time_grid": str(full)}])
    assert distance(ours, Case().their_velocity(theirs)) <= F32_BOUND


def test_differences_of_every_weight_and_bias_turn_one_model_into_another(command, tmp_path, theirs, paths, device):
    before = tiny_h3.original_tensors(theirs)
    for weight in theirs.parameters():
        weight += torch.randn_like(weight) * 0.2 * weight.std()
    differences = {
        key.replace(".weight", ".diff").replace(".bias", ".diff_b"): 2 * (value - before[key])
        for key, value in tiny_h3.original_tensors(theirs).items()
        if key != "rope.inv_freq"
    }
    loras = [{"file": str(tiny_h3.save(differences, tmp_path / "lora.safetensors")), "strength": 0.5, "alpha": 9}]
    ours = Case().our_velocity(command, tmp_path, paths["original"], "--device", device, loras=loras)
    assert distance(ours, Case().their_velocity(theirs)) <= F32_BOUND


def test_a_folder_saved_by_peft_keeps_its_alpha_patterns_and_rslora(command, tmp_path, theirs, paths):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4,
        lora_alpha=3,
        alpha_pattern={r"transformer_blocks\.\d\.attn\.to_v": 1, "ff.net.2": 5},
        use_rslora=True,
        target_modules=["to_q", "to_v", "ff.net.2"],
        init_lora_weights=False,
    )
    peft.get_peft_model(theirs, config).save_pretrained(tmp_path / "lora")
    ours = Case().our_velocity(command, tmp_path, paths["diffusers"], loras=[{"file": str(tmp_path / "lora")}])
    assert distance(ours, Case().their_velocity(theirs)) <= F32_BOUND


@pytest.mark.parametrize(
    ("extra", "metadata", "alpha", "scale", "source"),
    [
        ({}, None, None, 1, "alpha = rank"),
        ({}, {"alpha": "8"}, None, 2, "the metadata"),
        ({}, {"alpha": "8", "lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 2})}, None, 0.5, "lora_ada"),
        ({f"{FC2}.alpha": torch.tensor(1)}, {"alpha": "8"}, None, 0.25, ".alpha"),
        ({f"{FC2}.alpha": torch.tensor(1.0)}, {"alpha": "eight"}, 12, 3, "override"),
    ],
)
def test_the_receipt_gives_the_scale_that_is_used(tmp_path, paths, extra, metadata, alpha, scale, source):
    model = halfbyte.load(paths["pruned"], dtype="f32")
    (group,) = model.load_lora(tiny_h3.save(PAIR | extra, tmp_path / "a.safetensors", metadata), alpha=alpha)["groups"]
    assert (group["rank"], group["scale"]) == (4, scale)
    assert source in group["scale_source"]
    down, up = PAIR.values()
    expected = torch.from_numpy(model.tensor(f"{FC2}.weight")) + scale * up @ down
    assert distance(model.layer(FC2)(torch.eye(192)), expected.T) <= F32_BOUND


def test_the_row_order_of_a_fused_b_can_be_overruled(tmp_path, theirs, paths):
    name = "blocks.0.attn.qkv_proj"
    tensors = random_lora(theirs, "diffsynth")
    model = halfbyte.load(paths["pruned"], dtype="f32")
    assert (
        model.load_lora(tiny_h3.save(tensors, tmp_path / "a.safetensors"), qkv_order="banded")["qkv_order"] == "banded"
    )
    down, up = (tensors[key.format(name)] for key in KEYS["diffsynth"])
    expected = torch.from_numpy(model.tensor(f"{name}.weight")) + up @ down
    assert distance(model.layer(name)(torch.eye(128)), expected.T) <= F32_BOUND


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"blocks.7.mlp.fc2.lora_A.weight": torch.ones(1, 1), "blocks.7.mlp.fc2.lora_B.weight": torch.ones(1, 1)},
            "2 of 4.*blocks.7.mlp.fc2.lora_A",
        ),
        ({"time_embedder.proj_in.diff_b": torch.ones(16)}, "time_embedder.proj_in.diff_b"),
        ({f"{FC2}.hada_w1_a": torch.ones(1)}, "hada_w1_a"),
        ({f"{FC2}.dora_scale": torch.ones(128)}, "DoRA"),
        ({f"{FC2}.lora_B.weight": None}, "A but no B"),
        ({f"{FC2}.lora_B.weight": None, f"{FC2}.lora_C": torch.ones(128, 4)}, "fc2.lora_C binds to nothing"),
        ({"blocks.1.mlp.fc2.alpha": torch.tensor(1.0), "blocks.1.mlp.fc2.lokr_w1": torch.ones(1)}, "matrix lokr_w1"),
        ({f"{FC2}.lora_B.weight": torch.ones(128, 5)}, r"A \[4, 192\] and B \[128, 5\]"),
        ({f"{FC2}.lora_B.weight": torch.ones(64, 4)}, r"\[64, 192\].*\[128, 192\]"),
        ({f"{FC2}.lora_B.weight": torch.full((128, 4), torch.nan)}, "lora_B.weight holds NaN"),
        ({f"{FC2}.lora_B.weight": torch.ones(128, 4, dtype=torch.int8)}, "lora_B.weight is I8"),
        ({f"{FC2}.lora_up.weight": torch.ones(128, 4)}, "repeats a factor"),
        ({f"{FC2}.diff_b": torch.ones(128)}, "has no bias"),
        ({"blocks.1.mlp.fc2.alpha": torch.tensor(1.0)}, "blocks.1.mlp.fc2.alpha"),
        ({"blocks.0.norm1.diff": torch.ones(3)}, r"norm1.diff is \[3\]"),
        ({f"diffusion_model.{key}": value.clone() for key, value in PAIR.items()}, "both adapt"),
    ],
)
def test_a_tensor_that_cannot_be_bound_is_named_and_nothing_is_loaded(tmp_path, paths, change, words):
    tensors = {key: value for key, value in (PAIR | change).items() if value is not None}
    model = halfbyte.load(paths["pruned"])
    with pytest.raises(halfbyte.Error, match=f"bad.safetensors.*{words}"):
        model.load_lora(tiny_h3.save(tensors, tmp_path / "bad.safetensors"))
    assert model.loras == {}


def test_an_adaln_pair_made_for_a_pruned_file_is_refused_by_the_full_model(tmp_path, paths):
    name = "blocks.0.adaln_proj.linear"
    narrow = {f"{name}.lora_A.weight": torch.ones(2, 8), f"{name}.lora_B.weight": torch.ones(18 * 128, 2)}
    path = tiny_h3.save(narrow, tmp_path / "narrow.safetensors")
    assert halfbyte.load(paths["pruned"]).load_lora(path)["tensors_bound"] == 2
    with pytest.raises(halfbyte.Error, match="made for a pruned file"):
        halfbyte.load(paths["original"]).load_lora(path)
