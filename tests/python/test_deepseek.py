"""DeepSeek-V4 against transformers, through the commands, and the checkpoints that it refuses."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
from checkpoint_files import f32, read_tensors
from halfbyte._text import Tokenizer
from tiny_deepseek import CSA, DIALECTS, HCA, YARN, write_checkpoint, write_model
from tiny_language import edit_json, log_softmax, random_ids, relative_error, write_case

# Both sides are f32 and differ in the order of their sums, which gives about 2e-6. The mildest known mistake, three
# Sinkhorn rounds for twenty, gives 1e-2.
F32_BOUND = 1e-5
EXACT = {"dtype": "f32", "precision": "w4a16"}
NESTED_ROPE = {
    "main": {"rope_type": "default", "rope_theta": 500, "partial_rotary_factor": 0.5},
    "compress": {**YARN, "rope_type": "yarn", "rope_theta": 9e4, "partial_rotary_factor": 0.5, "attention_factor": 1.0},
}
VARIANTS = {
    "deepseek's spelling": {"layer_types": ..., "compress_rates": ..., "compress_ratios": [0, 128, 4, 0]},
    "transformers' spelling": {
        "mlp_layer_types": ["moe", "hash_moe", "moe"],
        "num_hash_layers": ...,
        "rope_scaling": ...,
        "qk_rope_head_dim": ...,
        "partial_rotary_factor": 0.5,
        "rope_parameters": NESTED_ROPE,
    },
    "flat rope": {"rope_scaling": ..., "rope_parameters": {**YARN, "rope_type": "yarn", "rope_theta": 10000}},
    "ragged sizes": {
        "hidden_size": 54,
        "moe_intermediate_size": 35,
        "q_lora_rank": 21,
        "num_attention_heads": 6,
        "head_dim": 24,
        "qk_rope_head_dim": 6,
        "o_groups": 3,
        "o_lora_rank": 11,
        "index_head_dim": 20,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 2,
    },
}


@pytest.fixture
def their_logits(torch, transformers):
    if not hasattr(transformers, "DeepseekV4ForCausalLM"):
        pytest.skip("needs a transformers with DeepSeek-V4")

    def compute(folder, ids):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, experts_implementation="eager"
        )
        with torch.no_grad():
            return model(torch.tensor([ids])).logits[0].numpy()

    return compute


@pytest.fixture
def our_logits(command, tmp_path, device):
    def compute(folder, ids, prefill):
        description = {"family": "lm", "model": str(folder), "order": ["logits"], "options": {"prefill": prefill}}
        case = write_case(tmp_path / "case", description, input_ids=np.array(ids))
        outcome = command("trace", case, "-o", case / "out.safetensors", "--device", device)
        assert outcome.status == 0, outcome.stderr
        return load_file(case / "out.safetensors")["logits"]

    return compute


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("deepseek"), "nvfp4")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_one_pass_uneven_chunks_and_decode_match_transformers(dialect, tmp_path, our_logits, their_logits):
    folder = write_model(tmp_path / "model", dialect, twin=tmp_path / "dense")
    ids = random_ids(61)
    expected = their_logits(tmp_path / "dense", ids)
    for prefill in (61, [3, 1, 14, 2, 23, 7, 11], 1):
        assert relative_error(our_logits(folder, ids, prefill), expected) <= F32_BOUND, prefill


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_configs_match_transformers(variant, tmp_path, our_logits, their_logits):
    folder = write_model(tmp_path / "model", **VARIANTS[variant])
    ids = random_ids(140)
    assert relative_error(our_logits(folder, ids, [70, 55]), their_logits(folder, ids)) <= F32_BOUND


def test_a_model_that_transformers_saved_runs(tmp_path, torch, transformers, their_logits):
    source = write_model(tmp_path / "source")
    transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).save_pretrained(tmp_path / "saved")
    ids = random_ids(30)
    logits = halfbyte.load(tmp_path / "saved", device="cpu", **EXACT).logits(ids)
    assert relative_error(logits, their_logits(source, ids)) <= F32_BOUND


def test_generate_and_perplexity_follow_the_logits(nvfp4, device):
    model = halfbyte.load(nvfp4, device=device, **EXACT)
    prompt = random_ids(21)
    ids = prompt + model.generate(prompt, max_tokens=12, temperature=0)["token_ids"]
    logits = model.logits(ids)
    assert len(ids) == 33
    assert logits[20:-1].argmax(-1).tolist() == ids[21:]
    loss = -log_softmax(logits)[np.arange(32), ids[1:]].mean()
    assert model.perplexity(ids)["perplexity"] == pytest.approx(np.exp(loss), rel=1e-4)


@pytest.mark.parametrize("max_memory", [None, "2M"])
def test_prompts_that_decode_together_answer_as_they_do_alone(nvfp4, device, max_memory):
    model = halfbyte.load(nvfp4, device=device, max_memory=max_memory, **EXACT)
    prompts = [random_ids(length, seed=length) for length in (1, 30, 7, 18)]
    together = model.generate_batch(prompts, batch=3, max_tokens=9)["generations"]
    assert [answer["token_ids"] for answer in together] == [
        model.generate(ids, max_tokens=9)["token_ids"] for ids in prompts
    ]


def test_a_chat_equals_its_whole_conversation_run_afresh(nvfp4, device):
    model = halfbyte.load(nvfp4, device=device, **EXACT)
    chat = model.chat(system="Be brief.")
    chat.send("one", max_tokens=5)
    second = chat.send("two", max_tokens=5)
    assert second["token_ids"] == model.generate(chat.messages[:-1], max_tokens=5)["token_ids"]


def test_the_prompt_format_needs_no_chat_template(nvfp4):
    start, user, answer, end = (
        f"<\uff5c{word}\uff5c>".replace(" ", "\u2581")
        for word in ("begin of sentence", "User", "Assistant", "end of sentence")
    )
    turns = [("system", "S"), ("user", "A"), ("assistant", "hmm</think>B"), ("user", "C")]
    messages = [{"role": role, "content": content} for role, content in turns]
    history = f"{start}S{user}A{answer}</think>B{end}{user}C{answer}"
    tokenizer = Tokenizer(nvfp4)
    assert tokenizer.render_chat(messages) == f"{history}</think>"
    assert tokenizer.render_chat(messages, {"enable_thinking": True}) == f"{history}<think>"
    with pytest.raises(halfbyte.Error, match="not tool"):
        tokenizer.render_chat([{"role": "tool", "content": ""}])


@pytest.mark.parametrize("precision", ["w4a16", "w4a8", "w4a4"])
def test_streamed_experts_give_the_same_bits_within_the_limit(nvfp4, device, precision):
    whole = halfbyte.load(nvfp4, device=device, precision=precision)
    sizes = {"prompt_tokens": 4, "new_tokens": 3, "repeats": 1}
    limit = whole.bench(**sizes)["weight_bytes"] - 600_000
    streamed = halfbyte.load(nvfp4, device=device, precision=precision, max_memory=limit)
    ids = random_ids(40)
    assert np.array_equal(streamed.logits(ids), whole.logits(ids))
    answers = [model.generate(ids, max_tokens=20, temperature=0) for model in (whole, streamed)]
    assert answers[0]["token_ids"] == answers[1]["token_ids"]
    assert ["streamed_experts" in answer["run"]["used"] for answer in answers] == [False, True]
    assert streamed.bench(**sizes)["weight_bytes"] <= limit


def test_the_limit_counts_small_tensors_at_their_size_in_memory(tmp_path):
    source = write_model(tmp_path / "source")
    tensors = read_tensors(source)
    tensors |= {name: ("F16", values.astype(np.float16)) for name, (_, values) in tensors.items() if "_fn" in name}
    folder = write_checkpoint(tmp_path / "model", json.loads((source / "config.json").read_text()), tensors)
    model = halfbyte.load(folder, device="cpu", max_memory="4M")
    assert 3.9e6 < model.bench(prompt_tokens=2, new_tokens=1, repeats=1)["weight_bytes"] <= 4e6


def test_too_small_a_limit_names_one_that_fits(nvfp4, command):
    sizes = ["--prompt-tokens", 4, "--new-tokens", 1, "--repeats", 1]
    outcome = command("bench", nvfp4, *sizes, "--max-memory", "100000")
    assert outcome.refused("experts streamed")
    assert (
        command("bench", nvfp4, *sizes, "--max-memory", re.findall(r"--max-memory (\w+)", outcome.stderr)[0]).status
        == 0
    )


def test_experts_say_when_they_take_another_recipe(nvfp4, device):
    run = halfbyte.load(nvfp4, device=device, recipe="int8-hadamard").generate([1, 2], max_tokens=1)["run"]
    assert "experts_in_w4a16" in run["used"]


@pytest.mark.parametrize("fp8_cache", [False, True])
def test_the_cache_grows_by_the_compressed_rows_alone(tmp_path, fp8_cache):
    sizes = {
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "index_head_dim": 128,
        "num_attention_heads": 2,
        "index_n_heads": 2,
    }
    layers = {"num_hidden_layers": 2, "layer_types": [CSA, HCA], "compress_rates": {CSA: 4, HCA: 128}}
    model = halfbyte.load(write_model(tmp_path, **sizes, **layers), device="cpu", dtype="bf16", fp8_cache=fp8_cache)
    short, long = (model.bench(prompt_tokens=count - 1, new_tokens=1, repeats=1)["cache_bytes"] for count in (256, 512))
    row, key = (584, 132) if fp8_cache else (1024, 256)
    assert (long - short) / 256 == (row + key) / 4 + row / 128


BROKEN = {
    "layers.1.ffn.experts.7.w2.weight": (None, "is missing"),
    "layers.1.ffn.experts.3.w3.weight": (f32(np.ones((64, 128))), "[128, 128]"),
    "layers.1.ffn.experts.8.w1.weight": (f32(np.ones((128, 128))), "unused"),
    "layers.2.hc_ffn_base": (f32(np.full(24, np.nan)), "NaN"),
    "layers.0.ffn.gate.tid2eid": (("I64", np.full((258, 3), 8)), "names the expert 8"),
}


@pytest.mark.parametrize("name", BROKEN)
@pytest.mark.parametrize("max_memory", [None, "4M"])
def test_a_wrong_tensor_is_named_when_the_model_loads(name, max_memory, tmp_path):
    source = write_model(tmp_path / "source")
    value, words = BROKEN[name]
    tensors = {key: tensor for key, tensor in (read_tensors(source) | {name: value}).items() if tensor}
    folder = write_checkpoint(tmp_path / "model", json.loads((source / "config.json").read_text()), tensors)
    with pytest.raises(halfbyte.Error, match=f"{name}.*{re.escape(words)}"):
        halfbyte.load(folder, device="cpu", max_memory=max_memory)


@pytest.mark.parametrize(
    "change",
    [
        {"scoring_func": "sigmoid"},
        {"num_key_value_heads": 2},
        {"num_experts_per_tok": 9},
        {"layer_types": [CSA]},
        {"compress_rates": {CSA: 8}},
        {"rope_scaling": {"type": "linear"}},
        {"qk_rope_head_dim": 7},
        {"o_groups": 3},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_config_that_cannot_run_is_refused_by_its_key(change, tmp_path):
    edit_json(write_model(tmp_path) / "config.json", **change)
    with pytest.raises(halfbyte.Error, match=next(iter(change))):
        halfbyte.load(tmp_path, device="cpu")
