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
