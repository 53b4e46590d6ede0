"""The vLLM plug-in. vLLM finds `register` by its entry point, and calls it in each of its processes."""

__all__ = ["register"]


def register() -> None:
    """Offers the quantisation methods `paroquant_mxfp4` and `halfbyte_nvfp4`, each unless its name is taken."""
    from vllm.model_executor.layers import quantization

    from halfbyte.vllm._config import Nvfp4Config, ParoQuantConfig

    for config in (ParoQuantConfig, Nvfp4Config):
        if config.get_name() not in quantization.QUANTIZATION_METHODS:
            quantization.register_quantization_config(config.get_name())(config)
