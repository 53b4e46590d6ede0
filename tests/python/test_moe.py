"""Qwen's mixtures of experts, gpt-oss, Qwen2 and Mistral against transformers, and the jobs on them."""

import json
import os
import re
import shutil

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import halfbyte
import tiny_language as tiny
import tiny_moe
from halfbyte import _cli
from tiny_moe import IDS, logits_of, upstream

# Both sides are f32 and differ in the order of their sums, which gives about 1e-6.
F32_BOUND = 2e-5
EXACT = {"dtype": "f32", "precision": "w4a16"}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
VARIANTS = {
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2 with a window": ("qwen2", WINDOW),
    "mistral": ("mistral", {"sliding_window": 5}),
    "mistral without a window": ("mistral", {"sliding_window": None}),
    "mistral by layer": ("mistral", {"sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]}),
    "unnormalised, with a window": ("qwen3_moe", WINDOW | {"norm_topk_prob": False}),
    "some dense layers": ("qwen3_moe", {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "qwen3 stacked": ("qwen3_moe", {"stacked": True}),
    "qwen3.5": ("qwen3_5_moe_text", {}),
    "qwen3.5 stacked": ("qwen3_5_moe_text", {"stacked": True}),
    "gpt-oss": ("gpt_oss", {}),
    "gpt-oss with its own gate": ("gpt_oss", {"swiglu_alpha": 0.7, "intermediate_size": 40, "attention_bias": False}),
}


@pytest.fixture(scope="module", params=list(tiny_moe.FAMILIES))
def dense(transformers, tmp_path_factory, request):
    return tiny_moe.write(tmp_path_factory.mktemp(request.param) / "dense", request.param)


@pytest.fixture(scope="module")
def packed(dense):
    target = "mxfp4" if "gpt_oss" in dense.parent.name else "nvfp4"
    assert _cli.main(["convert", str(dense), "-o", str(dense.with_name("packed")), "--to", target]) == 0
    return dense.with_name("packed")


@pytest.fixture(scope="module")
def expected(dense, packed):
    return logits_of(upstream(tiny_moe.write_dequantised(dense, packed)))


def logits(folder, device="cpu", **options):
    return halfbyte.load(folder, device=device, **EXACT | options).logits(IDS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_are_transformers(transformers, tmp_path, device, variant):
    model_type, changes = VARIANTS[variant]
    folder = tiny_moe.write(tmp_path, model_type, **changes)
    wanted = logits_of(upstream(folder))
    for kernels in ("best", "reference") if device == "cpu" else ("best",):
        assert tiny.relative_error(logits(folder, device, kernels=kernels), wanted) <= F32_BOUND


def test_gpt_oss_has_transformers_defaults(transformers, tmp_path):
    folder = tiny_moe.write(tmp_path, "gpt_oss")
    config = json.loads((folder / "config.json").read_text())
    for key in ("rope_parameters", "layer_types", "rms_norm_eps", "attention_bias", "swiglu_limit", "swiglu_alpha"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    assert tiny.relative_error(logits(folder), logits_of(upstream(folder))) <= F32_BOUND


def test_a_converted_model_has_the_logits_of_its_decoded_weights(dense, packed, expected, device):
    assert tiny.relative_error(logits(packed, device), expected) <= F32_BOUND
    # Four bits move the logits, but a transposed or misplaced matrix would leave nothing of them.
    assert 0.01 <= tiny.relative_error(expected, logits_of(upstream(dense))) <= 0.7


@pytest.mark.parametrize("flags", [["--dialect", "modelopt"], ["--to", "nvfp4", "--dialect", "comfy"]])
def test_another_dialect_keeps_the_logits(command, packed, expected, tmp_path, flags):
    command("convert", packed, "-o", tmp_path / "other", *flags, "--json").json()
    assert tiny.relative_error(logits(tmp_path / "other"), expected) <= F32_BOUND
    assert command("inspect", tmp_path / "other", "--verify", "--json").json()["family"] in ("qwen_moe", "gpt_oss")


@pytest.mark.parametrize("stacked", [False, True])
def test_paroquant_leaves_routed_experts_unrotated(transformers, command, tmp_path, stacked):
    dense = tiny_moe.write(tmp_path / "dense", "qwen3_moe", stacked, hidden_size=128, num_hidden_layers=1)
    report = command("convert", dense, "-o", tmp_path / "paro", "--to", "paro-mxfp4", "--steps", 1, "--json").json()
    assert all((layer["rotation"] == "none") == (".experts." in layer["name"]) for layer in report["layers"])
    assert tiny.relative_error(logits(tmp_path / "paro"), logits(dense)) <= 0.7


def test_transformers_reads_the_gpt_oss_that_convert_writes(transformers, command, tmp_path):
    dense = tiny_moe.write(tmp_path / "dense", "gpt_oss")
    report = command("convert", dense, "-o", tmp_path / "packed", "--to", "mxfp4", "--json").json()
    assert (report["dialect"], len(report["layers"]), report["notes"]) == ("gpt-oss", 4, [])
    assert report["error"] <= 0.13  # MXFP4's on normal values is 0.115
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "packed", quantization_config=transformers.Mxfp4Config(dequantize=True), attn_implementation="eager"
    )
    ours = upstream(tiny_moe.write_dequantised(dense, tmp_path / "packed")).model.layers[1].mlp.experts
    for name, weight in theirs.model.layers[1].mlp.experts.named_parameters():
        assert weight.bfloat16().equal(ours.get_parameter(name).bfloat16())


@pytest.mark.parametrize("source", ["dense", "mxfp4", "nvfp4"])
def test_transformers_reads_gpt_oss_in_bf16(transformers, command, tmp_path, source):
    folder = tiny_moe.write(tmp_path / "dense", "gpt_oss", intermediate_size=160)
    if source != "dense":
        command("convert", folder, "-o", folder := tmp_path / source, "--to", source, "--json").json()
    report = command("convert", folder, "-o", tmp_path / "wide", "--to", "bf16", "--json").json()
    assert report["notes"] == []
    assert tiny.relative_error(logits(tmp_path / "wide"), logits_of(upstream(tmp_path / "wide"))) <= F32_BOUND
    before = halfbyte.torch.load(folder).model.layers[1].mlp.experts
    weight = before.down_proj[5].T if source == "dense" else before[5].down_proj.dequantize()
    assert upstream(tmp_path / "wide").model.layers[1].mlp.experts.down_proj[5].T.equal(weight.bfloat16().float())


def test_streamed_experts_give_the_same_bits_within_the_limit_that_is_named(command, dense, packed, device):
    sizes = {"prompt_tokens": 2, "new_tokens": 1, "repeats": 1}
    for folder in (dense, packed):
        refusal = command("bench", folder, "--max-memory", "1000")
        assert refusal.refused("experts streamed", "It fits with --max-memory 1M")
        whole = halfbyte.load(folder, device=device)
        limit = whole.bench(**sizes)["weight_bytes"] - 20_000
        streamed = halfbyte.load(folder, device=device, max_memory=limit)
        assert np.array_equal(streamed.logits(IDS), whole.logits(IDS))
        report = streamed.bench(**sizes)
        assert "streamed_experts" in report["run"]["used"]
        assert report["weight_bytes"] <= limit
        assert report["run"]["streamed_bytes"] > 0
        assert "streamed_bytes" not in whole.bench(**sizes)["run"]


def streamed_twin(folder, device):
    whole = halfbyte.load(folder, device=device)
    limit = whole.bench(prompt_tokens=1, new_tokens=1, repeats=1)["weight_bytes"] - 20_000
    return whole, halfbyte.load(folder, device=device, max_memory=limit)


def test_streamed_experts_come_from_the_file_that_was_opened(packed, tmp_path, device):
    folder = shutil.copytree(packed, tmp_path / "model")
    whole, streamed = streamed_twin(folder, device)
    (folder / "other").write_bytes(bytes((folder / "model.safetensors").stat().st_size))
    (folder / "other").replace(folder / "model.safetensors")
    assert np.array_equal(streamed.logits(IDS), whole.logits(IDS))


def test_streaming_stops_at_a_file_that_was_cut_short(packed, tmp_path, device):
    folder = shutil.copytree(packed, tmp_path / "model")
    _, streamed = streamed_twin(folder, device)
    os.truncate(folder / "model.safetensors", 100)
    with pytest.raises(halfbyte.Error, match="has changed since it was opened"):
        streamed.logits(IDS)


def test_a_nan_among_an_experts_scales_is_named(torch, packed, tmp_path, device):
    import safetensors.torch

    folder = shutil.copytree(packed, tmp_path / "model")
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    name = max(key for key in tensors if re.search(r"\.experts\..*down_proj(\.weight_scale|_scales)$", key))
    tensors[name].view(torch.uint8)[..., 5, 1] = 0xFF
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with pytest.raises(halfbyte.Error, match=f"{name} is NaN at row 5, block 1"):
        logits(folder, device)


def test_sequences_decoded_together_are_transformers(torch, dense, device):
    prompts, theirs = [IDS[:3], IDS[3:20]], upstream(dense)
    answers = halfbyte.load(dense, device=device, **EXACT).generate_batch(prompts, max_tokens=5)["generations"]
    for prompt, answer in zip(prompts, answers, strict=True):
        scores = theirs(torch.tensor([prompt + answer["token_ids"]])).logits[0, len(prompt) - 1 : -1]
        assert answer["token_ids"] == scores.argmax(-1).tolist()


def test_a_lora_adds_its_update_to_attention_the_router_and_the_shared_expert(dense, tmp_path, device):
    merged, random, factors = shutil.copytree(dense, tmp_path / "merged"), np.random.default_rng(0), {}
    weights = tiny.read_weights(dense)
    for name, weight in weights.items():
        if re.search(r"(_attn\.\w+_proj|mlp\.(gate|router|shared_expert.*))\.weight", name):
            up, down = (random.normal(0, 0.1, size) for size in [(len(weight), 2), (2, weight.shape[1])])
            factors |= {name.replace("weight", "lora_A.weight"): down, name.replace("weight", "lora_B.weight"): up}
            weight += up @ down
    tiny.save_file({name: values.astype(np.float32) for name, values in factors.items()}, tmp_path / "a.safetensors")
    tiny.edit_weights(merged, weights)
    adapted = logits(dense, device, lora={tmp_path / "a.safetensors": 1.0})
    assert tiny.relative_error(adapted, logits_of(upstream(merged))) <= F32_BOUND
    assert tiny.relative_error(adapted, logits(dense)) >= 0.05


def test_loras_on_single_experts_add_their_updates(torch, dense, tmp_path, device):
    theirs, random, factors = upstream(dense), np.random.default_rng(0), {}
    stack = theirs.model.layers[1].mlp.experts.requires_grad_(False)
    gate_up, down = (matrix.mT if stack.is_transposed else matrix for matrix in (stack.gate_up_proj, stack.down_proj))
    targets = {
        "0.gate_up_proj": gate_up[0],
        "3.gate_up_proj": gate_up[3],
        "3.down_proj": down[3],
        "4.down_proj": down[4],
    }
    if not stack.is_transposed:
        targets |= dict(zip(["1.gate_proj", "1.up_proj"], gate_up[1].chunk(2), strict=True))
    for rank, (name, weight) in enumerate(targets.items(), 1):
        b, a = (
            random.normal(0, 0.3, size).astype(np.float32) for size in [(len(weight), rank), (rank, weight.shape[1])]
        )
        factors |= {f"model.layers.1.mlp.experts.{name}.lora_{side}.weight": x for side, x in [("A", a), ("B", b)]}
        weight.add_(torch.from_numpy(-0.5 * b @ a))
    tiny.save_file(factors, tmp_path / "a.safetensors")
    assert tiny.relative_error(logits(dense), logits_of(theirs)) >= 0.05
    for limit in (
        None,
        halfbyte.load(dense, device=device).bench(prompt_tokens=1, new_tokens=1)["weight_bytes"] - 50_000,
    ):
        adapted = logits(dense, device, lora={tmp_path / "a.safetensors": -0.5}, max_memory=limit)
        assert tiny.relative_error(adapted, logits_of(theirs)) <= F32_BOUND


@pytest.mark.filterwarnings("ignore:.*(target_parameters|Unsupported layer type)")
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},  # PEFT itself adds Qwen3's router and stacks
        {"target_modules": [], "target_parameters": ["1.mlp.experts.down_proj"], "use_rslora": True},
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["0.mlp.experts.down_proj", "gate_up_proj", "gate.weight", "router.weight"],
            "rank_pattern": {"gate_up_proj": 3},
            "alpha_pattern": {"down_proj": 7, "weight": 1},
        },
    ],
    ids=["all", "one stack", "patterns"],
)
def test_what_peft_trains_on_stacks_runs_natively(torch, dense, tmp_path, device, settings):
    peft = pytest.importorskip("peft", reason="needs the [reference] extra")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings)
    model = peft.get_peft_model(upstream(dense), config)
    model.save_pretrained(tmp_path)
    assert tiny.relative_error(logits(dense, device, lora={tmp_path: 1.0}), logits_of(model)) <= F32_BOUND
    assert tiny.relative_error(logits(dense), logits_of(model)) >= 0.01
    if settings.get("use_rslora"):
        for change, words in [({"r": 5}, "down_proj has 12 rows in A"), ({"peft_version": "0.19.0"}, "exchanges")]:
            tiny.edit_json(tmp_path / "adapter_config.json", **change)
            with pytest.raises(halfbyte.Error, match=words):
                logits(dense, lora={tmp_path: 1.0})


