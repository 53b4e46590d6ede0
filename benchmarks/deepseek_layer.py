"""A random attention layer of DeepSeek-V4-Pro: as a checkpoint for halfbyte, and inside transformers."""

import json
from pathlib import Path

import torch
from gpu_common import Fp4Weight
from safetensors.torch import save_file

RATIOS = {"csa": 4, "hca": 128}

# Pro's attention. The rest of the model is as small as it can be, and is not timed.
PRO = {
    "model_type": "deepseek_v4",
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1536,
    "o_groups": 16,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "index_topk": 1024,
    "compress_rope_theta": 160000,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "max_position_embeddings": 1048576,
    "num_hidden_layers": 1,
    "num_hash_layers": 0,
    "vocab_size": 32,
    "n_routed_experts": 2,
    "num_experts_per_tok": 1,
    "moe_intermediate_size": 32,
}


def write_layer(folder: Path, kind: str, sizes: dict = PRO) -> dict[str, torch.Tensor]:
    """Writes the layer in NVFP4, with `o_a_proj` in bf16, and returns its dequantised weights."""
    hidden, width, rank = sizes["hidden_size"], sizes["head_dim"], sizes["q_lora_rank"]
    queries, grouped = sizes["num_attention_heads"] * width, sizes["o_groups"] * sizes["o_lora_rank"]
    matrices = {
        "q_a_proj": (rank, hidden),
        "q_b_proj": (queries, rank),
        "kv_proj": (width, hidden),
        "o_b_proj": (hidden, grouped),
    }
    compressors = {"compressor.": width}
    if kind == "csa":
        compressors["compressor.indexer."] = sizes["index_head_dim"]
        matrices["compressor.indexer.q_b_proj"] = (sizes["index_n_heads"] * sizes["index_head_dim"], rank)
        matrices["compressor.indexer.scorer.weights_proj"] = (sizes["index_n_heads"], hidden)
    plain = {
        "q_a_norm.weight": 1 + 0.1 * torch.randn(rank),
        "kv_norm.weight": 1 + 0.1 * torch.randn(width),
        "sinks": torch.randn(sizes["num_attention_heads"]),
        "o_a_proj.weight": scaled_normal(grouped, queries // sizes["o_groups"]).bfloat16(),
    }
    for prefix, channels in compressors.items():
        cols = 2 * channels if kind == "csa" else channels
        matrices |= {prefix + "kv_proj": (cols, hidden), prefix + "gate_proj": (cols, hidden)}
        plain[prefix + "position_bias"] = torch.randn(RATIOS[kind], cols)
        plain[prefix + "kv_norm.weight"] = 1 + 0.1 * torch.randn(channels)

    stored, weights = dict(plain), dict(plain)
    for name, shape in matrices.items():
        weight = Fp4Weight.quantize(scaled_normal(*shape))
        weights[name + ".weight"] = weight.dense()
        stored[name + ".weight"] = weight.codes
        stored[name + ".weight_scale"] = weight.block_scales.view(torch.float8_e4m3fn)
        stored[name + ".weight_scale_2"] = torch.tensor(weight.global_scale)
    named = {"model.layers.0.self_attn." + name: tensor.cpu() for name, tensor in stored.items()}
    save_file(named, folder / "model.safetensors")
    config = sizes | {"compress_ratios": [RATIOS[kind]], "quantization_config": {"quant_algo": "NVFP4"}}
    (folder / "config.json").write_text(json.dumps(config))
    return weights


def scaled_normal(rows: int, cols: int) -> torch.Tensor:
    return torch.randn(rows, cols) / cols**0.5


class Peer:
    """transformers' layer in bf16. A model of one layer makes its masks and its cache; only the layer is timed."""

    def __init__(self, kind: str, weights: dict[str, torch.Tensor], sizes: dict = PRO) -> None:
        from transformers import DeepseekV4Config, DeepseekV4Model

        config = DeepseekV4Config.from_dict(json.loads(json.dumps(sizes)) | {"compress_ratios": [RATIOS[kind]]})
        self.model = DeepseekV4Model._from_config(config, dtype=torch.bfloat16).eval()
        layer = self.model.layers[0].self_attn
        layer.load_state_dict(weights)
        layer.register_forward_pre_hook(self._before, with_kwargs=True)
        layer.register_forward_hook(self._after)
        self.cache = None
        self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]

    def _before(self, _layer: torch.nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        self.events[0].record()
        return ((self.x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": self.x})

    def _after(self, _layer: torch.nn.Module, _args: tuple, result: tuple) -> None:
        self.events[1].record()
        self.y = result[0][0]

    @torch.inference_mode()
    def feed(self, x: torch.Tensor) -> tuple[torch.Tensor, float]:
        """The output for the next rows of the sequence, and its milliseconds."""
        self.x = x[None]
        ids = torch.zeros(1, len(x), dtype=torch.long)
        self.cache = self.model(ids, past_key_values=self.cache, use_cache=True).past_key_values
        torch.cuda.synchronize()
        return self.y, self.events[0].elapsed_time(self.events[1])
