"""Lets ComfyUI's block patches, such as H3's ControlNet, stand around the engine's blocks."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from halfbyte._core import Error
from halfbyte._velocity import BlockWrapper
from halfbyte.comfyui._attention import name_of, sparse_node_of

_TAGS = {"video": 0, "text": 1, "audio": 2}


def block_patches(options: Mapping[str, Any], blocks: int) -> dict[int, Any]:
    """By block. Raises for the other patches in a call's options, which no part of the engine would call."""
    for place, patches in options.get("patches", {}).items():
        if patches:
            raise Error(f"halfbyte cannot run {name_of(patches[0])}, a patch of the model's {place}. Remove its node")
    found = {}
    for group, patches in options.get("patches_replace", {}).items():
        for place, patch in patches.items():
            if group == "dit" and place[0] == "single_block":
                continue  # H3 has none, and the skip layer guidance nodes name some by default
            if group != "dit" or place not in [("double_block", index) for index in range(blocks)]:
                raise Error(f"halfbyte cannot run {name_of(patch)}, a patch of {group} {place}. Remove its node")
            if not sparse_node_of(patch):
                found[place[1]] = patch
    return found


def modulation_runs(segments: list[tuple[int, int, str]], indices: Tensor, text_tags: Tensor, device: Any) -> list[Any]:
    """(start, stop, AdaLN row), given each token's index among the distinct timesteps.

    A masked stream has a row for each token.
    """
    runs: list[Any] = []
    for start, stop, role in segments:
        rows = len(_TAGS) * indices[start:stop] + (text_tags if role == "text" else _TAGS[role.partition("_")[0]])
        values, counts = rows.unique_consecutive(return_counts=True)
        if role != "text" and len(values) > 1:
            runs.append((start, stop, rows.to(device)))
            continue
        stops = start + counts.cumsum(0)
        runs += zip((stops - counts).tolist(), stops.tolist(), values.tolist(), strict=True)
    return runs


def wrapper(patches: Mapping[int, Any], shared: dict[str, Any]) -> BlockWrapper:
    """`shared` is what a patch gets beside the hidden rows."""

    def wrap(index: int, rows: Any, run: Callable[[], None]) -> None:
        if index not in patches:
            return run()
        hidden = torch.from_dlpack(rows)

        def original_block(given: Mapping[str, Any]) -> dict[str, Tensor]:
            changed = [key for key in ("t_emb", "mod_segments", "rope_freqs") if given[key] is not shared[key]]
            if given.get("attention") is not None and not sparse_node_of(given["attention"]):
                changed.append("attention")
            if given["transformer_options"].get("optimized_attention_override") is not override:
                changed.append("attention override")
            if changed or given["img"].shape != hidden.shape:
                raise Error(
                    f"halfbyte cannot run {name_of(patches[index])}, which changes block {index}'s "
                    f"{' and '.join(changed) or 'tokens'}. Remove its node"
                )
            return {"img": _run_on(given["img"], hidden, run)}

        shared["transformer_options"]["block_index"] = index
        override = shared["transformer_options"].get("optimized_attention_override")
        result = patches[index]({"img": hidden, **shared}, {"original_block": original_block})["img"]
        if result is not hidden:
            hidden.copy_(result)
        return None

    return wrap


def _run_on(rows: Tensor, hidden: Tensor, run: Callable[[], None]) -> Tensor:
    """ComfyUI's block works in place on whatever it is given, and the engine's only on `hidden`."""
    if rows.data_ptr() == hidden.data_ptr():
        run()
        return rows
    kept = hidden.clone()
    hidden.copy_(rows)
    run()
    rows.copy_(hidden)
    hidden.copy_(kept)
    return rows
