"""The MODEL that the loader returns: it hands ComfyUI's patches and memory budget to the engine."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import comfy.model_detection
import comfy.model_management
import comfy.model_patcher
import safetensors
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from halfbyte import _core
from halfbyte._core import Error
from halfbyte.comfyui import _attention, _blocks, _loras
from halfbyte.comfyui._denoiser import Denoiser
from halfbyte.comfyui._engine import Engine, log, tokens_of
from halfbyte.torch import _bridge

_NO_LIMIT = 2**62
_FILES = "halfbyte_lora_files"


def load_model(path: Path, precision: str | None, choices: _attention.Choices) -> "Patcher":
    """Reads only the file's header."""
    device = comfy.model_management.get_torch_device()
    asked = comfy.model_management.unet_dtype(device, supported_dtypes=[torch.bfloat16, torch.float32])
    dtype = torch.float32 if asked in (torch.float32, torch.float64) else torch.bfloat16
    engine = Engine(path, device, dtype, precision, choices)
    shapes = {name: torch.empty(shape, device="meta") for name, shape in engine.outline["shapes"].items()}
    with safetensors.safe_open(path, "pt") as file:
        config = comfy.model_detection.model_config_from_unet(shapes, "", metadata=file.metadata())
    config.set_inference_dtype(dtype, None)
    config.unet_config["disable_unet_model_creation"] = True
    model = config.get_model(shapes, "")
    model.diffusion_model = Denoiser(engine, config.unet_config)
    model.extra_conds_shapes = tokens_of
    model.memory_required = _Reserve(engine)
    patcher = Patcher(model, device, comfy.model_management.unet_offload_device())
    patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, "halfbyte", _before_loading)
    return patcher


class _Reserve:
    """A model's `memory_required`: what ComfyUI keeps free for a run."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self.for_patches = 0

    def __call__(self, input_shape: Sequence[int], cond_shapes: Any = None) -> int:
        return self._engine.work_bytes(input_shape, cond_shapes or {}) + self.for_patches


def _before_loading(executor: Callable[..., Any], patcher: Any, noise_shape: Any, *args: Any, **kwargs: Any) -> Any:
    """A block patch computes in PyTorch, beside the engine's workspace, and may need what a stock block does."""
    model = patcher.model
    patches = _blocks.block_patches(patcher.model_options["transformer_options"], len(model.diffusion_model.blocks))
    if isinstance(model.memory_required, _Reserve):
        model.memory_required.for_patches = int(type(model).memory_required(model, noise_shape)) if patches else 0
    return executor(patcher, noise_shape, *args, **kwargs)


