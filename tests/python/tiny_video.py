"""The tiny synthetic pipeline, and `halfbyte video` on it. A test module imports the fixtures that it uses."""

import shutil
import wave
from types import SimpleNamespace

import av
import huggingface_hub
import numpy as np
import pytest
from huggingface_hub.utils import filter_repo_objects

from halfbyte import _cli

CLIP = {"width": 64, "height": 32, "frames": 5, "steps": 1}
FLAGS = [word for name, value in CLIP.items() for word in (f"--{name}", value)]
FILES = {
    "denoiser": "diffusion_models/denoiser.safetensors",
    "text_encoder": "text_encoders/text_encoder.safetensors",
    "video_vae": "vae/video_vae.safetensors",
    "audio_vae": "vae/audio_vae.safetensors",
    "tokenizer": "tokenizer",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("comfy") / "models"
    assert _cli.main(["synth", "h3-pipeline-tiny", "--layers", "2", "-o", str(folder)]) == 0
    (folder / "text_encoders/preprocessor_config.json").write_text('{"min_pixels": 1024}')
    return folder


@pytest.fixture
def own_models(models, tmp_path):
    return shutil.copytree(models, tmp_path / "models")


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """No test here reaches the Hub or the user's cache. `hub.files` maps the names that it serves to local files."""
    state = SimpleNamespace(files={}, snapshot=tmp_path / "snapshot")

    def download(repository, revision, allow_patterns, ignore_patterns):
        if not state.files:
            raise ConnectionError("offline")
        for name in filter_repo_objects(state.files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
            (state.snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(state.files[name], state.snapshot / name)
        return str(state.snapshot)

    def model_info(self, repository, revision, files_metadata):
        listed = [SimpleNamespace(rfilename=name, size=path.stat().st_size) for name, path in state.files.items()]
        return SimpleNamespace(siblings=listed)

    def open_remote(path, mode, **how):
        return state.files[path.partition("@snapshot/")[2]].open(mode)

    monkeypatch.setitem(vars(huggingface_hub), "HfFileSystem", lambda: SimpleNamespace(open=open_remote))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return state


@pytest.fixture
def video(command, models):
    """Runs the command on a small clip. Later flags win."""

    def run(*words, model=models):
        source = [] if {"--prompt", "--prompts", "--decode"} & set(words) else ["--prompt", "a cat"]
        usual = ["-o", "clip.y4m", "--json", "--threads", 1]
        return command("video", model, *source, *FLAGS * ("--decode" not in words), *usual, *words)

    return run


def noise(*shape):
    """uint8 pixels of that shape."""
    return np.random.default_rng(shape).integers(0, 256, (*shape, 3), dtype=np.uint8)


def write_clip(path, frames, *, rate=24, sound=None):
    """A Matroska file without loss. `sound` is float32 [2, samples] at 32 kHz."""
    with av.open(str(path), "w") as container:
        video = container.add_stream("ffv1", rate=rate, width=frames.shape[2], height=frames.shape[1], pix_fmt="bgr0")
        audio = None if sound is None else container.add_stream("pcm_f32le", rate=32000, layout="stereo")
        for pixels in [*frames, None]:
            container.mux(video.encode(None if pixels is None else av.VideoFrame.from_ndarray(pixels)))
        if audio:
            frame = av.AudioFrame.from_ndarray(sound, format="fltp", layout="stereo")
            frame.sample_rate, frame.pts = 32000, 0
            container.mux(audio.encode(frame) + audio.encode(None))


def write_sound(path, rate, channels, seconds):
    """Noise in a 16-bit WAV. Returns it as float32 [channels, samples]."""
    samples = np.random.default_rng(rate).integers(-9000, 9000, (round(rate * seconds), channels), dtype=np.int16)
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    return np.ascontiguousarray(samples.T / np.float32(32768))
