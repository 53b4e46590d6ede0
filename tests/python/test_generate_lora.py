"""LoRAs on language models, against dense weights with the update merged in."""

import numpy as np
import pytest

import halfbyte
import tiny_language as tiny
import tiny_rotated

IDS = tiny.random_ids(40)


@pytest.mark.parametrize("form", ["modelopt", "paroquant"])
def test_two_loras_add_their_updates_at_their_strengths(tmp_path, device, form):
    folder, merged = tiny_rotated.write(tmp_path, form), tmp_path / "merged"
    dense, random = halfbyte.load(folder, device="cpu", precision="w4a16"), np.random.default_rng(0)
    layers = tiny.projections(tiny.write_model(merged, **tiny_rotated.SIZES))
    shapes = {layer: tiny.read_weights(merged)[f"{layer}.weight"].shape for layer in layers}
    weights = {f"{layer}.weight": dense.layer(layer)(np.eye(shapes[layer][1], dtype=np.float32)).T for layer in layers}
    loras = {tmp_path / "a.safetensors": 1.0, tmp_path / "b.safetensors": -0.5}
    for index, (path, strength) in enumerate(loras.items()):
        factors = {}
        for layer in layers[:: index + 1]:
            rows, cols = shapes[layer]
            up, down = (random.normal(0, 0.1, size).astype(np.float32) for size in [(rows, 3), (3, cols)])
            factors |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
            weights[f"{layer}.weight"] = np.ascontiguousarray(weights[f"{layer}.weight"] + strength * up @ down)
        tiny.save_file(factors, path)
    tiny.edit_weights(merged, weights)
    expected = halfbyte.load(merged, device="cpu").logits(IDS)
    # The order of f32 sums; some twenty roundings to bf16; as many to E4M3, which has three bits.
    for options, bound in [
        ({"dtype": "f32", "precision": "w4a16"}, 2e-5),
        ({"dtype": "bf16", "precision": "w4a16"}, 4e-2),
        ({"recipe": "e4m3-token"}, 0.25),
    ]:
        model = halfbyte.load(folder, device=device, lora=loras, **options)
        assert tiny.relative_error(model.logits(IDS), expected) <= bound
    assert tiny.relative_error(dense.logits(IDS), expected) >= 0.5


def adapted_by_peft(folder, config, adapter, **saving):
    """Saves an adapter with random factors, and returns the logits of PEFT's model as it loads that again."""
    torch, transformers, peft = (pytest.importorskip(name) for name in ("torch", "transformers", "peft"))

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    torch.manual_seed(0)
    model = peft.get_peft_model(base(), config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "lora_" in name or "lokr_" in name:
            weight.normal_(0, 0.2)
    model.save_pretrained(adapter, **saving)
    with torch.no_grad():
        return peft.PeftModel.from_pretrained(base(), adapter)(torch.tensor([IDS])).logits[0].numpy()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "settings",
    [
        {"fan_in_fan_out": True, "bias": "all", "lora_dropout": 0.5},
        {"init_lora_weights": "mica", "layers_to_transform": [1], "exclude_modules": ["up_proj"]},
        {"init_lora_weights": "orthogonal", "use_rslora": True, "rank_pattern": {"q_proj": 2}},
        {"velora_config": {}, "alpha_pattern": {"0.self_attn.q_proj": 1, "q_proj": 9}},
        {"monteclora_config": {}},
    ],
)
def test_pefts_settings_act_as_in_peft(tmp_path, settings):
    peft, folder = pytest.importorskip("peft"), tiny.write_model(tmp_path / "model")
    config = peft.LoraConfig(r=4, lora_alpha=3, target_modules=["q_proj", "up_proj"], **settings)
    expected = adapted_by_peft(folder, config, tmp_path / "lora")
    assert tiny.relative_error(halfbyte.load(folder, device="cpu").logits(IDS), expected) >= 1e-2
    model = halfbyte.load(folder, device="cpu", dtype="f32", lora=tmp_path / "lora")
    assert tiny.relative_error(model.logits(IDS), expected) <= 2e-5


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*lora_bias")
@pytest.mark.parametrize("settings", [{"init_lora_weights": "pissa"}, {"lora_bias": True}])
def test_pefts_variants_are_refused_by_name(tmp_path, settings):
    peft, folder = pytest.importorskip("peft"), tiny.write_model(tmp_path / "model")
    adapted_by_peft(folder, peft.LoraConfig(r=4, target_modules=["q_proj"], **settings), tmp_path / "lora")
    with pytest.raises(halfbyte.Error, match=next(iter(settings))):
        halfbyte.load(folder, device="cpu", lora=tmp_path / "lora")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("target", ["lm_head", "q_proj"])
