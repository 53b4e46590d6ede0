"""diffusers' H3 transformer with halfbyte's engine and attention, and with the time table of a pruned model."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from diffusers.models.transformers import transformer_minimax_h3 as upstream
from diffusers.utils import apply_lora_scale
from torch import Tensor

from halfbyte.torch._attention import attention
from halfbyte.torch._h3_engine import Engine, Packed, UnservedError

_FORWARD = upstream.MiniMaxH3Transformer3DModel.forward


def build(config: dict[str, Any], dtype: torch.dtype, mode: str) -> Any:
    """The model, with no weights yet."""
    inv_freq, time_table_rows = config.pop("inv_freq"), config.pop("time_table_rows")
    model = MiniMaxH3Transformer3DModel(**config)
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


class MiniMaxH3Transformer3DModel(upstream.MiniMaxH3Transformer3DModel):
    """Under its parent's name, by which diffusers looks a model up."""

    _engine: Engine | None = None

    @wraps(_FORWARD)  # the pipelines read its signature
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._engine is None or torch.compiler.is_compiling():
            return _FORWARD(self, *args, **kwargs)
        given = inspect.signature(_FORWARD).bind(self, *args, **kwargs).arguments
        call = Packed(*list(given.values())[1 : 1 + len(Packed._fields)])
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*call, *self.parameters())):
            self._engine.close()
        elif streams := self._in_engine(self._engine, call, attention_kwargs=given.get("attention_kwargs")):
            return upstream.MiniMaxH3TransformerOutput(*streams) if given.get("return_dict", True) else streams
        return _FORWARD(self, *args, **kwargs)

    @apply_lora_scale("attention_kwargs")
    def _in_engine(self, engine: Engine, call: Packed, attention_kwargs: Any) -> tuple[Tensor, Tensor] | None:
        return engine(self, call)

    def _apply(self, function: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        """Moving the model off a GPU frees the engine's memory too."""
        super()._apply(function, *args, **kwargs)
        if self._engine is not None:
            self._engine.close(unless_on=self.norm_out.norm.weight.device)
        return self

    def _attention_mode(self) -> str:
        processors = [block.attn.processor for block in self.transformer_blocks]
        if not all(isinstance(one, AttentionProcessor) and one.is_ours() for one in self.attn_processors.values()):
            raise UnservedError("its attention has another processor or backend, or runs on several devices")
        if len({processor.mode for processor in processors}) > 1:
            raise UnservedError("its blocks differ in their attention")
        return str(processors[0].mode)

    def _adaln_tables(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        """As `Velocity` takes them."""
        time = self.time_embedder(self.time_proj(timesteps))
        blocks = torch.cat([torch.cat(block.adaln_proj(time), -1) for block in self.transformer_blocks])
        activated = time if isinstance(self.norm_out, PrunedNormOut) else torch.nn.functional.silu(time)
        return blocks, self.norm_out.linear(activated.to(self.norm_out.linear.bias.dtype))


class AttentionProcessor(upstream.MiniMaxH3AttnProcessor):
    """Leaves to diffusers' own processor the calls that need a mask, a gradient, a backend or several devices."""

    def __init__(self, mode: str) -> None:
        self.mode = mode

    def is_ours(self) -> bool:
        return self._parallel_config is None and self._attention_backend is None

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        rotary_emb: tuple[Tensor, Tensor] | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        trains = torch.is_grad_enabled() and (
            hidden_states.requires_grad or any(weight.requires_grad for weight in attn.parameters())
        )
        if attention_mask is not None or not self.is_ours() or trains:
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
