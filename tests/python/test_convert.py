"""`convert`, checked by its own reader, by formulas, and by the libraries that read each dialect."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import checkpoint_files as files
import halfbyte
from checkpoint_files import LAYER, SAMPLES, Sample, f32, read_tensors, trace_layer, weight_of, write_tensors
from halfbyte import _core
from tiny_language import edit_json, edit_weights, projections, read_weights, relative_error, write_model

DIALECTS = ["modelopt", "compressed-tensors", "comfy", "quark"]
BF16_ROUNDING = 2**-8  # half the gap between values of 8 significant bits


@pytest.fixture
def convert(command, tmp_path):
    def run(source, *flags, name="out"):
        return tmp_path / name, command("convert", source, "-o", tmp_path / name, *flags, "--json").json()

    return run


def gaussian(rows=256, cols=2048):
    weight = np.random.default_rng(0).normal(0, 0.02, (rows, cols)).astype(np.float32)
    return Sample(weight, {".weight": ("F32", weight)}, files={"config.json": {}})


def stored_weight(command, model, layer, cols):
    return trace_layer(command, model, layer, np.ones((1, cols)))["weight"]


# Plain absmax gives 0.095, and the best single rule for MXFP4 0.112.
@pytest.mark.parametrize(("target", "bound"), [("nvfp4", 0.083), ("mxfp4", 0.112), ("bf16", 0.002)])
def test_gaussian_weights_lose_little_and_the_report_says_how_much(command, convert, tmp_path, target, bound):
    sample = gaussian(1100, 2048)  # more than one band of rows
    out, report = convert(sample.write(tmp_path / "model"), "--to", target)
    error = relative_error(weight_of(command, out, sample), sample.weight)
    assert error <= bound
    assert [report["error"], report["layers"][0]["error"]] == pytest.approx([error, error], rel=1e-5)


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_change_of_dialect_keeps_the_weights_or_says_why_not(command, convert, tmp_path, name, dialect):
    build, _, layer_format = SAMPLES[name]
    sample = build()
    model = sample.write(tmp_path / "model")
    no_mxfp4 = (layer_format, dialect) == ("mxfp4", "comfy")
    one_scale = "two global scales" in name and dialect in ("comfy", "compressed-tensors")
    if no_mxfp4 or one_scale:
        outcome = command("convert", model, "-o", tmp_path / "out", "--dialect", dialect)
        assert outcome.refused("no MXFP4" if no_mxfp4 else "one global scale")
        return
    out, report = convert(model, "--dialect", dialect)
    widened = report["layers"][0]["format"] == "bf16"
    assert widened == any("became bf16" in note for note in report["notes"])
    assert not (widened and layer_format.endswith("fp4"))
    assert relative_error(weight_of(command, out, sample), sample.weight) <= (BF16_ROUNDING if widened else 2e-7)
    assert command("inspect", out, "--verify", "--json").json()["dialect"] == report["dialect"]


def test_a_tour_of_the_dialects_returns_the_same_bytes(convert, tmp_path):
    sample = files.modelopt((1100, 2064)).having(input_scale=f32(0.25))
    folder = sample.write(tmp_path / "model")
    for dialect in ["comfy", "quark", "compressed-tensors", "modelopt"]:
        folder, _ = convert(folder, "--dialect", dialect, name=dialect)
    before, after = read_tensors(tmp_path / "model"), read_tensors(folder)
    assert after.keys() == before.keys()
    for name in before.keys() - {f"{LAYER}.weight_scale_2"}:
        assert after[name][0] == before[name][0]
        assert np.array_equal(after[name][1], before[name][1])
    assert after[f"{LAYER}.weight_scale_2"][1] == pytest.approx(0.0123, rel=2e-7)


def test_mxfp4_becomes_nvfp4_without_loss_while_its_exponents_fit(command, convert, tmp_path):
    sample = files.mxfp4(exponents=(110, 128))
    out, report = convert(sample.write(tmp_path / "model"), "--to", "nvfp4")
    assert np.array_equal(weight_of(command, out, sample), sample.weight)
    assert (report["error"], report["notes"]) == (0, [])

    wide = files.mxfp4(exponents=(100, 128))
    out, report = convert(wide.write(tmp_path / "model"), "--to", "nvfp4", name="rounded")
    assert report["error"] == pytest.approx(relative_error(weight_of(command, out, wide), wide.weight))
    assert report["notes"][0].startswith(f"{(wide.tensors['.weight_scale'][1] < 110).sum()} MXFP4 block")


@pytest.mark.parametrize("name", SAMPLES)
def test_bf16_is_one_rounding_from_any_format(command, convert, tmp_path, name):
    sample = SAMPLES[name][0]()
    sample.layer = "model.layers.0.mlp.experts.down_proj"
    out, _ = convert(sample.write(tmp_path / "model"), "--to", "bf16")
    rotation_noise = 1e-6 * ("convrot" in name)
    np.testing.assert_allclose(weight_of(command, out, sample), sample.weight, rtol=BF16_ROUNDING, atol=rotation_noise)
    assert all("quant" not in path.read_text() for path in out.glob("*.json"))


def test_a_pre_quant_scale_is_carried_folded_or_refused_but_never_dropped(command, convert, tmp_path):
    factors, x = np.linspace(0.5, 2, 96), np.random.default_rng(0).normal(size=(8, 96))
    sample = files.modelopt().having(pre_quant_scale=f32(factors))
    model, expected = sample.write(tmp_path / "model"), (x * factors) @ sample.weight.T
    for flags, bound in {
        "--dialect comfy": 1e-6,
        "--to bf16": BF16_ROUNDING,
        "--to mxfp4 --dialect quark": 0.2,
    }.items():
        out, _ = convert(model, *flags.split(), name=flags)
        assert relative_error(trace_layer(command, out, LAYER, x)["y"], expected) <= bound
    assert command("convert", model, "-o", tmp_path / "out", "--dialect", "quark").refused("pre_quant_scale")


@pytest.mark.parametrize(
    "sample", [files.mxfp4().having(input_scale=f32(1)), files.modelopt().having(input_scale=f32(0))]
)
def test_an_activation_scale_that_cannot_serve_is_left_out_with_a_note(convert, tmp_path, sample):
    out, report = convert(sample.write(tmp_path / "model"), "--dialect", "compressed-tensors")
    assert not any("input" in name for name in read_tensors(out))
    assert f"{LAYER}.input_scale" in report["notes"][0]


def test_kept_scales_that_a_runtime_would_want_shared_get_a_note(convert, tmp_path):
    sample = files.modelopt()
    sample.layer = "mlp.gate_proj"
    sample.extra = {f"mlp.up_proj{suffix}": tensor for suffix, tensor in files.modelopt(scale=1).tensors.items()}
    [note] = convert(sample.write(tmp_path / "model"), "--dialect", "quark")[1]["notes"]
    assert "mlp.up_proj" in note


def test_layers_that_runtimes_join_share_a_global_scale(convert, tmp_path):
    model = write_model(tmp_path / "model")
    louder = ["model.layers.0.self_attn.k_proj.weight", "model.layers.0.mlp.up_proj.weight"]
    edit_weights(model, {name: 10 * read_weights(model)[name] for name in louder})
    out, report = convert(model)
    scales = {name: values.item() for name, (_, values) in read_tensors(out).items() if name.endswith("global_scale")}
    of = {name.split(".")[4]: scale for name, scale in scales.items() if ".0." in name}
    assert of["q_proj"] == of["k_proj"] == of["v_proj"] != of["o_proj"]
    assert of["gate_proj"] == of["up_proj"] != of["down_proj"]
    assert max(layer["error"] for layer in report["layers"]) <= 0.085


def test_only_the_bulk_of_a_model_is_quantised(convert, tmp_path):
    dense = ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.visual.blocks.0.attn.qkv", "proj_out"]
    sample = gaussian(32, 32)
    sample.extra = {f"{name}.weight": f32(sample.weight) for name in dense} | {"layers.0.odd.weight": f32(np.eye(24))}
    out, report = convert(sample.write(tmp_path / "model"))
    assert [layer["name"] for layer in report["layers"]] == [LAYER]
    assert "layers.0.odd" in report["notes"][0]
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    assert sorted(ignored) == sorted([*dense, "layers.0.odd"])


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("flag", ["--quantize-head", "--quantize-embedding"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_head_and_the_embedding_can_be_quantised(convert, tmp_path, dialect, flag, tied):
    out, report = convert(write_model(tmp_path / "model", tie_word_embeddings=tied), flag, "--dialect", dialect)
    extra = [layer["name"] for layer in report["layers"] if "layers" not in layer["name"]]
    assert extra == ["lm_head" if flag == "--quantize-head" else "model.embed_tokens"]
    assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] == (tied and "embedding" in flag)
    wide, _ = convert(out, "--to", "bf16", name="wide")
    logits = [halfbyte.load(model, device="cpu", precision="w4a16").logits([1, 2, 3]) for model in (out, wide)]
    assert relative_error(*logits) <= 1e-5  # a power of two as the global scale makes bf16 exact


def test_the_tokenizer_and_the_config_travel_and_other_weights_do_not(convert, tmp_path):
    model = write_model(tmp_path / "model", limits=[0.0, float("inf"), -float("inf")], name="Infinity é")
    for name in ["chat_template.jinja", "generation_config.json", "pytorch_model.bin"]:
        (model / name).write_text("{}")
    out, _ = convert(model)
    assert {path.name for path in out.iterdir()} == {path.name for path in model.iterdir()} - {"pytorch_model.bin"}
    assert (out / "tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()
    config = json.loads((out / "config.json").read_text())
    assert config.pop("quantization_config")["format"] == "nvfp4-pack-quantized"
    assert config == json.loads((model / "config.json").read_text())


def test_minimax_h3_rows_are_put_in_comfyui_order(command, convert, tmp_path):
    model, qkv = tmp_path / "model", np.random.default_rng(0).choice(files.E2M1, (3 * 5 * 24, 32))
    qkv[:, ::16] = 6
    names = ["blocks.0.attn.qkv_proj", "token_refiner.blocks.0.attn.qkv_proj"]
    tensors = {f"{name}.weight": f32(qkv) for name in [*names, "blocks.0.adaln_proj.linear"]}
    model.mkdir()
    norms = {name.replace("qkv_proj", "q_norm.weight"): f32(np.ones(24)) for name in names}
    write_tensors(model / "model.safetensors", tensors | norms)
    assert command("convert", model, "-o", tmp_path / "h3.safetensors").refused("in doubt")
    edit_json(model / "config.json", _class_name="MiniMaxH3DiTModel")
    out, _ = convert(model, name="h3.safetensors")
    banded = qkv.reshape(5, 3, 24, 32).swapaxes(0, 1).reshape(-1, 32)
    for name in names:
        assert np.array_equal(stored_weight(command, out, name, 32), banded)


@pytest.mark.parametrize("block", ["blocks.0", "blocks.7", "model.diffusion_model.blocks.0"])
def test_part_of_minimax_h3_does_not_gain_a_qkv_order(command, convert, tmp_path, block):
    def write(name, *others):
        layers = [f"{block}.attn.qkv_proj", f"{block}.adaln_proj.linear"]
        names = [*(f"{layer}.weight" for layer in layers), *(block.split("blocks")[0] + other for other in others)]
        write_tensors(tmp_path / name, dict.fromkeys(names, f32(np.ones((96, 32)))))
        return tmp_path / name

    part = write("part.safetensors")
    assert convert(part)[1]["dialect"] == "modelopt"
    assert convert(part, "--to", "bf16", name="dense.safetensors")[1]["dialect"] == "plain"
    assert command("convert", part, "-o", tmp_path / "no", "--dialect", "comfy").refused("in doubt", "--qkv-order")
    assert command("convert", part, "-o", tmp_path / "no.safetensors").refused("in doubt", "--qkv-order")
    whole = write("whole.safetensors", "video_patch_proj.weight", "final_layer.video_out.weight")
    assert convert(whole, name="whole")[1]["dialect"] == "comfy"
    assert convert(write("pruned.safetensors", "adaln_t_table"), name="pruned")[1]["dialect"] == "comfy"


def test_a_device_may_be_named_as_for_the_other_commands(command, tmp_path):
    model = gaussian(32, 32).write(tmp_path / "model")
    cpu, cuda = (command("convert", model, "-o", tmp_path / name, "--device", name) for name in ("cpu", "cuda"))
    assert (cpu.status, cuda.status, "on the CPU" in cpu.stderr, "on the CPU" in cuda.stderr) == (0, 0, False, True)
    assert (tmp_path / "cpu/model.safetensors").read_bytes() == (tmp_path / "cuda/model.safetensors").read_bytes()
    assert command("convert", model, "-o", tmp_path / "tpu", "--device", "tpu").refused("tpu", "cuda:N")


def test_the_thread_count_changes_no_byte(convert, tmp_path):
    model = gaussian().write(tmp_path / "model")
    one, three = (convert(model, "--threads", threads, name=threads)[0] for threads in "13")
    assert (one / "model.safetensors").read_bytes() == (three / "model.safetensors").read_bytes()


def test_nothing_is_overwritten(command, tmp_path):
    model = gaussian(32, 32).write(tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    before = {path: path.read_bytes() for path in model.iterdir()}
    for output in (model, model / "model.safetensors", tmp_path / "link", tmp_path):
        assert command("convert", model, "-o", output).refused("already exists")
    assert {path: path.read_bytes() for path in model.iterdir()} == before


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
@pytest.mark.parametrize(
    ("layer", "beside", "words"),
    [
        ("h.0.fc", {"h.0.fc.bias": f32(np.ones(64))}, ["h.0.fc.bias", "[inputs, outputs]"]),
        ("h.0.fc", {"h.0.fc.gain": f32(1)}, ["h.0.fc.gain", "no place"]),
        # The scales' names are longer than the weight's, and only they pass the limit.
        ("h.0." + "x" * 1012, {}, ["would not open", "the limit is 1024"]),
    ],
    ids=["transposed", "stranger", "long name"],
)
def test_what_would_not_open_is_not_written(command, tmp_path, name, layer, beside, words):
    source = tmp_path / "dense.safetensors"
    write_tensors(source, {f"{layer}.weight": f32(np.ones((32, 64))), **beside})
    assert command("inspect", source).status == 0
    assert command("convert", source, "-o", tmp_path / name).refused(*words)
    assert list(tmp_path.iterdir()) == [source]


def test_one_file_may_be_written_beside_any_config(command, tmp_path):
    source = gaussian(32, 32).write(tmp_path / "model")
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": {"quant_method": "gptq"}}))
    assert command("convert", source, "-o", tmp_path / "out.safetensors", "--json").json()["dialect"] == "comfy"


def test_a_failure_or_an_interrupt_leaves_nothing_behind(command, tmp_path):
    model, output = write_model(tmp_path / "model"), tmp_path / "new" / "folder" / "out"

    def interrupt(done, total):
        if 2 * done > total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        _core.convert(str(model), str(output), _core.LoadOptions(), progress=interrupt)
    edit_weights(model, {"model.layers.1.mlp.up_proj.weight": np.full((160, 96), np.nan, np.float32)})
    assert command("convert", model, "-o", output).refused("model.layers.1.mlp.up_proj.weight", "NaN")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.parametrize("words", [["convert", "model"], ["synth", "h3-tiny"]])
def test_sigterm_leaves_nothing_behind(tmp_path, words):
    model = write_model(tmp_path / "model")
    script = """if True:
        import contextlib, os, signal, sys
        from halfbyte import _cli
        from halfbyte._cli import console
        def terminate(done, total):
            if any(name.endswith(".partial") for name in os.listdir()):
                signal.raise_signal(signal.SIGTERM)
        console.progress = lambda label: contextlib.nullcontext(terminate)
        os.chdir(sys.argv[1])
        sys.exit(_cli.main(sys.argv[2:]))
    """
    stopped = subprocess.run([sys.executable, "-c", script, tmp_path, *words, "-o", "out"], capture_output=True)
    assert (stopped.returncode, stopped.stderr) == (128 + signal.SIGTERM, b"")
    assert list(tmp_path.iterdir()) == [model]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_the_model(command, tmp_path):
    source = command("synth", "qwen3-0.6b", "--layers", 1, "--to", "bf16", "-o", tmp_path / "model", "--json").json()
    script = "import sys, halfbyte._cli as c; c.main(sys.argv[1:]); print(open('/proc/self/status').read())"
    words = [sys.executable, "-c", script, "convert", tmp_path / "model", "-o", tmp_path / "out", "--json"]
    status = subprocess.run(words, capture_output=True, text=True, check=True).stdout
    assert 1024 * int(status.split("VmHWM:")[1].split()[0]) <= source["bytes"] / 3


@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("flags", ["--to nvfp4", "--to mxfp4", "--to nvfp4 --quantize-head"])
def test_transformers_reads_the_same_weights(command, convert, tmp_path, torch, transformers, flags):
    pytest.importorskip("compressed_tensors", reason="needs the [reference] extra")
    model = write_model(tmp_path / "model", tie_word_embeddings=True)
    out, report = convert(model, *flags.split())
    config = transformers.CompressedTensorsConfig(run_compressed=False)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.bfloat16, quantization_config=config)
    assert len(report["layers"]) == len(projections(model)) + ("head" in flags)
    for layer in report["layers"]:
        weight = theirs.get_submodule(layer["name"]).weight.detach().float().numpy()
        assert np.array_equal(weight, stored_weight(command, out, layer["name"], layer["cols"]))


@pytest.mark.parametrize("name", ["modelopt, fp8", "modelopt, mxfp8", "deepseek, fp8", "compressed-tensors, int8"])
def test_compressed_tensors_reads_the_same_eight_bit_weights(convert, tmp_path, torch, name):
    library = pytest.importorskip("compressed_tensors", reason="needs the [reference] extra")
    from safetensors.torch import load_file

    sample = SAMPLES[name][0]()
    out, _ = convert(sample.write(tmp_path / "model"), "--dialect", "compressed-tensors")
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    [scheme] = library.quantization.QuantizationConfig.model_validate(config).config_groups.values()
    state = {name.removeprefix(f"{LAYER}."): tensor for name, tensor in load_file(out / "model.safetensors").items()}
    compressor = library.compressors.BaseCompressor.get_value_from_registry(config["format"])
    assert relative_error(compressor.decompress(state, scheme)["weight"].float(), sample.weight) <= 2e-7


@pytest.mark.parametrize("shape", [(256, 128), (1100, 2064), (40, 80)])
def test_comfy_kitchen_reads_the_same_weights(command, convert, tmp_path, torch, shape):
    kitchen = pytest.importorskip("comfy_kitchen", reason="needs the [reference] extra")
    from safetensors.torch import load_file

    sample = gaussian(*shape)
    out, _ = convert(sample.write(tmp_path / "model"), "--dialect", "comfy", name="model.safetensors")
    stored = {name.removeprefix(f"{LAYER}."): tensor for name, tensor in load_file(out).items()}
    assert json.loads(stored["comfy_quant"].numpy().tobytes())["format"] == "nvfp4"
    theirs = kitchen.dequantize_nvfp4(stored["weight"], stored["weight_scale_2"], stored["weight_scale"], torch.float32)
    assert np.array_equal(theirs[: shape[0]], weight_of(command, out, sample))
    assert relative_error(theirs[: shape[0]], sample.weight) <= 0.085
