"""One H3 block in plain PyTorch on a halfbyte model's dequantised weights: the rival and the check in benchmarks.

model = halfbyte.load("h3.safetensors", precision="w4a16")
sequence = h3_torch.sequence(1344, 768, 124)
theirs = h3_torch.Block(model, 0, **sequence, device="cuda")(hidden)
ours = torch.from_dlpack(model.block(0, **sequence)(hidden))
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

import halfbyte

EPS = 1e-5
VIDEO, TEXT, AUDIO = range(3)


def sequence(width: int, height: int, frames: int, text_rows: int = 100) -> dict[str, Any]:
    """`position_ids`, `timesteps` and `segments` of a text-to-video clip of 17n + 5 frames, part of the way through."""

    def axis(pixels: int) -> Tensor:
        share = pixels / math.sqrt(width * height)
        return 32 * ((1 - share) / 2 + share * torch.arange(pixels // 32, dtype=torch.float64) / (pixels // 32))

    def grid(*axes: Tensor) -> Tensor:
        return torch.cartesian_prod(*(values.double() for values in axes))

    spans = torch.tensor([4.0 if frame % 5 else 1.0 for frame in range(2 + frames // 17 * 5)]).double() * 5 / 3
    zero = torch.zeros(1)
    text = grid(torch.arange(text_rows), zero, zero)
    audio = grid(axis(width)[[0, -1]], zero, text_rows + torch.arange(round(frames * 5 / 3))).flip(1)
    video = grid(text_rows + spans.cumsum(0) - spans, axis(height), axis(width))
    video_start = text_rows + len(audio)
    segments = [
        (0, text_rows, TEXT),
        (text_rows, video_start, 3 + AUDIO),
        (video_start, video_start + len(video), VIDEO),
    ]
    return {"position_ids": torch.cat([text, audio, video]), "timesteps": [0.2, 0.5], "segments": segments}


def sequence_of(rows: int) -> dict[str, Any]:
    """The first `rows`, up to 104,066, of a 1344x768 clip."""
    clip = sequence(1344, 768, 345 if rows > 37810 else 124 if rows > 514 else 5, min(100, rows // 4))
    segments = [(start, min(stop, rows), entry) for start, stop, entry in clip["segments"] if start < rows]
    return clip | {"position_ids": clip["position_ids"][:rows], "segments": segments}


class Block(nn.Module):
    """Block `index` of a pruned model, eager, for one sequence. `qkv`, `out_proj`, `fc1` and `fc2` are `nn.Linear`s."""

    def __init__(
        self,
        model: halfbyte.H3Model,
        index: int,
        *,
        position_ids: Tensor,
        timesteps: Sequence[float],
        segments: Sequence[tuple[int, int, int]],
        device: str,
        dtype: torch.dtype = torch.bfloat16,
    ) -> None:
        super().__init__()

        def read(name: str) -> Tensor:
            return torch.from_numpy(model.tensor(name)).to(device)

        def weight(name: str) -> Tensor:
            return read(f"blocks.{index}.{name}.weight").to(dtype)

        self.head_dim = model.info["head_dim"]
        self.qkv, self.out_proj, self.fc1, self.fc2 = (
            _frozen(weight(name)) for name in ("attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2")
        )
        self.norm1, self.norm2, self.q_norm, self.k_norm = map(weight, ("norm1", "norm2", "attn.q_norm", "attn.k_norm"))

        table = read("adaln_t_table")
        place = torch.tensor(timesteps, device=device) * (len(table) - 1)
        below = place.long().clamp(max=len(table) - 2)
        features = torch.lerp(table[below], table[below + 1], (place - below)[:, None])
        adaln = linear(features, *(read(f"blocks.{index}.adaln_proj.linear.{part}") for part in ("weight", "bias")))
        self.adaln = adaln.view(3 * len(timesteps), 6, -1).to(dtype)
        self.adaln_rows = torch.cat([torch.full((stop - start,), row) for start, stop, row in segments]).to(device)

        angles = (position_ids.to(device).float()[:, :, None] * read("rope.inv_freq")).flatten(1)[:, None]
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        """x: [rows, hidden]."""
        return self._finish(x, *self._heads(x, slice(None)), slice(None))

    def last_rows(self, x: Tensor, count: int, chunk: int = 16384) -> Tensor:
        """`forward(x)[-count:]`, in little time and memory, and with no tensor near 2^31 elements."""
        chunks = [slice(start, start + chunk) for start in range(0, len(x), chunk)]
        k, v = (torch.cat(parts) for parts in zip(*(self._heads(x[rows], rows)[1:] for rows in chunks), strict=True))
        rows = slice(len(x) - count, None)
        return self._finish(x[rows], self._heads(x[rows], rows)[0], k, v, rows)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [rows, heads, head_dim]."""
        return scaled_dot_product_attention(*(part.transpose(0, 1)[None] for part in (q, k, v)))[0].transpose(0, 1)

    def _vector(self, which: int, rows: slice) -> Tensor:
        return self.adaln[:, which][self.adaln_rows[rows]]

    def _modulate(self, x: Tensor, gain: Tensor, first: int, rows: slice) -> Tensor:
        return rms_norm(x, gain.shape, gain, EPS) * (1 + self._vector(first + 1, rows)) + self._vector(first, rows)

    def _turn(self, x: Tensor, gain: Tensor, rows: slice) -> Tensor:
        cos, sin = self.cos[rows], self.sin[rows]
        pairs = cos.shape[-1]
        a, b, rest = rms_norm(x, gain.shape, gain, EPS).split([pairs, pairs, self.head_dim - 2 * pairs], -1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

    def _heads(self, x: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv(self._modulate(x, self.norm1, 0, rows)).view(len(x), 3, -1, self.head_dim).unbind(1)
        return self._turn(q, self.q_norm, rows), self._turn(k, self.k_norm, rows), v

    def _finish(self, x: Tensor, q: Tensor, k: Tensor, v: Tensor, rows: slice) -> Tensor:
        x = x + self._vector(2, rows) * self.out_proj(self.attend(q, k, v).flatten(1))
        gate, value = self.fc1(self._modulate(x, self.norm2, 3, rows)).chunk(2, -1)
        return x + self._vector(5, rows) * self.fc2(silu(gate) * value)


def _frozen(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return layer