def test_what_peft_trains_on_packed_experts_runs_natively(torch, packed, expected, tmp_path):
    peft = pytest.importorskip("peft", reason="needs the [reference] extra")
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=r".*\.experts\.\d+\.\w+_proj", init_lora_weights=False)
    model = peft.get_peft_model(halfbyte.torch.load(packed), config)
    model.save_pretrained(tmp_path)
    assert tiny.relative_error(logits(packed, lora={tmp_path: 1.0}), logits_of(model)) <= F32_BOUND
    assert tiny.relative_error(expected, logits_of(model)) >= 0.01


@pytest.mark.parametrize("flags", [["--dtype", "bf16", "--precision", "w4a16"], ["--precision", "w4a8"]])
def test_check_passes_and_covers_the_experts(command, packed, device, flags):
    report = command("check", packed, "--device", device, "--rows", 24, *flags, "--json").json()
    assert {"layers.1.router", "layers.1.moe_out"} <= {stage["name"] for stage in report["stages"]}


def test_diff_accepts_transformers_and_finds_a_wrong_expert(torch, command, dense, tmp_path):
    def diff(model):
        with halfbyte.torch.capture(model) as run:
            logits_of(model)
        run.save(tmp_path / "run.safetensors")
        return json.loads(command("diff", tmp_path / "run.safetensors", "--model", dense, "--json").stdout)

    model = upstream(dense)
    assert diff(model)["first_divergence"] is None
    with torch.no_grad():
        model.model.layers[1].mlp.experts.down_proj[2] *= 1.05
    assert diff(model)["first_divergence"] == "layers.1.moe_out"


