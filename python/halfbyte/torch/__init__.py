"""halfbyte beside PyTorch. This is the only part of the package that imports it."""

from halfbyte.torch._capture import Capture, capture

__all__ = ["Capture", "capture"]
