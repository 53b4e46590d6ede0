"""Runs, converts and verifies models whose weights are 4-bit floats."""

import importlib
from types import ModuleType

from halfbyte import _core
from halfbyte._core import Error
from halfbyte._h3 import H3Model
from halfbyte._language import Chat, LanguageModel, Layer
from halfbyte._load import load
from halfbyte._video.pipeline import H3Pipeline

__all__ = ["Chat", "Error", "H3Model", "H3Pipeline", "LanguageModel", "Layer", "__version__", "load"]
__version__ = _core.version()


def __getattr__(name: str) -> ModuleType:
    """`halfbyte.torch` imports PyTorch, so it waits until it is used."""
    if name != "torch":
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
    return importlib.import_module("halfbyte.torch")
