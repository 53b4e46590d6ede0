"""A second runtime, in NumPy, for one H3 block or one Llama or Qwen3 layer. It makes mistakes on request."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from checkpoint_files import E2M1, E4M3, Tensors, f32, marker, pack, swizzle, write_tensors

ROWS, HIDDEN, FFN, TIME_WIDTH = 40, 128, 192, 8
SEGMENTS = np.array([[0, 6, 1], [6, 16, 5], [16, ROWS, 0]])
CAPTURED = ["norm2", "fc1", "activated", "fc2"]
ACTIVATIONS = {
    "silu": lambda x: x / (1 + np.exp(-np.maximum(x, -80))),
    "gelu": lambda x: x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2,
    "relu": lambda x: np.maximum(x, 0),
}
_SMALL = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])
_ROTATION = np.kron(_SMALL, _SMALL) / 4


def bf16(values: np.ndarray) -> np.ndarray:
    bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view(np.float32)


def nearest(grid: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Rounds magnitudes to an ascending grid, with ties to the even index."""
    middles = (grid[1:] + grid[:-1]) / 2
    low, high = (np.searchsorted(middles, np.abs(values), side) for side in ("left", "right"))
    return np.copysign(grid[np.where(low % 2, high, low)], values).astype(np.float32)


def to_nvfp4(x: np.ndarray, rounded: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """By a reciprocal, as GPU kernels do."""
    scale = rounded(np.abs(x).max(keepdims=True) / np.float32(2688)).item()
    blocks = x.reshape(len(x), -1, 16)
    step = np.float32(scale) * nearest(E4M3[:127], np.abs(blocks).max(-1, keepdims=True) / np.float32(6) / scale)
    return (nearest(E2M1[:8], blocks * (1 / np.where(step == 0, np.inf, step))) * step).reshape(x.shape)


def to_int8(x: np.ndarray) -> np.ndarray:
    blocks = x.reshape(len(x), -1, 32)
    largest = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-30))
    codes = np.rint(blocks.astype(np.float64) * (np.float32(127) / largest))
    return (codes * (largest / 127)).reshape(x.shape).astype(np.float32)


@dataclass
class Layer:
    codes: np.ndarray
    scales: np.ndarray
    scale: float
    smoothing: np.ndarray | None = None
    is_rotated: bool = False

    def tensors(self, name: str) -> Tensors:
        if self.is_rotated:
            settings = marker(format="int8_tensorwise", convrot=True, convrot_groupsize=16)
            stored = {"weight": ("I8", self.codes), "weight_scale": f32(self.scale), "comfy_quant": settings}
        else:
            stored = {"weight": ("U8", pack(self.codes, True)), "weight_scale": ("F8_E4M3", swizzle(self.scales))}
            stored |= {"weight_scale_2": f32(self.scale), "comfy_quant": marker(format="nvfp4")}
        if self.smoothing is not None:
            stored["pre_quant_scale"] = f32(self.smoothing)
        return {f"{name}.{suffix}": tensor for suffix, tensor in stored.items()}


