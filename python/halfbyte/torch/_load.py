"""`halfbyte.torch.load`."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from halfbyte import _core, _hub
from halfbyte._core import Error
from halfbyte.torch import _bridge, _experts
from halfbyte.torch._h3_engine import Engine
from halfbyte.torch._linear import Embedding, Linear, open_weights

_LEAST_WEIGHTS_PACKED_ON_GPU = 1 << 18  # for a smaller layer the calls take longer than the host does


def load(
    model: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    precision: str | None = None,
    recipe: str | None = None,
    attention: str | None = None,
    layout: str | None = None,
    qkv_order: str | None = None,
    revision: str | None = None,
    engine: bool = True,
) -> Any:
    """The transformers or diffusers model of a folder, a .safetensors file or a Hub name, in any dialect.

    Each quantised layer becomes a `Linear` and is never dense on the way. `dtype` is that of everything else: float32
    on the CPU and bfloat16 on a GPU unless given. `precision` is w4a16 unless given; it and the other options are the
    commands' flags. The model is in eval mode.

    Unless `engine` is False, an H3 transformer in float32 or bfloat16 runs the calls that need no gradient in the
    native engine, which holds a second copy of the blocks.
    """
    device = torch.device(device)
    dtype = dtype or (torch.bfloat16 if device.type == "cuda" else torch.float32)
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise Error(f"dtype is {dtype!r}, but must be torch.float32, torch.bfloat16 or torch.float16")
    asked = {"precision": precision, "recipe": recipe, "layout": layout, "qkv_order": qkv_order}
    path = _hub.resolve(model, revision)
    weights = open_weights(path, None, device, attention=attention, **asked)
    h3_config = weights.model_config()
    if attention is not None and h3_config is None:
        raise Error(f"{model} is no H3 denoiser, which alone has a choice of attention")

    with _need("accelerate").init_empty_weights(include_buffers=False):
        if h3_config is None:
            built = _build(weights, str(model), dtype)
        else:
            _need("diffusers")
            from halfbyte.torch import _h3

            built = _h3.build(h3_config, dtype, attention or "exact")
    with _on_default_stream(device):
        _Filler(weights, str(model), built, device, dtype).fill()
    weights.require_all_used()
    built.to(device).eval()
    if engine and h3_config is not None and dtype != torch.float16:
        built._engine = Engine(path, asked | {"precision": precision or (None if recipe else "w4a16")}, built)
    return built


@contextmanager
def _on_default_stream(device: torch.device) -> Iterator[None]:
    """A GPU orders that stream with the library's own, so the host need not wait between their copies."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.default_stream(device)):
        yield
        torch.cuda.current_stream().synchronize()


