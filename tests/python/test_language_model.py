"""Llama and Qwen3 against transformers, and the checkpoints that they refuse."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
from tiny_language import (
    edit_json,
    edit_weights,
    projections,
    quantise,
    random_ids,
    read_weights,
    relative_error,
    write_case,
    write_model,
)

# Both sides are f32 and differ in the order of their sums, which gives about 1e-6. The mildest mistake, an eps ten
# times too large, gives 1e-3.
F32_BOUND = 2e-5
EXACT = {"dtype": "f32", "precision": "w4a16"}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
QWEN3 = {"model_type": "qwen3", "head_dim": 32}
VARIANTS = {
    "llama": {},
    "tied": {"tie_word_embeddings": True, "rms_norm_eps": 1e-3},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "no groups": {"num_key_value_heads": ...},
    "one key head": {"num_key_value_heads": 1, "head_dim": 40},
    "ragged sizes": {"hidden_size": 54, "intermediate_size": 75, "head_dim": 10},
    "old theta": {"rope_theta": 500, "rope_scaling": None},
    "new theta": {"rope_theta": None, "rope_parameters": {"rope_type": "default", "rope_theta": 500}},
    "old llama3": {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "new llama3": {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "qwen3": QWEN3,
    "qwen3 default head": {"model_type": "qwen3", "attention_bias": True},
    "old yarn": {**QWEN3, "rope_theta": 1e4, "rope_scaling": {"type": "yarn", **YARN}},
    "tuned yarn": {
        **QWEN3,
        "rope_parameters": {"rope_type": "yarn", "beta_fast": 8, "beta_slow": 2, "truncate": False, **YARN},
    },
    "yarn amplitude": {**QWEN3, "rope_scaling": {"rope_type": "yarn", "attention_factor": 1.3, **YARN}},
    "yarn mscale": {**QWEN3, "rope_scaling": {"rope_type": "yarn", "mscale": 2.0, "mscale_all_dim": 0.5, **YARN}},
    "window off": {**QWEN3, "sliding_window": 7, "max_window_layers": 0},
    "window from a layer": {**QWEN3, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "window by type": {
        **QWEN3,
        "use_sliding_window": True,
        "sliding_window": 19,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


@pytest.fixture
def their_logits(torch, transformers):
    def compute(folder, ids):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].numpy()

    return compute


@pytest.mark.parametrize("variant", VARIANTS)
def test_prefill_and_decode_match_transformers(variant, tmp_path, command, device, their_logits):
    folder = write_model(tmp_path / "model", **VARIANTS[variant])
    ids = random_ids(48)
    description = {"family": "lm", "model": "model", "order": ["logits"], "options": {"prefill": 41}}
    write_case(tmp_path, description, input_ids=np.array(ids))
    assert command("trace", tmp_path, "-o", tmp_path / "out.safetensors", "--device", device).status == 0
    assert relative_error(load_file(tmp_path / "out.safetensors")["logits"], their_logits(folder, ids)) <= F32_BOUND


def test_a_prompt_of_several_chunks_matches_transformers(tmp_path, device, their_logits):
    ids = random_ids(600)
    logits = halfbyte.load(write_model(tmp_path), device=device, **EXACT).logits(ids)
    assert relative_error(logits, their_logits(tmp_path, ids)) <= F32_BOUND


@pytest.mark.parametrize(
    ("tied", "tables"), [(False, []), (False, ["model.embed_tokens", "lm_head"]), (True, ["model.embed_tokens"])]
)
def test_quantised_layers_match_transformers_on_the_same_weights(tied, tables, tmp_path, device, their_logits):
    packed, dense = (write_model(tmp_path / name, tie_word_embeddings=tied, attention_bias=True) for name in "pd")
    # One of k and its neighbours stays dense, so the merged layer is of mixed formats.
    layers = [name for name in projections(packed) if name != "model.layers.1.self_attn.k_proj"]
    edit_weights(dense, quantise(packed, layers + tables))
    ids = random_ids(30)
    assert (
        relative_error(halfbyte.load(packed, device=device, **EXACT).logits(ids), their_logits(dense, ids)) <= F32_BOUND
    )


# An operand's rounding error is 0.002 in bf16, 0.005 in int8, 0.03 in E4M3 and 0.1 in FP4. Eight products in a row,
# with sharp attention between them, multiply that by up to ten.
@pytest.mark.parametrize(
    ("choices", "recipe", "bound"),
    [
        ({"dtype": "bf16", "precision": "w4a16"}, "wide", 0.03),
        ({"recipe": "int8-block"}, "int8-block", 0.06),
        ({"recipe": "int8-hadamard"}, "int8-hadamard", 0.1),
        ({"recipe": "e4m3-token"}, "e4m3-token", 0.3),
        ({"precision": "w4a4"}, "nvfp4", 0.7),
    ],
)
def test_each_precision_is_reported_and_stays_near_the_exact_run(choices, recipe, bound, tmp_path, device):
    quantise(write_model(tmp_path), projections(tmp_path))
    ids = random_ids(30)
    model = halfbyte.load(tmp_path, device=device, **choices)
    error = relative_error(model.logits(ids), halfbyte.load(tmp_path, kernels="reference", **EXACT).logits(ids))
    assert F32_BOUND < error <= bound
    assert recipe in model.generate(ids, max_tokens=3)["run"]["recipes"]


def test_threads_change_no_bit(tmp_path):
    quantise(write_model(tmp_path), projections(tmp_path))
    one, three = (halfbyte.load(tmp_path, device="cpu", threads=count).logits(random_ids(70)) for count in (1, 3))
    assert np.array_equal(one, three)


def test_a_tied_matrix_loads_once_under_either_name_or_both(tmp_path):
    def run():
        model = halfbyte.load(tmp_path)
        return model.logits([1, 2, 3]).tobytes(), model.bench(prompt_tokens=1, new_tokens=1, repeats=1)["weight_bytes"]

    table = read_weights(write_model(tmp_path, tie_word_embeddings=True))["model.embed_tokens.weight"]
    expected = run()
    edit_weights(tmp_path, {"lm_head.weight": table})
    assert run() == expected
    edit_weights(tmp_path, {"model.embed_tokens.weight": None})
    assert run() == expected


def test_a_stored_head_that_differs_is_used_though_the_config_ties_it(tmp_path):
    expected = halfbyte.load(write_model(tmp_path)).logits([1, 2, 3])
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert np.array_equal(halfbyte.load(tmp_path).logits([1, 2, 3]), expected)


def test_stored_frequencies_and_cache_scales_are_passed_over(tmp_path):
    expected = halfbyte.load(write_model(tmp_path)).logits([1, 2, 3])
    extras = ["rotary_emb.inv_freq", "k_proj.k_scale", "v_scale"]
    edit_weights(tmp_path, {f"model.layers.0.self_attn.{name}": np.ones(1, np.float32) for name in extras})
    assert np.array_equal(halfbyte.load(tmp_path / "model.safetensors").logits([1, 2, 3]), expected)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "gpt2"}, ["model_type", "gpt2", "llama, mistral"]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, ["rope_scaling.type", "dynamic"]),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, ["low_freq_factor", "missing"]),
        ({"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ({"rope_theta": 0}, ["rope_theta"]),
        ({"rope_theta": float("nan")}, ["rope_theta", "finite"]),
        ({"rope_parameters": {"rope_theta": None}}, ["rope_parameters.rope_theta", "null"]),
        ({"rms_norm_eps": float("inf")}, ["rms_norm_eps", "must be 0 to 1"]),
        ({"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ({"hidden_size": "96"}, ["hidden_size", "integer"]),
        ({"num_attention_heads": 0}, ["num_attention_heads"]),
        ({"num_key_value_heads": 4}, ["num_key_value_heads", "divide"]),
        ({"vocab_size": None}, ["vocab_size", "missing"]),
        ({"intermediate_size": 128}, ["gate_proj", "160", "128"]),
        ({"num_hidden_layers": 1}, ["model.layers.1."]),
        ({"num_hidden_layers": 3}, ["model.layers.2."]),
        ({"attention_bias": True}, ["q_proj.bias", "missing"]),
        ({"model_type": "qwen3", "head_dim": 16}, ["q_norm"]),
        ({"model_type": "qwen3", "layer_types": ["linear_attention"] * 2}, ["layer_types", "linear_attention"]),
    ],
)
def test_a_config_that_cannot_run_is_refused_with_its_key(changes, words, tmp_path, command):
    edit_json(write_model(tmp_path) / "config.json", **changes)
    outcome = command("generate", tmp_path, "--prompt", "a")
    assert outcome.refused(*words), outcome


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("model.layers.0.self_attn.q_norm.weight", np.ones(16), ["q_norm"]),
        ("model.layers.0.mlp.up_proj.bias", np.ones(160), ["up_proj.bias", "present"]),
        ("lm_head.weight", None, ["lm_head"]),
        ("model.norm.weight", np.full(96, np.nan), ["model.norm.weight"]),
        ("model.layers.1.mlp.up_proj.weight", np.full((160, 96), np.nan), ["not finite", "--verify"]),
    ],
)
def test_a_stray_missing_or_damaged_tensor_is_refused(name, values, words, tmp_path, command):
    edit_weights(write_model(tmp_path), {name: None if values is None else values.astype(np.float32)})
    outcome = command("generate", tmp_path, "--prompt", "a")
    assert outcome.refused(*words), outcome


def test_single_layers_give_the_product_with_their_dequantised_weights(tmp_path, device):
    names = [f"model.layers.0.self_attn.{name}_proj" for name in "qkv"]
    biases = read_weights(write_model(tmp_path, attention_bias=True))
    weight = np.concatenate(list(quantise(tmp_path, names).values()))
    model = halfbyte.load(tmp_path, device=device, **EXACT)
    assert set(names) <= set(model.layer_names())
    layer = model.layer(*names)
    assert relative_error(layer.weight(), weight) <= 1e-7

    bias = np.concatenate([biases[f"{name}.bias"] for name in names])
    wide = np.random.default_rng(0).normal(size=(96, 200))
    for x in (wide[0, :96], wide[:, 3:99], wide[:, :5].T, wide[:6, :96].reshape(2, 3, 96).astype(np.float16)):
        assert relative_error(layer(x), x.astype(np.float64) @ weight.T + bias) <= F32_BOUND
    with pytest.raises(halfbyte.Error, match="96 inputs"):
        layer(wide)
    with pytest.raises(halfbyte.Error, match="nowhere"):
        model.layer("nowhere")


def test_a_single_layer_takes_a_bf16_torch_tensor(tmp_path, torch, device):
    layer = halfbyte.load(write_model(tmp_path), device=device, **EXACT).layer("lm_head")
    x = torch.randn(3, 96, generator=torch.Generator().manual_seed(0)).bfloat16()
    assert (
        relative_error(layer(x.to(device)), x.double().numpy() @ read_weights(tmp_path)["lm_head.weight"].T)
        <= F32_BOUND
    )
