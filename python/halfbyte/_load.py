"""`halfbyte.load`."""

import os
from collections.abc import Mapping
from typing import Any

from halfbyte import _core, _hub
from halfbyte._calls import Progress
from halfbyte._h3 import H3Model, lora_strengths
from halfbyte._language import LanguageModel
from halfbyte._video import parts as _parts
from halfbyte._video.pipeline import H3Pipeline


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
    lora: str | os.PathLike[str] | Mapping[Any, float] | None = None,
    parts: Mapping[str, str | os.PathLike[str]] | None = None,
    cache: str | os.PathLike[str] | bool = True,
    revision: str | None = None,
    progress: Progress | None = None,
) -> Any:
    """Loads a folder, a .safetensors file or a Hub model, and returns an object with that family's jobs as methods.

    The options are the commands' flags; those left at None take the family's default for the device.
    `lora` is the path of a LoRA, or several paths with their strengths.
    A folder or repository of several models gives an `H3Pipeline`, and so does any model with `parts`, which names
    its "denoiser", "text_encoder", "video_vae", "audio_vae" or "tokenizer". Its `cache` is a folder, or False for none.
    """
    given = locals() | {"max_memory": None if max_memory is None else str(max_memory)}
    asked = _core.LoadOptions(**{name: given[name] for name in _core.option_table()})
    path = None if parts is not None else _hub.resolve(model, revision)
    strengths = lora_strengths(lora)
    if path is None or _parts.is_pipeline(model, path):
        pipeline = H3Pipeline(_parts.find(model, revision, parts or {}, asked), asked, cache)
        _stack_loras(pipeline.denoiser, strengths)
        return pipeline
    checkpoint = _core.Checkpoint(str(path), asked)
    if checkpoint.is_language_model():
        loras = [(os.fspath(file), value) for file, value in strengths.items()]
        return LanguageModel(checkpoint, asked, progress, loras)
    denoiser = H3Model(path, asked)
    _stack_loras(denoiser, strengths)
    return denoiser


def _stack_loras(denoiser: H3Model, strengths: Mapping[Any, float]) -> None:
    for file, strength in strengths.items():
        denoiser.load_lora(file, name=denoiser._unused_lora_name(file), strength=strength)
