"""Training in several processes under torchrun. Only then is torch imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from halfbyte._calls import Array
from halfbyte._core import Error

_LONGEST_WAIT = timedelta(hours=24)  # for a rank that is encoding


@dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    torch: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def add_up(self, values: Array) -> None:
        """In place. The optimiser is on the host, so Gloo serves for every device."""
        try:
            self.torch.distributed.all_reduce(self.torch.from_numpy(values))
        except RuntimeError as error:
            raise Error(f"rank {self.rank} lost the others: {error}") from None

    def wait_for_all(self) -> None:
        if self.count > 1:
            self.add_up(self.torch.zeros(1).numpy())

    def require_agreement(self, value: int, what: str) -> None:
        if self.count > 1:
            values = self.torch.zeros(self.count, dtype=self.torch.int64).numpy()
            values[self.rank] = value
            self.add_up(values)
            if len(set(values)) > 1:
                raise Error(f"the ranks disagree on {what}; all must see the same data, flags and output folder")


@contextmanager
def joining(rank: int, count: int) -> Iterator[Ranks]:
    if count == 1:
        yield Ranks()
        return
    try:
        import torch
        import torch.distributed
    except ImportError as error:
        raise Error(f"WORLD_SIZE is {count}, and training in several processes needs torch: {error}") from None
    try:
        torch.distributed.init_process_group("gloo", rank=rank, world_size=count, timeout=_LONGEST_WAIT)
    except (ValueError, RuntimeError) as error:
        raise Error(
            f"WORLD_SIZE is {count}, but the other processes cannot be reached; use torchrun: {error}"
        ) from None
    try:
        yield Ranks(rank, count, torch)
    finally:
        torch.distributed.destroy_process_group()
