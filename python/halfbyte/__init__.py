"""Runs, converts and verifies models whose weights are 4-bit floats."""

from halfbyte import _core
from halfbyte._core import Error

__all__ = ["Error", "__version__"]
__version__ = _core.version()
