"""The rules by which transformers finds a model's weights under a checkpoint's names."""

import re
from typing import Any, NamedTuple

from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from halfbyte import _core
from halfbyte._core import Error

_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+(?=\.)")


class Renaming(NamedTuple):
    tensors: set[str]
    """The stored tensors, under the model's names."""
    expert_parts: dict[str, list[str]]
    """For a stacked matrix, the stored layers that are joined for each expert, with `{}` for its number."""


def rename(weights: _core.FrameworkWeights, name: str, model: Any) -> Renaming:
    """Lets `weights` answer to the names of `model`. Refuses a rule that would do more than rename or stack."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    wanted = model.state_dict()

    def translate(key: str, converters: list[Any]) -> tuple[str, str | None]:
        target, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        return target, pattern

    result = Renaming(set(), {})
    # A quantised layer need not have a `weight`, but the rules know it by that name.
    for key, stored in [(key, key) for key in weights.names()] + [(f"{key}.weight", key) for key in weights.layers()]:
        is_layer = key != stored
        target, pattern = translate(key, converters)
        if pattern is not None and target in wanted:
            rule = by_pattern[pattern]
            if _stacks_experts(rule) and _EXPERT_NUMBER.search(key):
                parts = result.expert_parts.setdefault(target, [""] * len(rule.source_patterns))
                if is_layer:
                    parts[rule.source_patterns.index(pattern)] = _EXPERT_NUMBER.sub("{}", stored)
                continue
            # With `check_dims` a tensor is transposed only if its shape is wrong, which is refused on reading.
            if not all(getattr(operation, "check_dims", False) for operation in rule.operations):
                steps = " and ".join(type(operation).__name__ for operation in rule.operations)
                raise Error(f"{name}: transformers makes {target} from {stored} by {steps}, which is not supported")
        if pattern is not None:
            target, _ = translate(key, [])
        if not is_layer:
            result.tensors.add(target)
        if target != key and (target in wanted or key not in wanted):
            weights.alias(target.removesuffix(".weight") if is_layer else target, stored)
    return result


def _stacks_experts(rule: Any) -> bool:
    steps = [(type(operation), getattr(operation, "dim", None)) for operation in rule.operations]
    return steps in ([(loading.MergeModulelist, 0)], [(loading.MergeModulelist, 0), (loading.Concatenate, 1)])