def test_diff_allows_for_other_experts_where_traces_leave_the_choices_out(transformers, command, tmp_path):
    config = {"num_experts": 64, "num_experts_per_tok": 8, "norm_topk_prob": True}
    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    model = tiny_moe.write(tmp_path / "model", "qwen3_moe", **config | sizes)
    order = ["embedded", *(f"layers.{layer}.{stage}" for layer in (0, 1) for stage in ("norm2", "out")), "logits"]
    (tmp_path / "case.json").write_text(json.dumps({"family": "lm", "model": "model", "order": order}))
    tiny.save_file({"input_ids": np.array(tiny.random_ids(200), np.int32)}, tmp_path / "inputs.safetensors")

    def trace(name, *flags):
        command("trace", tmp_path, "-o", tmp_path / name, "--json", *flags).json()
        return tmp_path / name

    def first_divergence(*words):
        return json.loads(command("diff", *words, "--json").stdout)["first_divergence"]

    exact, rounded = trace("exact.safetensors"), trace("rounded.safetensors", "--dtype", "bf16")
    stages = [load_file(path)["layers.0.out"] for path in (rounded, exact)]
    by_token = list(map(tiny.relative_error, *stages))
    assert max(by_token) > 10 * np.median(by_token)
    assert first_divergence(rounded, exact) is None
    assert first_divergence(rounded, "--model", model) is None
    assert "rows may have had other experts" in command("diff", rounded, exact).stdout
    # No choice of experts explains these.
    damages = [(rounded, "layers.1.out", 0), (rounded, "layers.1.out", 1000), (exact, "layers.1.out", 0.9)]
    for source, stage, factor in [*damages, (rounded, "logits", 0.5)]:
        stages = load_file(source)
        stages[stage][np.argmin(by_token)] *= factor
        with safe_open(source, "np") as file:
            tiny.save_file(stages, tmp_path / "damaged.safetensors", file.metadata())
        assert first_divergence(tmp_path / "damaged.safetensors", exact) == stage

    weights = tiny.read_weights(model)
    wrong = {name: 1.5 * weight for name, weight in weights.items() if re.search(r"layers\.1\..*down_proj", name)}
    tiny.save_file(weights | wrong, model / "model.safetensors")
    assert first_divergence(trace("wrong.safetensors", "--dtype", "bf16"), exact) == "layers.1.out"


