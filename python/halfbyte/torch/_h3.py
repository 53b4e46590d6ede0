"""diffusers' H3 transformer with halfbyte's attention, and with the time table of a pruned model."""

from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as upstream
from torch import Tensor

from halfbyte.torch._attention import attention


def build(config: dict[str, Any], dtype: torch.dtype, mode: str) -> Any:
    """The model, with no weights yet."""
    inv_freq, time_table_rows = config.pop("inv_freq"), config.pop("time_table_rows")
    model = upstream.MiniMaxH3Transformer3DModel(**config)
    model.rope.inv_freq = torch.tensor(inv_freq, dtype=torch.float32, device="cpu")
    model.set_attn_processor(AttentionProcessor(mode))
    if time_table_rows:
        model.time_proj = torch.nn.Identity()
        model.time_embedder = TimeTable(torch.empty(time_table_rows, config["time_embed_dim"], dtype=torch.float32))
        model.norm_out = PrunedNormOut(config["hidden_size"], config["time_embed_dim"], config["final_norm_eps"])
        for block in model.transformer_blocks:
            block.adaln_proj = PrunedModulation(config["time_embed_dim"], config["hidden_size"], dtype)
        # A few coordinates carry all of time, so they cannot be rounded; their layers are tiny.
        model._keep_in_fp32_modules = [*model._keep_in_fp32_modules, "linear"]
    return model


class AttentionProcessor(upstream.MiniMaxH3AttnProcessor):
    """Leaves to diffusers' own processor the calls that need a mask, a gradient, a backend or several devices."""

    def __init__(self, mode: str) -> None:
        self.mode = mode

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        is_special = any(
            given is not None for given in (attention_mask, self._parallel_config, self._attention_backend)
        )
        trains = torch.is_grad_enabled() and (
            hidden_states.requires_grad or any(weight.requires_grad for weight in attn.parameters())
        )
        if is_special or trains:
            return super().__call__(attn, hidden_states, rotary_emb, attention_mask)
        if attn.fused_projections:
            parts = attn.to_qkv(hidden_states).chunk(3, dim=-1)
        else:
            parts = attn.to_q(hidden_states), attn.to_k(hidden_states), attn.to_v(hidden_states)
        q, k, v = (part.unflatten(-1, (-1, attn.head_dim)) for part in parts)
        q, k = attn.norm_q(q), attn.norm_k(k)
        if rotary_emb is not None:
            q, k = upstream._apply_rotary_emb(q, *rotary_emb), upstream._apply_rotary_emb(k, *rotary_emb)
        # As in the native engine, the few rows of the text refiner are never quantised.
        mixed = attention(q, k, v, mode="exact" if rotary_emb is None else self.mode)
        return attn.to_out[1](attn.to_out[0](mixed.flatten(2)))


class TimeTable(torch.nn.Module):
    """AdaLN's input, activation included, at equal steps of t from 0 to 1."""

    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.register_buffer("table", table)

    def forward(self, timesteps: Tensor) -> Tensor:
        place = timesteps.float().clamp(0, 1) * (len(self.table) - 1)
        below = place.long().clamp(max=len(self.table) - 2)
        return torch.lerp(self.table[below].float(), self.table[below + 1].float(), (place - below)[:, None])


class PrunedModulation(upstream.MiniMaxH3AdaLayerNormModulation):
    def __init__(self, time_width: int, hidden: int, dtype: torch.dtype) -> None:
        super().__init__(time_width, hidden)
        # Empty, and only here to follow `.to(dtype)`.
        self.register_buffer("result", torch.empty(0, dtype=dtype), persistent=False)

    def forward(self, temb: Tensor) -> tuple[Tensor, ...]:
        vectors = self.linear(temb.to(self.linear.bias.dtype)).to(self.result.dtype)
        return tuple(vectors.view(-1, 6 * self.hidden_size).chunk(6, dim=-1))


class PrunedNormOut(upstream.MiniMaxH3AdaLayerNormOut):
    def forward(self, hidden_states: Tensor, temb: Tensor, timestep_indices: Tensor) -> Tensor:
        shift, scale = self.linear(temb.to(self.linear.bias.dtype))[timestep_indices].chunk(2, dim=-1)
        return self.norm(hidden_states) * (1 + scale) + shift