def _need(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise Error(f"loading this model needs {package}: pip install 'halfbyte[torch]' ({error})") from error


def _build(weights: _core.FrameworkWeights, name: str, dtype: torch.dtype) -> Any:
    """The model with no weights yet, and with no `quantization_config` for its library to act on."""
    settings = weights.config()
    if settings is None:
        raise Error(f"{name} has no config.json beside its weights, and is no H3 denoiser")
    if "_class_name" in settings:
        kind = getattr(_need("diffusers"), str(settings["_class_name"]), None)
        if kind is None:
            raise Error(f"{name} is a {settings['_class_name']}, which this version of diffusers does not have")
        return kind.from_config({key: value for key, value in settings.items() if key != "quantization_config"})

    transformers = _need("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(weights.folder(), trust_remote_code=False)
    except (ValueError, OSError) as error:
        raise Error(f"{name}: transformers cannot read its config.json: {error}") from error
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        built = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    else:
        kind = getattr(transformers, (config.architectures or [""])[0], None)
        built = (
            kind._from_config(config, dtype=dtype) if kind else transformers.AutoModel.from_config(config, dtype=dtype)
        )
    if built.can_generate() and Path(weights.folder(), "generation_config.json").exists():
        built.generation_config = transformers.GenerationConfig.from_pretrained(weights.folder())
    return built


class _Filler:
    """Gives a model that has no weights yet those of a checkpoint."""

    def __init__(
        self, weights: _core.FrameworkWeights, name: str, model: Any, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._weights, self._name, self._model, self._device, self._dtype = weights, name, model, device, dtype
        self._uses_gpu = device.type == "cuda" and weights.use_gpu(_LEAST_WEIGHTS_PACKED_ON_GPU)
        self._precise = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
        # transformers applies this list to float16 alone, and diffusers to every dtype.
        self._is_transformers = hasattr(model, "all_tied_weights_keys")
        if dtype == torch.float16 or not self._is_transformers:
            self._precise |= set(getattr(model, "_keep_in_fp32_modules", None) or ())
        self._is_deepseek = self._is_transformers and model.config.model_type == "deepseek_v4"
        self._tensors: set[str] = set()
        self._expert_parts: dict[str, list[str]] = {}
        # DeepSeek's names are settled by its family, which knows more of them.
        if self._is_transformers and not self._is_deepseek:
            from halfbyte.torch import _renaming

            self._tensors, self._expert_parts = _renaming.rename(weights, name, model)

    def fill(self) -> None:
        sources = self._unstored_tied_layers()
        for name, module in list(self._model.named_modules()):
            if name in sources:
                continue
            if (adapted := self._adapted(name, module)) is not None:
                self._model.set_submodule(name, adapted)
                self._fill_own_tensors(name, adapted)
            elif self._weights.is_packed(name):
                self._model.set_submodule(name, self._packed(name, module))
            else:
                self._fill_own_tensors(name, module)
        for name, source in sources.items():
            self._tie(name, self._model.get_submodule(source))

    def _adapted(self, name: str, module: Any) -> torch.nn.Module | None:
        if self._is_deepseek:
            from halfbyte.torch import _deepseek

            if (adapted := _deepseek.adapt(name, module, self._unbiased)) is not None:
                return adapted
        if _experts.is_stack(module) and self._has_expert_layers(name):
            return _experts.unstack(f"{self._name}: {name}", module, partial(self._expert, name, module.has_bias))
        if self._weights.is_packed(name) and _experts.is_router(module):
            # It reads its small matrix itself, and its input must never be quantised.
            layer = self._linear(name, [name], *module.weight.shape)
            # In DeepSeek's names, the bias of a router's choice looks like the layer's own.
            if layer.bias is not None and not any(
                hasattr(module, leaf) for leaf in ("bias", "e_score_correction_bias")
            ):
                raise Error(f"{self._name}: {name} has a bias, but the model gives it none")
            module.weight = torch.nn.Parameter(layer.dequantize().to(self._dtype))
            return module
        return None

    def _has_expert_layers(self, name: str) -> bool:
        """False for dense stacks in the library's own form, which stay as they are."""
        stack = f"{name}.down_proj"
        if self._weights.has_layer(stack):
            return self._weights.is_packed(stack) or f"{stack}.weight" in self._tensors
        return stack in self._expert_parts or self._weights.has_layer(f"{name}.0.down_proj")

    def _expert(self, name: str, has_bias: bool, matrix: str, index: int, rows: int, cols: int) -> Linear:
        stack = f"{name}.{matrix}"
        if self._weights.has_layer(stack):
            names, expert = [stack], index
        else:
            usual = [f"{name}.{{}}.{part}" for part in _experts.USUAL_PARTS[matrix]]
            parts = self._expert_parts.get(stack, usual)
            if not all(parts):
                raise self._missing(stack)
            names, expert = [part.replace("{}", str(index)) for part in parts], None
        layer = self._linear("", names, rows // len(names), cols, expert=expert)
        if (layer.bias is not None) != has_bias:
            state = "has no bias, but the model needs one" if has_bias else "has a bias, but the model gives it none"
            raise Error(f"{self._name}: {' or '.join(names)} {state}")
        return layer

    def _unbiased(self, names: list[str], rows: int, cols: int, rank: int = 0, ranks: int = 1) -> Linear:
        layer = self._linear("", names, rows, cols, rank, ranks)
        if layer.bias is not None:
            raise Error(f"{self._name}: {' or '.join(names)} has a bias, but the model gives it none")
        return layer

    def _linear(self, module: str, *request: Any, **more: Any) -> Linear:
        """`module` decides the type of its bias."""
        packed, layout, bias = self._weights.packed(*request, **more)
        bias = None if bias is None else self._own(bias, self._dtype_of(module))
        return Linear._with_layout(self._own(packed), bias, layout)

    def _own(self, array: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """`own`, with all threads feeding the bus."""
        source = torch.from_dlpack(array)
        if not self._uses_gpu or source.is_cuda or source.numel() < _LEAST_WEIGHTS_PACKED_ON_GPU:
            return source.to(self._device, dtype, copy=True)
        copy = torch.empty_like(source, device=self._device)
        self._weights.upload(_bridge.share(source), _bridge.share(copy))
        return copy.to(self._device, dtype)

    def _unstored_tied_layers(self) -> dict[str, str]:
        """Of two tied layers, the one that the checkpoint leaves out, with the other."""
        sources = {}
        for pair in getattr(self._model, "all_tied_weights_keys", {}).items():
            head, table = (key.removesuffix(".weight") for key in pair)
            if self._weights.has_layer(head) != self._weights.has_layer(table):
                sources.update({table: head} if self._weights.has_layer(head) else {head: table})
        return sources

    def _tie(self, name: str, source: torch.nn.Module) -> None:
        module = self._model.get_submodule(name)
        if isinstance(source, Linear | Embedding):
            is_table = isinstance(module, torch.nn.Embedding)
            tied = Embedding(source.weight, self._dtype) if is_table else Linear(source.weight)
            self._model.set_submodule(name, tied)
            if getattr(module, "bias", None) is not None:
                tied.bias = self._parameter(f"{name}.bias", module.bias)
        else:
            module.weight = source.weight
            self._fill_own_tensors(name, module)

    def _packed(self, name: str, module: torch.nn.Module) -> torch.nn.Module:
        if type(module) not in (torch.nn.Linear, torch.nn.Embedding):
            raise Error(
                f"{self._name}: {name} is quantised, but it is a {type(module).__name__}; "
                "only a plain Linear or Embedding can stay packed"
            )
        layer = self._linear(name, [name], *module.weight.shape)
        if (layer.bias is None) != (getattr(module, "bias", None) is None):
            state = "is missing" if layer.bias is None else "is present, but the model's configuration gives it none"
            raise Error(f"{self._name}: {name}.bias {state}")
        return Embedding(layer.weight, self._dtype) if isinstance(module, torch.nn.Embedding) else layer

    def _fill_own_tensors(self, name: str, module: torch.nn.Module) -> None:
        prefix = f"{name}." if name else ""
        for leaf, empty in list(module.named_parameters(recurse=False)):
            if empty.is_meta:
                setattr(module, leaf, self._parameter(prefix + leaf, empty))
        for leaf, buffer in list(module.named_buffers(recurse=False)):
            if leaf not in module._non_persistent_buffers_set:
                stored = self._weights.tensor(prefix + leaf, list(buffer.shape))
                if stored is not None:
                    setattr(module, leaf, self._own(stored, buffer.dtype))
                elif self._is_transformers:
                    raise self._missing(prefix + leaf)

    def _parameter(self, name: str, empty: torch.Tensor) -> torch.nn.Parameter:
        stored = self._weights.tensor(name, list(empty.shape))
        if stored is None:
            raise self._missing(name)
        dtype = self._dtype_of(name) if empty.is_floating_point() else empty.dtype
        return torch.nn.Parameter(self._own(stored, dtype), requires_grad=empty.requires_grad)

    def _missing(self, name: str) -> Error:
        return Error(f"{self._name} has no tensor for {name} of {type(self._model).__name__}")

    def _dtype_of(self, name: str) -> torch.dtype:
        return torch.float32 if self._precise & set(name.split(".")) else self._dtype