def test_halfbyte_torch_keeps_experts_packed(torch, packed, expected, device):
    model = halfbyte.torch.load(packed, dtype=torch.float32, device=device)
    assert tiny.relative_error(logits_of(model), expected) <= F32_BOUND
    layer = model.model.layers[0].mlp.experts[5].down_proj
    assert isinstance(layer, halfbyte.torch.Linear)
    assert layer.weight.dtype == torch.uint8
    assert model.bfloat16().generate(torch.tensor([IDS], device=device), max_new_tokens=2).shape == (1, len(IDS) + 2)


def test_halfbyte_torchs_experts_have_the_dense_models_gradient_and_call_their_hooks(torch, dense, packed, device):
    ours = halfbyte.torch.load(packed, dtype=torch.float32, device=device)
    rows = []
    for expert in ours.model.layers[0].mlp.experts:
        expert.down_proj.register_forward_hook(lambda _layer, _inputs, y: rows.append(len(y)))
    gradients = []
    for model in (ours, upstream(tiny_moe.write_dequantised(dense, packed))):
        model(torch.tensor([IDS], device=model.device)).logits.square().sum().backward()
        gradients.append(model.model.layers[0].post_attention_layernorm.weight.grad.cpu().numpy())
    assert tiny.relative_error(*gradients) <= F32_BOUND
    assert sum(rows) == len(IDS) * ours.config.num_experts_per_tok