def test_pefts_copy_of_the_head_is_passed_over_unless_it_differs(command, tmp_path, target, is_tied):
    peft, folder = pytest.importorskip("peft"), tiny.write_model(tmp_path / "model", tie_word_embeddings=is_tied)
    lora, config = tmp_path / "lora", peft.LoraConfig(r=4, target_modules=[target])
    expected = adapted_by_peft(folder, config, lora, save_embedding_layers=True)
    assert (
        tiny.relative_error(halfbyte.load(folder, device="cpu", dtype="f32", lora=lora).logits(IDS), expected) <= 2e-5
    )
    if target == "lm_head":
        command("convert", folder, "-o", tmp_path / "fp4", "--to", "mxfp4", "--quantize-head")
        assert command("generate", tmp_path / "fp4", "--lora", lora, "--prompt", "a", "--max-tokens", 1).status == 0
    tensors = tiny.load_file(lora / "adapter_model.safetensors")
    next(weight for key, weight in tensors.items() if "lora_" not in key)[7] *= 1.02
    tiny.save_file(tensors, lora / "adapter_model.safetensors")
    with pytest.raises(halfbyte.Error, match=r"weight differs from .* Merge"):
        halfbyte.load(folder, device="cpu", lora=lora)


def test_lycoris_names_find_their_layer(tmp_path):
    folder, layer = tiny.write_model(tmp_path / "model"), "model.layers.1.mlp.up_proj"
    w1, w2 = (np.random.default_rng(0).normal(0, 0.3, size).astype(np.float32) for size in [(4, 4), (40, 24)])
    name = "lycoris_model_layers_1_mlp_up_proj"
    tiny.save_file({f"{name}.lokr_w1": w1, f"{name}.lokr_w2": w2}, tmp_path / "lokr.safetensors")
    actual = halfbyte.load(folder, device="cpu", dtype="f32", lora=tmp_path / "lokr.safetensors").logits(IDS)
    tiny.edit_weights(folder, {f"{layer}.weight": tiny.read_weights(folder)[f"{layer}.weight"] + np.kron(w1, w2)})
    assert tiny.relative_error(actual, halfbyte.load(folder, device="cpu", dtype="f32").logits(IDS)) <= 2e-5


def test_mlx_lms_factors_are_transposed_and_a_vision_towers_are_passed_over(tmp_path):
    folder, layer = tiny.write_model(tmp_path / "model"), "model.layers.0.self_attn.q_proj"
    a, b = (np.random.default_rng(0).normal(0, 0.1, size).astype(np.float32) for size in [(96, 4), (4, 96)])
    factors = {f"{name}.lora_{key}": x for name in (layer, "model.visual.fc") for key, x in {"a": a, "b": b}.items()}
    (lora := tmp_path / "lora").mkdir()
    tiny.save_file(factors, lora / "adapters.safetensors")
    (lora / "adapter_config.json").write_text('{"fine_tune_type": "lora", "lora_parameters": {"rank": 4, "scale": 20}}')
    actual = halfbyte.load(folder, device="cpu", dtype="f32", lora=lora).logits(IDS)
    tiny.edit_weights(folder, {f"{layer}.weight": tiny.read_weights(folder)[f"{layer}.weight"] + 20 * b.T @ a.T})
    assert tiny.relative_error(actual, halfbyte.load(folder, device="cpu", dtype="f32").logits(IDS)) <= 2e-5


@pytest.mark.parametrize(("changes", "r"), [({}, 64), (tiny.HYBRID | {"architectures": ["Qwen3_5ForCausalLM"]}, 2)])
def test_a_lokr_acts_as_in_peft(tmp_path, device, changes, r):
    peft, folder = pytest.importorskip("peft"), tiny.write_model(tmp_path / "model", **changes)
    config = peft.LoKrConfig(r=r, alpha=2 * r, decompose_both=True, target_modules="all-linear")
    expected = adapted_by_peft(folder, config, tmp_path / "lokr")
    assert tiny.relative_error(halfbyte.load(folder, device="cpu").logits(IDS), expected) >= 0.2
    # The order of f32 sums; some thirty roundings to bf16.
    for dtype, bound in [("f32", 2e-5), ("bf16", 4e-2)]:
        model = halfbyte.load(folder, device=device, dtype=dtype, lora=tmp_path / "lokr")
        assert tiny.relative_error(model.logits(IDS), expected) <= bound
