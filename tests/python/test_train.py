"""`halfbyte train --data`, from real media files, on the tiny synthetic pipeline."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import av
import numpy as np
import pytest
from PIL import Image
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import halfbyte
from halfbyte import _cli
from halfbyte._cli.training import data as data_folder
from halfbyte._cli.training import media, records
from halfbyte._cli.training.encoding import Encoder

SMALL = ("--width", 64, "--height", 32, "--frames", 5, "--rank", 4, "--learning-rate", 3e-3, "--warmup-steps", 2)
LIMITS = media.Limits(pixels=64 * 64, frames=22, sample_rate=32000)


def write_clip(path, *, size=(64, 32), rate=24, seconds=0.25, sound=(48000, "stereo"), sound_from=0.0):
    """Frame brightness rises by 200 a second from 20, and the sound is a tone of 440 Hz at half of full scale."""
    with av.open(f"file:{path}", "w") as container:
        video = container.add_stream("libx264", rate=rate, options={"crf": "5"})
        video.codec_context.width, video.codec_context.height = size
        audio = container.add_stream("aac", rate=sound[0], layout=sound[1]) if sound else None
        for index in range(round(seconds * rate)):
            pixels = np.full((size[1], size[0], 3), 20 + 200 * index // rate, np.uint8)
            container.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(video.encode(None))
        if audio:
            tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(round(seconds * sound[0])) / sound[0], dtype=np.float32)
            frame = av.AudioFrame.from_ndarray(
                np.tile(tone, (1 if sound[1] == "mono" else 2, 1)), format="fltp", layout=sound[1]
            )
            frame.sample_rate, frame.pts, frame.time_base = (
                sound[0],
                round(sound_from * sound[0]),
                Fraction(1, sound[0]),
            )
            container.mux(audio.encode(frame) + audio.encode(None))
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("train")
    assert _cli.main(["synth", "h3-pipeline-tiny", "--layers", "2", "-o", str(home / "models")]) == 0
    (home / "data/more").mkdir(parents=True)
    write_clip(home / "data/talk.mp4", size=(96, 48), rate=30, sound=(44100, "mono"))
    write_clip(home / "data/more/mute.MP4", size=(32, 64), sound=None)
    Image.new("RGB", (70, 40), "orange").save(home / "data/still.png")
    for name in ("talk", "more/mute", "still"):
        (home / f"data/{name}.txt").write_text(f"a {name}\n")
    return home


@pytest.fixture
def words(home):
    def make(output, *flags, data=home / "data"):
        fixed = ("train", home / "models", "--data", data, "--cache", home / "cache", "--device", "cpu", "--threads", 1)
        return [str(word) for word in (*fixed, "-o", output, *flags)]

    return make


@pytest.fixture
def train(command, words):
    return lambda output, *flags, **how: command(*words(output, "--json", *flags, **how))


def same_files(first, second):
    names = ("state.safetensors", "lora.safetensors", "diffusers/pytorch_lora_weights.safetensors")
    tensors = [[load_file(folder / name) for name in names] for folder in (first, second)]
    return all(np.array_equal(ours[key], theirs[key]) for ours, theirs in zip(*tensors, strict=True) for key in ours)


def log_of(folder):
    return [json.loads(line) | {"seconds": None} for line in (folder / "log.jsonl").read_text().splitlines()]


def test_training_lowers_the_validation_loss(train, tmp_path, tmp_path_factory, home, device):
    where = ("--device", device, "--cache", tmp_path_factory.mktemp("cache"))
    outcome = train(tmp_path, *SMALL, *where, "--steps", 24, "--save-every", 12, "--validate-every", 12)
    report = outcome.json()
    assert [line["step"] for line in report["validation"]] == [0, 12, 24]
    losses = [line["validation_loss"] for line in report["validation"]]
    assert losses[2] < losses[1] < losses[0]
    assert [step["learning_rate"] for step in report["steps"][:3]] == pytest.approx([1.5e-3, 3e-3, 3e-3])
    for step in report["steps"]:
        assert (step["audio_loss"] > 0) == (step["clips"] == ["talk.mp4"])
        assert min(step["loss"], step["adapter_grad_norm"], step["input_grad_norm"]) > 0
    assert len(log_of(tmp_path)) == 24 + 3
    assert len(ElementTree.parse(tmp_path / "loss.svg").findall(".//{*}polyline")[-1].get("points").split()) == 3
    assert "step 24/24: loss" in outcome.stderr
    assert [path.name for path in (tmp_path / "steps").iterdir()] == ["lora-000012.safetensors"]
    model = halfbyte.load(home / "models/diffusion_models/denoiser.safetensors", device="cpu")
    receipt = model.load_lora(tmp_path / "lora.safetensors")
    assert (receipt["dialect"], receipt["tensors_bound"]) == ("comfy", 2 * 4 * 3)


def test_samples_show_each_save_and_leave_the_run_as_it_is(command, train, tmp_path, home, device):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a talk", "steps": 1}\n{"prompt": "b", "steps": 1, "frames": 1}')
    flags = (*SMALL, "--steps", 4, "--save-every", 2, "--device", device)
    train(tmp_path / "plain", *flags).json()
    train(tmp_path / "run", *flags, "--sample-prompts", tmp_path / "p.jsonl").json()
    assert same_files(tmp_path / "plain", tmp_path / "run")
    made = sorted(path.name for path in (tmp_path / "run/samples").iterdir() if path.suffix != ".safetensors")
    assert made == ["000002-0001.mp4", "000002-0002.png", "000004-0001.mp4", "000004-0002.png"]
    clip = ("--prompt", "a talk", "--steps", 1, *SMALL[:6], "--device", device, "--no-cache", "--json")
    again = command("video", home / "models", *clip, "--lora", tmp_path / "run", "-o", tmp_path / "again.mp4").json()
    latents = [load_file(tmp_path / f"run/samples/00000{step}-0001.latents.safetensors")["video"] for step in (2, 4)]
    assert [np.array_equal(load_file(again["latents"])["video"], one) for one in latents] == [False, True]

    (tmp_path / "p.jsonl").write_text('{"prompt": "a", "width": 50}')
    assert train(tmp_path / "bad", *flags, "--sample-prompts", tmp_path / "p.jsonl").refused("p.jsonl: line 1", "50")


def test_diffusers_loads_the_export_and_gives_our_output(command, train, tmp_path, home):
    pytest.importorskip("peft", reason="needs the [reference] extra")
    import tiny_h3
    from test_h3_lora import attach

    width = halfbyte.load(home / "models/diffusion_models/denoiser.safetensors", device="cpu").info["text_width"]
    theirs = tiny_h3.make_model(text_width=width)
    denoiser = tiny_h3.save_as(theirs, "original", tmp_path)
    files = train(
        tmp_path / "run", *SMALL, "--alpha", 30, "--steps", 8, "--validate-every", 0, "--denoiser", denoiser
    ).json()["files"]
    case = tiny_h3.Case()
    case.inputs["text"] = tiny_h3.torch.randn(1, 6, width)
    base = case.their_velocity(theirs)
    for exported in files["diffusers"], files["comfyui"]:
        theirs = tiny_h3.make_model(text_width=width)
        attach(theirs, {exported: 1.0})
        expected = case.their_velocity(theirs)
        assert tiny_h3.distance(expected, base) > 0.05
        for path in files["diffusers"], files["comfyui"]:
            assert (
                tiny_h3.distance(case.our_velocity(command, tmp_path, denoiser, loras=[{"file": path}]), expected)
                <= 2e-5
            )


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM])
def test_a_stopped_run_resumes_to_the_same_bits(train, words, tmp_path, stop):
    flags = (*SMALL, "--accumulate", 3, "--save-every", 3, "--validate-every", 1000)
    broken = tmp_path / "broken"
    check = "import sys; from halfbyte import _cli; sys.modules['torch'] = None; sys.exit(_cli.main(sys.argv[1:]))"
    with subprocess.Popen([sys.executable, "-c", check, *words(broken, *flags, "--steps", 1000)]) as process:
        while not (broken / "log.jsonl").exists() or (broken / "log.jsonl").read_text().count("\n") < 5:
            assert process.poll() is None
            time.sleep(0.005)
        process.send_signal(stop)
    with safe_open(broken / "state.safetensors", "numpy") as state:
        header = json.loads(state.metadata()["halfbyte.train_state"])
    assert header["format_version"] == 1
    assert header["steps_done"] % 3 == 0 if stop == signal.SIGKILL else header["steps_done"] >= 4
    steps = header["steps_done"] + 4
    train(broken, "--resume", "--steps", steps).json()
    train(tmp_path / "whole", *flags, "--steps", steps).json()
    assert same_files(broken, tmp_path / "whole")
    assert log_of(broken) == log_of(tmp_path / "whole")


@pytest.mark.usefixtures("torch")
def test_two_ranks_equal_one_with_twice_the_accumulation(train, words, tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    flags = (*SMALL, "--steps", 4)
    done = subprocess.run(
        [*launcher, "--nproc-per-node=2", "-m", "halfbyte", *words(tmp_path / "two", "--json", *flags)],
        capture_output=True,
        text=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["world_size"] == 2
    train(tmp_path / "one", *flags, "--accumulate", 2).json()
    assert same_files(tmp_path / "two", tmp_path / "one")
    assert log_of(tmp_path / "two") == log_of(tmp_path / "one")


def test_a_run_is_neither_overwritten_nor_resumed_as_another(train, tmp_path, home):
    flags = (*SMALL, "--steps", 1, "--validate-every", 0)
    run = tmp_path / "run"
    assert "no checkpoint" in train(run, *flags, "--resume").stderr
    assert train(run, *flags).refused("--resume")
    assert train(run, "--resume", "--rank", 8).refused("--rank 4")
    assert train(run, "--resume", "--accumulate", 2).refused("1 clip(s) a step")
    fewer = shutil.copytree(home / "data", tmp_path / "data", ignore=shutil.ignore_patterns("more"))
    assert train(run, "--resume", data=fewer).refused("other data")
    state = run / "state.safetensors"
    save_file(load_file(state), tmp_path / "newer", {"halfbyte.train_state": '{"format_version": 2}'})
    (tmp_path / "newer").replace(state)
    assert train(run, "--resume").refused("format version 2")
    state.unlink()
    assert train(run, *flags).refused("lora.safetensors would be replaced")


ONE_STEP = (*SMALL, "--steps", 1, "--validate-every", 0)


def test_resume_goes_by_content(command, train, tmp_path, home):
    run, data = tmp_path / "run", shutil.copytree(home / "data", tmp_path / "data")
    train(run, *ONE_STEP, "--dtype", "bf16").json()
    assert command("synth", "h3-pipeline-tiny", "--layers", 2, "--seed", 5, "-o", tmp_path / "other").status == 0
    parts = {"denoiser": "diffusion_models", "text_encoder": "text_encoders", "video_vae": "vae", "audio_vae": "vae"}
    for part, folder in parts.items():
        other = tmp_path / f"other/{folder}/{part}.safetensors"
        assert train(run, "--resume", "--" + part.replace("_", "-"), other).refused("another " + part[:4])
    for flags in (("--qkv-order", "interleaved"), ("--dtype", "f32"), ("--precision", "w4a8")):
        assert train(run, "--resume", *flags).refused(f"started with {flags[0]}")
    (data / "still.txt").write_text("a llits")
    assert train(run, "--resume", data=data).refused("a caption has changed")
    (data / "still.txt").write_bytes(b"\xef\xbb\xbfa still\r\n")
    Image.new("RGB", (70, 40), "blue").save(data / "still.png")
    assert train(run, "--resume", data=data).refused("a clip has been")

    shutil.copyfile(home / "data/still.png", data / "still.png")
    moved = shutil.copyfile(home / "models/vae/video_vae.safetensors", tmp_path / "moved.safetensors")
    outcome = train(run, "--resume", "--steps", 2, "--video-vae", moved, data=data)
    assert (outcome.json()["run"]["dtype"], "0 to encode" in outcome.stderr) == ("bf16", True)


def test_cached_clips_depend_on_the_vaes_config_and_the_dtype(train, tmp_path, home):
    vae = shutil.copyfile(home / "models/vae/video_vae.safetensors", tmp_path / "vae.safetensors")
    flags = (*ONE_STEP, "--cache", tmp_path / "cache", "--video-vae", vae)
    train(tmp_path / "first", *flags).json()
    assert "3 to encode" in train(tmp_path / "bf16", *flags, "--dtype", "bf16").stderr
    (tmp_path / "config.json").write_text('{"norm_eps": 0.5}')
    assert "3 to encode" in train(tmp_path / "config", *flags).stderr


def test_a_longer_run_keeps_every_earlier_lora(train, tmp_path):
    train(tmp_path, *ONE_STEP).json()
    finished = (tmp_path / "lora.safetensors").read_bytes()
    (tmp_path / "steps").mkdir()
    (tmp_path / "steps/lora-000002.safetensors").write_text("another")
    train(tmp_path, "--resume", "--steps", 3, "--save-every", 2).json()
    kept = {path.stem: path.read_bytes() for path in (tmp_path / "steps").iterdir()}
    assert (kept.pop("lora-000001"), kept.pop("lora-000002"), [*kept]) == (finished, b"another", ["lora-000002-2"])
    save_file({"x": np.zeros(1)}, tmp_path / "lora.safetensors")
    assert train(tmp_path, "--resume", "--steps", 4).refused("lora.safetensors would be replaced")


@pytest.mark.parametrize("name", ["diffusers/pytorch_lora_weights.safetensors", "steps/lora-000001.safetensors"])
def test_neither_a_run_nor_the_probe_starts_over_a_lora(command, train, tmp_path, home, name):
    (tmp_path / name).parent.mkdir()
    save_file({"x": np.zeros(1)}, tmp_path / name, {"halfbyte.steps": "1"})
    assert train(tmp_path, *ONE_STEP).refused(name, "move it")
    assert train(tmp_path, *ONE_STEP, "--resume").refused(name, "move it")
    assert command("train", home / "models", "--probe", "-o", tmp_path).refused(name, "move it")


@pytest.mark.parametrize("name", ["log.jsonl", "report.json", "loss.svg"])
def test_another_programs_records_are_kept(command, train, tmp_path, home, name):
    (tmp_path / name).write_text('{"step": 1, "loss": 2}')
    assert train(tmp_path, *ONE_STEP).refused(name, "move it")
    assert command("train", home / "models", "--probe", "-o", tmp_path).refused(name, "move it")


@pytest.mark.parametrize("flags", [(), ("--resume",)])
def test_a_run_that_finished_while_this_one_encoded_is_kept(train, tmp_path, monkeypatch, flags):
    train(tmp_path / "quick", *ONE_STEP).json()
    encode = Encoder.encode

    def overtaken(encoder):
        shutil.copytree(tmp_path / "quick", tmp_path / "run")
        return encode(encoder)

    monkeypatch.setattr(Encoder, "encode", overtaken)
    assert train(tmp_path / "run", *SMALL, "--steps", 2, *flags).refused(str(tmp_path / "run"))
    assert same_files(tmp_path / "run", tmp_path / "quick")


def test_a_failure_in_a_step_keeps_the_steps_before_it(train, tmp_path, monkeypatch):
    add = records.Log.add

    def add_and_delete_the_cache(log, line):
        add(log, line)
        if line["step"] == 2:
            shutil.rmtree(tmp_path / "cache")

    monkeypatch.setattr(records.Log, "add", add_and_delete_the_cache)
    flags = (*ONE_STEP, "--steps", 3, "--cache", tmp_path / "cache")
    assert train(tmp_path / "run", *flags).refused("saved at step 2")
    assert "from step 2 to 3" in train(tmp_path / "run", *flags, "--resume").stderr


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_examples_hold_no_memory_map(train, tmp_path, home, monkeypatch):
    maps = []
    monkeypatch.setattr(records.Log, "add", lambda log, line: maps.append(Path("/proc/self/maps").read_text()))
    train(tmp_path, *ONE_STEP).json()
    assert f"{home}/cache/clips" not in maps[0]


def test_linked_folders_are_read_once_and_odd_suffixes_with_a_caption(tmp_path):
    for name in ("data/z/a.png", "data/z/a.heic", "data/tape.MTS", "data/code.ts", "elsewhere/b.png", "above.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
        if "code" not in name:
            (tmp_path / name).with_suffix(".txt").write_text("a caption")
    links = {"data/linked": "../elsewhere", "data/again": "z", "data/up": "..", "elsewhere/back": "../data"}
    for name, target in (links | {"data/unmounted": "../absent"}).items():
        (tmp_path / name).symlink_to(target)
    faults = []
    sources = data_folder.list_sources(tmp_path / "data", None, faults)
    assert [source.name for source in sources] == ["linked/b.png", "tape.MTS", "z/a.png"]
    assert faults == [f"{tmp_path}/data/unmounted is a link to ../absent, which does not exist"]


def test_held_out_clips_inside_the_data_are_not_trained_on(home):
    sources = data_folder.list_sources(home / "data", home / "data/more", [])
    held_out = {source.name: source.is_held_out for source in sources}
    assert held_out == {"still.png": False, "talk.mp4": False, "mute.MP4": True}


def test_the_probe_finds_the_denoiser_of_a_pipeline(command, tmp_path, home):
    report = command("train", home / "models", "--probe", "-o", tmp_path, "--json", "--device", "cpu").json()
    assert report["model"]["path"].endswith("denoiser.safetensors")


def test_clips_are_encoded_once_and_held_out_ones_are_not_trained_on(train, tmp_path, home):
    flags = (*SMALL, "--steps", 3, "--cache", tmp_path / "cache")
    (tmp_path / "held").mkdir()
    write_clip(tmp_path / "held/other.mp4").with_suffix(".txt").write_text("another")
    assert "3 to encode" in train(tmp_path / "first", *flags).stderr
    next((tmp_path / "cache/clips").rglob("*.safetensors")).write_bytes(b"cut short")
    outcome = train(tmp_path / "second", *flags, "--validation-data", tmp_path / "held")
    assert "4 clips and stills, 2 to encode" in outcome.stderr
    assert same_files(tmp_path / "first", tmp_path / "second")
    assert log_of(tmp_path / "first")[0] != log_of(tmp_path / "second")[0]


def test_every_bad_file_is_named_before_anything_is_encoded(train, tmp_path, home):
    data = shutil.copytree(home / "data", tmp_path / "data")
    (data / "cut.mp4").write_bytes((data / "talk.mp4").read_bytes()[:300])
    (data / "text.png").write_text("not a picture")
    Image.new("RGB", (20, 64)).save(data / "thin.jpg")
    for name in ("cut", "text", "thin"):
        (data / f"{name}.txt").write_text("a caption")
    (data / "still.txt").unlink()
    (data / "talk.txt").write_text(" \n")
    outcome = train(tmp_path / "run", *SMALL, "--cache", tmp_path / "cache", data=data)
    assert outcome.refused("cut.mp4", "text.png", "thin.jpg is 20x64", "still.png has no caption", "talk.txt is empty")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data"]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--rank", 0), "--rank"),
        (("--guidance", 0.5), "--guidance"),
        (("--width", 100), "96"),
        (("--block", 1), "--probe"),
    ],
)
def test_bad_settings_are_refused(train, tmp_path, flags, named):
    assert train(tmp_path, *flags).refused(named)


@pytest.mark.parametrize(("seconds", "count"), [(0.1, 1), (0.25, 5), (0.85, 5), (0.92, 22)])
def test_short_clips_round_down(tmp_path, seconds, count):
    assert len(media.read(write_clip(tmp_path / "a.mp4", seconds=seconds), LIMITS).frames) == count


def test_reading_stops_at_the_next_frame_once_a_clip_is_not_wanted(tmp_path):
    answers = iter([True] * 4)
    clip = media.read(write_clip(tmp_path / "a.mp4", seconds=1), LIMITS, lambda: next(answers, False))
    assert len(clip.frames) == 5


@pytest.mark.parametrize(
    ("size", "canvas"),
    [((640, 640), (64, 64)), ((1280, 320), (128, 32)), ((40, 70), (32, 64)), ((1920, 1080), (96, 32))],
)
def test_pictures_shrink_to_the_grid(tmp_path, size, canvas):
    Image.new("L", size).save(tmp_path / "a.png")
    assert media.read(tmp_path / "a.png", LIMITS).frames.shape == (1, canvas[1], canvas[0], 3)


@pytest.mark.parametrize("sound", [(16000, "mono"), (44100, "stereo"), (48000, "stereo")])
def test_any_sound_becomes_32_khz_stereo_in_step_with_the_frames(tmp_path, sound):
    waveform = media.read(write_clip(tmp_path / "a.mp4", seconds=1, sound=sound, sound_from=0.25), LIMITS).sound
    assert waveform.shape == (2, 29334)
    assert np.argmax(np.abs(waveform[0]) > 0.25) == pytest.approx(8000, abs=64)
    tone = waveform[:, 12000:28000]
    assert np.abs(np.fft.rfft(tone)).argmax(axis=1).tolist() == [220, 220]
    np.testing.assert_allclose(tone.std(axis=1), 0.5 / np.sqrt(2), rtol=0.05)
