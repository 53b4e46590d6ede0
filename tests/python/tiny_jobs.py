"""The commands that write files, on tiny models."""

from pathlib import Path

import numpy as np
from PIL import Image

from halfbyte import _cli
from tiny_language import write_case, write_model

CLIP = ["--width", "32", "--height", "32", "--frames", "5", "--steps", "1"]
ON_CPU = ["--device", "cpu", "--threads", "1"]


def write_inputs(home: Path) -> Path:
    write_model(home / "model")
    write_case(home / "case", {"family": "lm", "model": "../model", "order": ["logits"]}, input_ids=np.arange(9))
    for preset, name in [("h3-pipeline-tiny", "models"), ("h3-tiny-lora", "lora.safetensors")]:
        assert _cli.main(["synth", preset, "--layers", "1", "-o", str(home / name)]) == 0
    (home / "data").mkdir()
    Image.new("RGB", (32, 32), "orange").save(home / "data/still.png")
    (home / "data/still.txt").write_text("an orange\n")
    return home


def job(name: str, home: Path, output: Path) -> list[str]:
    training = ["--rank", 2, "--save-every", 1, "--validate-every", 0, "--cache", home / "cache"]
    words = {
        "convert": [home / "model", "--threads", 1],
        "synth": ["h3-tiny", "--layers", 1, "--threads", 1],
        "trace": [home / "case", *ON_CPU],
        "sample": [home / "models", *CLIP, *ON_CPU, "--text-tokens", 3],
        "video": [home / "models", *CLIP, *ON_CPU, "--prompt", "a", "--no-cache"],
        "train": [home / "models", *CLIP, *ON_CPU, "--data", home / "data", *training],
    }[name]
    return [str(word) for word in (name, *words, "-o", output)]


def contents(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
