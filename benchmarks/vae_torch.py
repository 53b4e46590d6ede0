"""H3's video decoder in eager PyTorch, on a file's original keys. A test holds it to diffusers.

It has diffusers' mix of precisions: GEMMs in `dtype`, and the norms and the residual stream in float32.
"""

import math
from collections.abc import Iterator

import torch
from torch.nn import functional

SIDE, PATCH_FRAMES, HEAD_DIM, EPS = 16, 4, 64, 1e-5
TILE, LEAST_OVERLAP = 16, 4  # in latents
CLIP_LATENTS, CHUNK_LATENTS = 5, 7
BODY, TAIL = slice(3, 20), slice(23, 28)  # of a chunk's frames
PIXEL_MEAN, PIXEL_DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def tile_starts(length: int) -> list[int]:
    steps = [TILE - LEAST_OVERLAP] * max(0, math.ceil((length - TILE) / (TILE - LEAST_OVERLAP)))
    for turn in range(TILE + sum(steps) - length if steps else 0):
        steps[turn % len(steps)] -= 1
    return [sum(steps[:count]) for count in range(len(steps) + 1)]


def fade(before: torch.Tensor, after: torch.Tensor, extent: int, axis: int) -> torch.Tensor:
    """`after`, whose first `extent` positions fade in from the last ones of `before`."""
    share = (torch.arange(extent, device=after.device) / extent).view(-1, *[1] * (after.ndim - 1 - axis))
    start, rest = after.split([extent, after.shape[axis] - extent], axis)
    return torch.cat([torch.lerp(before.narrow(axis, -extent, extent), start, share.to(after)), rest], axis)


class TorchDecoder:
    def __init__(self, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        wide = ("norm", "scale", "latents_")
        self.weights = {
            name.removeprefix("decoder."): tensor.to(torch.float32 if any(word in name for word in wide) else dtype)
            for name, tensor in tensors.items()
            if not name.startswith("encoder.")
        }
        self.blocks = sum(name.endswith("scale1") for name in tensors)

    def linear(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, self.weights[f"{name}.weight"].flatten(1), self.weights[f"{name}.bias"])

    def norm(self, name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.rms_norm(x.float(), x.shape[-1:], self.weights[f"{name}.weight"], EPS).to(self.dtype)

    def rotation(self, size: torch.Size, extra_rows: int, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        places = torch.cartesian_prod(*[(2 * torch.arange(n, device=device) + 1) / n - 1 for n in size])
        angles = 2 * math.pi * places[..., None] * 100 ** -(torch.arange(8, device=device) / 8)
        angles = functional.pad(angles.flatten(1), (0, 0, 0, extra_rows))[:, None]
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)

    def attend(self, block: str, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def place(heads: torch.Tensor) -> torch.Tensor:
            a, b, rest = functional.rms_norm(heads, (HEAD_DIM,), eps=EPS).split([24, 24, 16], -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], -1)

        q, k, v = self.linear(f"{block}.attn.to_qkv", x).unflatten(-1, (-1, 3, HEAD_DIM)).unbind(-2)
        mixed = functional.scaled_dot_product_attention(*[part.transpose(1, 2) for part in (place(q), place(k), v)])
        return self.linear(f"{block}.attn.to_out", mixed.transpose(1, 2).flatten(2))

    def tiles(self, latents: torch.Tensor) -> torch.Tensor:
        """[tiles, t, h, w, channels] to [tiles, frames, height, width, 3]."""
        count, size = len(latents), latents.shape[1:4]
        x = self.linear("x_embedder", self.linear("post_quant_conv", latents.flatten(1, 3).to(self.dtype)))
        suffix = functional.pad(self.weights["register_tokens"], (0, 0, 0, 1))
        x = torch.cat([x, suffix.expand(count, -1, -1)], 1)
        cos, sin = self.rotation(size, suffix.shape[1], x.device)
        for block in (f"transformer_blocks.{index}" for index in range(self.blocks)):
            x = x + self.attend(block, self.norm(f"{block}.norm1", x), cos, sin) * self.weights[f"{block}.scale1"]
            gate, value = self.linear(f"{block}.ff.w1", self.norm(f"{block}.norm2", x)).chunk(2, -1)
            x = x + self.linear(f"{block}.ff.w2", functional.silu(gate) * value) * self.weights[f"{block}.scale2"]
        x = functional.layer_norm(x, x.shape[-1:], self.weights["norm_out.weight"], self.weights["norm_out.bias"], EPS)
        patches = self.linear("proj_out", x.to(self.dtype))[:, : size.numel()]
        patches = patches.view(count, *size, 3, PATCH_FRAMES, SIDE, SIDE).permute(0, 1, 5, 2, 6, 3, 7, 4)
        return patches.reshape(count, size[0] * PATCH_FRAMES, size[1] * SIDE, size[2] * SIDE, 3)

    def chunk(self, latents: torch.Tensor, batch: int) -> torch.Tensor:
        tops, lefts = tile_starts(latents.shape[1]), tile_starts(latents.shape[2])
        cut = torch.stack([latents[:, top : top + TILE, left : left + TILE] for top in tops for left in lefts])
        raw = torch.cat([self.tiles(part) for part in cut.split(batch)]).unflatten(0, (len(tops), len(lefts)))
        frames = raw.new_empty(raw.shape[2], latents.shape[1] * SIDE, latents.shape[2] * SIDE, 3)
        for i, top in enumerate(tops):
            for j, left in enumerate(lefts):
                tile = raw[i, j]
                if i > 0:
                    tile = fade(raw[i - 1, j], tile, (tops[i - 1] + TILE - top) * SIDE, 1)
                if j > 0:
                    tile = fade(raw[i, j - 1], tile, (lefts[j - 1] + TILE - left) * SIDE, 2)
                frames[:, top * SIDE : (top + TILE) * SIDE, left * SIDE : (left + TILE) * SIDE] = tile
        return frames

    @torch.inference_mode()
    def decode(self, latents: torch.Tensor, batch: int = 1) -> Iterator[torch.Tensor]:
        """Runs of float32 frames in [0, 1] from normalised [channels, 5n + 2, h, w], `batch` tiles at a time."""
        z = latents.permute(1, 2, 3, 0) * self.weights["latents_std"] + self.weights["latents_mean"]
        mean, deviation = z.new_tensor(PIXEL_MEAN), z.new_tensor(PIXEL_DEVIATION)
        tail = None
        for first in range(0, len(z) - CHUNK_LATENTS + 1, CLIP_LATENTS):
            frames = self.chunk(z[first : first + CHUNK_LATENTS], batch)
            body = frames[BODY] if tail is None else fade(tail, frames[BODY], len(tail), 0)
            tail = frames[TAIL]
            yield (body * deviation + mean).clamp(0, 1)
        yield (tail * deviation + mean).clamp(0, 1)
