"""What the jobs read from a family's table of tensors and its list of options."""

import json

import numpy as np
import pytest

from checkpoint_files import f32, write_tensors

CONFIG = {
    "model_type": "llama",
    "vocab_size": 8,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
}
SHAPES = {
    "embed_tokens": (8, 32),
    "norm": (32,),
    "layers.0.input_layernorm": (32,),
    "layers.0.post_attention_layernorm": (32,),
    **{f"layers.0.self_attn.{part}_proj": (32, 32) for part in "qkvo"},
    "layers.0.mlp.gate_proj": (64, 32),
    "layers.0.mlp.up_proj": (64, 32),
    "layers.0.mlp.down_proj": (32, 64),
}


def write_llama(folder, shapes=None, **settings):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CONFIG | settings))
    present = {name: shape for name, shape in (SHAPES | (shapes or {})).items() if shape}
    tensors = {f"model.{name}.weight": f32(np.ones(shape)) for name, shape in present.items()}
    write_tensors(folder / "model.safetensors", tensors)
    return folder


@pytest.mark.parametrize(
    ("shapes", "settings", "family", "note"),
    [
        ({}, {}, "qwen", None),
        ({"layers.0.mlp.up_proj": None}, {}, "qwen", "missing, such as model.layers.0.mlp.up_proj"),
        ({}, {"tie_word_embeddings": False}, "qwen", "missing, such as lm_head"),
        ({"norm": (31,)}, {}, "qwen", "model.norm.weight is [31], but the model needs [32]"),
        ({}, {"hidden_act": "gelu"}, "qwen", "only silu can run"),
        ({}, {"model_type": "other"}, None, None),
    ],
)
def test_inspect_names_the_family_and_what_would_keep_it_from_running(
    command, tmp_path, shapes, settings, family, note
):
    report = command("inspect", write_llama(tmp_path / "model", shapes, **settings), "--json").json()
    assert report["family"] == family
    assert [note in line for line in report["notes"]] == ([True] if note else [])


def test_a_variant_that_cannot_run_is_converted_like_one_that_can(command, tmp_path):
    def layers(name, **settings):
        model = write_llama(tmp_path / name, **settings)
        return command("convert", model, "-o", tmp_path / f"{name}-fp4", "--json").json()["layers"]

    by_table = layers("silu")
    assert len(by_table) == 7
    assert layers("gelu", hidden_act="gelu") == by_table


@pytest.mark.parametrize(("words", "takers"), [(["--fp8-cache"], "deepseek_v4"), (["--max-memory", "1G"], "h3")])
def test_another_familys_option_is_refused_with_those_that_take_it(command, tmp_path, words, takers):
    assert command("bench", write_llama(tmp_path / "model"), *words).refused(words[0], "qwen", takers)
