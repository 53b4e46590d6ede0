"""The GGUF twin of an MXFP4 Llama checkpoint, for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file

MX_BLOCK = 32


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
    tokens |= {f"<0x{byte:02X}>": kind.BYTE for byte in range(256)}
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


def write_gguf(checkpoint: Path, target: Path, dense_dtype: torch.dtype) -> None:
    """Quantises nothing anew: FP4 layers keep their bits, and the tied embedding stays in 16 bits."""
    config = json.loads((checkpoint / "config.json").read_text())
    tensors = {name: tensor for file in checkpoint.glob("*.safetensors") for name, tensor in load_file(file).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    writer = gguf.GGUFWriter(target, "llama")
    describe(writer, config)
    for key, tensor in tensors.items():
        layer, _, part = key.rpartition(".")
        if part not in ("weight", "weight_packed"):
            continue
        name = f"{names.get_name(layer)}.weight"
        if (scales := tensors.get(f"{layer}.weight_scale")) is not None:
            blocks = mxfp4_blocks(tensor.view(torch.uint8).numpy(), scales.view(torch.uint8).numpy())
            if layer.endswith(("q_proj", "k_proj")):
                blocks = pair_adjacent_channels(blocks, config["head_dim"])
            writer.add_tensor(name, blocks, raw_dtype=gguf.GGMLQuantizationType.MXFP4)
        elif tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        else:
            kind = gguf.GGMLQuantizationType["BF16" if dense_dtype == torch.bfloat16 else "F16"]
            writer.add_tensor(name, tensor.to(dense_dtype).view(torch.uint8).numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
