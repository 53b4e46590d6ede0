"""What an adapter's keys, header and config declare is followed or refused by name. Expected updates are formulas."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import halfbyte
from halfbyte import _cli

F32_BOUND = 2e-5  # only the order of float32 sums differs
QKV, FC1, FC2 = (f"blocks.0.{name}" for name in ("attn.qkv_proj", "mlp.fc1", "mlp.fc2"))
GATE = "transformer_blocks.0.attn.to_gate_compress"
HEADS = {"final_layer.video_out": "proj_out", "final_layer.audio_out": "audio_proj_out"}
RANDOM = np.random.default_rng(0)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    path = tmp_path_factory.mktemp("h3") / "h3.safetensors"
    assert _cli.main(["synth", "h3-tiny", "--layers", "1", "-o", str(path)]) == 0
    return path


@pytest.fixture
def model(checkpoint):
    return halfbyte.load(checkpoint, device="cpu", dtype="f32", precision="w4a16")


@pytest.fixture
def write(tmp_path):
    def write(tensors, header=None, config=None, name="adapter_model.safetensors"):
        header = {key: value if isinstance(value, str) else json.dumps(value) for key, value in (header or {}).items()}
        save_file({key: np.array(value, order="C") for key, value in tensors.items()}, tmp_path / name, header or None)
        if config is not None:
            (tmp_path / "adapter_config.json").write_text(json.dumps(config))
        return tmp_path / name

    return write


def draw(*shape):
    return RANDOM.normal(0, 0.3, shape).astype(np.float32)


def shape_of(model, layer):
    return model.tensor(f"{layer}.weight").shape


def pair(model, layer, rank=4, *, name=None, keys=("{}.lora_A.weight", "{}.lora_B.weight")):
    """The tensors, and B A."""
    rows, cols = shape_of(model, layer)
    down, up = draw(rank, cols), draw(rows, rank)
    return {keys[0].format(name or layer): down, keys[1].format(name or layer): up}, up.astype(np.float64) @ down


def error_of(model, layer, expected):
    """Of what the layer adds to its own weight."""
    weight = model.tensor(f"{layer}.weight")
    update = model.layer(layer)(np.eye(weight.shape[1], dtype=np.float32)).T - weight
    return np.linalg.norm(update - expected) / np.linalg.norm(expected)


def to_bands(rows):
    return rows.reshape(-1, 3, 128, rows.shape[1]).swapaxes(0, 1).reshape(rows.shape)


@pytest.mark.parametrize(
    ("down", "up"),
    [
        (".lora_a", ".lora_b"),
        (".lora_A", ".lora_B"),
        (".lora_down", ".lora_up"),
        (".lora_a.weight", ".lora_b.weight"),
        (".lora.down.weight", ".lora.up.weight"),
        ("_lora.down.weight", "_lora.up.weight"),
        (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight"),
        (".lora_A.turbo.weight", ".lora_B.turbo.weight"),
    ],
)
def test_every_spelling_of_the_factors_opens(model, write, down, up):
    tensors, update = pair(model, QKV, keys=("{}" + down, "{}" + up))
    model.load_lora(write(tensors, name="any.safetensors").parent)
    assert error_of(model, QKV, update) <= F32_BOUND


@pytest.mark.parametrize(
    "name",
    [
        "diffusion_model._orig_mod.blocks.0.mlp.fc2",
        "module.base_model.model.blocks.0._checkpoint_wrapped_module.mlp.fc2",
        "lora_unet_blocks_0__orig_mod_mlp_fc2",
        "transformer.base_model.model.transformer_blocks.0.ff.net.2",
        "diffusion_model.diffusion_model.blocks.0.mlp_fc2",
        "diffusion_model.transformer.blocks.0.ff.net.2",
    ],
)
def test_wrappers_and_misplaced_dots_do_not_hide_a_name(model, write, name):
    tensors, update = pair(model, FC2, name=name)
    model.load_lora(write(tensors))
    assert error_of(model, FC2, update) <= F32_BOUND


@pytest.mark.parametrize(
    ("header", "config", "scale"),
    [
        ({"lora_alpha": "2", "lora_rank": "4"}, None, 0.5),
        ({"network_alpha": "1.0", "alpha": "1"}, None, 0.25),
        ({"lora_alpha": "3", "use_rslora": "True"}, None, 1.5),
        ({"lora_alpha": "2", "alpha_pattern": {"fc2": 12}}, None, 3),
        ({"lora_config": {"r": 4, "lora_alpha": 8}}, None, 2),
        ({"lora_adapter_metadata": {"transformer_ref.lora_alpha": 8}}, None, 2),
        ({"alpha": "8", "baked_scale": "0.0625"}, None, 1),
        ({"baked_scale": "0.5"}, {"r": 128, "lora_alpha": 8}, 1),
        ({"alpha": "8", "conversion": "qkv fused; alpha folded into lora_B"}, None, 1),
        ({"alpha": "8", "conversion": "AdaLN folded; alpha is not baked"}, None, 2),
        # musubi-tuner's converter has multiplied this alpha in.
        ({"ss_network_alpha": "1", "ss_network_dim": "4", "ss_network_args": "None"}, None, 1),
        ({"lycoris_config": {"algo": "lora", "multiplier": 2}}, None, 2),
        (None, {"rank": 4, "alpha": 2.0}, 0.5),
        ({"alpha": "8"}, {"r": 4, "lora_alpha": 2}, 0.5),
        (None, {"r": 12, "lora_alpha": 12}, 1),
        (None, {"r": 16, "lora_alpha": 8, "rank_pattern": {"mlp.fc2": 4}}, 2),
    ],
)
def test_the_declared_scale_is_used(model, write, header, config, scale):
    tensors, update = pair(model, FC2)
    model.load_lora(write(tensors, header, config))
    assert error_of(model, FC2, scale * update) <= F32_BOUND


def test_rslora_is_applied_once_beside_alpha_tensors(model, write):
    def scale(alpha, header):
        path = write(pair(model, FC2)[0] | {f"{FC2}.alpha": np.float32(alpha)}, header)
        return model.load_lora(path, name=str(len(model.loras)))["groups"][0]["scale"]

    pefts = {"lora_adapter_metadata": {"r": 4, "lora_alpha": 3, "use_rslora": True}}
    assert scale(3, pefts) == scale(6, pefts) == scale(6, {"ss_network_args": {"rs_lora": "True"}}) == 3 / 4**0.5
    with pytest.raises(halfbyte.Error, match=r"use_rslora.*alpha is 5"):
        scale(5, pefts)


def test_fusing_q_k_and_v_keeps_the_declared_scale(model, write):
    tensors, update = pair(model, QKV, 12)
    model.load_lora(write(tensors, {"lora_rank": "4", "lora_alpha": "2"}))
    assert error_of(model, QKV, update / 2) <= F32_BOUND


def test_kohyas_header_gives_the_alpha_of_its_own_keys(model, write):
    keys = ("{}.lora_down.weight", "{}.lora_up.weight")
    tensors, update = pair(model, FC2, name="lora_unet_blocks_0_mlp_fc2", keys=keys)
    model.load_lora(write(tensors, {"ss_network_alpha": "1.0", "ss_network_dim": "4"}))
    assert error_of(model, FC2, update / 4) <= F32_BOUND


def test_a_config_belongs_to_a_renamed_or_linked_file_but_not_to_its_neighbours(model, write, tmp_path):
    tensors, _ = pair(model, FC2)

    def scale(path):
        return model.load_lora(path, name=str(len(model.loras)))["groups"][0]["scale"]

    path = write(tensors, config={"r": 4, "lora_alpha": 8}, name="renamed.safetensors")
    (tmp_path / "loras").mkdir()
    (tmp_path / "loras/link.safetensors").symlink_to(path)
    assert scale(path) == scale(tmp_path / "loras/link.safetensors") == 2
    assert scale(write(tensors)) == 2
    assert scale(path) == 1


@pytest.mark.parametrize(("declared", "is_swapped"), [(True, False), ("true", False), (False, True), (None, True)])
def test_swiglu_gate_first_keeps_the_halves_under_diffusers_name(model, write, declared, is_swapped):
    tensors, update = pair(model, FC1, name="transformer.transformer_blocks.0.ff.net.0.proj")
    model.load_lora(write(tensors, {"lora_adapter_metadata": {"transformer.swiglu_gate_first": declared}}))
    assert error_of(model, FC1, np.roll(update, is_swapped * len(update) // 2, 0)) <= F32_BOUND


@pytest.mark.parametrize(("infix", "layout"), [("", "grouped"), (".default", "contiguous")])
def test_a_declared_qkv_layout_outranks_the_spelling_of_the_keys(model, write, infix, layout):
    tensors, update = pair(model, QKV, keys=[f"{{}}.lora_{factor}{infix}.weight" for factor in "AB"])
    model.load_lora(write(tensors, {"qkv_layout": layout}))
    assert error_of(model, QKV, to_bands(update) if layout == "grouped" else update) <= F32_BOUND


def test_lora_bias_is_scaled_with_the_factors(model, write):
    layer = "condition_proj"
    rows, cols = shape_of(model, layer)
    bias = draw(rows)
    model.load_lora(write(pair(model, layer)[0] | {f"{layer}.lora_B.bias": bias}, {"lora_alpha": "2"}), strength=3)
    expected = model.tensor(f"{layer}.bias") + 1.5 * bias
    assert np.allclose(model.layer(layer)(np.zeros((1, cols), np.float32))[0], expected, rtol=0, atol=1e-6)


def banks(model, heads=4):
    shapes = {name: shape_of(model, layer) for layer, name in HEADS.items()}
    weights = {f"{name}.weight": draw(heads, *shape) for name, shape in shapes.items()}
    return weights | {f"{name}.bias": draw(heads, shape[0]) for name, shape in shapes.items()}


def gate_of(model):
    rows, cols = shape_of(model, QKV)
    return draw(rows // 3, cols)


@pytest.mark.parametrize(
    ("header", "config", "words"),
    [
        (None, {"r": 16, "lora_alpha": 8}, "has r 16, but blocks.0.mlp.fc2 has rank 4"),
        ({"lora_rank": "16", "lora_alpha": "8"}, None, "lora_rank.*has rank 4"),
        ({"lora_alpha": "2", "alpha": "8"}, None, "alpha.*but also lora_alpha 2"),
        ({"lora_alpha": "eight"}, None, "lora_alpha.*not a number"),
        ({"lora_adapter_metadata": {"transformer.init_lora_weights": "pissa_niter_4"}}, None, "pissa_niter_4"),
        ({"lora_adapter_metadata": {"transformer.flowmap_deltatime_type": "r"}}, None, "flow map"),
        ({"ss_network_args": {"dora_wd": "True"}}, None, "DoRA"),
        ({"swiglu_gate_first": "maybe"}, None, "swiglu_gate_first.*neither true nor false"),
        ({"base_schedule": "1,0.4,0.7,0"}, None, "base_schedule.*must fall"),
        ({"base_schedule": "1,,0"}, None, "base_schedule.*not a list"),
        ({"flow_shift": "0"}, None, "flow_shift.*positive"),
        ({"pdd_num_steps": "32"}, None, "no bank of output heads"),
        ({"vsa_tile_size": "128"}, None, "64 tokens"),
        *[
            (None, {"peft_type": "LORA", key: value}, f"adapter_config.json has {key}")
            for key, value in [
                *[("init_lora_weights", name) for name in ("OLoRA", "corda", "astra", "loftq", "lora_ga", "new")],
                ("peft_type", "HIRA"),
                ("use_dora", True),
                ("alora_invocation_tokens", [1, 2]),
                ("layer_replication", [[0, 1], [0, 1]]),
                ("modules_to_save", ["proj_out"]),
                ("trainable_token_indices", [0]),
                ("target_parameters", ["mlp.fc2.weight"]),
                ("use_qalora", True),
                ("kasa_config", {"beta": 1}),
                ("use_something_new", True),
            ]
        ],
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(model, write, header, config, words):
    with pytest.raises(halfbyte.Error, match=f"adapter_model.safetensors.*{words}"):
        model.load_lora(write(pair(model, FC2)[0], header, config))
    assert model.loras == {}


@pytest.mark.parametrize(
    "config", [{"target_modules": ["fc1"]}, {"exclude_modules": ["fc2"]}, {"layers_to_transform": 1}]
)
def test_tensors_that_pefts_config_leaves_out_are_refused(model, write, config):
    tensors = {f"base_model.model.{key}": x for layer in (FC1, FC2) for key, x in pair(model, layer)[0].items()}
    with pytest.raises(halfbyte.Error, match=f"{next(iter(config))}.*leaves out blocks.0.mlp.fc"):
        model.load_lora(write(tensors, config={"target_modules": ["fc1", "fc2"]} | config))


def test_gates_and_banks_that_cannot_run_are_refused(model, write):
    gate, heads = gate_of(model), banks(model)
    factors = {f"{GATE}.lora_A.weight": gate[:2], f"{GATE}.lora_B.weight": gate[:, :2]}
    for tensors, header, strength, words in [
        (heads, None, 0.5, "strength must be 1"),
        (heads, {"pdd_num_steps": "32"}, 1, "banks of 4 heads"),
        (heads, {"pdd_block_size": "3"}, 1, "banks of 4 heads"),
        ({key: x for key, x in heads.items() if "audio" not in key}, None, 1, "4 heads for video but 0"),
        ({key: x for key, x in heads.items() if "weight" in key}, None, 1, "none of biases"),
        ({"proj_out.set_weight": np.vstack(heads["proj_out.weight"])}, None, 1, "whole heads or differences"),
        ({f"{GATE}.set_weight": gate[1:]}, None, 1, "but a gate is"),
        ({f"{FC2}.set_weight": gate}, None, 1, "only a gate's weight"),
        (factors, None, 1, "no such gates"),
    ]:
        with pytest.raises(halfbyte.Error, match=words):
            model.load_lora(write(tensors, header), strength=strength)
        assert model.loras == {}
    for index, tensors in enumerate([heads, {f"{GATE}.set_weight": gate}]):
        model.load_lora(write(tensors), name=f"first{index}")
        with pytest.raises(halfbyte.Error, match="both bring"):
            model.load_lora(write(tensors), name="second")
    assert model.load_lora(write(factors), name="on gates")["tensors_bound"] == 2


def lokr(model, layer, outer=(4, 8), decomposed=(), name=None):
    """The tensors, and kron(w1, w2). The sides in `decomposed` have rank 3."""
    rows, cols = shape_of(model, layer)
    tensors, sides = {}, []
    for side, shape in {"w1": outer, "w2": (rows // outer[0], cols // outer[1])}.items():
        key = f"{name or layer}.lokr_{side}"
        parts = {"_a": draw(shape[0], 3), "_b": draw(3, shape[1])} if side in decomposed else {"": draw(*shape)}
        tensors |= {key + suffix: part for suffix, part in parts.items()}
        sides.append(parts["_a"] @ parts["_b"] if side in decomposed else parts[""])
    return tensors, np.kron(*sides).astype(np.float64)


@pytest.mark.parametrize(
    ("decomposed", "alpha", "header", "scale"),
    [
        ((), np.float16(np.inf), {"alpha": "2"}, 1),
        ((), np.float32(8), {"ss_network_args": {"algo": "lokr", "rs_lora": "True"}}, 2),
        (("w1",), np.float32(6), None, 2),
        (("w2",), np.float32(1.5), None, 0.5),
        (("w1", "w2"), np.float32(1), None, 1 / 3),
    ],
)
def test_a_lokr_adds_its_kronecker_product(model, write, decomposed, alpha, header, scale):
    name = "lycoris_blocks_0_mlp_fc2"
    tensors, update = lokr(model, FC2, decomposed=decomposed, name=name)
    model.load_lora(write(tensors | {f"{name}.alpha": alpha}, header), strength=-0.5)
    assert error_of(model, FC2, -0.5 * scale * update) <= F32_BOUND


def test_lokrs_in_other_row_orders_stack_with_a_lora(model, write):
    grouped, qkv = lokr(model, QKV, (9, 2))
    only_k = draw(3, 4), draw(len(qkv) // 9, qkv.shape[1] // 4)
    swapped, fc1 = lokr(model, FC1, (1, 16), name="transformer_blocks.0.ff.net.0.proj")
    split = {f"transformer_blocks.0.attn.to_k.lokr_w{index}": side for index, side in enumerate(only_k, 1)}
    plain, update = pair(model, QKV)
    for index, tensors in enumerate([grouped, swapped | split, plain]):
        model.load_lora(write(tensors, {"qkv_layout": "grouped"}), name=str(index))
    assert error_of(model, QKV, to_bands(qkv + update) + np.kron([[0], [1], [0]], np.kron(*only_k))) <= F32_BOUND
    assert error_of(model, FC1, np.roll(fc1, len(fc1) // 2, 0)) <= F32_BOUND


def test_a_lokr_takes_more_tokens_than_fit_in_its_scratch(checkpoint, write, device):
    model = halfbyte.load(checkpoint, device=device, dtype="f32", precision="w4a16")
    rows, cols = shape_of(model, FC2)
    # So lopsided a factor leaves room for 2^24 / (rows * cols) tokens at a time.
    tensors, update = lokr(model, FC2, (rows, 1))
    x = draw(2**24 // (rows * cols) * 2 + 3, cols)
    expected = x @ (model.tensor(f"{FC2}.weight") + update).T
    model.load_lora(write(tensors))
    assert np.linalg.norm(model.layer(FC2)(x) - expected) <= F32_BOUND * np.linalg.norm(expected)
