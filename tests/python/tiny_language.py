"""Small random Llama, Qwen3 and Qwen3.5 checkpoints, with a tokenizer of single bytes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

START, END = 256, 257
TEMPLATE = (
    "{% for message in messages %}{{ bos_token }}{{ message.role }}\n{{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
# A tokenizer's post_processor that puts START before every text.
OPENING = {
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 1}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [START], "tokens": ["<s>"]}},
}
USUAL = {
    "model_type": "llama",
    "vocab_size": 258,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": START,
    "eos_token_id": END,
}
HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 64,
    "linear_conv_kernel_dim": 4,
}


def write_model(folder: Path, seed: int = 0, **changes: Any) -> Path:
    """A dense f32 model whose config is `USUAL` with `changes`; a change to `...` removes its key."""
    config = {key: value for key, value in (USUAL | changes).items() if value is not ...}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(_random_weights(config, np.random.default_rng(seed)), folder / "model.safetensors", {"format": "pt"})
    write_tokenizer(folder)
    return folder


def _random_weights(config: dict[str, Any], random: np.random.Generator) -> dict[str, np.ndarray]:
    is_qwen3, is_hybrid = config["model_type"].startswith("qwen3"), config["model_type"] == "qwen3_5_text"
    hidden, wide, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim") or (128 if is_qwen3 else hidden // heads)
    queries, keys = heads * head_dim, (config.get("num_key_value_heads") or heads) * head_dim
    weights = {}

    def linear(name: str, rows: int, cols: int, bias: bool | None = False) -> None:
        weights[f"{name}.weight"] = random.normal(size=(rows, cols)) / np.sqrt(cols)
        if bias:
            weights[f"{name}.bias"] = random.normal(size=rows) / 2

    def norm(name: str, size: int) -> None:
        weights[f"{name}.weight"] = random.uniform(0.5, 2, size) - is_hybrid

    def attention(name: str) -> None:
        shapes = {"q": ((1 + is_hybrid) * queries, hidden), "k": (keys, hidden), "v": (keys, hidden)}
        for part, shape in (shapes | {"o": (hidden, queries)}).items():
            linear(f"{name}.{part}_proj", *shape, config.get("attention_bias"))

    def delta_net(name: str) -> None:
        heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * size
        for part, rows in {"qkv": channels, "z": heads * size, "a": heads, "b": heads}.items():
            linear(f"{name}.in_proj_{part}", rows, hidden)
        linear(f"{name}.out_proj", hidden, heads * size)
        weights[f"{name}.conv1d.weight"] = random.normal(size=(channels, 1, config["linear_conv_kernel_dim"]))
        weights[f"{name}.A_log"] = np.linspace(-5, 2, heads)  # from remembering all to forgetting at once
        weights[f"{name}.dt_bias"] = random.normal(size=heads)
        weights[f"{name}.norm.weight"] = random.uniform(0.5, 2, size)

    def is_delta_layer(index: int) -> bool:
        if types := config.get("layer_types"):
            return types[index] == "linear_attention"
        return is_hybrid and (index + 1) % config.get("full_attention_interval", 4) != 0

    linear("model.embed_tokens", config["vocab_size"], hidden)
    norm("model.norm", hidden)
    if not config.get("tie_word_embeddings"):
        linear("lm_head", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        norm(f"{layer}.input_layernorm", hidden)
        norm(f"{layer}.post_attention_layernorm", hidden)
        if is_delta_layer(index):
            delta_net(f"{layer}.linear_attn")
        else:
            attention(f"{layer}.self_attn")
        for name, shape in {"gate": (wide, hidden), "up": (wide, hidden), "down": (hidden, wide)}.items():
            linear(f"{layer}.mlp.{name}_proj", *shape, config.get("mlp_bias"))
        if is_qwen3 and not is_delta_layer(index):
            norm(f"{layer}.self_attn.q_norm", head_dim)
            norm(f"{layer}.self_attn.k_norm", head_dim)
    return {name: values.astype(np.float32) for name, values in weights.items()}


def write_tokenizer(folder: Path, template: str | None = TEMPLATE) -> None:
    # Byte-level vocabularies spell a printable byte as itself, and the 68 others as the characters from U+0100 on.
    letters = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100 + 68)]
    bytewise = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": START, "content": "<s>", **flags}, {"id": END, "content": "</s>", **flags}],
        "pre_tokenizer": bytewise,
        "decoder": bytewise,
        "model": {"type": "BPE", "vocab": {chr(letter): index for index, letter in enumerate(letters)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))


def edit_json(path: Path, **changes: Any) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def read_weights(folder: Path) -> dict[str, np.ndarray]:
    return load_file(folder / "model.safetensors")


def edit_weights(folder: Path, changes: dict[str, np.ndarray | None]) -> None:
    """Adds or replaces tensors; None removes one."""
    weights = {name: values for name, values in (read_weights(folder) | changes).items() if values is not None}
    # A new file, which a loaded model takes no notice of.
    save_file(weights, folder / "edited", {"format": "pt"})
    (folder / "edited").replace(folder / "model.safetensors")


def quantise(folder: Path, layers: list[str]) -> dict[str, np.ndarray]:
    """Replaces `layers` by random compressed-tensors NVFP4 ones, and returns the dense tensors that they stand for."""
    random = np.random.default_rng(1)
    e2m1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
    stored = {name: ("F32", values) for name, values in read_weights(folder).items()}
    dense = {}
    for layer in layers:
        rows, cols = stored.pop(f"{layer}.weight")[1].shape
        codes = random.integers(16, size=(rows, cols), dtype=np.uint8)
        mantissas = random.integers(8, size=(rows, cols // 16), dtype=np.uint8)
        divisor = np.array([random.uniform(3, 6) * np.sqrt(cols)], np.float32)
        stored[f"{layer}.weight_packed"] = ("U8", codes[:, ::2] | codes[:, 1::2] << 4)
        stored[f"{layer}.weight_scale"] = ("F8_E4M3", 0x38 + mantissas)  # 0x38 is 1
        stored[f"{layer}.weight_global_scale"] = ("F32", divisor)
        dense[f"{layer}.weight"] = (e2m1[codes] * np.repeat(1 + mantissas / 8, 16, 1) / divisor).astype(np.float32)

    # The safetensors package has no 8-bit floats for NumPy.
    header, data = {}, b""
    for name, (dtype, values) in stored.items():
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data) + values.nbytes]}
        data += values.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return dense


def projections(folder: Path) -> list[str]:
    return sorted(name.removesuffix(".weight") for name in read_weights(folder) if name.endswith("_proj.weight"))


def random_ids(count: int, seed: int = 0) -> list[int]:
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def write_case(folder: Path, description: dict[str, Any], **inputs: np.ndarray) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "case.json").write_text(json.dumps(description))
    save_file(inputs, folder / "inputs.safetensors")
    return folder


def relative_error(actual: Any, expected: Any) -> float:
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def write_endless_model(folder):
    """It has no token that ends a text."""
    edit_json(write_model(folder, eos_token_id=...) / "tokenizer_config.json", eos_token=None)
    return folder
