"""References and guides, from files to the denoiser."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

import halfbyte
from halfbyte import _core
from halfbyte._media.medium import Medium
from halfbyte._video import references
from tiny_video import CLIP, FILES, hub, models, noise, own_models, video, write_clip, write_sound

__all__ = ["hub", "models", "own_models", "video"]  # fixtures
RULE = [32, 64, 64 * 128]  # the grid, the short side and the most pixels
SMALL = ("--reference-size", 64)


@pytest.fixture
def setup_step():
    pytest.importorskip("diffusers", reason="needs the [reference] extra")
    from diffusers.modular_pipelines.minimax_h3.before_encoder import MiniMaxH3Ref2VASetupStep

    return MiniMaxH3Ref2VASetupStep


@pytest.fixture
def read(monkeypatch):
    """The frames and the sound that a file gives as a reference."""
    monkeypatch.setattr(_core, "Media", lambda frames, sound: (frames, sound))
    return lambda path, frames: references.read_reference(Medium(path, "", 32000), frames, RULE, 96)


@pytest.fixture
def both(own_models):
    """A ComfyUI folder with both denoisers."""
    shutil.copy(own_models / FILES["denoiser"], own_models / "diffusion_models/a_ref2va.safetensors")
    Image.fromarray(noise(50, 70)).save("a.png")
    return own_models


@pytest.mark.parametrize("size", [(50, 70), (333, 101), (96, 96), (120, 80), (400, 100)])
def test_a_picture_is_resized_as_in_diffusers(setup_step, read, size):
    from diffusers.image_processor import VaeImageProcessor
    from diffusers.modular_pipelines.minimax_h3.references import MiniMaxH3ImageReference

    image = Image.fromarray(noise(*size))
    image.save("a.png")
    state = SimpleNamespace(references=[MiniMaxH3ImageReference(image=image)], width=32, height=32, num_frames=22)
    step = setup_step()
    step.get_block_state, step.set_block_state = lambda _: state, lambda *_: None
    sizes = {"canvas_multiple": 32, "vae_frames_per_chunk": 17, "vae_latents_per_chunk": 5, "fps": 24}
    config, resizer = SimpleNamespace(reference_image_short_edge=96), VaeImageProcessor()
    step(SimpleNamespace(**sizes, min_duration=0, max_duration=15, config=config, image_processor=resizer), None)
    assert np.array_equal(read("a.png", 22)[0][0], state.normalized_references[0].image)


@pytest.mark.parametrize(("rate", "count"), [(24, 30), (30, 25), (25, 50), (60, 41), (12, 9), (16, 13)])
def test_a_clip_gets_the_frames_of_diffusers(setup_step, read, rate, count):
    frames = noise(count, 40, 90)
    write_clip("a.mkv", frames, rate=rate)
    expected = setup_step._normalize_video_condition(frames, rate, 39, *RULE, 24.0)
    assert np.array_equal(read("a.mkv", 39)[0], expected)


@pytest.mark.parametrize(
    ("rate", "channels", "seconds"), [(44100, 2, 1.5), (48000, 1, 0.3), (8000, 2, 1), (32000, 1, 2)]
)
def test_a_sound_is_cut_and_resampled_as_in_diffusers(setup_step, read, torch, rate, channels, seconds):
    pytest.importorskip("torchaudio", reason="diffusers resamples with it")
    sound = write_sound("a.wav", rate, channels, seconds)
    expected = setup_step._normalize_audio_condition(torch.from_numpy(sound), rate, 32000, 22 / 24)
    np.testing.assert_allclose(read("a.wav", 22)[1], expected, atol=2e-5)  # torchaudio's filter is float32


@pytest.mark.parametrize("rate", [8000, 44100, 96000])
def test_resampling_keeps_a_tone_and_removes_what_the_new_rate_cannot_hold(rate):
    def tone(hertz, rate):
        return np.sin(2 * np.pi * hertz * np.arange(rate) / rate)[None]

    sound = tone(440, rate) + (tone(30000, rate) if rate > 60000 else 0)
    ours = _core.resample(sound.astype(np.float32), rate, 32000)
    np.testing.assert_allclose(ours[:, 100:-100], tone(440, 32000)[:, 100:-100], atol=3e-3)  # the window's ripple


def test_references_choose_their_denoiser_and_each_one_counts(video, both, device):
    write_sound("a.wav", 44100, 1, 0.5)
    Image.fromarray(noise(64, 64)).save("b.jpg")
    latents = []
    for files in (["a.png"], ["a.png", "b.jpg"], ["b.jpg", "a.png"], ["a.png", "a.wav"]):
        flags = [word for file in files for word in ("--reference", file)]
        outcome = video(*flags, *SMALL, "--device", device, model=both)
        assert outcome.json()["parts"]["denoiser"].endswith("a_ref2va.safetensors")
        assert "by its name" not in outcome.stderr
        latents.append(load_file("clip.latents.safetensors")["video"].tobytes())
    assert len(set(latents)) == len(latents)
    assert "not for references" in video("--reference", "a.png", *SMALL).stderr


def test_a_batch_and_python_switch_denoisers_and_keep_their_loras(command, video, both):
    command("synth", "h3-tiny-lora", "--layers", 2, "-o", both / "loras/style.safetensors")
    entry = {"prompt": "<Picture 1>", "references": ["a.png"], "reference_size": 64}
    Path("p.json").write_text(json.dumps([entry, {"prompt": "b"}]))
    clips = video("--prompts", "p.json", "--lora", "style:0.5", model=both).json()["clips"]
    assert [Path(clip["parts"]["denoiser"]).stem for clip in clips] == ["a_ref2va", "denoiser"]

    pipeline = halfbyte.load(both, lora={"style": 0.5}, threads=1)
    options = {"references": [Image.open("a.png")], "reference_size": 64, **CLIP}
    for loras, is_same in (({"style": 0.5}, True), ({}, False)):
        pipeline.denoiser.set_loras(loras)
        made = pipeline.video("<Picture 1>", output="python.mp4", **options)
        assert np.array_equal(*(load_file(one["latents"])["video"] for one in (made, clips[0]))) == is_same
    assert pipeline.video("b", **CLIP)["parts"] == pipeline.parts


def test_only_the_denoiser_for_references_is_fetched(video, models, both, hub):
    hub.files = {str(path.relative_to(both)): path for path in both.rglob("*.*")}
    video("--reference", "a.png", *SMALL, "--tokenizer", models / "tokenizer", model="a/b").json()
    assert [path.name for path in (hub.snapshot / "diffusion_models").iterdir()] == ["a_ref2va.safetensors"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["a.png"] * 10, "at most 9 pictures"),
        (["a.mkv"] * 4, "at most 3 clips"),
        (["a.png"] + ["a.wav"] * 4, "at most 3 sounds"),
        (["a.png"] * 9 + ["a.mkv"] * 2 + ["a.wav"] * 2, "at most 12 references"),
        (["a.wav"], "--soundtrack"),
        (["wide.png"], "wide.png is 170x40"),
        (["absent.png"], "absent.png: no such file"),
        (["notes.txt"], "notes.txt cannot be read"),
    ],
)
def test_limits_are_checked_before_any_download(video, files, words):
    Image.new("RGB", (40, 40)).save("a.png")
    Image.new("RGB", (170, 40)).save("wide.png")
    write_clip("a.mkv", noise(3, 32, 32))
    write_sound("a.wav", 8000, 1, 0.1)
    Path("notes.txt").write_text("a cat")
    assert video(*(word for file in files for word in ("--reference", file)), model="a/b").refused(words)


def test_guides_count_from_either_end_and_must_fit(video):
    Image.fromarray(noise(50, 70)).save("a:b.png")
    write_clip("a.mkv", noise(7, 32, 32), sound=np.zeros((2, 9000), np.float32))

    def latents(*guides):
        video("--frames", 22, *(word for guide in guides for word in ("--guide", guide))).json()
        return load_file("clip.latents.safetensors")["video"].tobytes()

    assert latents("a:b.png:19") == latents("a:b.png:-3")
    assert len({latents("a:b.png"), latents("a:b.png:1"), latents("a:b.png:1", "a.mkv:17")}) == 3
    assert video("--frames", 22, "--guide", "a.mkv:18").refused("a guide of 5 frames at frame 18")
    assert video("--guide", "a.mkv:soon").refused("'soon' is no frame number")


@pytest.mark.skipif(not os.environ.get("HALFBYTE_COMFYUI"), reason="needs ComfyUI: set HALFBYTE_COMFYUI to its folder")
@pytest.mark.parametrize("reference", [[], [("video", (2, 2, 4), 3)]])
def test_guides_give_the_velocity_of_comfyui_s_model(command, tmp_path, device, reference):
    import tiny_h3

    case = tiny_h3.Case([("3", (1, 4, 6), 0), ("11", (2, 4, 6), 2), ("1", None, 3), *reference])
    model = tiny_h3.save_as(tiny_h3.make_model(), "single", tmp_path)
    ours = case.our_velocity(command, tmp_path, model, "--device", device)
    script = Path(__file__).parents[1] / "comfyui/stock_velocity.py"
    subprocess.run([sys.executable, script, tmp_path / "case", "theirs.safetensors"], check=True)
    theirs = tiny_h3.files.load_file("theirs.safetensors")
    assert tiny_h3.distance(ours, tiny_h3.joined(theirs["video"], theirs["audio"])) <= 2e-5  # float32 on both sides