class Model:
    def __init__(self, family: str, folder: Path) -> None:
        self.family, self._random = family, np.random.default_rng(list(family.encode()))
        self.is_h3 = family == "h3"
        self.heads, self.key_heads, self.head_dim = {"h3": (2, 2, 96), "llama": (4, 4, 32), "qwen3": (4, 2, 64)}[family]
        self.prefix = "blocks.0." if self.is_h3 else "layers.0."
        self.mixed, self.projected = ("mixed", "attention") if self.is_h3 else ("attention", "attention_out")
        self.stages = ["norm1", "qkv", "q", "k", self.mixed, self.projected, *CAPTURED, "out"]
        sizes = {"norm1": HIDDEN, "norm2": HIDDEN, "q": self.head_dim, "k": self.head_dim}
        self.gains = {name: bf16(self._random.normal(1, 0.2, size)) for name, size in sizes.items()}
        queries, keys = self.heads * self.head_dim, self.key_heads * self.head_dim
        fused = [[queries, keys, keys], [FFN, FFN]]
        qkv, fc1 = ([sum(parts)] for parts in fused) if self.is_h3 else fused
        self.layers = {
            "qkv": [self._layer(rows, HIDDEN, 1 + 0.04 * part) for part, rows in enumerate(qkv)],
            self.projected: [self._layer(HIDDEN, queries, is_rotated=family == "qwen3")],
            "fc1": [self._layer(rows, HIDDEN, 1 + 0.05 * part) for part, rows in enumerate(fc1)],
            "fc2": [self._layer(HIDDEN, FFN)],
        }
        self.layers["fc2"][0].smoothing = bf16(self._random.uniform(0.7, 1.4, FFN))
        self.table = self._random.normal(size=(2, TIME_WIDTH)).astype(np.float32)
        self.adaln = bf16(self._random.normal(0, 0.15, (18 * HIDDEN, TIME_WIDTH)))
        folder.mkdir(parents=True)
        self.path = folder / "model.safetensors"
        write_tensors(self.path, self._h3_tensors() if self.is_h3 else self._language_tensors(folder))

    def _layer(self, rows: int, cols: int, size: float = 1, is_rotated: bool = False) -> Layer:
        scales = self._random.integers(0x30, 0x40, (rows, cols // 16), np.uint8)
        if is_rotated:
            codes = self._random.integers(-127, 128, (rows, cols), np.int8)
            return Layer(codes, scales, float(np.float32(1 / 73 / math.sqrt(cols))), is_rotated=True)
        codes = self._random.integers(16, size=(rows, cols), dtype=np.uint8)
        return Layer(codes, scales, float(np.float32(size / 3.4 / math.sqrt(cols))))

    def _h3_tensors(self) -> Tensors:
        tensors = {"adaln_t_table": f32(self.table), "blocks.0.adaln_proj.linear.weight": f32(self.adaln)}
        tensors["blocks.0.adaln_proj.linear.bias"] = f32(np.zeros(18 * HIDDEN))
        for name, gain in zip(["norm1", "norm2", "attn.q_norm", "attn.k_norm"], self.gains.values(), strict=True):
            tensors[f"blocks.0.{name}.weight"] = f32(gain)
        names = ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"]
        for name, [layer] in zip(names, self.layers.values(), strict=True):
            tensors |= layer.tensors(f"blocks.0.{name}")
        return tensors

    def _language_tensors(self, folder: Path) -> Tensors:
        config = {"model_type": self.family, "vocab_size": 8, "hidden_size": HIDDEN, "intermediate_size": FFN}
        config |= {"num_hidden_layers": 1, "num_attention_heads": self.heads, "num_key_value_heads": self.key_heads}
        config |= {"head_dim": self.head_dim, "rms_norm_eps": 1e-5, "rope_theta": 10000}
        (folder / "config.json").write_text(json.dumps(config))
        norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
        kept = zip(norms[: 2 if self.family == "llama" else 4], self.gains.values(), strict=False)
        tensors = {f"model.layers.0.{name}.weight": f32(gain) for name, gain in kept}
        names = [f"self_attn.{part}" for part in "qkvo"] + [f"mlp.{part}" for part in ("gate", "up", "down")]
        for name, layer in zip(names, (part for parts in self.layers.values() for part in parts), strict=True):
            tensors |= layer.tensors(f"model.layers.0.{name}_proj")
        return tensors


@dataclass
class Run:
    """One pass on inputs drawn from `seed`, with the mistake `kind` at `stage`. `size` is that of a small fault."""

    model: Model
    seed: int
    dtype: str = "f32"
    precision: str = "w4a16"
    stage: str = ""
    kind: str = ""
    size: float = 0.03
    inputs: dict[str, np.ndarray] = field(default_factory=dict)
    stages: dict[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        random, model = np.random.default_rng(self.seed), self.model
        # Rows and channels differ in size, as real ones do.
        sizes = random.lognormal(0, 0.5, (ROWS, 1)) * random.lognormal(0, 0.4, HIDDEN)
        x = bf16(random.normal(size=(ROWS, HIDDEN)) * sizes)
        vectors = np.array([0, 0, 1, 0, 0, 1], np.float32)
        angles = np.arange(ROWS)[:, None] * 10000.0 ** -(np.arange(0, model.head_dim, 2) / model.head_dim)
        self.inputs = {"embedded": x}
        if model.is_h3:
            times, places = np.array([0.25, 0.5], np.float32), random.uniform(0, 8, (ROWS, 3))
            self.inputs = {"position_ids": places, "timesteps": times, "segments": SEGMENTS, "hidden": x}
            table = (model.table[0] + times[:, None] * (model.table[1] - model.table[0])) @ model.adaln.T
            rows = np.repeat(SEGMENTS[:, 2], SEGMENTS[:, 1] - SEGMENTS[:, 0])
            vectors = self._round(table).reshape(6, 6, HIDDEN)[rows].transpose(1, 0, 2)
            angles = (places[:, :, None] * 10000.0 ** -(np.arange(16) / 16)).reshape(ROWS, 48)
        self._random = random
        qkv = self._linear("qkv", self._name("norm1", self._modulated(x, "norm1", *vectors[:2])))
        q, k, v = np.split(qkv, np.cumsum([model.heads, model.key_heads]) * model.head_dim, 1)
        mixed = self._attend(self._turned("q", q, angles), self._turned("k", k, angles), v)
        x = self._round(x + self._round(vectors[2] * self._linear(model.projected, self._name(model.mixed, mixed))))
        fc1 = self._linear("fc1", self._name("norm2", self._modulated(x, "norm2", *vectors[3:5])))
        gate, value = np.split(fc1, 2, 1)[:: -1 if self._makes("activated", "swapped") else 1]
        function = ACTIVATIONS.get(self.kind if self.stage == "activated" else "", ACTIVATIONS["silu"])
        activated = self._name("activated", self._round(function(gate)) * value)
        self._name("out", x + self._round(vectors[5] * self._linear("fc2", activated)))

    def write(self, path: Path, stages: list[str] | None = None) -> Path:
        types = {"float32": "F32", "float64": "F64", "int64": "I64"}
        named = self.inputs | {self.model.prefix + name: self.stages[name] for name in stages or self.model.stages}
        write_tensors(path, {name: (types[values.dtype.name], values) for name, values in named.items()})
        return path

    def _round(self, values: np.ndarray) -> np.ndarray:
        return bf16(values) if self.dtype == "bf16" else np.asarray(values, np.float32)

    def _makes(self, stage: str, kind: str) -> bool:
        return (self.stage, self.kind) == (stage, kind)

    def _name(self, stage: str, values: np.ndarray) -> np.ndarray:
        values = np.array(values, np.float32)
        if stage == self.stage and self.kind == "factor":
            values *= 1 + self.size
        if self._makes(stage, "rows"):
            values[self._random.choice(ROWS, 3, replace=False)] *= 1 + self.size
        if self._makes(stage, "blocks"):
            blocks = values.reshape(ROWS, -1, 16)
            blocks[:, self._random.choice(blocks.shape[1], 2, replace=False)] *= 1 + self.size
        self.stages[stage] = self._round(values)
        return self.stages[stage]

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        return self._round(self._round(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)) * self.model.gains[name])

    def _modulated(self, x: np.ndarray, name: str, shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
        return self._round(self._norm(x, name) * self._round(1 + scale)) + shift

    def _turned(self, stage: str, x: np.ndarray, angles: np.ndarray) -> np.ndarray:
        x = x.reshape(ROWS, -1, self.model.head_dim)
        x = x.copy() if self.model.family == "llama" else self._norm(x, stage)
        cos, sin = (self._round(function(angles))[:, None] for function in (np.cos, np.sin))
        pairs = angles.shape[1]
        first, second = np.arange(2 * pairs).reshape(2, -1)
        if self.kind == "rope":
            first, second = 2 * first, 2 * first + 1
        a, b = x[..., first], x[..., second]
        x[..., first] = self._round(a * cos) - self._round(b * sin)
        x[..., second] = self._round(b * cos) + self._round(a * sin)
        return self._name(stage, x.reshape(ROWS, -1))

    def _attend(self, q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
        model = self.model
        q, k, v = (x.reshape(ROWS, -1, model.head_dim).transpose(1, 0, 2) for x in (q, k, v))
        k, v = (x.repeat(model.heads // model.key_heads, 0) for x in (k, v))
        logits = self._round(self._round(q @ k.transpose(0, 2, 1)) / math.sqrt(model.head_dim))
        weights = np.exp(logits - logits.max(-1, keepdims=True)) * (1 if model.is_h3 else np.tri(ROWS))
        return (self._round(weights / weights.sum(-1, keepdims=True)) @ v).transpose(1, 0, 2).reshape(ROWS, -1)

    def _linear(self, stage: str, x: np.ndarray) -> np.ndarray:
        kind, parts = self.kind if stage == self.stage else "", self.model.layers[stage]
        largest = max(part.scale for part in parts)
        y = np.hstack([self._product(x, part, kind, largest) for part in parts])
        if kind == "swapped":
            y = np.roll(y, FFN, 1)
        if kind == "qkv":
            y = y.reshape(ROWS, -1, 3, self.model.head_dim).transpose(0, 2, 1, 3).reshape(ROWS, -1)
        return self._name(stage, y)

    def _product(self, x: np.ndarray, layer: Layer, kind: str, largest: float) -> np.ndarray:
        if layer.is_rotated:
            rotated = x if kind == "rotation" else (x.reshape(-1, 16) @ _ROTATION).reshape(x.shape)
            return self._round(rotated) @ (layer.codes * layer.scale).T
        if layer.smoothing is not None and kind != "smoothing":
            x = self._round(x * layer.smoothing)
        codes = layer.codes.reshape(-1, 2)[:, ::-1].reshape(layer.codes.shape) if kind == "nibbles" else layer.codes
        scales = swizzle(layer.scales)[: len(codes), : codes.shape[1] // 16] if kind == "swizzle" else layer.scales
        scales = E4M3[scales].astype(np.float32)
        scale = np.float32({"inverted": 1 / layer.scale, "shared": largest}.get(kind, layer.scale))
        precision = {"quantised": "w4a4", "unquantised": "w4a16"}.get(kind, self.precision)
        if precision == "w4a16":  # as ComfyUI decodes, with three roundings
            return x @ self._round(E2M1[codes] * self._round(self._round(scale) * scales).repeat(16, 1)).T
        x = to_nvfp4(x, self._round) if precision == "w4a4" else to_int8(x)
        return x @ (E2M1[codes] * (scale * scales).repeat(16, 1)).T
