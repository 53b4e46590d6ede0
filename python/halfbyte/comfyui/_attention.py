"""Which of halfbyte's attentions a call gets, from the loader's choices and the workflow's attention nodes.

Those nodes leave only closures in a call's options, so their settings are read from there. One that is not recognised
is refused.
"""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from halfbyte._core import Error


@dataclass(frozen=True)
class Choices:
    """The loader's."""

    attention: str = "auto"
    sparse: str = "auto"
    sol_tau: float = 1.0
    vsa_sparsity: float = 0.8


class Attention(NamedTuple):
    mode: str
    sparse: dict[str, Any]  # options of `H3Model.velocity`
    notes: list[str]
    window: Any = None  # the sparse node's settings, if they say which steps stay dense


def name_of(patch: object) -> str:
    named = patch if hasattr(patch, "__qualname__") else type(patch)
    return f"{getattr(named, '__qualname__', '')} of {named.__module__}"


def sparse_node_of(function: object) -> Any:
    """The settings of the Model Sparse Attention node that made `function`, or None."""
    settings = _closure(function).get("patch")
    return settings if type(settings).__name__ == "SparseAttnPatch" else None


def choose(
    choices: Choices, override: object, backends: Mapping[object, str], has_gates: bool, declared: float | None
) -> Attention:
    """`override` is the call's "optimized_attention_override", and `backends` gives our mode for ComfyUI's functions.

    `declared` is the VSA sparsity that the checkpoint names.
    """
    node, notes = sparse_node_of(override), []
    while sparse_node_of(override):
        override = _closure(override)["previous"]
    backend = _closure(override).get("optimized_attention", override)
    if override is not None and backend not in backends:
        raise Error(
            f"halfbyte cannot run the attention patch {name_of(backend)}. Remove its node, and choose attention and "
            "sparsity in halfbyte's loader"
        )
    mode = choices.attention if choices.attention != "auto" else backends.get(backend, "exact")
    if override is not None and choices.attention != "auto":
        notes.append("the loader's attention takes the place of the workflow's attention backend")
    if has_gates and choices.sparse in ("none", "sol"):
        raise Error(
            f"FastH3 was trained with VSA, so the loader's sparse cannot be {choices.sparse}. Choose auto, or vsa with "
            "a vsa_sparsity of 0 to keep every tile"
        )
    if node is not None and choices.sparse == "auto":
        if has_gates and not node.vsa:
            raise Error("FastH3 was trained with VSA. Choose vsa in the sparse attention node, or remove the node")
        return _served(node, mode, notes)
    if node is not None:
        notes.append("the loader's sparsity takes the place of the workflow's sparse attention node")
    if choices.sparse == "sol":
        return Attention(mode, {"sparse": "sol", "sol_tau": choices.sol_tau}, notes)
    if choices.sparse == "vsa" or (choices.sparse == "auto" and has_gates):
        is_declared = choices.sparse == "auto" and declared is not None
        sparsity = declared if is_declared else choices.vsa_sparsity
        notes.append(f"VSA's sparsity is {sparsity}, from the {'file' if is_declared else 'loader'}")
        return Attention(mode, {"sparse": "vsa", "vsa_sparsity": sparsity}, notes)
    return Attention(mode, {"sparse": choices.sparse}, notes)


def _served(node: Any, mode: str, notes: list[str]) -> Attention:
    if node.vsa:
        note = "the sparse attention node gives VSA's sparsity; as in FastH3's training, every step and block is sparse"
        return Attention(mode, {"sparse": "vsa", "vsa_sparsity": 1 - node.topk_ratio}, [*notes, note])
    if node.topk_ratio:
        raise Error("halfbyte cannot run the sparse attention node's method sla. Choose sol-attn, or remove the node")
    dense = set(node.dense_blocks)
    leading = next(index for index in itertools.count() if index not in dense)
    if others := sorted(dense - set(range(leading))):
        raise Error(f"halfbyte's Sol keeps only leading blocks dense, but the node's dense_blocks also has {others}")
    note = (
        "the sparse attention node gives Sol's tau, steps and dense blocks; the tokens before the video stay dense, "
        "and there are no extra tokens"
    )
    return Attention(mode, {"sparse": "sol", "sol_tau": node.tau, "sol_dense_blocks": leading}, [*notes, note], node)


def _closure(function: object) -> Mapping[str, Any]:
    return inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
