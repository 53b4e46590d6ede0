"""Where each family's stages lie among its PyTorch modules. A new family is a function and a case in `attach_to`."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from halfbyte import Error
from halfbyte.torch._taps import Taps

INPUTS = ("input_ids", "position_ids", "timesteps", "adaln_rows", "segments", "hidden")
_DECODERS = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "Qwen3_5Moe", "GptOss")


def attach_to(model: torch.nn.Module) -> Callable[[Taps], None]:
    """Looks inside wrappers too, such as PEFT's."""
    if not isinstance(model, torch.nn.Module):
        raise Error(f"a {type(model).__name__} is not a torch module; of a pipeline, capture its transformer")
    for module in model.modules():
        classes = {base.__name__ for base in type(module).__mro__}
        if classes & {f"{name}ForCausalLM" for name in _DECODERS}:
            return partial(_language, module.model, module.lm_head)
        if classes & {"Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration"}:
            return partial(_language, module.model.language_model, module.lm_head)
        if classes & {f"{name}{kind}" for name in _DECODERS for kind in ("Model", "TextModel")} and hasattr(
            module, "layers"
        ):
            return partial(_language, module, None)
        if "MiniMaxH3Transformer3DModel" in classes:
            return partial(_h3, module)
    raise Error(
        f"cannot capture a {type(model).__name__}: it holds no Llama, Mistral, Qwen, gpt-oss or MiniMax-H3 transformer"
    )


def _language(model: Any, head: Any, taps: Taps) -> None:
    taps.argument("input_ids", model.embed_tokens, view=torch.flatten)
    taps.argument("embedded", model.layers[0])
    for index, layer in enumerate(model.layers):
        scope, mlp = f"layers.{index}.", layer.mlp
        taps.output(scope + "norm1", layer.input_layernorm)
        if hasattr(layer, "linear_attn"):
            _delta_net(scope, layer.linear_attn, taps)
        else:
            _attention(scope, layer.self_attn, taps)
        taps.output(scope + "norm2", layer.post_attention_layernorm)
        if hasattr(mlp, "experts"):
            _, _, choices, *_ = inspect.signature(type(mlp.experts).forward).parameters
            taps.argument(scope + "expert_choices", mlp.experts, choices)
            taps.output(scope + "moe_out", mlp)
        else:
            taps.output(scope + "fc1", mlp.gate_proj, mlp.up_proj)
            taps.argument(scope + "activated", mlp.down_proj)
            taps.output(scope + "fc2", mlp)
        taps.output(scope + "out", layer)
    taps.output("norm", model.norm)
    if head is not None:
        taps.output("logits", head)


def _attention(scope: str, attention: Any, taps: Taps) -> None:
    heads, head_dim = attention.config.num_attention_heads, attention.head_dim
    is_gated = attention.q_proj.out_features == 2 * heads * head_dim

    def queries_then_gates(qkv: torch.Tensor) -> torch.Tensor:
        if not is_gated:
            return qkv
        width = attention.q_proj.out_features
        return torch.cat(
            [qkv[:, :width].unflatten(1, (heads, 2, head_dim)).transpose(1, 2).flatten(1), qkv[:, width:]], 1
        )

    taps.output(scope + "qkv", attention.q_proj, attention.k_proj, attention.v_proj, view=queries_then_gates)
    taps.results([scope + "q", scope + "k"], attention, "apply_rotary_pos_emb", _heads_side_by_side)
    taps.argument(scope + ("gated" if is_gated else "attention"), attention.o_proj)
    taps.output(scope + "attention_out", attention)


def _delta_net(scope: str, net: Any, taps: Taps) -> None:
    taps.output(scope + "qkvz", net.in_proj_qkv, net.in_proj_z)
    taps.argument(scope + "delta", net.norm, view=lambda heads: heads.reshape(-1, net.value_dim))
    taps.argument(scope + "gated", net.out_proj)
    taps.output(scope + "attention_out", net)


def _h3(model: Any, taps: Taps) -> None:
    first = model.transformer_blocks[0]
    taps.argument("position_ids", model.rope)
    taps.argument("timesteps", model.time_proj)
    # Each of these hooks runs before those added earlier.
    taps.argument("hidden", first)
    taps.argument("adaln_rows", first, "adaln_indices")
    taps.argument("segments", first, "adaln_indices", _segments)
    for index, block in enumerate(model.transformer_blocks):
        scope, attention = f"blocks.{index}.", block.attn
        bands = ["to_qkv"] if getattr(attention, "fused_projections", False) else ["to_q", "to_k", "to_v"]
        taps.argument(scope + "norm1", attention)
        taps.output(scope + "qkv", *(getattr(attention, band) for band in bands))
        taps.argument(scope + "mixed", attention.to_out[0])
        taps.output(scope + "attention", attention)
        taps.argument(scope + "post_attention", block.norm2)
        taps.argument(scope + "norm2", block.ff)
        taps.output(scope + "fc1", block.ff.net[0].proj, view=_gate_first)
        taps.output(scope + "activated", block.ff.net[0])
        taps.output(scope + "fc2", block.ff)
        taps.output(scope + "out", block)


def _heads_side_by_side(heads: torch.Tensor) -> torch.Tensor:
    return heads.transpose(1, 2).flatten(2)


def _gate_first(value_and_gate: torch.Tensor) -> torch.Tensor:
    return value_and_gate.roll(value_and_gate.shape[-1] // 2, -1)


def _segments(adaln_rows: torch.Tensor) -> torch.Tensor:
    """(start, stop, AdaLN row) for each run of equal rows."""
    rows, counts = adaln_rows.unique_consecutive(return_counts=True)
    stops = counts.cumsum(0)
    return torch.stack([stops - counts, stops, rows], 1)
