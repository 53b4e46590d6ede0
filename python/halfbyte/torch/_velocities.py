"""Keeps H3's model calls from step to step, for a framework that passes its conditioning anew each time."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from halfbyte._velocity import Velocity

_MOST_KEPT = 8  # each holds some 50 MB of the device


class Velocities:
    def __init__(self) -> None:
        self._kept: list[tuple[object, list[Tensor], Velocity]] = []

    def __iter__(self) -> Iterator[Velocity]:
        return (velocity for _, _, velocity in self._kept)

    def find(self, settings: object, tensors: Sequence[Tensor], make: Callable[[], Velocity]) -> Velocity:
        """The one that was made for equal `settings` and `tensors`, or else a new one."""
        given = [tensor.detach().cpu() for tensor in tensors]
        for known, values, velocity in self._kept:
            if known == settings and len(values) == len(given) and all(map(torch.equal, values, given)):
                return velocity
        del self._kept[: 1 - _MOST_KEPT]
        self._kept.append((settings, [tensor.clone() for tensor in given], make()))
        return self._kept[-1][2]

    def clear(self) -> None:
        self._kept.clear()
