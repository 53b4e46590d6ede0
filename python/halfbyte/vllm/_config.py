"""The two quantisation methods, as vLLM sees them."""

import json
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from halfbyte._core import Error, check_quantization_config


class _Config(QuantizationConfig):
    name: ClassVar[str]
    format: ClassVar[str]
    recipe: ClassVar[str | None]

    @classmethod
    def get_name(cls) -> str:
        return cls.name

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "_Config":
        if check_quantization_config(json.dumps(config, default=str)):
            raise Error(f"{cls.name} does not read swap_weight_nibbles; `halfbyte convert` rewrites such a checkpoint")
        return cls()

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        # vLLM registers plug-ins before it can import its own layers.
        from vllm.model_executor.layers.linear import LinearBase
        from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

        from halfbyte.vllm._method import PackedLinearMethod

        if isinstance(layer, LinearBase):
            return PackedLinearMethod(self.format, self.recipe, prefix)
        # Without a method, an attention layer drops k_scale and v_scale. They are calibrated for E4M3.
        if getattr(layer, "kv_cache_dtype", None) in ("fp8", "fp8_e4m3"):
            return BaseKVCacheMethod(self)
        if any(kind.__name__ in ("FusedMoE", "RoutedExperts") for kind in type(layer).__mro__):
            raise Error(f"{prefix} is a mixture of experts, which {self.name} does not run")
        return None


class ParoQuantConfig(_Config):
    """ParoQuant's MXFP4, with inputs in E4M3 as it was made for."""

    name, format, recipe = "paroquant_mxfp4", "mxfp4", "e4m3-token"

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> _Config:
        for key, value in {"bits": 4, "group_size": 128, "format": "mxfp4", "mxfp4_block": 32}.items():
            if config.get(key, value) != value:
                raise Error(f"quantization_config.{key} is {config[key]!r}, but {cls.name} has {value!r}")
        return super().from_config(config)


class Nvfp4Config(_Config):
    """NVFP4 from ModelOpt or compressed-tensors with unquantised inputs, for a user who asks for it by name."""

    name, format, recipe = "halfbyte_nvfp4", "nvfp4", None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return ["hf_quant_config.json"]

    @classmethod
    def override_quantization_method(cls, hf_quant_cfg: Any, user_quant: str | None, **others: Any) -> str | None:
        return cls.name if user_quant == cls.name else None
