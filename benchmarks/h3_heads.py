"""Synthetic q, k and v with the structure that sparse attention finds in H3, and its block-sparse formulas in torch."""

import math
from dataclasses import dataclass

import torch
from torch.nn.functional import interpolate, pad

HEADS, HEAD_DIM, BLOCK = 56, 128, 64


@dataclass
class Clip:
    """The tokens of a clip: text, then audio, then the video's grid of time, y and x."""

    text: int
    audio: int
    grid: tuple[int, int, int]

    @property
    def prefix(self) -> int:
        return self.text + self.audio

    @property
    def tokens(self) -> int:
        return self.prefix + math.prod(self.grid)

    def angles(self) -> torch.Tensor:
        """RoPE's [tokens, 48] angles. The prefix advances in time alone."""
        video = torch.cartesian_prod(*(torch.arange(size) for size in self.grid)) + torch.tensor([self.text, 0, 0])
        positions = torch.cat([pad(torch.arange(self.prefix)[:, None], (0, 2)), video]).cuda()
        return (positions[..., None] * 10000 ** (-torch.arange(16, device="cuda") / 16)).flatten(1)

    def tiles(self) -> tuple[torch.Tensor, int]:
        """VSA's [tiles, 64] tokens with -1 for padding, and the number of tiles in the prefix."""
        runs = torch.arange(self.prefix).split([self.text, self.audio])
        prefix = [tile for run in runs for tile in run.split(BLOCK)]
        video = (self.prefix + torch.arange(math.prod(self.grid))).view(self.grid)
        cubes = [cube.flatten() for slab in video.split(4) for bar in slab.split(4, 1) for cube in bar.split(4, 2)]
        padded = [pad(tile, (0, BLOCK - len(tile)), value=-1) for tile in prefix + cubes]
        return torch.stack(padded).int().cuda(), len(prefix)


CLIPS = {15: Clip(100, 414, (37, 15, 27)), 38: Clip(100, 414, (37, 24, 42)), 104: Clip(100, 1150, (102, 24, 42))}


def unit(x: torch.Tensor) -> torch.Tensor:
    return x * x.square().mean(-1, keepdim=True).rsqrt()


def rope(x: torch.Tensor, angles: torch.Tensor) -> torch.Tensor:
    a, b, rest = x.split([48, 48, 32], -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin(), rest], -1)


def structured_heads(clip: Clip, heads: int = HEADS, gain: float = 1.35) -> torch.Tensor:
    """bf16 [3, tokens, heads, 128] as slices of one projection. q and k share a smooth field, more so in some heads."""

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda")

    def field() -> torch.Tensor:
        coarse = noise(1, HEAD_DIM, *(size // step + 2 for size, step in zip(clip.grid, (8, 6, 6), strict=True)))
        smooth = interpolate(coarse, clip.grid, mode="trilinear", align_corners=True)
        return unit(torch.cat([noise(clip.prefix, HEAD_DIM), smooth[0].flatten(1).T]))

    angles = clip.angles()
    qkv = torch.empty(clip.tokens, 3, heads, HEAD_DIM, dtype=torch.bfloat16, device="cuda").transpose(0, 1)
    for head in range(heads):
        shared, constant = 0.45 + 0.5 * (head % 8) / 7, 0.2 + 0.1 * (head // 8)
        base = shared**0.5 * (constant**0.5 * unit(noise(HEAD_DIM)) + (1 - constant) ** 0.5 * field())
        for x in qkv[:2]:
            x[:, head] = rope(gain * unit(base + (1 - shared) ** 0.5 * noise(clip.tokens, HEAD_DIM)), angles)
        qkv[2, :, head] = 0.7 * field() + 0.7 * noise(clip.tokens, HEAD_DIM)
    return qkv


def blocks_in_order(tokens: int) -> torch.Tensor:
    return pad(torch.arange(tokens, device="cuda"), (0, -tokens % BLOCK), value=-1).view(-1, BLOCK)


def block_means(x: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    live = tiles >= 0
    return (x[tiles] * live[..., None]).sum(1) / live.sum(1, keepdim=True)


def choose_blocks(q: torch.Tensor, k: torch.Tensor, tiles: torch.Tensor, prefix: int, rule: float) -> torch.Tensor:
    """One head's [blocks, blocks] mask: VSA's top-k for a whole number, and Sol's threshold for a tau."""
    q_means, k_means = block_means(q, tiles), block_means(k, tiles)
    logits = q_means @ (k_means - k_means.mean(0)).T
    index = torch.arange(len(tiles), device=q.device)
    if isinstance(rule, int):
        mask = torch.zeros_like(logits, dtype=torch.bool).scatter(
            1, logits[:, prefix:].topk(rule).indices + prefix, True
        )
    else:
        deviations = (q_means.square() @ k_means.var(0, correction=0)).sqrt()
        mask = (logits > rule * deviations[:, None]) | ((index[:, None] - index).abs() <= 1)
    return mask | (torch.minimum(index[:, None], index) < prefix)


def attend_block(
    qkv: torch.Tensor, tiles: torch.Tensor, block: int, listed: torch.Tensor, *, sol: bool, gate: torch.Tensor | None
) -> torch.Tensor:
    """The tokens of one query block of one head, whose q, k and v are [3, tokens, 128]."""
    q, k, v = qkv
    own, keys = tiles[block][tiles[block] >= 0], tiles[listed][tiles[listed] >= 0]
    k_means, v_means = block_means(k, tiles), block_means(v, tiles)
    logits, values = q[own] @ k[keys].T / HEAD_DIM**0.5, v[keys]
    if sol:
        skipped = q[own] @ k_means[~listed].T / HEAD_DIM**0.5 + (tiles[~listed] >= 0).sum(1).log()
        logits, values = torch.cat([logits, skipped], 1), torch.cat([values, v_means[~listed]])
    out = logits.softmax(-1) @ values
    if gate is not None:
        out += gate[own] * ((q[own].mean(0) @ k_means.T / HEAD_DIM**0.5).softmax(-1) @ v_means)
    return out
