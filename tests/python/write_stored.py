"""Writes one small file of each stored format into stored/VERSION, for later releases to open.

Run it once for each release that changes a format, and never change what an earlier release wrote.
"""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import save_file

import halfbyte
from halfbyte import _cli, _core
from tiny_language import write_case

STORED = Path(__file__).parent / "stored"
LAYER = "model.layers.0.mlp.down_proj"
# From float64: in float32, the last bit of such a power depends on the processor, and it moves the sine by 3%.
WEIGHT = np.sin(np.arange(32 * 128) ** 1.5).astype(np.float32).reshape(32, 128)
ROWS = np.cos(np.arange(2 * 128)).astype(np.float32).reshape(2, 128)
CHECKPOINTS = {
    "modelopt": ("--dialect", "modelopt"),
    "compressed-tensors": ("--dialect", "compressed-tensors"),
    "comfy": ("--dialect", "comfy"),
    "quark": ("--dialect", "quark", "--to", "mxfp4"),
    "paroquant": ("--to", "paro-mxfp4", "--steps", 2),
}
CLIP = ("--width", 32, "--height", 32, "--frames", 5, "--device", "cpu", "--threads", 1)


def run(*words: object) -> None:
    assert _cli.main([str(word) for word in words]) == 0


def write_product_case(folder: Path, model: Path) -> None:
    write_case(folder, {"family": "linear", "model": str(model), "options": {"layer": LAYER}, "order": ["y"]}, x=ROWS)


def write_sources(folder: Path) -> tuple[object, ...]:
    """What the files were made from. Returns the words of the training run, but for its output and its steps."""
    run("synth", "h3-pipeline-tiny", "--layers", 1, "-o", folder / "h3")
    for name in ("data", "dense"):
        (folder / name).mkdir()
    Image.new("RGB", (32, 32), "orange").save(folder / "data/still.png")
    (folder / "data/still.txt").write_text("orange")
    save_file({f"{LAYER}.weight": WEIGHT}, folder / "dense/model.safetensors")
    (folder / "dense/config.json").write_text("{}")
    write_product_case(folder / "case", folder / "dense")
    settings = ("--rank", 1, "--learning-rate", 0.01, "--warmup-steps", 0, "--validate-every", 0)
    return "train", folder / "h3", "--data", folder / "data", "--cache", folder / "cache", *settings, *CLIP


def write_release(scratch: Path, target: Path) -> None:
    target.mkdir(parents=True)
    run(*write_sources(scratch), "-o", scratch / "run", "--steps", 1)
    for name in ("state.safetensors", "lora.safetensors", "diffusers/pytorch_lora_weights.safetensors"):
        shutil.copy(scratch / "run" / name, target)
    run("sample", scratch / "h3", "-o", target / "latents.safetensors", "--steps", 1, "--text-tokens", 2, *CLIP)
    run("trace", scratch / "case", "-o", target / "trace.safetensors")
    for dialect, flags in CHECKPOINTS.items():
        run("convert", scratch / "dense", "-o", target / dialect, *flags)
    packed, *_ = _core.FrameworkWeights(str(target / "paroquant"), _core.LoadOptions(device="cpu")).packed([LAYER])
    save_file({"weight": np.from_dlpack(packed)}, target / "state_dict.safetensors")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write_release(Path(folder), STORED / halfbyte.__version__)
