"""`convert --calibrate`, on tiny random models whose channels are made as uneven as a trained model's."""

import json
import os
import signal
import subprocess
import sys
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import checkpoint_files as files
import halfbyte
import tiny_deepseek
import tiny_language as tiny
from halfbyte import _core
from halfbyte._cli import time_left
from halfbyte._cli.openers import encode_openers
from halfbyte._text import Tokenizer
from tiny_language import relative_error

QUICK = ("--calibrate", "--max-tokens", 1024)
SHORT = {"max_position_embeddings": 128}
# A top-k choice that flips adds the same large error however good the weights are.
STEADY = {"num_hash_layers": 3, "index_topk": 32}
IDS = tiny.random_ids(96, seed=7)
# Of plain rounding's divergence. MXFP4 has few scales to choose among, so uneven channels give it less to gain.
MOST_LEFT = {"nvfp4": 0.5, "mxfp4": 0.75}


def make_uneven(path: Path) -> Path:
    """Makes one channel in sixteen of each wide norm of a block larger than all the others together."""
    random = np.random.default_rng(0)
    for file in [path] if path.is_file() else sorted(path.glob("*.safetensors")):
        tensors, metadata = files.read_file(file)
        for name, (_, values) in tensors.items():
            if name.endswith(
                ("layernorm.weight", "attn_norm.weight", "ffn_norm.weight", "norm1.weight", "norm2.weight")
            ):
                gains = np.where(random.permutation(values.size) % 16 == 0, 3.5, 0.35).astype(np.float32)
                tensors[name] = files.f32(gains - ("linear_attn" in "".join(tensors)))
        files.write_tensors(file, tensors, metadata)
    return path


def write_model(folder: Path, **changes) -> Path:
    return make_uneven(tiny.write_model(folder, **SHORT | changes))


def logits(model: Path) -> np.ndarray:
    return halfbyte.load(model, device="cpu", precision="w4a16").logits(IDS)


def divergence(reference: Path, model: Path, rows: list[list[int]] | None = None) -> float:
    """The mean KL divergence in float64, by default on random tokens."""
    models = [halfbyte.load(path, device="cpu", precision="w4a16") for path in (reference, model)]
    rows = rows or [tiny.random_ids(96, seed) for seed in range(7, 13)]
    pairs = ([tiny.log_softmax(each.logits(row).astype(np.float64)) for each in models] for row in rows)
    return float(np.mean([(np.exp(p) * (p - q)).sum(-1) for p, q in pairs]))


def contents(folder: Path) -> dict[str, bytes]:
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("calibrate") / "dense")


FAMILIES = {
    "llama": lambda folder: write_model(folder, attention_bias=True, mlp_bias=True),
    "qwen3": lambda folder: write_model(folder, model_type="qwen3", head_dim=32, tie_word_embeddings=True),
    "qwen3.5": lambda folder: write_model(folder, **tiny.HYBRID),
    "deepseek-v4": lambda folder: make_uneven(tiny_deepseek.write_model(folder, **SHORT | STEADY)),
}


