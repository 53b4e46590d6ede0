"""Checkpoints in each dialect, built and read byte by byte with NumPy alone, and the weights that they stand for."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

LAYER = "model.layers.0.mlp.down_proj"
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_BYTES = np.arange(256)
_MAGNITUDES = np.where(_BYTES & 0x78, (8 + _BYTES % 8) * 2.0 ** ((_BYTES >> 3 & 15) - 10), _BYTES % 8 * 2.0**-9)
E4M3 = np.where(_BYTES % 128 == 127, np.nan, np.where(_BYTES < 128, _MAGNITUDES, -_MAGNITUDES))
E5M2 = (_BYTES.astype(np.uint16) << 8).view(np.float16)
_NUMPY_TYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": "<u2",
    "I32": "<i4",
    "U32": "<u4",
    "I64": "<i8",
    "I16": "<i2",
    "I8": "i1",
}

Tensors = dict[str, tuple[str, np.ndarray]]


def write_tensors(path: Path, tensors: Tensors, metadata: dict[str, str] | None = None) -> None:
    """In the order given, with nothing aligned."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    data = b""
    for name, (dtype, values) in tensors.items():
        shape = [*values.shape[:-1], 2 * values.shape[-1]] if dtype == "F4" else values.shape
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_file(path: Path) -> tuple[Tensors, dict[str, str] | None]:
    """With its metadata."""
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    header = json.loads(raw[8:start])
    metadata = header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        values = np.frombuffer(raw[start + begin : start + end], _NUMPY_TYPES.get(entry["dtype"], "u1"))
        tensors[name] = (entry["dtype"], values.reshape(entry["shape"]))
    return tensors, metadata


def read_tensors(folder: Path) -> Tensors:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in read_file(path)[0].items()}


def f32(values: Any) -> tuple[str, np.ndarray]:
    return "F32", np.array(values, np.float32)


def marker(**settings: Any) -> tuple[str, np.ndarray]:
    return "U8", np.frombuffer(json.dumps(settings).encode(), np.uint8)


def pack(codes: np.ndarray, high_first: bool = False) -> np.ndarray:
    even, odd = codes[..., ::2], codes[..., 1::2]
    return even << 4 | odd if high_first else odd << 4 | even


def pad(values: np.ndarray, rows: int, cols: int) -> np.ndarray:
    """With zeros, to multiples of `rows` and `cols`."""
    return np.pad(values, [(0, 0)] * (values.ndim - 2) + [(0, -values.shape[-2] % rows), (0, -values.shape[-1] % cols)])


