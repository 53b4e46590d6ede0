"""What all clones of one loaded model share: the native model, its LoRAs and the calls of the current run."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from halfbyte import _core
from halfbyte._core import Error
from halfbyte._h3 import H3Model
from halfbyte.comfyui._attention import Choices
from halfbyte.comfyui._loras import Lora
from halfbyte.torch import _bridge
from halfbyte.torch._velocities import Velocities

_VIDEO_TOKEN, _AUDIO_TOKEN = 96, 32  # values in each


def log(message: str) -> None:
    logging.info("halfbyte: %s", message)


class Engine:
    def __init__(self, path: Path, device: torch.device, dtype: torch.dtype, precision: str | None, choices: Choices):
        name = str(device) if _bridge.is_gpu(device) else device.type
        asked = _core.LoadOptions(device=name, dtype="f32" if dtype == torch.float32 else "bf16", precision=precision)
        self.model = H3Model(path, asked)
        if self.model.describe_run()["device"] != name:
            raise Error(f"halfbyte's kernels failed their check on {name}. `halfbyte doctor` writes a report")
        self.device, self.choices = device, choices
        self.outline = _core.h3_outline(self.model._native)
        self.velocities = Velocities()
        self.patches_uuid: object = None
        self._work_bytes: dict[tuple[int, int], int] = {}

    @property
    def has_gates(self) -> bool:
        return _core.h3_has_gates(self.model._native)

    def time_embedding(self, timesteps: Sequence[float]) -> torch.Tensor:
        return torch.from_numpy(_core.h3_time_embedding(self.model._native, timesteps)).to(self.device)

    def bind(self, loras: Sequence[Lora], patches_uuid: object) -> None:
        """Makes exactly these active. The blocks stay where they are."""
        self.velocities.clear()
        self._work_bytes.clear()
        self.patches_uuid = None
        bound = self.model.loras
        self.model.set_loras(dict.fromkeys(bound, 0.0))
        for name in bound:
            self.model.unload_lora(name)
        # At strength 0 first, as one may adapt the gates that a later one brings.
        receipts = [
            self.model.load_lora(lora.tensors, name=lora.name, strength=0, qkv_order="banded") for lora in loras
        ]
        self.model.set_loras({lora.name: lora.strength for lora in loras})
        self.patches_uuid = patches_uuid
        for receipt, lora in zip(receipts, loras, strict=True):
            layers = "".join(
                f"; {group['modules']} layers of rank {group['rank']} and scale {group['scale']:g}"
                for group in receipt["groups"]
            )
            grid = f"; AdaLN's time grid is from {receipt['time_grid']}" if "time_grid" in receipt else ""
            log(
                f"{lora.name} runs as a side branch at strength {lora.strength:g}: "
                f"bound the {receipt['tensors_bound']} tensors that ComfyUI recognised{layers}{grid}"
            )

    def end_run(self, *, keep_weights: bool) -> None:
        """Gives back the workspace, which ComfyUI lends only for a run."""
        for stage in [stage for velocity in self.velocities for stage in velocity.report["guarded"]]:
            log(f"{stage['name']} erred too much in {stage['was']}, and ran in {stage['recipe']}")
        self.velocities.clear()
        self.model.release(keep_weights=keep_weights)

    def work_bytes(self, latent_shape: Sequence[int], cond_shapes: Mapping[str, Sequence[Sequence[int]]]) -> int:
        """For the flat latent of a sampler, and what `tokens_of` gave. Prompts run in turn, and share it."""
        text, conditions = (max(map(math.prod, cond_shapes.get(key, [])), default=0) for key in ("text", "conditions"))
        # An audio token is narrower than a video token, and a small clip has many.
        rows = text + conditions + math.prod(latent_shape[1:]) // _VIDEO_TOKEN + 1024
        if (rows, text) not in self._work_bytes:
            self._work_bytes[rows, text] = self.model.memory(rows, text)["work_bytes"]
        return self._work_bytes[rows, text]


def tokens_of(**conditioning: Any) -> dict[str, list[int]]:
    """A model's `extra_conds_shapes`."""
    given = [*(conditioning.get("minimax_keyframes") or ()), *(conditioning.get("minimax_refs") or ())]
    widths = {"latent": _VIDEO_TOKEN, "audio_latent": _AUDIO_TOKEN}
    tokens = [one[key].numel() // width for one in given for key, width in widths.items() if one.get(key) is not None]
    text = conditioning.get("cross_attn")
    return {"text": [0 if text is None else text.shape[1]], "conditions": [sum(tokens)]}
