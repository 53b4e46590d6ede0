"""The floors of `breadth.py`: this machine's rates, and the bytes and arithmetic that each model's passes need."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from common import layers_of, seconds
from cpu_common import MemoryReader, processor_name
from safetensors import safe_open
from torch.utils.flop_counter import FlopCounterMode
from vae_torch import TorchDecoder, TorchEncoder

GB = 10**9
OPEN_GPU = """import ctypes
cuda = ctypes.CDLL("libcuda.so.1")
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0) == 0
"""


class Machine:
    """Each method gives seconds."""

    def __init__(self, device: str, folder: Path) -> None:
        self.device = device
        on_gpu = device == "cuda"
        self.host_start = self._best(lambda: subprocess.run([sys.executable, "-c", "import numpy"], check=True))
        self.start = self.host_start
        self._read = self._stream = MemoryReader(len(os.sched_getaffinity(0))).bytes_per_second()
        data, file = torch.ones(GB // 2, dtype=torch.uint8, pin_memory=on_gpu), folder / "written"
        self._write = data.nbytes / self._best(lambda: write_through(file, data))
        self._load = data.nbytes / self._best(data.cuda if on_gpu else data.clone)
        side = 8192 if on_gpu else 2048
        matrix = torch.randn(side, side, device=device, dtype=torch.bfloat16 if on_gpu else torch.float32)
        self._compute = 2 * side**3 / self._best(lambda: matrix @ matrix)
        if on_gpu:
            self.start = self._best(lambda: subprocess.run([sys.executable, "-c", OPEN_GPU], check=True))
            values = torch.ones(GB, device=device)
            self._stream = values.nbytes / self._best(values.sum)

    def __str__(self) -> str:
        name = torch.cuda.get_device_name() if self.device == "cuda" else processor_name()
        rates = {"reading": self._read, "writing": self._write, "loading": self._load, "streaming": self._stream}
        listed = ", ".join(f"{what} {rate / GB:.1f}" for what, rate in rates.items())
        return f"{name}: {listed} GB/s; {self._compute / 1e12:.2f} TFLOP/s; a start takes {self.start:.2f} s"

    def read(self, *paths: Path) -> float:
        return size_of(*paths) / self._read

    def write(self, *paths: Path) -> float:
        return size_of(*paths) / self._write

    def load(self, *paths: Path) -> float:
        """Into memory of the device's own."""
        return size_of(*paths) / self._load

    def fetch(self, size_bytes: int) -> float:
        return size_bytes / self._load

    def run(self, flops: float, streamed_bytes: float = 0) -> float:
        return max(flops / self._compute, streamed_bytes / self._stream)

    def _best(self, work: Callable[[], object]) -> float:
        def finished() -> None:
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()

        return min(seconds(finished) for _ in range(3))


def write_through(path: Path, data: torch.Tensor) -> None:
    with path.open("wb") as file:
        file.write(data.numpy().data)
        os.fsync(file.fileno())
    path.unlink()


def size_of(*paths: Path) -> int:
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def weights_of(model: Path, word: str) -> int:
    """In the linear layers whose names hold `word`."""
    layers = layers_of(model)
    return sum(layer["rows"] * layer["cols"] for layer in layers if word in layer["name"])


class LanguageFloors:
    """For a Llama or a Qwen3, whose tokens take their experts at random."""

    def __init__(self, machine: Machine, model: Path) -> None:
        self._machine = machine
        config = json.loads((model / "config.json").read_text())
        self._chosen = config.get("num_experts_per_tok", 1) / config.get("num_experts", 1)
        self._layers = [layer for layer in layers_of(model) if ".layers." in layer["name"]]
        self.vocabulary, self.depth = config["vocab_size"], config["num_hidden_layers"]
        self._head = self.vocabulary * config["hidden_size"]
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        self._pair_flops = 4 * self.depth * config["num_attention_heads"] * head_dim
        self._cached_bytes = 4 * self.depth * config["num_key_value_heads"] * head_dim

    def forward(self, tokens: int, *, after: int = 0, sequences: int = 1, scored: int = 1) -> float:
        rows = tokens * sequences
        flops = sequences * (2 * self._head * scored + self._pair_flops * tokens * (after + tokens / 2))
        size = 2 * self._head * (scored > 0) + self._cached_bytes * sequences * (after + tokens)
        for layer in self._layers:
            share = self._chosen if ".experts." in layer["name"] else 1
            flops += 2 * rows * share * layer["rows"] * layer["cols"]
            size += (1 - (1 - share) ** rows) * layer["bytes"]
        return self._machine.run(flops, size)

    def answer(self, prompt: int, new: int, sequences: int = 1) -> float:
        step = self.forward(1, after=prompt + new // 2, sequences=sequences)
        return self.forward(prompt, sequences=sequences) + (new - 1) * step


class DenoiserFloors:
    def __init__(self, machine: Machine, model: Path) -> None:
        self._machine = machine
        layers = [layer for layer in layers_of(model) if layer["name"].startswith("blocks.")]
        self._weights = sum(layer["rows"] * layer["cols"] for layer in layers if "adaln" not in layer["name"])
        self._head_channels = sum(layer["cols"] for layer in layers if layer["name"].endswith("out_proj"))
        self._bytes = sum(layer["bytes"] for layer in layers)

    def step(self, rows: int) -> float:
        return self._machine.run(2 * rows * self._weights + 4 * rows**2 * self._head_channels, self._bytes)


class VaeFloors:
    """PyTorch counts the video VAE's arithmetic, on tensors without values."""

    def __init__(self, machine: Machine, model: Path) -> None:
        self._machine = machine
        with safe_open(model, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        self._tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}

    def decode(self, width: int, height: int, frames: int) -> float:
        latents = torch.empty(24, 7, height // 16, width // 16, device="meta")
        chunk = self._counted(lambda: list(TorchDecoder(self._tensors, torch.float32).decode(latents, 999)))
        return chunk * max(frames // 17, 1 / 7)

    def encode(self, width: int, height: int, frames: int) -> float:
        pixels = torch.empty(frames, height, width, 3, device="meta")
        return self._counted(lambda: TorchEncoder(self._tensors, torch.float32).moments(pixels, 999))

    def _counted(self, work: Callable[[], object]) -> float:
        with FlopCounterMode(display=False) as counter:
            work()
        return self._machine.run(counter.get_total_flops())
