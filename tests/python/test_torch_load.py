"""`halfbyte.torch.load`, PEFT on its models, and their adapters in the native engine."""

import copy
import functools

import numpy as np
import pytest

import halfbyte
import tiny_deepseek
import tiny_language as tiny
import tiny_moe
import tiny_rotated
from checkpoint_files import f32, read_tensors

torch = pytest.importorskip("torch", reason="needs the [reference] extra")
pytest.importorskip("accelerate", reason="needs the [reference] extra")
hb = pytest.importorskip("halfbyte.torch")

IDS = tiny.random_ids(12)
HYBRID = tiny.HYBRID | {"architectures": ["Qwen3_5ForCausalLM"], "head_dim": 64}


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([IDS], device=model.device)).logits[0].float().cpu().numpy()


def native_logits(folder, **options):
    return halfbyte.load(folder, **{"device": "cpu", "precision": "w4a16"} | options).logits(IDS)


@pytest.fixture(scope="module")
def peft(transformers):
    return pytest.importorskip("peft", reason="needs the [reference] extra")


@pytest.fixture(scope="module")
def nvfp4(tmp_path_factory):
    return tiny_rotated.write(tmp_path_factory.mktemp("nvfp4"), "modelopt", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("form", "flags", "changes"),
    [
        *((form, [], {"mlp_bias": True}) for form in tiny_rotated.FORMS),
        ("modelopt", [], {"model_type": "qwen3", "tie_word_embeddings": True}),
        ("modelopt", ["--quantize-head"], {"tie_word_embeddings": True}),
        ("modelopt", ["--quantize-embedding"], {"tie_word_embeddings": True}),
        ("paroquant", [], HYBRID),
    ],
)
def test_logits_are_the_native_engines(transformers, tmp_path, device, form, flags, changes):
    folder = tiny_rotated.write(tmp_path, form, *flags, **changes)
    model = hb.load(folder, dtype=torch.float32, device=device)
    assert isinstance(model, transformers.PreTrainedModel)
    assert isinstance(model.model.layers[0].mlp.down_proj, hb.Linear)
    assert tiny.relative_error(logits_of(model), native_logits(folder)) <= 2e-5  # the order of f32 sums


def test_a_gpu_of_pytorch_for_rocm_is_refused(nvfp4, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    with pytest.raises(halfbyte.Error, match="does not run on AMD GPUs"):
        hb.load(nvfp4, device="cuda")


def test_a_model_stays_packed_generates_and_is_copied(transformers, nvfp4):
    model = hb.load(nvfp4, dtype=torch.bfloat16)
    assert model.dtype == torch.bfloat16
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.model.layers[0].mlp.down_proj.weight.nbytes <= 0.6 * 256 * 512
    assert np.array_equal(logits_of(copy.deepcopy(model)), logits_of(model))
    written = hb.load(nvfp4).generate(torch.tensor([IDS]), max_new_tokens=4, do_sample=False)[0, len(IDS) :]
    native = halfbyte.load(nvfp4, device="cpu", precision="w4a16").generate(IDS, max_tokens=4, temperature=0)
    assert written.tolist() == native["token_ids"]


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"model.norm.weight": None}, "no tensor for model.norm.weight"), ({"stray": np.ones(2, np.float32)}, "stray")],
)
def test_a_missing_or_stray_tensor_is_refused(transformers, tmp_path, changes, words):
    tiny.edit_weights(tiny.write_model(tmp_path), changes)
    with pytest.raises(halfbyte.Error, match=words):
        hb.load(tmp_path)


TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
RENAMED = {
    "gemma3": {"text_config": tiny_moe.SIZES, "vision_config": TOWER | {"patch_size": 14}, "mm_tokens_per_image": 4},
    "mistral3": {"text_config": tiny_moe.SIZES, "vision_config": TOWER | {"head_dim": 16}},
    "mixtral": tiny_moe.SIZES | {"num_local_experts": 4},
    "nemotron_h": {key: value for key, value in tiny_moe.SIZES.items() if key != "num_hidden_layers"}
    | {"layers_block_type": ["mamba", "attention", "moe"], "mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2}
    | {"ssm_state_size": 16, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
}


@pytest.mark.parametrize("model_type", RENAMED)
def test_names_are_those_that_transformers_gives_on_loading(transformers, command, tmp_path, model_type):
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(RENAMED[model_type]))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    theirs = tiny_moe.randomise(kind.from_config(config))
    theirs.save_pretrained(tmp_path / "dense")
    assert not set(read_tensors(tmp_path / "dense")) <= set(theirs.state_dict())
    assert tiny.relative_error(logits_of(hb.load(tmp_path / "dense")), logits_of(theirs)) <= 2e-5

    command("convert", tmp_path / "dense", "-o", tmp_path / "packed", "--json").json()
    ours = hb.load(tmp_path / "packed")
    assert any(isinstance(module, hb.Linear) for module in ours.modules())
    twin = kind.from_pretrained(tiny_moe.write_dequantised(tmp_path / "dense", tmp_path / "packed"))
    assert tiny.relative_error(logits_of(ours), logits_of(twin)) <= 2e-5


def test_a_rule_that_reorders_values_is_refused(transformers, nvfp4, monkeypatch):
    from transformers.core_model_loading import Transpose, WeightConverter

    rule = WeightConverter("o_proj.weight", "o_proj.weight", operations=[Transpose(0, 1)])
    monkeypatch.setattr("halfbyte.torch._renaming.get_model_conversion_mapping", lambda model: [rule])
    with pytest.raises(halfbyte.Error, match=r"o_proj\.weight by Transpose, which is not supported"):
        hb.load(nvfp4)


@pytest.fixture
def write_deepseek(transformers, tmp_path):
    if not hasattr(transformers, "DeepseekV4ForCausalLM"):
        pytest.skip("needs a transformers with DeepSeek-V4")
    # Twelve tokens make three compressed rows, of which the indexer then drops one.
    return functools.partial(tiny_deepseek.write_model, tmp_path / "model", index_topk=2)


@pytest.mark.parametrize(
    ("dialect", "limit"), [*((dialect, 1.5) for dialect in tiny_deepseek.DIALECTS), ("dense", 0.0)]
)
def test_deepseeks_logits_are_the_native_engines(write_deepseek, device, dialect, limit):
    folder = write_deepseek(dialect, swiglu_limit=limit)
    model = hb.load(folder, dtype=torch.float32, device=device)
    assert tiny.relative_error(logits_of(model), native_logits(folder)) <= 2e-5


def test_deepseek_stays_packed_and_has_the_dense_models_gradient(transformers, write_deepseek, tmp_path):
    folder, twin = write_deepseek("official", twin=tmp_path / "twin"), tmp_path / "twin"
    model = copy.deepcopy(hb.load(folder))
    layer = model.model.layers[1]
    assert sum(weight.nbytes for weight in layer.mlp.experts.parameters()) <= 0.7 * 8 * 3 * 128 * 128
    assert sum(weight.nbytes for weight in layer.self_attn.o_a_proj.parameters()) <= 1.3 * 128 * 128
    gradients = []
    for each in (model, transformers.AutoModelForCausalLM.from_pretrained(twin, experts_implementation="eager")):
        each(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
        gradients.append(each.model.embed_tokens.weight.grad)
    assert tiny.relative_error(*gradients) <= 2e-5


def test_peft_reaches_every_group_of_deepseeks_dense_output_layer(peft, write_deepseek):
    model = peft.get_peft_model(hb.load(write_deepseek("dense")), peft.LoraConfig(r=2, target_modules="all-linear"))
    model(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
    groups = model.get_base_model().model.layers[0].self_attn.o_a_proj
    assert [bool(group.lora_B["default"].weight.grad.any()) for group in groups] == [True, True]


def test_deepseek_loads_as_transformers_saves_it(transformers, write_deepseek, tmp_path):
    theirs = transformers.AutoModelForCausalLM.from_pretrained(write_deepseek(), experts_implementation="eager")
    theirs.save_pretrained(tmp_path / "saved")
    assert tiny.relative_error(logits_of(hb.load(tmp_path / "saved")), logits_of(theirs)) <= 2e-5


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("layers.0.ffn.gate.tid2eid", None, "no tensor for model.layers.0.mlp.gate.tid2eid"),
        ("layers.0.ffn.experts.5.w3.weight", None, "experts.5.up_proj"),
        ("layers.0.ffn.experts.5.w2.bias", f32(np.ones(128)), "experts.5.down_proj has a bias"),
        ("layers.0.ffn.experts.8.w2.weight", f32(np.ones((128, 128))), "experts.8.w2.weight is unused"),
    ],
)
def test_a_damaged_deepseek_is_refused(write_deepseek, tmp_path, name, tensor, words):
    tensors = read_tensors(write_deepseek())
    kept = {key: value for key, value in (tensors | {name: tensor}).items() if value is not None}
    with pytest.raises(halfbyte.Error, match=words):
        hb.load(tiny_deepseek.write_checkpoint(tmp_path / "damaged", tiny_deepseek.USUAL, kept))


@pytest.mark.parametrize("kind", ["diffusers", "original", "pruned"])
def test_h3_gives_the_native_engines_velocity(command, tmp_path, monkeypatch, kind):
    import tiny_h3

    dense, case = tiny_h3.save_as(tiny_h3.make_model(), kind, tmp_path), tiny_h3.Case()
    path = tmp_path / ("packed.safetensors" if dense.is_file() else "packed")
    dialect = ["--dialect", "comfy"] * dense.is_file()
    command("convert", dense, "-o", path, "--to", "nvfp4", *dialect, "--json").json()
    model = hb.load(path, engine=False)
    assert isinstance(model, tiny_h3.diffusers.MiniMaxH3Transformer3DModel)
    assert isinstance(model.transformer_blocks[0].attn.to_k, hb.Linear)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    native = case.our_velocity(command, tmp_path, path)
    assert tiny_h3.distance(case.their_velocity(model), native) <= 2e-5
    # Some twenty roundings to bf16, of 2^-9 each, follow one another.
    for engine in (False, True):
        assert tiny_h3.distance(case.their_velocity(hb.load(path, dtype=torch.bfloat16, engine=engine)), native) <= 4e-2


@pytest.fixture
def pruned(command, tmp_path):
    import tiny_h3

    dense, path = tiny_h3.save_as(tiny_h3.make_model(), "pruned", tmp_path), tmp_path / "packed.safetensors"
    command("convert", dense, "-o", path, "--to", "nvfp4", "--dialect", "comfy", "--json").json()
    return path


def test_a_pruned_h3_is_the_transformer_of_diffusers_pipeline(pruned):
    from diffusers.modular_pipelines.minimax_h3.modular_blocks_minimax_h3 import MiniMaxH3CoreDenoiseStep

    import tiny_h3

    ours, theirs = hb.load(pruned), tiny_h3.make_model()
    for name, layer in ours.named_modules():
        if isinstance(layer, hb.Linear):
            theirs.get_submodule(name).weight.data = layer.dequantize()
    case, latents = tiny_h3.Case().inputs, []
    for transformer in (ours, theirs):
        pipeline, scheduler = MiniMaxH3CoreDenoiseStep().init_pipeline(), tiny_h3.diffusers.MiniMaxH3Scheduler
        pipeline.update_components(
            transformer=transformer, scheduler=scheduler(shift=12.0), audio_scheduler=scheduler(shift=3.0)
        )
        sizes = {"height": 32, "width": 32, "num_inference_steps": 3, "generator": torch.Generator().manual_seed(0)}
        latents.append(
            pipeline(prompt_embeds=case["text"], text_token_tags=case["text_tags"], **sizes, output="latents")
        )
    assert tiny_h3.distance(*latents) <= 1e-4  # the table carries time to about 1e-6, and f32 sums differ


def test_diffusers_trains_a_lora_on_a_pruned_h3(peft, command, tmp_path, pruned):
    import tiny_h3

    model = hb.load(pruned)
    model.add_adapter(peft.LoraConfig(r=4, target_modules=["to_q", "ff.net.0.proj"], init_lora_weights=False))
    block = model.transformer_blocks[0]
    block.ff(block.attn(torch.randn(1, 5, tiny_h3.HIDDEN))).square().sum().backward()
    assert block.attn.to_q.lora_A["default"].weight.grad.abs().sum() > 0
    model.save_lora_adapter(tmp_path / "lora")
    case = tiny_h3.Case()
    native = case.our_velocity(command, tmp_path, pruned, loras=[{"file": str(tmp_path / "lora")}])
    assert tiny_h3.distance(case.their_velocity(model), native) <= 2e-5


def adapted(peft, model, **settings):
    torch.manual_seed(0)
    settings = {"r": 4, "lora_alpha": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def test_pefts_gradients_are_those_on_the_dequantised_model(peft, nvfp4):
    packed = hb.load(nvfp4)
    dense = copy.deepcopy(packed)
    for name, layer in packed.named_modules():
        if isinstance(layer, hb.Linear):
            dense.set_submodule(name, torch.nn.Linear(layer.in_features, layer.out_features, bias=False))
            dense.get_submodule(name).weight.data = layer.dequantize()
    packed.gradient_checkpointing_enable()
    gradients = []
    for model in (adapted(peft, packed), adapted(peft, dense)):
        model.train()(torch.tensor([IDS]), labels=torch.tensor([IDS])).loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
    assert tiny.relative_error(*gradients) <= 2e-5


@pytest.mark.parametrize(
    ("form", "changes", "settings"),
    [
        ("modelopt", {}, {"target_modules": ["k_proj", "up_proj", "lm_head"], "use_rslora": True}),
        ("paroquant", HYBRID, {"alpha_pattern": {"q_proj": 5}, "rank_pattern": {"v_proj": 2}}),
    ],
)
def test_the_native_engine_runs_pefts_adapter(peft, command, tmp_path, form, changes, settings):
    folder, lora = tiny_rotated.write(tmp_path, form, **changes), tmp_path / "lora"
    model = adapted(peft, hb.load(folder), **settings)
    model.save_pretrained(lora, save_embedding_layers=False)
    expected = logits_of(model)
    assert tiny.relative_error(native_logits(folder), expected) >= 1e-2
    assert tiny.relative_error(native_logits(folder, lora=lora), expected) <= 2e-5
    assert np.array_equal(logits_of(peft.PeftModel.from_pretrained(hb.load(folder), lora)), expected)

    def written(*flags):
        words = ["--raw", "--prompt", "abc", "--max-tokens", 8, "--temperature", 0, "--device", "cpu", "--json"]
        return command("generate", folder, *words, *flags).json()["token_ids"]

    native = halfbyte.load(folder, device="cpu", lora=lora).generate("abc", raw=True, max_tokens=8, temperature=0)
    assert written("--lora", lora) == native["token_ids"]
    assert written("--lora", f"{lora}:0") == written() != native["token_ids"]


@pytest.mark.parametrize(
    ("layer", "rows", "words"),
    [("layers.7.mlp.up_proj", 512, "is no linear layer of"), ("layers.0.mlp.up_proj", 8, "[512, 256]")],
)
def test_an_adapter_of_another_model_is_refused(command, nvfp4, tmp_path, layer, rows, words):
    factors = {"lora_A": np.ones((2, 256), np.float32), "lora_B": np.ones((rows, 2), np.float32)}
    tiny.save_file({f"model.{layer}.{name}.weight": x for name, x in factors.items()}, tmp_path / "a.safetensors")
    assert command("generate", nvfp4, "--prompt", "a", "--lora", tmp_path / "a.safetensors").refused(layer, words)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "preset", ["h3-tiny", "qwen3-30b-a3b --layers 1 --experts 8", "smollm2-135m --layers 1 --to mxfp4"]
)
@pytest.mark.parametrize("precision", ["w4a16", "w4a8"])
def test_loading_on_a_gpu_packs_the_bytes_that_the_host_does(
    transformers, command, tmp_path, monkeypatch, preset, precision
):
    path = tmp_path / ("model.safetensors" if preset == "h3-tiny" else "model")
    command("synth", *preset.split(), "-o", path, "--json").json()

    def load(least_weights):
        monkeypatch.setattr("halfbyte.torch._load._LEAST_WEIGHTS_PACKED_ON_GPU", least_weights)
        return hb.load(path, device="cuda", precision=precision).state_dict()

    expected = load(2**62)
    torch.testing.assert_close(load(0), expected, rtol=0, atol=0)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.testing.assert_close(load(0), expected, rtol=0, atol=0)