class Patcher(comfy.model_patcher.ModelPatcher):
    """Clones share the model, and so the engine. Each has its own patches."""

    @property
    def _engine(self) -> Engine:
        engine: Engine = self.model.diffusion_model.engine
        return engine

    @property
    def _files(self) -> tuple[tuple[object, ...], ...]:
        """The patches that each loader added. Clones inherit an attachment."""
        return tuple(self.get_attachment(_FILES) or ())

    def model_size(self) -> int:
        return int(self._engine.model.memory()["weight_bytes"])

    def add_patches(self, patches: Any, *args: Any, **kwargs: Any) -> Any:
        if not patches:
            raise Error(
                "ComfyUI recognised no key of this LoRA, so it would do nothing. Its log lists them. An H3 LoRA needs "
                "ComfyUI's names, such as diffusion_model.blocks.0.attn.qkv_proj.lora_A.weight"
            )
        self.set_attachments(_FILES, (*self._files, tuple(patches.values())))
        return super().add_patches(patches, *args, **kwargs)

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, *args: Any, **kwargs: Any) -> Any:
        try:
            self._refuse_other_patches(device_to)
            # Asked for more than this, `partially_unload` frees nothing, and here no `detach` would follow.
            spare = max(self.loaded_size() - self._engine.model.memory()["least_weight_bytes"], 0)
            return super().partially_load(device_to, max(extra_memory, -spare), *args, **kwargs)
        except BaseException:
            self.detach()  # ComfyUI has taken the model off its list, and could no longer unload it
            raise

    def load(
        self,
        device_to: torch.device | None = None,
        lowvram_model_memory: float = 0,
        force_patch_weights: bool = False,
        full_load: bool = False,
    ) -> None:
        engine = self._engine
        if engine.patches_uuid != self.patches_uuid:
            engine.bind(_loras.loras_of(self.patches, self.model.state_dict(), self._files), self.patches_uuid)
        comfy.model_management.soft_empty_cache()  # the engine allocates beside PyTorch
        is_unlimited = full_load and lowvram_model_memory == 0
        engine.model.place(_NO_LIMIT if is_unlimited else int(min(max(lowvram_model_memory, 0), _NO_LIMIT)))
        self.model.device = engine.device
        self.model.current_weight_patches_uuid = self.patches_uuid
        self._account()
        log(f"{_core.format_bytes(self.loaded_size())} of {_core.format_bytes(self.model_size())} loaded")
        for callback in self.get_all_callbacks(CallbacksMP.ON_LOAD):
            callback(self, device_to, lowvram_model_memory, force_patch_weights, full_load)

    def partially_unload(self, device_to: torch.device, memory_to_free: float = 0, *_: Any, **__: Any) -> int:
        model = self._engine.model
        before = int(self.loaded_size())
        if before - memory_to_free < model.memory()["least_weight_bytes"]:
            return 0  # ComfyUI will detach the model next, so copying its blocks to the host would be wasted
        model.place(int(before - memory_to_free))
        self._account()
        return before - int(self.loaded_size())

    def unpatch_model(self, device_to: torch.device | None = None, unpatch_weights: bool = True) -> None:
        """Every change of LoRAs comes here, so the weights stay. Meta tensors could not move in any case."""
        super().unpatch_model(None, unpatch_weights)

    def detach(self, unpatch_all: bool = True) -> Any:
        model = super().detach(unpatch_all)
        if unpatch_all:
            self._engine.end_run(keep_weights=False)
            self.model.device = self.offload_device
        return model

    def cleanup(self) -> None:
        is_loaded = self.model.current_weight_patches_uuid is not None
        self._engine.end_run(keep_weights=is_loaded)
        self._account()  # the run may have streamed more blocks to make room
        super().cleanup()

    def get_key_patches(self, *_: Any, **__: Any) -> NoReturn:
        raise Error("a model from halfbyte's loader cannot be merged or saved. Use UNETLoader for that")

    state_dict_for_saving = get_key_patches

    def _account(self) -> None:
        memory = self._engine.model.memory()
        self.model.model_loaded_weight_memory = memory["placed_weight_bytes"]
        self.model.model_lowvram = memory["resident_blocks"] < self._engine.model.info["blocks"]

    def _refuse_other_patches(self, device: torch.device) -> None:
        """Each of these would change modules that never run."""
        if device != self._engine.device:
            raise Error(f"halfbyte's loader opened this model on {self._engine.device}, and cannot move it to {device}")
        if "bypass_lora" in self.injections:
            raise Error(
                "halfbyte cannot run the bypass LoRA loader's hooks (bypass_lora). Use the ordinary LoRA loader: "
                "halfbyte runs its LoRAs as side branches too"
            )
        denoiser = self.model.diffusion_model
        dtype = self.object_patches.get("manual_cast_dtype")
        found = [
            *(f"the injection {name}" for name in self.injections),
            *(f"a hook LoRA of {key}" for patches in self.hook_patches.values() for key in patches),
            *(f"a wrapper of the weight {key}" for key in self.weight_wrapper_patches),
            *(f"a replacement of {key}" for key in self.object_patches if key.startswith("diffusion_model")),
            *(
                f"a hook on diffusion_model.{name}"
                for name, layer in denoiser.named_modules()
                if name and _bridge.is_hooked(layer)
            ),
            *([f"a compute dtype of {dtype}"] if dtype not in (None, denoiser.dtype) else []),
        ]
        if found:
            raise Error(f"halfbyte cannot run {found[0]}. Remove the node that adds it, or use UNETLoader")
