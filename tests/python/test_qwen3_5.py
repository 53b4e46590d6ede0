"""Qwen3.5 against transformers, through every job, and the checkpoints that it refuses."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import halfbyte
from tiny_language import (
    HYBRID,
    edit_json,
    edit_weights,
    log_softmax,
    quantise,
    random_ids,
    read_weights,
    relative_error,
    write_case,
    write_model,
)

# Both sides are f32 and differ in the order of their sums.
F32_BOUND = 2e-5
EXACT = {"dtype": "f32", "precision": "w4a16"}
REAL_HEADS = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 256, "num_attention_heads": 2}
REAL_HEADS |= {"num_key_value_heads": 1, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
VARIANTS = {
    "usual": {},
    "real heads": REAL_HEADS,
    "ragged": {"linear_key_head_dim": 12, "linear_value_head_dim": 20, "linear_conv_kernel_dim": 3, "head_dim": 24},
    "by interval": {"layer_types": ..., "full_attention_interval": 3, "tie_word_embeddings": True},
    "biases": {"attention_bias": True, "rms_norm_eps": 1e-3},
    "half turned": {"rope_parameters": {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5}},
    "yarn": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}},
}


def write_hybrid(folder, **changes):
    return write_model(folder, **(HYBRID | changes))


def make_multimodal(folder):
    """The released form: nested sizes, another root, and tensors that text does not need."""
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    weights = {name.replace("model.", "model.language_model.", 1): w for name, w in read_weights(folder).items()}
    for name in ("model.visual.blocks.0.attn.qkv.weight", "mtp.layers.0.mlp.up_proj.weight"):
        weights[name] = np.ones((32, 32), np.float32)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture
def their_model(torch, transformers):
    def load(folder):
        return transformers.Qwen3_5ForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")

    return load


@pytest.fixture
def their_logits(torch, their_model):
    def compute(folder, ids):
        with torch.no_grad():
            return their_model(folder)(torch.tensor([ids]), use_cache=False).logits[0].numpy()

    return compute


@pytest.mark.parametrize("variant", VARIANTS)
def test_prefill_and_decode_match_transformers(variant, tmp_path, command, device, their_logits):
    folder, ids = write_hybrid(tmp_path / "model", **VARIANTS[variant]), random_ids(76)
    expected = their_logits(folder, ids)
    for prefill in (76, 69, 2):
        description = {"family": "lm", "model": "model", "order": ["logits"], "options": {"prefill": prefill}}
        write_case(tmp_path, description, input_ids=np.array(ids))
        assert command("trace", tmp_path, "-o", tmp_path / "out.safetensors", "--device", device).status == 0
        assert relative_error(load_file(tmp_path / "out.safetensors")["logits"], expected) <= F32_BOUND, prefill


def test_a_multimodal_checkpoint_runs_uneven_chunks_and_windows(tmp_path, device, their_logits):
    ids = random_ids(601)
    expected = their_logits(write_hybrid(tmp_path), ids)
    second_window = their_logits(tmp_path, ids[300:600])
    model = halfbyte.load(make_multimodal(tmp_path), device=device, **EXACT)
    assert relative_error(model.logits(ids), expected) <= F32_BOUND
    surprises = -log_softmax(np.concatenate([expected[:300], second_window]))[np.arange(600), ids[1:]]
    assert model.perplexity(ids, context=300)["perplexity"] == pytest.approx(np.exp(surprises.mean()), rel=1e-4)


def test_a_multimodal_checkpoint_stops_at_its_text_models_end(tmp_path):
    first = halfbyte.load(write_hybrid(tmp_path / "a")).generate([1, 2], max_tokens=1)["token_ids"]
    folder = make_multimodal(write_hybrid(tmp_path / "b", eos_token_id=first[0]))
    assert halfbyte.load(folder).generate([1, 2], max_tokens=5)["finish_reason"] == "stop"


def test_nvfp4_layers_match_transformers_on_the_same_weights(tmp_path, device, their_logits):
    packed, dense = write_hybrid(tmp_path / "packed"), write_hybrid(tmp_path / "dense")
    layers = [name.removesuffix(".weight") for name in read_weights(packed) if "_proj" in name]
    edit_weights(dense, quantise(packed, layers))
    ids = random_ids(30)
    logits = halfbyte.load(packed, device=device, **EXACT).logits(ids)
    assert relative_error(logits, their_logits(dense, ids)) <= F32_BOUND


def test_convert_leaves_the_gates_and_the_other_towers_dense(tmp_path, command):
    source = make_multimodal(write_hybrid(tmp_path / "source"))
    command("convert", source, "-o", tmp_path / "packed", "--to", "nvfp4", "--json").json()
    command("convert", tmp_path / "packed", "-o", tmp_path / "wide", "--to", "bf16", "--json").json()
    with (tmp_path / "packed" / "model.safetensors").open("rb") as file:
        names = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    quantised = {name.split(".")[-2] for name in names if name.endswith(".weight_scale")}
    assert quantised == {"in_proj_qkv", "in_proj_z", *(f"{x}_proj" for x in ["out", *"qkvo", "gate", "up", "down"])}
    assert not any(name.startswith(("mtp.", "model.visual.")) and "scale" in name for name in names)
    packed, wide = (halfbyte.load(tmp_path / name, **EXACT).logits(random_ids(9)) for name in ("packed", "wide"))
    assert relative_error(packed, wide) <= 0.03  # the weights' rounding to bf16, over three layers


@pytest.mark.parametrize(
    "flags", ["--dtype f32 --precision w4a16", "--dtype bf16 --precision w4a16", "--dtype bf16 --recipe e4m3-token"]
)
def test_check_raises_no_alarm(tmp_path, command, device, flags):
    source = make_multimodal(write_hybrid(tmp_path / "source", **REAL_HEADS))
    command("convert", source, "-o", tmp_path / "packed", "--to", "mxfp4", "--json").json()
    outcome = command("check", tmp_path / "packed", "--rows", 70, "--device", device, "--json", *flags.split())
    assert outcome.status == 0, outcome.stdout
    assert {"layers.0.delta", "layers.0.gated", "layers.1.gated"} <= {s["name"] for s in outcome.json()["stages"]}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_diff_passes_transformers_and_finds_a_wrong_decay(torch, their_model, tmp_path, command, dtype):
    folder = write_hybrid(tmp_path / "model")
    model = their_model(folder).to(getattr(torch, dtype))

    def verdict():
        with halfbyte.torch.capture(model) as run:
            model(torch.tensor([random_ids(20)]), use_cache=False)
        run.save(tmp_path / "run.safetensors")
        return json.loads(command("diff", tmp_path / "run.safetensors", "--model", folder, "--json").stdout)

    honest = verdict()
    assert honest["first_divergence"] is None
    assert {"layers.0.delta", "layers.1.qkv", "layers.1.gated"} <= {stage["name"] for stage in honest["stages"]}
    model.model.layers[2].linear_attn.A_log.data += 1
    assert verdict()["first_divergence"] == "layers.2.delta"


def test_a_chat_answers_as_a_fresh_run_does_after_its_history_changes(tmp_path, device):
    model = halfbyte.load(write_hybrid(tmp_path), device=device, **EXACT)
    chat = model.chat(system="Answer in as few words as you can.")
    chat.send("Why?", max_tokens=5)
    chat.messages[-1] = {"role": "assistant", "content": "Because."}
    turn = chat.send("And then?", max_tokens=5)
    assert turn["reused_tokens"] > 0
    assert turn["token_ids"] == model.generate(chat.messages[:-1], max_tokens=5)["token_ids"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"layer_types": ["linear_attention", "mamba", "full_attention"]}, ["layer_types", "mamba"]),
        ({"linear_num_key_heads": 3}, ["linear_num_key_heads", "divide"]),
        ({"linear_key_head_dim": 512}, ["linear_key_head_dim", "256"]),
        ({"output_gate_type": "sigmoid"}, ["output_gate_type", "sigmoid"]),
        ({"partial_rotary_factor": 0.1}, ["partial_rotary_factor", "whole pairs"]),
        ({"linear_conv_kernel_dim": 2}, ["conv1d.weight"]),
    ],
)
def test_a_wrong_config_is_refused(tmp_path, command, changes, words):
    edit_json(write_hybrid(tmp_path) / "config.json", **changes)
    assert command("bench", tmp_path).refused(*words)
