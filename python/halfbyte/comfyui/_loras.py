"""Spells ComfyUI's weight patches as the LoRA files that they came from, for the engine to bind as side branches."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from halfbyte._core import Error

# What each place in an adapter's `weights` holds. The engine refuses, by name, those that are no side branch.
_SUFFIXES = {
    "lora": "lora_up.weight lora_down.weight alpha lora_mid.weight dora_scale reshape_weight",
    "lokr": "lokr_w1 lokr_w2 alpha lokr_w1_a lokr_w1_b lokr_w2_a lokr_w2_b lokr_t2 dora_scale",
}


class Lora(NamedTuple):
    name: str
    strength: float
    tensors: dict[str, Tensor]


def loras_of(
    patches: Mapping[str, Sequence[Any]], weights: Mapping[str, Tensor], files: Sequence[Sequence[object]] = ()
) -> list[Lora]:
    """`patches` are a ModelPatcher's, for these `weights`. `files` has those that each loader added, in their order.

    A LoRA has its loader's number. It comes in parts if it patches a weight twice, or at two strengths.
    """
    numbers = {id(patch): number for number, file in enumerate(files, 1) for patch in file}
    groups: dict[tuple[int, float, int], dict[str, Tensor]] = {}
    for key, stack in patches.items():
        earlier: Counter[object] = Counter()
        for strength, patch, base_strength, offset, function in stack:
            if base_strength != 1 or isinstance(patch, list):
                _refuse(key, "a merge of two models")
            if function is not None:
                _refuse(key, "a patch that passes through a function")
            if isinstance(patch, tuple) and len(patch) == 2 and patch[0] == "set":
                strength = 1.0  # as in ComfyUI
            if strength == 0:
                continue
            tensors = _spelled(key, patch)
            if offset is not None:
                tensors = _widened(key, tensors, offset, len(weights[key]))
            origin = (numbers.get(id(patch), len(files) + 1), strength)
            earlier[origin] += 1
            groups.setdefault((*origin, earlier[origin]), {}).update(tensors)
    parts: Counter[int] = Counter()
    loras = []
    for (number, strength, _), tensors in sorted(groups.items()):
        parts[number] += 1
        loras.append(Lora(f"LoRA {number}" + f", part {parts[number]}" * (parts[number] > 1), strength, tensors))
    return loras


def _refuse(key: str, what: str) -> NoReturn:
    raise Error(f"{key} has {what}, which halfbyte cannot run as a side branch. Remove that patch, or use UNETLoader")


def _spelled(key: str, patch: Any) -> dict[str, Tensor]:
    if isinstance(patch, tuple):
        kind, values = ("diff", patch) if len(patch) == 1 else patch
        if kind not in ("diff", "set") or (len(values) > 1 and values[1].get("pad_weight")):
            _refuse(key, "a padded difference" if kind == "diff" else f"a patch of the type {kind}")
        module, _, part = key.rpartition(".")
        suffix = f"set_{part}" if kind == "set" else "diff_b" if part == "bias" else "diff"
        return {f"{module if part in ('weight', 'bias') else key}.{suffix}": _readable(values[0])}
    suffixes = _SUFFIXES.get(getattr(patch, "name", ""), "").split()
    if not suffixes or len(suffixes) != len(patch.weights):
        _refuse(key, f"an adapter of the type {getattr(patch, 'name', type(patch).__name__)}")
    parts = zip(suffixes, patch.weights, strict=True)
    return {f"{key.removesuffix('.weight')}.{suffix}": _readable(part) for suffix, part in parts if part is not None}


def _readable(values: Any) -> Tensor:
    tensor = torch.as_tensor(values).detach().cpu().contiguous()
    return tensor.float() if tensor.element_size() == 1 else tensor


def _widened(key: str, tensors: dict[str, Tensor], offset: Sequence[int], rows: int) -> dict[str, Tensor]:
    """Packs that load diffusers' q, k and v patch a third of a layer's outputs each."""
    axis, start, length = offset
    up = f"{key.removesuffix('.weight')}.lora_up.weight"
    if axis != 0 or up not in tensors or len(tensors[up]) != length or not 0 <= start <= rows - length:
        _refuse(key, f"a patch of its slice {tuple(offset)}")
    return tensors | {up: torch.nn.functional.pad(tensors[up], (0, 0, start, rows - start - length))}