def swizzle(scales: np.ndarray) -> np.ndarray:
    padded = pad(scales, 128, 4)
    tiles = padded.reshape(-1, 4, 32, padded.shape[-1] // 4, 4)
    return tiles.transpose(0, 3, 2, 1, 4).reshape(padded.shape)


@dataclass
class Sample:
    """One layer: its tensors by suffix, what stands beside them, and its weights in float64."""

    weight: np.ndarray
    tensors: Tensors
    files: dict[str, Any] = field(default_factory=dict)
    metadata: dict[str, str] = field(default_factory=dict)
    extra: Tensors = field(default_factory=dict)  # by full name
    layer: str = LAYER

    def having(self, **changes: tuple[str, np.ndarray] | None) -> "Sample":
        """Adds or replaces the tensors of those suffixes; None removes one."""
        merged = self.tensors | {f".{suffix}": tensor for suffix, tensor in changes.items()}
        self.tensors = {suffix: tensor for suffix, tensor in merged.items() if tensor is not None}
        return self

    def configured(self, **settings: Any) -> "Sample":
        self.files = {"config.json": {"quantization_config": settings}} if settings else {}
        return self

    def write(self, folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        named = {self.layer + suffix: tensor for suffix, tensor in self.tensors.items()}
        write_tensors(folder / "model.safetensors", named | self.extra, self.metadata)
        for name, content in self.files.items():
            (folder / name).write_text(json.dumps(content))
        return folder


def random_bytes(low: int, high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng([low, high, *shape]).integers(low, high, shape, np.uint8)


def nvfp4(shape=(40, 96), *, scale=0.0123, high_first=False, swizzled=False, rows_padded_to=1) -> Sample:
    """Under ModelOpt's names, with no config. Block scales take every byte but NaN."""
    codes, scales = random_bytes(0, 16, *shape), random_bytes(0, 127, *shape[:-1], shape[-1] // 16)
    weight = E2M1[codes] * E4M3[scales].repeat(16, -1) * np.float32(scale)
    tensors = {
        ".weight": ("U8", pad(pack(codes, high_first), rows_padded_to, 1)),
        ".weight_scale": ("F8_E4M3", swizzle(scales) if swizzled else scales),
        ".weight_scale_2": f32(scale),
    }
    return Sample(weight, tensors)


def mxfp4(shape=(40, 96), exponents=(115, 130)) -> Sample:
    codes, scales = random_bytes(0, 16, *shape), random_bytes(*exponents, *shape[:-1], shape[-1] // 32)
    weight = E2M1[codes] * 2.0 ** (scales.repeat(32, -1) - 127.0)
    return Sample(weight, {".weight": ("U8", pack(codes)), ".weight_scale": ("U8", scales)})


def eight_bit(dtype: str, scales: Any, shape=(40, 96)) -> Sample:
    """`scales` broadcast over the matrix."""
    codes = random_bytes(0, 124, *shape) | random_bytes(0, 2, *shape) << 7
    values = {"F8_E4M3": E4M3[codes], "F8_E5M2": E5M2[codes], "I8": codes.view(np.int8)}[dtype].astype(np.float64)
    return Sample(values * f32(scales)[1], {".weight": (dtype, codes), ".weight_scale": f32(scales)})


def renamed(sample: Sample, **names: str) -> Sample:
    """`weight="_blocks"` gives the tensor `.weight` that suffix."""
    sample.tensors = {names.get(suffix[1:], suffix): tensor for suffix, tensor in sample.tensors.items()}
    return sample


def modelopt(shape=(40, 96), **options: Any) -> Sample:
    return nvfp4(shape, **options).configured(quant_method="modelopt", quant_algo="NVFP4")


def compressed_tensors(shape=(40, 96)) -> Sample:
    sample = renamed(nvfp4(shape, scale=1 / 81), weight=".weight_packed")
    return sample.having(weight_scale_2=None, weight_global_scale=f32([81])).configured(
        quant_method="compressed-tensors", format="nvfp4-pack-quantized"
    )


def comfy(shape=(48, 96), **options: Any) -> Sample:
    sample = nvfp4(shape, high_first=True, swizzled=True, rows_padded_to=16, **options)
    return sample.having(comfy_quant=marker(format="nvfp4"))


def fused(rows=(20, 20), scales=(0.01, 0.1)) -> Sample:
    sample = modelopt((sum(rows), 96), scale=1).having(weight_scale_2=f32(scales))
    sample.weight *= np.repeat(f32(scales)[1], rows)[:, None]
    return sample


def fp8_blocks(suffix: str, dtype: str) -> Sample:
    sample = eight_bit("F8_E4M3", 1, (136, 272)).configured(quant_method="fp8", weight_block_size=[128, 128])
    exponents = random_bytes(115, 130, 2, 3)
    scales = 2.0 ** (exponents - 127.0)
    sample.weight *= np.kron(scales, np.ones((128, 128)))[:136, :272]
    return sample.having(**{"weight_scale": None, suffix: f32(scales) if dtype == "F32" else (dtype, exponents)})


def mxfp8(swizzled: bool) -> Sample:
    sample, scales = eight_bit("F8_E4M3", 1, (64, 96)), random_bytes(115, 130, 64, 3)
    sample.weight *= 2.0 ** (scales.repeat(32, -1) - 127.0)
    if swizzled:
        return sample.having(weight_scale=("U8", swizzle(scales)), comfy_quant=marker(format="mxfp8"))
    return sample.having(weight_scale=("F8_E8M0", scales)).configured(quant_method="modelopt", quant_algo="MXFP8")


def convrot() -> Sample:
    sample = eight_bit("I8", np.linspace(0.01, 0.02, 40)[:, None])
    small = np.array([[1, 1, 1, -1], [1, 1, -1, 1], [1, -1, 1, 1], [-1, 1, 1, 1]])
    sample.weight = (sample.weight.reshape(40, -1, 16) @ np.kron(small, small) / 4).reshape(40, -1)
    return sample.having(
        comfy_quant=marker(format="int8_tensorwise", params={"convrot": True, "convrot_groupsize": 16})
    )


def old_comfy_fp8() -> Sample:
    sample = renamed(eight_bit("F8_E4M3", 0.3), weight_scale=".scale_weight").having(scale_input=f32(0.5))
    sample.extra = {"model.scaled_fp8": ("F8_E4M3", np.zeros(0, np.uint8))}
    return sample


def deepseek_mxfp4() -> Sample:
    sample = renamed(mxfp4(), weight_scale=".scale").configured(quant_method="fp8", weight_block_size=[128, 128])
    return sample.having(weight=("I8", sample.tensors[".weight"][1]), scale=("F8_E8M0", sample.tensors[".scale"][1]))


def gpt_oss(blocks: str = "_blocks", scales: str = "_scales") -> Sample:
    sample = mxfp4((3, 40, 96)).configured(quant_method="mxfp4")
    sample.having(weight=("U8", sample.tensors[".weight"][1].reshape(3, 40, 3, 16)))
    sample.layer = "model.layers.0.mlp.experts.down_proj"
    return renamed(sample, weight=blocks, weight_scale=scales)


def comfy_stack() -> Sample:
    sample = comfy((3, 48, 96), scale=1).having(weight_scale_2=f32([0.5, 2, 7]))
    sample.weight *= np.array([0.5, 2, 7])[:, None, None]
    return sample


def modelopt_stack() -> Sample:
    sample = modelopt((3, 40, 96))
    for suffix in ("weight", "weight_scale"):
        dtype, values = sample.tensors[f".{suffix}"]
        sample.having(**{suffix: (dtype, values.swapaxes(1, 2))})
    return renamed(sample, weight="", weight_scale="_weight_scale", weight_scale_2="_weight_scale_2")


def mlx(sample: Sample, mode: str) -> Sample:
    codes, scales = (sample.tensors[suffix][1] for suffix in (".weight", ".weight_scale"))
    sample.tensors = {".weight": ("U32", codes.view("<u4")), ".scales": ("U8", scales)}
    sample.files = {"config.json": {"quantization": {"bits": int(mode[-1]), "mode": mode}}}
    return sample


def auto_round(sample: Sample, data_type: str) -> Sample:
    return sample.configured(quant_method="auto-round", bits=4, data_type=data_type, extra_config={"a": {"bits": 16}})


ROW_SCALES = np.linspace(0.01, 0.02, 40)[:, None]

# Name: (builder, dialect, format).
SAMPLES = {
    "modelopt": (modelopt, "modelopt", "nvfp4"),
    "modelopt, ragged": (lambda: modelopt((131, 2896)), "modelopt", "nvfp4"),
    "modelopt, two global scales": (fused, "modelopt", "nvfp4"),
    "modelopt, mxfp4": (lambda: mxfp4().configured(quant_algo="W4A8_MXFP4_FP8"), "modelopt", "mxfp4"),
    "modelopt, fp8": (lambda: eight_bit("F8_E4M3", [0.3]).configured(quant_algo="FP8"), "modelopt", "fp8"),
    "modelopt, mxfp8": (lambda: mxfp8(False), "modelopt", "mxfp8"),
    "modelopt, stack": (modelopt_stack, "modelopt", "nvfp4"),
    "compressed-tensors": (compressed_tensors, "compressed-tensors", "nvfp4"),
    "compressed-tensors, mxfp4": (lambda: renamed(mxfp4(), weight=".weight_packed"), "compressed-tensors", "mxfp4"),
    "compressed-tensors, fp8": (
        lambda: eight_bit("F8_E4M3", ROW_SCALES).configured(quant_method="compressed-tensors"),
        "compressed-tensors",
        "fp8",
    ),
    "compressed-tensors, int8": (
        lambda: eight_bit("I8", ROW_SCALES).configured(quant_method="compressed-tensors"),
        "compressed-tensors",
        "int8",
    ),
    "comfy": (lambda: comfy((272, 80)), "comfy", "nvfp4"),
    "comfy, padded": (lambda: comfy((40, 96)).having(bias=f32(np.arange(40))), "comfy", "nvfp4"),
    "comfy, stack": (comfy_stack, "comfy", "nvfp4"),
    "comfy, e5m2": (lambda: eight_bit("F8_E5M2", 0.3).having(comfy_quant=marker(format="float8_e5m2")), "comfy", "fp8"),
    "comfy, mxfp8": (lambda: mxfp8(True), "comfy", "mxfp8"),
    "comfy, convrot": (convrot, "comfy", "int8"),
    "comfy, old fp8": (old_comfy_fp8, "comfy", "fp8"),
    "quark": (lambda: nvfp4().having(input_scale_2=f32(0.1)).configured(quant_method="quark"), "quark", "nvfp4"),
    "quark, mxfp4": (lambda: mxfp4().configured(quant_method="quark"), "quark", "mxfp4"),
    "auto-round": (lambda: auto_round(compressed_tensors(), "nv_fp"), "compressed-tensors", "nvfp4"),
    "auto-round, mxfp4": (
        lambda: auto_round(renamed(mxfp4(), weight=".weight_packed"), "mx_fp"),
        "compressed-tensors",
        "mxfp4",
    ),
    "mlx, mxfp4": (lambda: mlx(mxfp4(), "mxfp4"), "mlx", "mxfp4"),
    "mlx, nvfp4": (lambda: mlx(nvfp4(scale=1), "nvfp4"), "mlx", "nvfp4"),
    "mlx, mxfp8": (lambda: mlx(mxfp8(False), "mxfp8"), "mlx", "mxfp8"),
    "gpt-oss": (gpt_oss, "gpt-oss", "mxfp4"),
    "gpt-oss, original names": (lambda: gpt_oss(".blocks", ".scales"), "gpt-oss", "mxfp4"),
    "deepseek, mxfp4": (deepseek_mxfp4, "deepseek", "mxfp4"),
    "deepseek, fp8": (lambda: fp8_blocks("scale", "F8_E8M0"), "deepseek", "fp8"),
    "deepseek, fp8 with f32 scales": (lambda: fp8_blocks("weight_scale_inv", "F32"), "deepseek", "fp8"),
}


def trace_layer(command, model: Path, layer: str, x: np.ndarray, *flags: str, **options: Any) -> dict[str, np.ndarray]:
    """`weight` and `y` of one layer, as halfbyte reads it."""
    case = model.parent / "case"
    case.mkdir(exist_ok=True)
    options = {"layer": layer, **options}
    order = ["weight", "y", *(["act_global_scale"] if "precision" in options else [])]
    job = {"family": "linear", "model": f"../{model.name}", "order": order, "options": options}
    (case / "case.json").write_text(json.dumps(job))
    write_tensors(case / "inputs.safetensors", {"x": f32(x)})
    outcome = command("trace", case, "-o", case / "trace.safetensors", *flags)
    assert outcome.status == 0, outcome.stderr
    return {name: values for name, (_, values) in read_tensors(case).items()}


def weight_of(command, model: Path, sample: Sample, *flags: str) -> np.ndarray:
    """The sample's layer as halfbyte reads it from `model`, with all its experts."""
    x = np.ones((1, sample.weight.shape[-1]))
    if sample.weight.ndim == 2:
        return trace_layer(command, model, sample.layer, x, *flags)["weight"]
    experts = range(len(sample.weight))
    return np.stack([trace_layer(command, model, sample.layer, x, *flags, expert=e)["weight"] for e in experts])
