"""The GGUF twin of an MXFP4 Llama or Qwen3-MoE checkpoint, for llama.cpp."""

import json
import re
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

MX_BLOCK = 32
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen3_moe": gguf.MODEL_ARCH.QWEN3MOE}
EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.(\d+)")


def mxfp4_blocks(codes: NDArray[np.uint8], scales: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """The same codes and scales in GGUF's order: a scale byte, then column j beside column j + 16."""
    rows = len(codes)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(rows, -1, 2, MX_BLOCK // 2)
    paired = nibbles[:, :, 0] | nibbles[:, :, 1] << 4
    return np.concatenate([scales.reshape(rows, -1, 1), paired], axis=-1).reshape(rows, -1)


def pair_adjacent_channels(rows: NDArray[np.uint8], head_dim: int) -> NDArray[np.uint8]:
    """llama.cpp's RoPE turns neighbouring channels, where the checkpoint's turns a head's two halves."""
    return rows.reshape(-1, 2, head_dim // 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


def add_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """llama.cpp's server needs one: SentencePiece's usual first tokens, and then the word `wID` for each other id."""
    kind = gguf.TokenType
    tokens = {"<unk>": kind.UNKNOWN, "<s>": kind.CONTROL, "</s>": kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(128)}  # its server fails on broken UTF-8
    tokens |= {f"\N{LOWER ONE EIGHTH BLOCK}w{token_id}": kind.NORMAL for token_id in range(len(tokens), size)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))


def describe(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    add_vocabulary(writer, config["vocab_size"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def read_tensors(checkpoint: Path) -> dict[str, torch.Tensor]:
    return {name: tensor for file in checkpoint.glob("*.safetensors") for name, tensor in load_file(file).items()}


def write_gguf(checkpoint: Path, target: Path, dense_dtype: torch.dtype) -> None:
    """Quantises nothing anew: FP4 layers keep their bits, and the embedding and head stay in 16 bits."""
    config = json.loads((checkpoint / "config.json").read_text())
    tensors, architecture = read_tensors(checkpoint), ARCHITECTURES[config["model_type"]]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    stacks: dict[str, dict[int, NDArray[np.uint8]]] = {}
    describe(writer, config)
    for key, tensor in tensors.items():
        layer, _, part = key.rpartition(".")
        if part not in ("weight", "weight_packed"):
            continue
        name = f"{names.get_name(EXPERT_NUMBER.sub('', layer))}.weight"
        if (scales := tensors.get(f"{layer}.weight_scale")) is not None:
            blocks = mxfp4_blocks(tensor.view(torch.uint8).numpy(), scales.view(torch.uint8).numpy())
            if architecture == gguf.MODEL_ARCH.LLAMA and layer.endswith(("q_proj", "k_proj")):
                blocks = pair_adjacent_channels(blocks, config["head_dim"])
            if expert := EXPERT_NUMBER.search(layer):
                stacks.setdefault(name, {})[int(expert[1])] = blocks
            else:
                writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
        elif tensor.ndim == 1 or layer.endswith("mlp.gate"):  # llama.cpp's converter keeps routers in f32 too
            writer.add_tensor(name, tensor.float().numpy())
        else:
            kind = gguf.GGMLQuantizationType["BF16" if dense_dtype == torch.bfloat16 else "F16"]
            writer.add_tensor(name, tensor.to(dense_dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    for name, experts in stacks.items():
        stack = np.stack([experts.pop(index) for index in sorted(experts)])
        writer.add_tensor(name, stack, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
