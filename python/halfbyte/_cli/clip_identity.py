"""What a clip is made from, by content: the same identity means the same clip."""

import argparse
import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._cli import flags
from halfbyte._video import decoding
from halfbyte._video.outputs import Identity, digest
from halfbyte._video.pipeline import Clip, H3Pipeline


class Identifier:
    """For the clips of one command. The device, the kernels and the memory limit do not count."""

    def __init__(self, pipeline: H3Pipeline, args: argparse.Namespace) -> None:
        self._pipeline, self._args = pipeline, args
        self._parts: dict[tuple[str, bool], str] = {}
        run = pipeline.denoiser.describe_run()
        self._shared = {
            "run": [run["dtype"], run["precision"], run["attention"], args.recipe, args.layout],
            "qkv_order": pipeline.denoiser.info["qkv_order"],
            "loras": [self._lora(lora) for lora in args.loras[1:]],
        }

    def __call__(self, clip: Clip) -> Identity:
        pictures = [hashlib.sha256(picture.tobytes()).hexdigest() for picture in clip.native.keyframes]
        parts = ["denoiser", "text_encoder", *["video_vae"] * bool(pictures)]
        own = {
            "settings": self._pipeline._native.plan(clip.native)["settings"],
            "token_ids": clip.native.token_ids,
            "keyframes": pictures,
            "parts": [self._part(part, part == "text_encoder" and bool(pictures)) for part in parts],
        }
        return digest(self._shared | own), self._vaes

    @cached_property
    def _vaes(self) -> str:
        return decoding.vae_fingerprint(self._pipeline._found, self._pipeline._cache)

    def _part(self, part: str, with_pictures: bool) -> str:
        if (part, with_pictures) not in self._parts:
            path, asked = self._pipeline.parts[part], flags.load_options(self._args)
            self._parts[part, with_pictures] = _core.fingerprint(
                part, path, self._pipeline._cache, with_pictures, asked
            )
        return self._parts[part, with_pictures]

    def _lora(self, lora: Any) -> dict[str, Any]:
        path = Path(lora.path).expanduser()
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        files += [place.with_name("adapter_config.json") for file in files for place in (file, file.resolve())]
        files += [Path(lora.time_grid)] if lora.time_grid else []
        hashes = {_core.fingerprint_file(str(file), self._pipeline._cache) for file in files if file.is_file()}
        return {**vars(lora), "path": sorted(hashes), "time_grid": None}