def test_halfbyte_torch_loads_dense_experts_in_every_form(command, dense, packed, tmp_path):
    assert tiny.relative_error(logits_of(halfbyte.torch.load(dense)), logits_of(upstream(dense))) <= F32_BOUND
    command("convert", packed, "-o", tmp_path / "wide", "--to", "bf16", "--json").json()
    assert (
        tiny.relative_error(logits_of(halfbyte.torch.load(tmp_path / "wide")), logits(tmp_path / "wide")) <= F32_BOUND
    )


@pytest.mark.parametrize(
    ("model_type", "settings", "tensors", "words"),
    [
        ("qwen3_moe", {"num_experts_per_tok": 7}, {}, "num_experts_per_tok is 7, but must be 1 to 6"),
        ("qwen3_moe", {"num_experts": 5}, {}, "num_experts differs from num_local_experts"),
        ("qwen3_moe", WINDOW | {"layer_types": ["full_attention"] * 2}, {}, "every layer of qwen3_moe"),
        ("qwen3_moe", {}, {"mlp.experts.3.up_proj.weight": None}, "experts.3.up_proj.weight is missing"),
        ("qwen3_moe", {}, {"mlp.experts.6.up_proj.weight": (32, 64)}, "experts.6.up_proj.weight is unused"),
        ("gpt_oss", {"swiglu_limit": 0}, {}, "swiglu_limit is 0"),
        ("gpt_oss", {"sliding_window": None}, {}, "sliding_attention, which needs sliding_window"),
        ("gpt_oss", {"intermediate_size": 32}, {}, r"gate_up_proj is \[6, 128, 64\], but the model needs \[6, 64, 64"),
        ("gpt_oss", {}, {"mlp.experts.down_proj_bias": None}, "down_proj_bias is missing"),
        ("gpt_oss", {}, {"self_attn.sinks": None}, "sinks is missing"),
        ("qwen2", {}, {"self_attn.o_proj.bias": (64,)}, "o_proj.bias is present"),
    ],
)
def test_a_damaged_model_is_refused(transformers, tmp_path, model_type, settings, tensors, words):
    folder = tiny_moe.write(tmp_path, model_type)
    tiny.edit_json(folder / "config.json", **settings)
    changes = {f"model.layers.1.{name}": shape and np.ones(shape, np.float32) for name, shape in tensors.items()}
    tiny.edit_weights(folder, changes)
    with pytest.raises(halfbyte.Error, match=words):
        logits(folder)
