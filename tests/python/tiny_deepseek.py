"""Small random DeepSeek-V4 checkpoints in each dialect, and the dense ones that they stand for."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from checkpoint_files import E2M1, E4M3, Tensors, f32, pack, write_tensors
from tiny_language import write_tokenizer

SLIDING, CSA, HCA = "sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"
YARN = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 64, "beta_fast": 4, "beta_slow": 1}
USUAL = {
    "model_type": "deepseek_v4",
    "vocab_size": 258,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "layer_types": [HCA, CSA, SLIDING],
    "compress_rates": {CSA: 4, HCA: 6},
    "num_attention_heads": 4,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 64,
    "sliding_window": 9,
    # With this many heads, ReLU leaves no two scores at exactly zero.
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 5,
    "rope_scaling": YARN,
    "max_position_embeddings": 1024,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "moe_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
    "swiglu_limit": 1.5,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
DIALECTS = ["official", "hybrid", "nvfp4"]
_RENAMINGS = {
    r"^(?!head\.)": "model.",
    r"^head": "lm_head",
    r"\.embed\.": ".embed_tokens.",
    r"hc_head_": "hc_head.hc_",
    r"hc_(attn|ffn)_": r"\1_hc.",
    r"attn_norm": "input_layernorm",
    r"ffn_norm": "post_attention_layernorm",
    r"\.attn\.": ".self_attn.",
    r"\.ffn\.": ".mlp.",
    r"compressor\.norm": "compressor.kv_norm",
    r"indexer(\.compressor)?": "compressor.indexer",
    r"attn_sink": "sinks",
    r"\.ape": ".position_bias",
    r"q_norm": "q_a_norm",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"gate\.bias": "gate.e_score_correction_bias",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
}


class _Writer:
    """Draws each tensor twice: as the dialect stores it, and dense."""

    def __init__(self, config: dict[str, Any], dialect: str, seed: int) -> None:
        self.config, self.dialect, self.random = config, dialect, np.random.default_rng(seed)
        self.stored: Tensors = {}
        self.dense: Tensors = {}

    def tensor(self, name: str, *shape: int, mean: float = 0, deviation: float = 1) -> None:
        self.stored[name] = self.dense[name] = f32(self.random.normal(mean, deviation, shape))

    def norm(self, name: str, size: int) -> None:
        self.tensor(f"{name}.weight", size, mean=1, deviation=0.2)

    def linear(self, name: str, rows: int, cols: int, official: str = "dense") -> None:
        by_dialect = {"dense": "dense", "nvfp4": "nvfp4" if "wo_a" not in name else "dense", "official": official}
        form = by_dialect.get(self.dialect, official.replace("mxfp4", "nvfp4"))
        if form == "dense":
            self.tensor(f"{name}.weight", rows, cols, deviation=cols**-0.5)
            return
        parts, weights = getattr(self, form)(rows, cols)
        self.stored |= {f"{name}.{part}": value for part, value in parts.items()}
        self.dense[f"{name}.weight"] = f32(weights)

    def _exponents(self, size: float, *shape: int) -> np.ndarray:
        return (127 + np.floor(np.log2(size)) + self.random.integers(2, size=shape)).astype(np.uint8)

    def fp8(self, rows: int, cols: int) -> tuple[Tensors, np.ndarray]:
        codes = (
            self.random.integers(0x28, 0x40, (rows, cols)) | self.random.integers(2, size=(rows, cols)) << 7
        ).astype("u1")
        scales = self._exponents(cols**-0.5, -(-rows // 128), cols // 128)
        factors = np.kron(2.0 ** (scales - 127.0), np.ones((128, 128)))[:rows]
        return {"weight": ("F8_E4M3", codes), "scale": ("F8_E8M0", scales)}, E4M3[codes] * factors

    def mxfp4(self, rows: int, cols: int) -> tuple[Tensors, np.ndarray]:
        codes = self.random.integers(16, size=(rows, cols), dtype=np.uint8)
        scales = self._exponents(cols**-0.5 / 3, rows, cols // 32)
        weights = E2M1[codes] * np.repeat(2.0 ** (scales - 127.0), 32, 1)
        return {"weight": ("I8", pack(codes)), "scale": ("F8_E8M0", scales)}, weights

    def nvfp4(self, rows: int, cols: int) -> tuple[Tensors, np.ndarray]:
        codes = self.random.integers(16, size=(rows, cols), dtype=np.uint8)
        scales = self.random.integers(0x38, 0x40, (rows, cols // 16), dtype=np.uint8)
        whole = np.float32(self.random.uniform(0.15, 0.3) * cols**-0.5)
        parts = {"weight": ("U8", pack(codes)), "weight_scale": ("F8_E4M3", scales), "weight_scale_2": f32(whole)}
        parts["input_scale"] = f32(self.random.uniform(8, 12) / 2688)
        return parts, E2M1[codes] * np.repeat(E4M3[scales], 16, 1) * whole

    def connection(self, prefix: str, mixes: bool) -> None:
        streams = self.config.get("hc_mult", 4)
        outputs, inputs = streams * (2 + streams if mixes else 1), streams * self.config["hidden_size"]
        self.tensor(f"{prefix}fn", outputs, inputs, deviation=inputs**-0.5)
        self.tensor(f"{prefix}base", outputs)
        self.tensor(f"{prefix}scale", 3 if mixes else 1, mean=1, deviation=0.3)

    def compressor(self, prefix: str, ratio: int, width: int) -> None:
        channels = width * (2 if ratio == 4 else 1)
        for name in ("wkv", "wgate"):
            self.linear(f"{prefix}.{name}", channels, self.config["hidden_size"])
        self.tensor(f"{prefix}.ape", ratio, channels)
        self.norm(f"{prefix}.norm", width)

    def attention(self, prefix: str, ratio: int) -> None:
        c = self.config
        hidden, rank, width, groups = c["hidden_size"], c["q_lora_rank"], c["head_dim"], c["o_groups"]
        queries, grouped = c["num_attention_heads"] * width, groups * c["o_lora_rank"]
        shapes = {"wq_a": (rank, hidden), "wq_b": (queries, rank), "wkv": (width, hidden), "wo_b": (hidden, grouped)}
        for name, shape in (shapes | {"wo_a": (grouped, queries // groups)}).items():
            self.linear(f"{prefix}.{name}", *shape, "fp8")
        self.norm(f"{prefix}.q_norm", rank)
        self.norm(f"{prefix}.kv_norm", width)
        self.tensor(f"{prefix}.attn_sink", c["num_attention_heads"])
        if ratio:
            self.compressor(f"{prefix}.compressor", ratio, width)
        if ratio == 4:
            self.compressor(f"{prefix}.indexer.compressor", ratio, c["index_head_dim"])
            self.linear(f"{prefix}.indexer.wq_b", c["index_n_heads"] * c["index_head_dim"], rank, "fp8")
            self.linear(f"{prefix}.indexer.weights_proj", c["index_n_heads"], hidden)

    def experts(self, prefix: str, hashed: bool) -> None:
        c = self.config
        hidden, wide, count = c["hidden_size"], c["moe_intermediate_size"], c["n_routed_experts"]
        self.linear(f"{prefix}.gate", count, hidden)
        if hashed:
            table = self.random.random((c["vocab_size"], count)).argsort()[:, : c["num_experts_per_tok"]]
            self.stored[f"{prefix}.gate.tid2eid"] = self.dense[f"{prefix}.gate.tid2eid"] = ("I64", table.copy())
        else:
            self.tensor(f"{prefix}.gate.bias", count, deviation=0.2)
        for expert in [*(f"experts.{index}" for index in range(count)), "shared_experts"]:
            for name, shape in {"w1": (wide, hidden), "w3": (wide, hidden), "w2": (hidden, wide)}.items():
                self.linear(f"{prefix}.{expert}.{name}", *shape, "fp8" if "shared" in expert else "mxfp4")

    def model(self) -> None:
        c = self.config
        hidden = c["hidden_size"]
        self.tensor("embed.weight", c["vocab_size"], hidden)
        self.tensor("head.weight", c["vocab_size"], hidden, deviation=hidden**-0.5)
        self.norm("norm", hidden)
        self.connection("hc_head_", mixes=False)
        ratios = c.get("compress_ratios") or [c["compress_rates"].get(kind, 0) for kind in c["layer_types"]]
        for index in range(c["num_hidden_layers"]):
            for site in ("attn", "ffn"):
                self.connection(f"layers.{index}.hc_{site}_", mixes=True)
                self.norm(f"layers.{index}.{site}_norm", hidden)
            self.attention(f"layers.{index}.attn", ratios[index])
            kinds = c.get("mlp_layer_types")
            self.experts(f"layers.{index}.ffn", kinds[index] == "hash_moe" if kinds else index < c["num_hash_layers"])


def _transformers_name(name: str) -> str:
    for pattern, replacement in _RENAMINGS.items():
        name = re.sub(pattern, replacement, name, count=1)
    return name


def write_checkpoint(folder: Path, config: dict[str, Any], tensors: Tensors) -> Path:
    """A shard for each layer, and one for the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    places = {name: "".join(re.findall(r"layers\.\d+", name)) or "ends" for name in tensors}
    for place in set(places.values()):
        held = {name: tensor for name, tensor in tensors.items() if places[name] == place}
        write_tensors(folder / f"{place}.safetensors", held, {"format": "pt"})
    index = {"metadata": {}, "weight_map": {name: f"{place}.safetensors" for name, place in places.items()}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    write_tokenizer(folder, template=None)
    return folder


def write_model(folder: Path, dialect: str = "dense", *, twin: Path | None = None, **changes: Any) -> Path:
    """The config is `USUAL` with `changes`, where `...` removes a key. `twin` gets the same weights, dense."""
    config = {key: value for key, value in (USUAL | changes).items() if value is not ...}
    writer = _Writer(config, dialect, seed=0)
    writer.model()
    if twin:
        write_checkpoint(twin, config, writer.dense)
    if dialect == "nvfp4":
        config |= {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
        return write_checkpoint(folder, config, {_transformers_name(name): t for name, t in writer.stored.items()})
    if dialect != "dense":
        config |= {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
        writer.stored["mtp.0.norm.weight"] = f32(np.ones(config["hidden_size"]))
    if dialect == "hybrid":
        config["quantization_config"] |= {"quant_algo": "MIXED_PRECISION", "producer": {"name": "modelopt"}}
    return write_checkpoint(folder, config, writer.stored)
