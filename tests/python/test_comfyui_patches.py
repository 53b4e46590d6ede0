"""How ComfyUI's patches are read, on stand-ins for its objects. test_comfyui.py has the real ones."""

from types import SimpleNamespace

import pytest

import halfbyte
from halfbyte.comfyui._attention import Choices, choose

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
loras_of = pytest.importorskip("halfbyte.comfyui._loras").loras_of

KEY, UP, DOWN = "diffusion_model.blocks.0.mlp.fc2.weight", torch.ones(6, 2), torch.ones(2, 4)
WEIGHTS = {KEY: torch.empty(6, 4)}


def lora(name="lora"):
    return SimpleNamespace(name=name, weights=(UP, DOWN, 4.0, None, None, None))


def test_patches_are_grouped_and_numbered_by_the_loader_that_added_them():
    first, second = [lora(), lora(), ("diff", (UP[0],))], [lora(), ("set", (UP,))]
    patches = {
        KEY.replace("0", "2"): [(0.5, second[0], 1.0, None, None)],
        KEY.replace("0", "3"): [(0.5, second[1], 1.0, None, None)],
        KEY: [(0.5, first[0], 1.0, None, None), (2.0, lora(), 1.0, None, None)],
        KEY.replace("0", "1"): [(0.5, first[1], 1.0, None, None)],
        "diffusion_model.condition_proj.bias": [(0.5, first[2], 1.0, None, None)],
    }
    found = loras_of(patches, WEIGHTS, [first, second])
    assert [(one.name, one.strength, len(one.tensors)) for one in found] == [
        ("LoRA 1", 0.5, 7),
        ("LoRA 2", 0.5, 3),
        ("LoRA 2, part 2", 1.0, 1),
        ("LoRA 3", 2.0, 3),
    ]
    assert found[0].tensors["diffusion_model.blocks.1.mlp.fc2.alpha"] == 4
    assert "diffusion_model.condition_proj.diff_b" in found[0].tensors


def test_a_patch_at_strength_0_is_not_refused():
    assert loras_of({KEY: [(0.0, lora("loha"), 1.0, None, None)]}, WEIGHTS) == []


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ((1.0, lora("loha"), 1.0, None, None), "an adapter of the type loha"),
        ((1.0, ("model_as_lora", (UP,)), 1.0, None, None), "the type model_as_lora"),
        ((1.0, ("diff", (UP, {"pad_weight": True})), 1.0, None, None), "a padded difference"),
        ((1.0, lora(), 0.5, None, None), "a merge"),
        ((1.0, lora(), 1.0, (1, 0, 2), None), r"slice \(1, 0, 2\)"),
        ((1.0, lora(), 1.0, None, torch.neg), "a function"),
    ],
)
def test_a_patch_that_is_no_side_branch_is_refused_with_its_key(patch, words):
    with pytest.raises(halfbyte.Error, match=f"{KEY} has .*{words}"):
        loras_of({KEY: [patch]}, WEIGHTS)


def backend_node(optimized_attention):
    return lambda: optimized_attention


def sparse_node(previous=None, **changes):
    patch = type(
        "SparseAttnPatch", (), {"vsa": False, "topk_ratio": 0.0, "tau": 1.3, "dense_blocks": set()} | changes
    )()
    return lambda: (patch, previous)


BACKENDS = {torch.neg: "exact", torch.abs: "fastest"}
KITCHEN = backend_node(torch.abs)


@pytest.mark.parametrize(
    ("choices", "override", "gates", "declared", "mode", "sparse"),
    [
        ({}, None, False, None, "exact", ["auto"]),
        ({}, KITCHEN, False, None, "fastest", ["auto"]),
        ({"attention": "int8"}, KITCHEN, False, None, "int8", ["auto"]),
        ({}, sparse_node(KITCHEN), False, None, "fastest", ["sol", 1.3, 0]),
        ({}, sparse_node(dense_blocks={2, 0, 1}), False, None, "exact", ["sol", 1.3, 3]),
        ({"sparse": "sol", "sol_tau": 0.5}, sparse_node(), False, None, "exact", ["sol", 0.5]),
        ({}, None, True, None, "exact", ["vsa", 0.8]),
        ({}, None, True, 0.9, "exact", ["vsa", 0.9]),
        ({}, sparse_node(vsa=True, topk_ratio=0.25), True, 0.9, "exact", ["vsa", 0.75]),
        ({"sparse": "vsa", "vsa_sparsity": 0.5}, None, True, 0.9, "exact", ["vsa", 0.5]),
    ],
)
def test_the_loader_comes_before_the_workflow_and_that_before_the_file(
    choices, override, gates, declared, mode, sparse
):
    chosen = choose(Choices(**choices), override, BACKENDS, gates, declared)
    assert (chosen.mode, list(chosen.sparse.values())) == (mode, sparse)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        (sparse_node(topk_ratio=0.1), "method sla"),
        (sparse_node(dense_blocks={0, 49}), r"also has \[49\]"),
        (sparse_node(backend_node(lora)), "attention patch lora of test_comfyui_patches"),
    ],
)
def test_an_attention_that_halfbyte_lacks_is_refused(override, words):
    with pytest.raises(halfbyte.Error, match=words):
        choose(Choices(), override, BACKENDS, False, None)


@pytest.mark.parametrize(
    ("sparse", "override", "words"),
    [("sol", None, "loader's sparse"), ("none", None, "loader's sparse"), ("auto", sparse_node(), "attention node")],
)
def test_fasth3_without_vsa_is_refused_with_the_setting_to_change(sparse, override, words):
    with pytest.raises(halfbyte.Error, match=f"FastH3 .* {words}"):
        choose(Choices(sparse=sparse), override, BACKENDS, True, None)
