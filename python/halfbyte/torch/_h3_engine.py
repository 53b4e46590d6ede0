"""Runs a call to diffusers' H3 transformer in the native engine, for as long as its modules say what the file does."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from halfbyte import _core
from halfbyte._h3 import H3Model
from halfbyte.torch import _bridge
from halfbyte.torch._velocities import Velocities

_log = logging.getLogger("halfbyte")

_STREAMS = ("video", "text", "audio")  # by tag
# These run in PyTorch either way. The engine would read the full model's 26 GB of AdaLN weights in every call.
_OF_TIME = ("time_proj", "time_embedder", "adaln_proj", "norm_out.linear")
_CHECKSUM_PARTS = 64  # of a tensor: a single sum would not show that rows had changed places

Loras = dict[str, dict[str, Tensor]]  # each adapter's tensors, by key


class UnservedError(Exception):
    """Says why a call is left to the modules."""


class Packed(NamedTuple):
    """The tensors that the transformer's `forward` takes, in its order."""

    video: Tensor
    audio: Tensor
    text: Tensor
    timesteps: Tensor
    timestep_indices: Tensor
    tags: Tensor
    position_ids: Tensor
    video_indices: Tensor
    audio_indices: Tensor
    text_indices: Tensor


class Engine:
    """Opens the checkpoint a second time, when it is first needed."""

    def __init__(self, path: Path, asked: dict[str, Any], transformer: Any) -> None:
        self._path, self._asked, self._stamp = path.absolute(), asked, _stamp(path)
        self._kinds = {name: _kind(module) for name, module in _named_modules(transformer)}
        self._weights, _ = self._survey(transformer)
        self._told: set[str] = set()
        self._model: H3Model | None = None
        self._device: torch.device | None = None
        self._loras: object = None
        self._velocities = Velocities()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_model": None, "_device": None, "_loras": None, "_velocities": Velocities()}

    def close(self, unless_on: torch.device | None = None) -> None:
        if self._device != unless_on:
            vars(self).update(self.__getstate__())

    def __call__(self, transformer: Any, call: Packed) -> tuple[Tensor, Tensor] | None:
        """The velocities, or None for a call that only the modules can serve."""
        try:
            weights, loras = self._survey(transformer)
            if weights != self._weights:
                raise UnservedError("its weights or their types are no longer those that were loaded")
            if torch.is_autocast_enabled(call.video.device.type):
                raise UnservedError("autocast is on")
            segments, mode = _segments(call), transformer._attention_mode()
            model = self._open(transformer.norm_out.norm.weight)
            self._bind(model, loras)
        except UnservedError as reason:
            self.close()
            if str(reason) not in self._told:
                self._told.add(str(reason))
                _log.warning("halfbyte: the H3 transformer runs layer by layer, which is slower, as %s", reason)
            return None
        model.set_attention(mode)
        stream = _bridge.stream_of(call.video.device)
        distinct, indices = call.timesteps.float()[call.timestep_indices].unique(return_inverse=True)
        how: dict[str, Any] = {
            "timesteps": distinct[indices].cpu(),
            "adaln": transformer._adaln_tables(distinct),
            "stream": stream,
        }
        start, stop, _ = segments[-1]
        # Only VSA reads the video's shape, and it does not run here.
        layout: dict[str, Any] = {
            "segments": segments,
            "latent_shape": (stop - start, 2, 2),
            "conditions": None,
            "sparse": "none",
        }
        layout |= {"position_ids": call.position_ids.cpu(), "text_tags": call.tags[call.text_indices].cpu()}
        results = []
        for video, audio, text in zip(call.video, call.audio, call.text, strict=True):
            make = partial(model.velocity, text=text.detach().cpu().contiguous(), **layout)
            velocity = self._velocities.find((segments, mode), [text, call.position_ids, call.tags], make)
            rows = velocity(_bridge.rows(video.detach()), _bridge.rows(audio.detach()), 1.0, **how)
            results.append([torch.from_dlpack(part) for part in rows])
        videos, audios = zip(*results, strict=True)
        return torch.stack(videos), torch.stack(audios)

    def _survey(self, transformer: Any) -> tuple[bytes, Loras]:
        """The weights' checksums, and the LoRAs that PEFT has put on them."""
        weights: list[Tensor] = []
        loras: Loras = {}
        for name, module in _named_modules(transformer):
            if hasattr(module, "base_layer"):
                _add_loras(name, module, loras)
            layer = getattr(module, "base_layer", module)
            if _kind(layer) != self._kinds.get(name):
                raise UnservedError(f"{name} has been added, replaced or changed")
            if name and any(map(_bridge.is_hooked, module.modules() if layer is not module else [module])):
                raise UnservedError("it has hooks, such as those of a cache or of offloading")
            weights += [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        return _checksums(weights), loras

    def _open(self, weight: Tensor) -> H3Model:
        """On the device of `weight`, and in its type."""
        if _stamp(self._path) != self._stamp:
            raise UnservedError(f"{self._path} has changed since it was loaded")
        self.close(unless_on=weight.device)
        if self._model is None:
            if weight.is_cuda:
                torch.cuda.empty_cache()  # the engine allocates beside PyTorch
            how = {
                "device": str(weight.device),
                "dtype": _bridge.dtype_name(weight),
                "threads": torch.get_num_threads(),
            }
            self._model, self._device = H3Model(self._path, _core.LoadOptions(**how, **self._asked)), weight.device
        return self._model

    def _bind(self, model: H3Model, loras: Loras) -> None:
        wanted = {name: (list(tensors), _checksums(list(tensors.values()))) for name, tensors in loras.items()}
        if wanted == self._loras:
            return
        self._velocities.clear()
        self._loras = None
        for name in model.loras:
            model.unload_lora(name)
        for name, tensors in loras.items():
            try:
                model.load_lora({key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}, name=name)
            except _core.Error as error:
                raise UnservedError(f"the engine cannot run its LoRA {error}") from error
        self._loras = wanted


def _stamp(path: Path) -> list[tuple[str, int, int]]:
    files = [file for file in [path, *sorted(path.glob("*.safetensors"))] if file.is_file()]
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def _kind(module: Module) -> tuple[type, float | None]:
    return type(module), getattr(module, "eps", None)


def _named_modules(module: Module, name: str = "") -> Iterator[tuple[str, Any]]:
    """Those that the engine stands in for, without the insides of PEFT's layers."""
    yield name, module
    for leaf, child in () if hasattr(module, "base_layer") else module.named_children():
        if not (inner := f"{name}.{leaf}".removeprefix(".")).endswith(_OF_TIME):
            yield from _named_modules(child, inner)


def _checksums(tensors: list[Tensor]) -> bytes:
    """Sums of the bits, which are the same on every device. A change through `.data` leaves no other trace."""
    sums = []
    for tensor in tensors:
        if tensor.is_meta or (tensor.device != tensors[0].device and tensor.ndim > 0):
            raise UnservedError("its weights are not all on one device")
        if not tensor.numel():
            continue
        raw = tensor.detach().reshape(-1).view(torch.uint8).to(tensors[0].device)
        # Words are summed many times faster than bytes. The few bytes after the last whole part are kept as they are.
        whole = len(raw) - len(raw) % (8 * _CHECKSUM_PARTS)
        if whole:
            words = (raw[:whole].clone() if raw.storage_offset() % 8 else raw[:whole]).view(torch.int64)
            sums.append(words.view(_CHECKSUM_PARTS, -1).sum(1).view(torch.uint8))
        sums.append(raw[whole:])
    return bytes(torch.cat(sums).cpu().numpy().data)


def _add_loras(name: str, layer: Any, loras: Loras) -> None:
    if not hasattr(layer, "lora_A") or layer.merged or getattr(layer, "lora_variant", None):
        raise UnservedError("it has an adapter that is merged, or is no plain LoRA")
    for adapter in () if layer.disable_adapters else set(layer.active_adapters) & set(layer.lora_A):
        if layer.training and getattr(layer.lora_dropout[adapter], "p", 0) > 0:
            raise UnservedError("its LoRA has dropout in training mode")
        down, up = layer.lora_A[adapter], layer.lora_B[adapter]
        alpha = torch.tensor(layer.scaling[adapter] * down.out_features, dtype=torch.float32)
        parts = {"lora_A.weight": down.weight, "lora_B.weight": up.weight, "lora_B.bias": up.bias, "alpha": alpha}
        loras.setdefault(adapter, {}).update({f"{name}.{key}": part for key, part in parts.items() if part is not None})


def _segments(call: Packed) -> list[tuple[int, int, str]]:
    """The last run of the video and of the audio is the target, and those before are conditions."""
    streams = torch.full(call.position_ids.shape[:1], -1)
    places = [indices.cpu() for indices in (call.video_indices, call.text_indices, call.audio_indices)]
    for tag, indices in enumerate(places):
        streams[indices] = tag
    tags, counts = streams.unique_consecutive(return_counts=True)
    names, stops = [_STREAMS[tag] for tag in tags.tolist()], counts.cumsum(0).tolist()
    given = call.tags.cpu()
    if not (
        all(torch.equal(indices, (streams == tag).nonzero()[:, 0]) for tag, indices in enumerate(places))
        and [names[0], *names[-2:]] == ["text", "audio", "video"]
        and names.count("text") == 1
        and counts[-2] % 2 == 0
        and given.shape == streams.shape == call.timestep_indices.shape
        and ((given == streams) | ((streams == 1) & (given == 0))).all()
        and ((call.timesteps >= 0) & (call.timesteps <= 1)).all()
    ):
        raise UnservedError("its tokens are not packed and timed as in MiniMax-H3's pipelines")
    names[1:-2] = [f"{name}_condition" for name in names[1:-2]]
    return list(zip([0, *stops[:-1]], stops, names, strict=True))
