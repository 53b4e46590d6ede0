"""Runs, converts and verifies models whose weights are 4-bit floats."""

import importlib as _importlib
import types as _types

from halfbyte import _core
from halfbyte._calls import Layer
from halfbyte._core import Error
from halfbyte._h3 import Block, H3Model
from halfbyte._language import Chat, LanguageModel
from halfbyte._load import load
from halfbyte._velocity import Velocity
from halfbyte._video.pipeline import H3Pipeline

__all__ = [
    "Block",
    "Chat",
    "Error",
    "H3Model",
    "H3Pipeline",
    "LanguageModel",
    "Layer",
    "Velocity",
    "__version__",
    "load",
]
__version__ = _core.version()

Error.__module__ = __name__  # tracebacks and pickles then name nothing private


def __getattr__(name: str) -> _types.ModuleType:
    """`halfbyte.torch` imports PyTorch, so it waits until it is used."""
    if name != "torch":
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
    return _importlib.import_module("halfbyte.torch")