@pytest.mark.parametrize("to", MOST_LEFT)
@pytest.mark.parametrize("family", FAMILIES)
def test_it_lowers_the_divergence_of_every_family_and_reports_that(command, tmp_path, family, to, device):
    model = FAMILIES[family](tmp_path / "dense")
    plain = command("convert", model, "-o", tmp_path / "plain", "--to", to, "--json")
    flags = ("--to", to, "--calibrate", "--max-tokens", 2048, "--device", device, "--json")
    report = command("convert", model, "-o", tmp_path / "out", *flags).json()
    assert "--calibrate" in plain.stderr
    assert "calibration" not in plain.json()
    assert [layer["format"] for layer in report["layers"]] == [to] * len(plain.json()["layers"])
    assert divergence(model, tmp_path / "out") < MOST_LEFT[to] * divergence(model, tmp_path / "plain")
    assert 0 < report["calibration"]["kl"] < MOST_LEFT[to] * report["calibration"]["plain_kl"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dense", "out", "plain"]


def test_the_reported_divergence_is_that_of_the_files_on_other_tokens(command, dense, tmp_path):
    command("convert", dense, "-o", tmp_path / "plain")
    report = command("convert", dense, "-o", tmp_path / "out", *QUICK, "--device", "cpu", "--json").json()[
        "calibration"
    ]
    assert [len(row) for row in report["token_ids"]] == [128] * 8
    assert not any(row in report["token_ids"] for row in report["held_out_ids"])
    for key, name in (("kl", "out"), ("plain_kl", "plain")):
        assert report[key] == pytest.approx(divergence(dense, tmp_path / name, report["held_out_ids"]), rel=1e-3)


def test_the_bytes_do_not_depend_on_the_threads(command, dense, tmp_path, device):
    for threads in (1, 3):
        command("convert", dense, "-o", tmp_path / str(threads), *QUICK, "--threads", threads, "--device", device)
    assert contents(tmp_path / "1") == contents(tmp_path / "3")


def test_every_dialect_holds_the_same_weights_and_input_scales(command, dense, tmp_path):
    for dialect in _core.DIALECTS:
        assert command("convert", dense, "-o", tmp_path / dialect, *QUICK, "--dialect", dialect).status == 0
        assert sum("input" in name and "scale" in name for name in files.read_tensors(tmp_path / dialect)) == 14
        assert (logits(tmp_path / dialect) == logits(tmp_path / _core.DIALECTS[0])).all()
    alone = command("convert", dense, "-o", tmp_path / "one.safetensors", *QUICK, "--json").json()
    assert alone["calibration"]["kl"] < alone["calibration"]["plain_kl"]
    command("convert", dense, "-o", tmp_path / "bare", *QUICK, "--no-input-scales")
    assert not [name for name in files.read_tensors(tmp_path / "bare") if "input_global_scale" in name]


def test_an_input_scale_maps_the_largest_input_to_the_top_of_the_range(command, dense, tmp_path):
    flags = (*QUICK, "--dialect", "modelopt", "--device", "cpu", "--json")
    ids = command("convert", dense, "-o", tmp_path / "out", *flags).json()["calibration"]["token_ids"]
    weights, stored = tiny.read_weights(dense), files.read_tensors(tmp_path / "out")
    x = weights["model.embed_tokens.weight"][np.ravel(ids)].astype(np.float64)
    x *= weights["model.layers.0.input_layernorm.weight"] / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)
    for name in "qkv":
        layer = f"model.layers.0.self_attn.{name}_proj"
        assert stored[f"{layer}.input_scale"][1] == pytest.approx(abs(x).max() / (6 * 448), rel=1e-5)
        assert stored[f"{layer}.weight_scale_2"][1] == stored["model.layers.0.self_attn.q_proj.weight_scale_2"][1]


