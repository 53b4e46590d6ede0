"""halfbyte in PyTorch. Importing this registers the operators under `torch.ops.halfbyte`."""

from halfbyte.torch._attention import attention, sparse_attention
from halfbyte.torch._capture import Capture, capture
from halfbyte.torch._linear import Linear, Prepared
from halfbyte.torch._load import load

__all__ = ["Capture", "Linear", "Prepared", "attention", "capture", "load", "sparse_attention"]
