"""Small random models that transformers builds and saves, most of them with experts."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import tiny_language as tiny

IDS = tiny.random_ids(24)
SIZES = {
    "vocab_size": 258,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
}
QWEN = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
DELTA = {key: value for key, value in tiny.HYBRID.items() if key.startswith("linear_")}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen3_moe": QWEN | {"norm_topk_prob": True},
    "qwen3_5_moe_text": QWEN
    | DELTA
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 96},
    # Experts as wide as the model give a transposed down_proj the right shape. The limit clamps a third of the values.
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "intermediate_size": 64,
        "sliding_window": 7,
        "swiglu_limit": 1.0,
    },
}


def randomise(model: Any) -> Any:
    """Gives every weight, bias and sink a size at which it matters."""
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.12))
    return model.eval()


def write(folder: Path, model_type: str, stacked: bool = False, **changes: Any) -> Path:
    import transformers

    config = transformers.AutoConfig.for_model(model_type, **SIZES | FAMILIES.get(model_type, {}) | changes)
    transformers.set_seed(0)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder, save_original_format=not stacked)
    return folder


def upstream(folder: Path) -> Any:
    import transformers

    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **options)


def logits_of(model: Any) -> np.ndarray:
    import torch

    with torch.no_grad():
        return model(torch.tensor([IDS], device=model.device)).logits[0].float().cpu().numpy()


def write_dequantised(dense: Path, packed: Path) -> Path:
    """A copy of `dense`, with the values of the FP4 layers in `packed` as NumPy decodes them."""
    import safetensors.torch
    import torch

    stored = safetensors.torch.load_file(packed / "model.safetensors")
    weights = load_file(dense / "model.safetensors")
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def decode(codes: Any, scales: Any) -> np.ndarray:
        factors = 2.0 ** (scales.numpy() - 127.0) if scales.dtype == torch.uint8 else scales.float().numpy()
        values = levels[np.stack([codes.numpy() & 15, codes.numpy() >> 4], -1)].reshape(*factors.shape, -1)
        return (values * factors[..., None]).reshape(*factors.shape[:-1], -1)

    for key, codes in stored.items():
        if (layer := key.removesuffix("_blocks")) != key:
            weights[layer] = decode(codes, stored[f"{layer}_scales"]).swapaxes(1, 2)
        elif (layer := key.removesuffix(".weight_packed")) != key:
            divisor = float(stored.get(f"{layer}.weight_global_scale", 1))
            weights[f"{layer}.weight"] = decode(codes, stored[f"{layer}.weight_scale"]) / divisor
    twin = packed.with_name(f"{packed.name}-twin")
    twin.mkdir(exist_ok=True)
    (twin / "config.json").write_text((dense / "config.json").read_text())
    tensors = {name: np.ascontiguousarray(values, np.float32) for name, values in weights.items()}
    tiny.save_file(tensors, twin / "model.safetensors", {"format": "pt"})
    return twin