def test_transformers_gives_our_logits(command, dense, tmp_path, torch, transformers):
    pytest.importorskip("compressed_tensors", reason="needs the [reference] extra")
    command("convert", dense, "-o", tmp_path / "out", *QUICK)
    unpacked = transformers.CompressedTensorsConfig(run_compressed=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", quantization_config=unpacked).float()
    with torch.no_grad():
        theirs = model(torch.tensor([IDS])).logits[0].numpy()
    assert relative_error(theirs, logits(tmp_path / "out")) < 1e-5  # the same weights, summed in another order


def test_a_users_text_is_at_most_half_and_reads_the_same_however_it_was_saved(command, dense, tmp_path):
    lines = ["Grüße from the first line.", "And the second one."] * 30
    saved = {"clean": "\n".join(lines).encode(), "windows": "\r\n\r\n".join(lines).encode("utf-8-sig") + b"\r\n"}
    saved["pasted"] = unicodedata.normalize("NFD", " \t\n".join(lines)).replace(" the", "\xa0the").encode()
    for name, data in saved.items():
        (tmp_path / f"{name}.txt").write_bytes(data)
        flags = ("--calibration", tmp_path / f"{name}.txt", "--max-tokens", 1024, "--json")
        ids = command("convert", dense, "-o", tmp_path / name, *flags).json()["calibration"]["token_ids"]
        assert np.ravel(ids).tolist()[512:] == Tokenizer(dense).encode("\n".join(lines))[:512]
    assert contents(tmp_path / "clean") == contents(tmp_path / "windows") == contents(tmp_path / "pasted")


def test_json_lines_give_their_text_and_not_their_syntax(command, dense, tmp_path):
    records = [{"id": 1, "text": "中文\nGrüße"}, "bare", {"messages": [{"role": "user", "content": "Why?"}]}]
    records.append({"text": None})
    path = tmp_path / "data.jsonl"
    path.write_bytes("".join(json.dumps(record) + "\r\n\r\n" for record in records).encode("utf-8-sig"))
    words = ("convert", dense, "--calibration", path, "--max-tokens", 128, "--json")
    report = command(*words, "-o", tmp_path / "out").json()
    assert Tokenizer(dense).decode(report["calibration"]["token_ids"][-1]) == "中文\nGrüße\nbare\nWhy?"
    assert not report["notes"]
    for line, cause in (('{"body": "b"}', '"text"'), ('{"text": "cut', "not valid JSON")):
        path.write_text('{"text": "a"}\n\n' + line)
        assert command(*words, "-o", tmp_path / "other").refused("line 3", cause)


@pytest.mark.parametrize("name", ["data.json", "data.jsonl"])
def test_a_json_list_and_content_in_parts_give_their_text(name, command, dense, tmp_path):
    parts = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "Why?"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": "So."}]
    (tmp_path / name).write_text(json.dumps([{"text": "Grüße"}, {"messages": messages}], indent=2))
    flags = ("--calibration", tmp_path / name, "--max-tokens", 128, "--json")
    report = command("convert", dense, "-o", tmp_path / "out", *flags).json()
    assert Tokenizer(dense).decode(report["calibration"]["token_ids"][-1]) == "Grüße\nWhy?\nSo."


def test_it_says_when_only_the_start_of_a_text_is_used(command, dense, tmp_path):
    (tmp_path / "long.txt").write_text("a" * 65)
    flags = ("--calibration", tmp_path / "long.txt", "--max-tokens", 128)
    assert "only the first 64 tokens" in command("convert", dense, "-o", tmp_path / "out", *flags).stderr


def test_chat_tokens_that_the_model_lacks_are_left_out_of_its_text(command, tmp_path):
    model = write_model(tmp_path / "dense", vocab_size=256, bos_token_id=1, eos_token_id=2)
    assert command("convert", model, "-o", tmp_path / "out", *QUICK).status == 0


def test_no_input_scales_also_leaves_out_those_of_the_source(command, tmp_path):
    model = write_model(tmp_path / "dense")
    command("convert", model, "-o", tmp_path / "scaled", *QUICK)
    flags = (*QUICK, "--no-input-scales")
    assert command("convert", tmp_path / "scaled", "-o", tmp_path / "out", *flags).refused("nothing to calibrate")


def test_it_follows_paroquants_rotations(command, tmp_path):
    model = write_model(tmp_path / "dense", hidden_size=128, intermediate_size=256, num_attention_heads=4)
    flags = ("--to", "paro-mxfp4", "--json")
    learned = command("convert", model, "-o", tmp_path / "learned", *flags, "--steps", 5, *QUICK).json()
    assert {layer["rotation"] for layer in learned["layers"]} == {"learned"}
    assert all(layer["output_error"]["after"] <= layer["output_error"]["before"] for layer in learned["layers"])
    flags = (*flags, "--rotations", tmp_path / "learned")
    command("convert", model, "-o", tmp_path / "plain", *flags)
    command("convert", model, "-o", tmp_path / "borrowed", *flags, *QUICK)
    for name in ("learned", "borrowed"):
        assert divergence(model, tmp_path / name) < 0.6 * divergence(model, tmp_path / "plain")


def test_deepseeks_routed_and_grouped_layers_stay_unrotated_so_that_the_output_runs(command, tmp_path):
    model = tiny_deepseek.write_model(tmp_path / "dense", **SHORT)
    flags = ("--to", "paro-mxfp4", "--steps", 1, "--calibrate", "--max-tokens", 128, "--json")
    report = command("convert", model, "-o", tmp_path / "out", *flags).json()
    unrotated = {layer["name"].split(".")[3] for layer in report["layers"] if layer["rotation"] == "none"}
    assert unrotated == {"experts", "wo_a"}
    assert report["calibration"]["kl"] > 0


def test_an_expert_that_no_token_chooses_is_rounded_plainly(command, tmp_path):
    model = tiny_deepseek.write_model(tmp_path / "dense", **SHORT)
    for file in model.glob("layers.*.safetensors"):
        tensors, metadata = files.read_file(file)
        for name in [name for name in tensors if name.endswith("gate.bias")]:
            tensors[name] = files.f32([-1e3, *tensors[name][1][1:]])
            unchosen = name.replace("gate.bias", "experts.0.w2")
        files.write_tensors(file, tensors, metadata)
    plain, report = (
        command("convert", model, "-o", tmp_path / str(len(flags)), *flags, "--json").json() for flags in ((), QUICK)
    )
    before, after = ({layer["name"]: layer["error"] for layer in each["layers"]}[unchosen] for each in (plain, report))
    assert 0.95 * before < after <= before * (1 + 1e-6)
    assert any("rarely chosen" in note for note in report["notes"])


def test_experts_that_are_mxfp4_already_keep_their_values_and_gain_an_input_scale(command, tmp_path):
    model = tiny_deepseek.write_model(tmp_path / "official", "official", **SHORT)
    report = command("convert", model, "-o", tmp_path / "out", "--to", "nvfp4", *QUICK, "--json").json()
    assert {layer["error"] for layer in report["layers"] if layer["from"] == "mxfp4"} == {0}
    scales = [values for name, (_, values) in files.read_tensors(tmp_path / "out").items() if "input_global" in name]
    assert len(scales) == sum(layer["format"] == "nvfp4" for layer in report["layers"])
    assert 1 not in np.ravel(scales)


def stop_after_a_block(output: Path, action: str) -> str:
    """A program that converts as the command does, until the journal holds a block's results."""
    return (
        "import os, signal, sys, contextlib; from halfbyte import _cli; from halfbyte._cli import time_left\n"
        f"def watch(done, total): os.path.exists('{output}.calibrating/streams.safetensors') and {action}\n"
        "time_left.progress = lambda label: contextlib.nullcontext(watch)\n"
        "sys.exit(_cli.main(sys.argv[1:]))"
    )


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_goes_on_and_gives_the_same_bytes(command, dense, tmp_path, number, device):
    output = tmp_path / "out"
    words = [str(word) for word in ("convert", dense, "-o", output, *QUICK, "--device", device)]
    program = stop_after_a_block(output, f"os.kill(os.getpid(), {int(number)})")
    assert subprocess.run([sys.executable, "-c", program, *words], check=False).returncode in (-number, 128 + number)
    assert not output.exists()
    assert command(*words, "--json").json()["calibration"]["resumed_blocks"] == 1
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    command(*words, "-o", tmp_path / "whole")
    assert contents(output) == contents(tmp_path / "whole")


def test_the_work_of_another_run_is_not_taken_up_and_a_users_folder_is_not_touched(command, dense, tmp_path):
    words = [str(word) for word in ("convert", dense, "-o", tmp_path / "out", *QUICK)]
    subprocess.run([sys.executable, "-c", stop_after_a_block(tmp_path / "out", "os._exit(0)"), *words], check=True)
    report = command(*words, "--to", "mxfp4", "--json").json()
    assert report["calibration"]["resumed_blocks"] == 0
    assert any("began anew" in note for note in report["notes"])
    (tmp_path / "mine.calibrating").mkdir()
    (tmp_path / "mine.calibrating" / "notes.safetensors").write_text("mine")
    assert command(*words, "-o", tmp_path / "mine").refused("mine.calibrating", "in the way")
    assert contents(tmp_path / "mine.calibrating") == {"notes.safetensors": b"mine"}


def stopped_run(model: Path, output: Path) -> list[str]:
    """Returns the command that goes on."""
    words = [str(word) for word in ("convert", model, "-o", output, *QUICK, "--json")]
    subprocess.run([sys.executable, "-c", stop_after_a_block(output, "os._exit(0)"), *words], check=True)
    return words


def test_another_model_of_the_same_size_and_time_begins_anew(command, tmp_path):
    weights = write_model(tmp_path / "dense") / "model.safetensors"
    os.utime(weights, (1, 1))
    words = stopped_run(weights.parent, tmp_path / "out")
    write_model(weights.parent, seed=1)
    os.utime(weights, (1, 1))
    report = command(*words).json()["calibration"]
    assert report["resumed_blocks"] == 0
    assert report["kl"] < report["plain_kl"]


DAMAGES = {
    "no block": lambda folder: (folder / "block-0.safetensors").unlink(),
    "cut streams": lambda folder: os.truncate(folder / "streams.safetensors", 100),
    "empty record": lambda folder: os.truncate(folder / "calibration-run.json", 0),
    "emptied": lambda folder: [path.unlink() for path in folder.iterdir()],
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_damaged_work_is_done_again(command, dense, tmp_path, damage):
    words = stopped_run(dense, tmp_path / "out")
    DAMAGES[damage](tmp_path / "out.calibrating")
    assert command(*words).json()["calibration"]["resumed_blocks"] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_stray_file_among_the_work_stays_and_does_not_block_the_next_run(command, dense, tmp_path):
    words = stopped_run(dense, tmp_path / "out")
    (tmp_path / "out.calibrating" / ".DS_Store").touch()
    command(*words)
    (tmp_path / "out").rename(tmp_path / "first")
    assert not command(*words, "--to", "mxfp4").json()["notes"]
    assert (tmp_path / "out.calibrating" / ".DS_Store").exists()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_stop_while_scoring_leaves_a_whole_output_and_no_work(dense, tmp_path, number):
    output = tmp_path / "out"
    program = stop_after_a_block(output, f"os.kill(os.getpid(), {int(number)})")
    program = program.replace(".calibrating/streams.safetensors", "")
    words = [str(word) for word in ("convert", dense, "-o", output, *QUICK)]
    stopped = subprocess.run([sys.executable, "-c", program, *words], check=False, capture_output=True, text=True)
    assert stopped.returncode in (-number, 128 + number)
    assert number == signal.SIGKILL or "is complete" in stopped.stderr
    assert [path.name for path in tmp_path.glob("out*")] == ["out"]
    assert np.isfinite(logits(output)).all()


def test_what_cannot_be_calibrated_is_refused_and_leaves_nothing(command, dense, tmp_path):
    models = tmp_path / "models"
    command("convert", dense, "-o", models / "mxfp4", "--to", "mxfp4")
    tiny.write_model(models / "unknown", model_type="gemma")
    broken = write_model(models / "broken")
    tiny.edit_weights(broken, {"model.layers.1.mlp.up_proj.weight": np.full((160, 96), np.nan, np.float32)})
    save_file({"text": np.zeros((3, 8), np.float32)}, models / "prompt.safetensors")
    cases = [
        ([dense, "--calibrate", "--to", "bf16"], "nothing to calibrate"),
        ([models / "mxfp4", "--calibrate"], "unquantised model"),
        ([models / "unknown", "--calibrate"], "gemma"),
        ([broken, *QUICK], "layers.1.mlp.up_proj"),
        ([dense, "--calibration", models / "prompt.safetensors"], "calibrates on text"),
        ([dense, "--calibrate", "--max-tokens", 2**21], "at most"),
        ([dense, "--no-input-scales"], "--calibrate"),
    ]
    for words, cause in cases:
        assert command("convert", *words, "-o", tmp_path / "new" / "out").refused(cause), cause
        assert [path.name for path in tmp_path.iterdir()] == ["models"]


@pytest.mark.parametrize("preset", ["h3-tiny", "h3-tiny-fast"])
def test_h3s_velocity_error_halves_on_another_prompt_and_seed(command, tmp_path, preset, device):
    model = tmp_path / "dense.safetensors"
    command("synth", preset, "-o", model, "--to", "bf16", "--layers", 2)
    make_uneven(model)
    command("convert", model, "-o", tmp_path / "plain.safetensors")
    width = files.read_file(model)[0]["condition_proj.weight"][1].shape[1]
    save_file({"text": np.random.default_rng(0).normal(size=(9, width)).astype("f4")}, tmp_path / "prompt.safetensors")
    flags = ("--calibration", tmp_path / "prompt.safetensors", "--max-tokens", 4096, "--device", device, "--json")
    report = command("convert", model, "-o", tmp_path / "out.safetensors", *flags).json()["calibration"]
    assert report["velocity_error"] < 0.5 * report["plain_velocity_error"]

    def step(name):
        """One Euler step from noise, whose result is that noise plus the velocity."""
        clip = ("--width", 128, "--height", 96, "--frames", 22, "--sigmas", 1, "--seed", 5, "--precision", "w4a16")
        sparsity = ("--vsa-sparsity", 0.5) if preset.endswith("fast") else ()
        command("sample", tmp_path / f"{name}.safetensors", "-o", tmp_path / name, *clip, *sparsity, "--device", "cpu")
        return files.read_file(tmp_path / name)[0]

    expected, plain, calibrated = map(step, ("dense", "plain", "out"))
    for stream in ("video", "audio"):
        errors = [relative_error(latents[stream][1], expected[stream][1]) for latents in (calibrated, plain)]
        assert errors[0] < 0.5 * errors[1], stream


def test_chat_openers_end_in_a_users_first_words_whatever_the_date(dense, tmp_path):
    tiny.write_tokenizer(tmp_path, "{{ strftime_now('%Y') }}" + tiny.TEMPLATE)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.decode(encode_openers(tokenizer)[1], keep_special=True) == "2026<s>user\nHow"
    tiny.write_tokenizer(tmp_path, "{{ raise_exception('no') }}")
    assert all(tiny.START not in opener for opener in encode_openers(Tokenizer(tmp_path)))


def test_time_left_follows_the_pace_since_the_start_and_goes_to_a_log(monkeypatch, capsys):
    times = iter([0, 0, 10, 60, 120])
    monkeypatch.setattr(time_left.time, "monotonic", lambda: next(times))
    with time_left.progress("calibrating") as progress:
        for done in (50, 50, 60, 60):
            progress(done, 100)
    assert capsys.readouterr().err == "calibrating: 60%, about 4 min left\ncalibrating: 60%, about 3 min left\n"
