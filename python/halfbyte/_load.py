"""`halfbyte.load`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from halfbyte import _core, _hub
from halfbyte._console import Progress
from halfbyte._h3 import H3Model
from halfbyte._language import LanguageModel

# The class for each kind of family.
_MODELS: dict[str, Callable[[Path, _core.Choices, Progress | None], Any]] = {
    "language": LanguageModel,
    "video": lambda path, choices, progress: H3Model(path, choices),
}


def load(
    model: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    precision: str | None = None,
    recipe: str | None = None,
    kernels: str | None = None,
    threads: int = 0,
    layout: str | None = None,
    attention: str | None = None,
    qkv_order: str | None = None,
    max_memory: int | str | None = None,
    fp8_cache: bool = False,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Any:
    """Loads a folder, a .safetensors file or a Hub model, and returns an object with that family's jobs as methods.

    The options are the commands' flags; those left at None take the family's default for the device.
    """
    path = _hub.resolve(model, revision)
    choices = _core.Choices(
        device=device,
        dtype=dtype,
        precision=precision,
        recipe=recipe,
        kernels=kernels,
        layout=layout,
        threads=threads,
        attention=attention,
        qkv_order=qkv_order,
        max_memory=None if max_memory is None else str(max_memory),
        fp8_cache=fp8_cache,
    )
    return _MODELS[_core.model_kind(str(path), choices)](path, choices, progress)
