"""Kills, full disks, closed pipes, and outputs that are inputs."""

import json
import os
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import halfbyte
from halfbyte import _core
from halfbyte._cli.training import records
from tiny_jobs import contents, job, write_inputs
from tiny_language import edit_json

# The first write past the limit fails, as on a full disk, or ends the process on the spot, as SIGKILL does.
LIMITED = """if True:
    import resource, signal, sys
    from halfbyte import _cli
    sys.dont_write_bytecode = True
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if sys.argv[1] == "kill" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
    sys.exit(_cli.main(sys.argv[3:]))
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def stop_at(limit, how, words):
    run = subprocess.run([sys.executable, "-c", LIMITED, how, str(limit), *words], capture_output=True, text=True)
    assert run.returncode == {"kill": -signal.SIGXFSZ, "full": 2}[how], run.stderr
    assert how == "kill" or ("halfbyte: cannot write" in run.stderr and "Traceback" not in run.stderr), run.stderr


def visible(folder):
    return {name: data for name, data in contents(folder).items() if ".partial" not in name}


@pytest.mark.parametrize(
    ("name", "file"), [("trace", "out.safetensors"), ("sample", "out.safetensors"), ("video", "out.y4m")]
)
def test_a_kill_or_a_full_disk_leaves_the_earlier_file_whole(name, file, home, tmp_path, command):
    words = job(name, home, tmp_path / file)
    assert command(*words).status == 0
    earlier = contents(tmp_path)
    for how in ("kill", "full"):
        stop_at(max(map(len, earlier.values())) - 1, how, words)
        assert visible(tmp_path) == earlier
        assert bool(list(tmp_path.glob(".*"))) == (how == "kill")


def test_a_full_disk_under_the_encoder_leaves_the_earlier_mp4(home, tmp_path, command):
    assert command(*job("video", home, tmp_path / "out.mp4")).status == 0
    earlier = contents(tmp_path)
    words = ["video", home / "models", "--decode", tmp_path / "out.latents.safetensors", "-o", tmp_path / "out.mp4"]
    stop_at(len(earlier["out.mp4"]) // 2, "full", words)
    assert contents(tmp_path) == earlier


@pytest.mark.parametrize("name", ["convert", "synth"])
def test_a_killed_checkpoint_is_not_there_and_the_next_run_clears_up(name, home, tmp_path, command):
    words = job(name, home, tmp_path / "out")
    stop_at(10_000, "full", words)
    assert not list(tmp_path.iterdir())
    stop_at(10_000, "kill", words)
    assert [path.suffix for path in tmp_path.iterdir()] == [".partial"]
    assert command(*words).status == 0
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def weights(folder):
    return {name: data for name, data in contents(folder).items() if not name.endswith((".json", ".jsonl"))}


def logged(folder):
    return [json.loads(line)["loss"] for line in (folder / "log.jsonl").read_text().splitlines()]


@pytest.fixture
def train(home, command):
    return lambda output, steps, *flags: command(*job("train", home, output), "--steps", steps, *flags).status


def test_training_goes_on_from_wherever_it_was_stopped(home, train, tmp_path):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert train(whole, 3) == train(broken, 1) == 0
    earlier = weights(broken)
    for how in ("full", "kill"):
        stop_at(len(earlier["state.safetensors"]) - 1, how, [*job("train", home, broken), "--steps", "3", "--resume"])
        assert earlier.items() <= weights(broken).items()
    # As after a kill between the state and the exports, and in the middle of a line.
    (broken / "lora.safetensors").unlink()
    shutil.rmtree(broken / "diffusers")
    with (broken / "log.jsonl").open("a") as log:
        log.write('{"step": 2, "lo')
    assert train(broken, 3, "--resume") == 0
    assert (weights(broken), logged(broken)) == (weights(whole), logged(whole))


def test_ctrl_c_at_the_very_end_of_a_step_loses_no_line_of_the_log(train, tmp_path, monkeypatch):
    add = records.Log.add

    def interrupt_and_add(log, line):
        signal.raise_signal(signal.SIGINT)
        add(log, line)

    monkeypatch.setattr(records.Log, "add", interrupt_and_add)
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    try:
        assert train(tmp_path, 3) == 128 + signal.SIGINT
    finally:
        signal.signal(signal.SIGINT, usual)
    assert len(logged(tmp_path)) == json.loads((tmp_path / "report.json").read_text())["steps_done"] == 1


@pytest.fixture(scope="module")
def inputs(home):
    """Also a case with a LoRA, one of a pipeline, and a file of text."""
    save_file({"text": np.zeros((3, 8), np.float32)}, home / "text.safetensors")
    denoiser, lora = "../models/diffusion_models/denoiser.safetensors", {"file": "../lora.safetensors"}
    for family, model in {"h3": denoiser, "h3-pipeline": "../models"}.items():
        (home / family).mkdir()
        edit_json(home / family / "case.json", family=family, model=model, order=["video"], options={"loras": [lora]})
    return home


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("name", "flags", "victim", "file"),
    [
        ("sample", ["--lora", "lora.safetensors"], "lora.safetensors", "out"),
        ("sample", ["--text", "text.safetensors"], "text.safetensors", "out"),
        ("sample", ["--condition", "first:text.safetensors"], "text.safetensors", "out"),
        ("sample", [], "models/diffusion_models/denoiser.safetensors", "out"),
        ("sample", [], "models/vae/video_vae.safetensors", "out"),
        ("video", ["--first-frame", "data/still.png"], "data/still.png", "out.y4m"),
        ("video", ["--lora", "lora.safetensors"], "lora.safetensors", "out.latents.safetensors"),
        ("video", [], "models/tokenizer/vocab.json", "out.wav"),
        ("train", [], "data/still.txt", "log.jsonl"),
    ],
)
def test_no_input_is_replaced_under_another_name(
    name, flags, victim, file, link, inputs, tmp_path, command, monkeypatch
):
    monkeypatch.chdir(inputs)
    link(inputs / victim, tmp_path / file)
    output = {"sample": tmp_path / file, "video": tmp_path / "out.y4m", "train": tmp_path}[name]
    words = [word for word in job(name, inputs, output) if word not in ("--text-tokens", "3")]
    outcome = command(*words, *flags)
    assert outcome.refused(file, "is an input", victim), outcome


@pytest.mark.parametrize(
    ("case", "victim"),
    [("case", "model/config.json"), ("h3", "lora.safetensors"), ("h3-pipeline", "models/vae/audio_vae.safetensors")],
)
def test_a_trace_replaces_nothing_that_its_case_names(case, victim, inputs, command):
    assert command("trace", inputs / case, "-o", inputs / victim).refused("is an input")


def test_a_page_does_not_replace_a_trace_through_a_link(inputs, tmp_path, command):
    trace = inputs / "text.safetensors"
    (tmp_path / "page.html").symlink_to(trace)
    assert command("diff", trace, trace, "--html", tmp_path / "page.html").refused("not an HTML page")


def test_a_loaded_model_does_not_replace_its_inputs_either(inputs):
    model = halfbyte.load(inputs / "models", device="cpu", cache=False).denoiser
    model.load_lora(inputs / "lora.safetensors")
    for victim in (model.info["path"], inputs / "lora.safetensors", inputs / "text.safetensors"):
        with pytest.raises(halfbyte.Error, match="is an input"):
            model.sample(text=inputs / "text.safetensors", output=victim)


def test_clips_beside_a_model_may_be_made_again(tmp_path):
    for name in ("out.mp4", "out.latents.safetensors"):
        (tmp_path / name).write_text("earlier")
        _core.require_writable(str(tmp_path / name), [str(tmp_path)])
        assert (tmp_path / name).read_text() == "earlier"


@pytest.mark.parametrize("words", [["--help"], ["inspect", "model"]])
def test_a_stdout_that_takes_nothing_gives_no_traceback(words, home):
    def run(stdout):
        buffered = os.environ | {"PYTHONUNBUFFERED": ""}
        whole = [sys.executable, "-m", "halfbyte", *words[:1], *(home / word for word in words[1:])]
        done = subprocess.run(whole, stdout=stdout, stderr=subprocess.PIPE, env=buffered)
        os.close(stdout)
        return done.returncode, done.stderr

    reader, writer = os.pipe()
    os.close(reader)
    assert run(writer) == (128 + signal.SIGPIPE, b"")
    if sys.platform == "linux":
        assert run(os.open("/dev/full", os.O_WRONLY)) == (2, b"halfbyte: [Errno 28] No space left on device\n")
