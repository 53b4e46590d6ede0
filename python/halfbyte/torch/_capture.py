"""Records a PyTorch run under halfbyte's stage names."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from fnmatch import fnmatchcase
from typing import Self

import torch

from halfbyte import Error, _core
from halfbyte.torch._families import INPUTS, attach_to
from halfbyte.torch._taps import Taps

_NARROWEST_FIRST = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32"}


def capture(model: torch.nn.Module, *, stages: str | Iterable[str] = "*") -> "Capture":
    """Records the calls to a transformers Llama or Qwen3, or a diffusers MiniMax-H3, made inside a `with` block.

        with halfbyte.torch.capture(model, stages="layers.0.*") as run:
            model(input_ids)
        run.save("theirs.safetensors")

    `stages` are shell patterns. The model's inputs are always kept.
    """
    return Capture(model, stages)


class Capture(Mapping[str, torch.Tensor]):
    """Stages in execution order, on the host, in the types they had. Each sequence and each call adds its rows."""

    def __init__(self, model: torch.nn.Module, stages: str | Iterable[str]) -> None:
        self._attach = attach_to(model)
        self._patterns = [stages] if isinstance(stages, str) else list(stages)
        self._parts: dict[str, list[torch.Tensor]] = {}
        self._hooks: ExitStack | None = None
        self._routers = 0

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise Error("this capture is already recording")
        with ExitStack() as hooks:
            taps = Taps(hooks, self._wants, self._record)
            self._attach(taps)
            for pattern in self._patterns:
                if not any(fnmatchcase(stage, pattern) for stage in taps.offered):
                    examples = ", ".join(taps.offered[:16])
                    raise Error(f"{pattern!r} matches no stage of this model; its stages begin {examples}")
            self._routers = sum(stage.endswith(".expert_choices") for stage in taps.offered)
            self._hooks = hooks.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        if self._hooks is not None:
            self._hooks.close()
        self._hooks = None

    def __getitem__(self, stage: str) -> torch.Tensor:
        parts = self._parts[stage]
        if len(parts) > 1:
            parts[:] = [torch.cat(parts)]
        return parts[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a safetensors trace for `halfbyte diff`. The file appears whole or not at all."""
        if not self:
            raise Error("nothing was recorded: call the model inside the `with` block")
        # Under autocast, the narrowest type is the one that sets the error.
        types = {values.dtype for stage, values in self.items() if stage not in INPUTS}
        dtype = next((name for dtype, name in _NARROWEST_FIRST.items() if dtype in types), "f32")
        run = {"runtime": f"torch {torch.__version__}", "dtype": dtype, "layers_with_experts": self._routers}
        _core.write_trace(os.fspath(path), list(self.items()), json.dumps(run))

    def _wants(self, stage: str) -> bool:
        return stage in INPUTS or any(fnmatchcase(stage, pattern) for pattern in self._patterns)

    def _record(self, stage: str, rows: torch.Tensor) -> None:
        self._parts.setdefault(stage, []).append(rows)
