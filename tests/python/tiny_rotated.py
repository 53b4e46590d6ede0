"""A tiny Llama whose layers take ParoQuant's rotations and split between two ranks, and its quantised forms."""

from pathlib import Path
from typing import Any

import numpy as np

import checkpoint_files as files
import tiny_language as tiny
from halfbyte import _cli
from test_paroquant import draw_rotation

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
FORMS = {
    "modelopt": ["--to", "nvfp4", "--dialect", "modelopt"],
    "compressed-tensors": ["--to", "nvfp4", "--dialect", "compressed-tensors"],
    "comfy": ["--to", "nvfp4", "--dialect", "comfy"],
    "quark": ["--to", "mxfp4", "--dialect", "quark"],
    "paroquant": ["--to", "paro-mxfp4"],
}


def write(folder: Path, form: str, *flags: str, **changes: Any) -> Path:
    base = tiny.write_model(folder / "base", **SIZES | {"architectures": ["LlamaForCausalLM"]} | changes)
    words = ["convert", base, "-o", folder / form, *FORMS[form], *flags]
    if form == "paroquant":
        words += ["--rotations", _write_rotations(base)]
    assert _cli.main(list(map(str, words))) == 0
    return folder / form


def _write_rotations(base: Path) -> Path:
    weights, tensors = tiny.read_weights(base), {}
    for seed, layer in enumerate(name.removesuffix(".weight") for name in sorted(weights)):
        if layer.endswith(("_proj", "in_proj_qkv", "in_proj_z")):
            drawn = draw_rotation(weights[f"{layer}.weight"].shape[1], seed=seed)
            tensors |= {f"{layer}.{name}": tensor for name, tensor in drawn.items()}
    sample = files.Sample(np.zeros(0), {}, extra=tensors).configured(quant_method="paroquant", group_size=128)
    return sample.write(base.parent / "rotations")
