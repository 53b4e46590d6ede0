"""What the models' methods take and give."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Report = dict[str, Any]
FilePath = str | os.PathLike[str]
Progress = Callable[[int, int], None]  # (done, total)
Array = Any  # NumPy's, or that of any library with DLPack


def as_array(values: Array) -> Array:
    if hasattr(values, "__dlpack__"):
        return values
    import numpy as np

    return np.asarray(values)


def folder_of(model: Path) -> Path:
    return model if model.is_dir() else model.parent


def refuse_unknown(options: Mapping[str, object], known: type) -> None:
    """Holds a method's `**options` to the keys of the TypedDict `known`."""
    if unknown := options.keys() - known.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}: expected one of {', '.join(known.__annotations__)}")


class Layer:
    """A linear layer on its own, from a model's `layer` method."""

    def __init__(self, apply: Callable[[Array], Array], weight: Callable[[], Array], lock: Any) -> None:
        self._apply, self._weight, self._lock = apply, weight, lock

    def __call__(self, x: Array) -> "NDArray[np.float32]":
        """x W^T + bias in the model's precision, for a NumPy array or any other DLPack tensor x [..., inputs]."""
        with self._lock:
            y: NDArray[np.float32] = self._apply(x)
        return y

    def weight(self) -> "NDArray[np.float32]":
        """W [outputs, inputs], dequantised and without LoRAs. A ParoQuant layer's is in its rotated basis."""
        with self._lock:
            weight: NDArray[np.float32] = self._weight()
        return weight
