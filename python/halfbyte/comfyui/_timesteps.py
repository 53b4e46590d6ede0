"""The timestep, 1 - sigma, of each packed token, under masks and with noisier conditions."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

# For the video and the audio: how clean a condition is unless the payload says otherwise, and a masked token at most.
CLEANEST = {"video": 0.999, "audio": 1.0}
_UNMASKED = 0.999


def condition_times(payload: Mapping[str, Any]) -> dict[str, float]:
    keys = {"video": "visual_cond_noise_aug", "audio": "audio_cond_noise_aug"}
    return {stream: min(float(payload.get(key, CLEANEST[stream])), 1.0) for stream, key in keys.items()}


def row_timesteps(
    segments: Sequence[tuple[int, int, str]],
    sigmas: Mapping[str, float],
    conditions: Mapping[str, float],
    masks: Mapping[str, Tensor | None],
) -> Tensor:
    """All three mappings are by stream. A mask has its latent's shape, and is the share of sigma that a token has."""
    # In float64, so that each value rounds to the one for which the engine has AdaLN ready.
    times = torch.empty(segments[-1][1], dtype=torch.float64)
    for start, stop, role in segments:
        stream = "audio" if role.startswith("audio") else "video"
        time, mask = 1 - sigmas[stream], masks.get(role)
        times[start:stop] = max(time, conditions[stream]) if role.endswith("condition") else time
        if mask is None:
            continue
        shares = mask[0, 0].float()
        if stream == "video":
            shares = torch.nn.functional.max_pool2d(shares, 2, ceil_mode=True)
        if shares.min() < _UNMASKED:
            masked = 1 - shares.flatten().cpu().double() * sigmas[stream]
            times[start:stop] = masked.clamp(max=max(time, CLEANEST[stream]))
    return times.float()
