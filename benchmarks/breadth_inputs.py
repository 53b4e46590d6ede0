"""The inputs of `breadth.py`. No kernel was tuned on these models or sizes. Each file is written when first needed."""

import json
import random
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from common import layers_of, synthesize
from PIL import Image
from safetensors.torch import save_file
from serving_common import FIRST_WORD, with_word_tokenizer

Clip = tuple[int, int, int]  # width, height and frames
LORA_RANK = 32
EXAMPLES = 4
CAMERA = (1920, 1080)


@dataclass(frozen=True)
class Size:
    language: str  # the words of `synth`, as is `pipeline`
    prompt_tokens: int
    new_tokens: int
    long_tokens: int
    pipeline: str
    clip: Clip
    training_clip: Clip


SIZES = {
    "cpu": {
        "small": Size("smollm2-135m", 70, 40, 2500, "h3-pipeline-tiny", (224, 160, 22), (128, 96, 22)),
        "large": Size("qwen3-30b-a3b --layers 3", 330, 50, 5000, "h3-pipeline --layers 1", (96, 64, 22), (64, 64, 5)),
    },
    "cuda": {
        "small": Size("qwen3-0.6b", 70, 150, 11_000, "h3-pipeline", (480, 288, 22), (320, 320, 22)),
        "large": Size("qwen3-30b-a3b --layers 12", 1300, 300, 37_000, "h3-pipeline", (960, 544, 73), (640, 384, 39)),
    },
}


@dataclass
class Inputs:
    folder: Path
    size: Size
    examples: Path
    comfyui: Path | None
    outputs: Path = Path()

    @contextmanager
    def with_outputs(self) -> Iterator[None]:
        with tempfile.TemporaryDirectory(dir=self.folder) as outputs:
            self.outputs = Path(outputs)
            yield

    def run_example(self, name: str, *words: object) -> str:
        command = [self.examples / name, *map(str, words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def language_model(self, format: str = "nvfp4") -> Path:
        """With a tokenizer in which each id is a word."""
        path = self._path(self.size.language, format)
        if not path.exists():
            with_word_tokenizer(self._synthesize(self.size.language, f"{format}-weights", "--to", format), path)
        return path

    def language_lora(self) -> Path:
        """On attention, and on the MLP unless it has experts."""
        path = self._path(self.size.language, "lora")
        if not path.exists():
            factors = {}
            for layer in layers_of(self.language_model()):
                if layer["name"].endswith("_proj") and ".experts." not in layer["name"]:
                    name = f"base_model.model.{layer['name']}"
                    factors[f"{name}.lora_A.weight"] = torch.randn(LORA_RANK, layer["cols"]) / layer["cols"] ** 0.5
                    factors[f"{name}.lora_B.weight"] = torch.randn(layer["rows"], LORA_RANK) / 100
            path.mkdir()
            save_file(factors, path / "adapter_model.safetensors")
            (path / "adapter_config.json").write_text(json.dumps({"r": LORA_RANK, "lora_alpha": LORA_RANK}))
        return path

    def pipeline(self) -> Path:
        return self._synthesize(self.size.pipeline, "models")

    def denoiser(self) -> Path:
        return self.pipeline() / "diffusion_models/denoiser.safetensors"

    def h3_lora(self) -> Path:
        words = self.size.pipeline.replace("h3-pipeline-tiny", "h3-tiny-lora").replace("h3-pipeline", "h3-lora")
        return self._synthesize(words, "lora.safetensors")

    def captioned(self, suffix: str) -> Path:
        """A folder of a camera's stills (.jpg) or clips (.mp4), named by number."""
        path = self.folder / f"captioned{suffix.replace('.', '-')}"
        if not path.exists():
            made = Path(tempfile.mkdtemp(dir=self.outputs))
            for index in range(EXAMPLES):
                (write_still if suffix == ".jpg" else write_clip)(made / f"{index}{suffix}", index)
                (made / f"{index}.txt").write_text(f"A slow pan over pattern number {index}.")
            shutil.move(made, path)
        return path

    def _path(self, words: str, ending: str) -> Path:
        return self.folder / f"{words.replace(' --layers ', '-')}-{ending}"

    def _synthesize(self, words: str, ending: str, *flags: str) -> Path:
        preset, *more = words.split()
        return synthesize(preset, self._path(words, ending), *more, *flags)


def random_ids(count: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(FIRST_WORD, 40_000), k=count)


def as_text(ids: list[int]) -> str:
    return " ".join(f"w{token_id}" for token_id in ids)


def clip_options(clip: Clip) -> dict[str, int]:
    return dict(zip(("width", "height", "frames"), clip, strict=True))


def as_flags(**options: object) -> list[str]:
    return [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]


def pattern(width: int, height: int, seed: int) -> Image.Image:
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 40, width // 40, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_still(path: Path, seed: int) -> None:
    pattern(*CAMERA, seed).save(path)


def write_clip(path: Path, seed: int, frames: int = 75, rate: int = 30, sample_rate: int = 48_000) -> None:
    import av

    width, height = CAMERA
    wide = np.asarray(pattern(width + 4 * frames, height, seed))
    noise = np.random.default_rng(seed).normal(0, 0.1, (2, frames * sample_rate // rate)).astype(np.float32)
    with av.open(path, "w") as clip:
        video = clip.add_stream("libx264", rate=rate, width=width, height=height, options={"preset": "veryfast"})
        audio = clip.add_stream("aac", rate=sample_rate, layout="stereo")
        for left in range(0, 4 * frames, 4):
            clip.mux(video.encode(av.VideoFrame.from_ndarray(wide[:, left : left + width].copy())))
        sound = av.AudioFrame.from_ndarray(noise, format="fltp", layout="stereo")
        sound.sample_rate, sound.pts = sample_rate, 0
        clip.mux([*video.encode(None), *audio.encode(sound), *audio.encode(None)])
