"""What a clip is made from, by content: the same identity means the same clip."""

import argparse
import hashlib
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._cli import flags, sampling
from halfbyte._video import decoding
from halfbyte._video.outputs import Identity, digest
from halfbyte._video.pipeline import Clip, H3Pipeline

_LARGEST_GRID_BYTES = 1 << 28


def _hash(values: Array) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()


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

    def __call__(self, clip: Clip, options: Mapping[str, Any]) -> Identity:
        media, seen, settings = clip.native.media, clip.native.pictures, clip.plan["settings"]
        parts = ["denoiser", "text_encoder", *["video_vae"] * bool(media)]
        own = {
            "settings": settings,
            "token_ids": clip.native.token_ids,
            "keyframes": list(map(_hash, media)),
            "parts": [self._part(part, part == "text_encoder" and bool(seen)) for part in parts],
        }
        earlier = clip.finish.earlier
        others = {
            "seen": [(picture.shape, _hash(picture)) for picture in seen if options.get("references")],
            "guides": [frame for _, frame in options.get("guides") or ()],
            "earlier": earlier and _core.fingerprint_file(earlier.medium.name, self._pipeline._cache),
            "length": clip.finish.length,
            "time_grids": [self._grid(Path(one["time_grid"])) for one in clip.receipts if one.get("time_grid")],
            "own_loras": [
                self._lora(
                    replace(self._args.loras[0], path=self._pipeline.denoiser._find_lora(name), strength=strength)
                )
                for name, strength in clip.loras.items()
            ],
        }
        own |= {key: value for key, value in others.items() if value}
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

    def _grid(self, path: Path) -> str:
        """A whole model that lends its grid is too large to read for that."""
        is_small = path.is_file() and path.stat().st_size < _LARGEST_GRID_BYTES
        return _core.fingerprint_file(str(path), self._pipeline._cache) if is_small else path.name

    def _lora(self, lora: sampling.Lora) -> dict[str, Any]:
        path = Path(lora.path).expanduser()
        files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        files += [place.with_name("adapter_config.json") for file in files for place in (file, file.resolve())]
        files += [Path(lora.time_grid)] if lora.time_grid else []
        hashes = {_core.fingerprint_file(str(file), self._pipeline._cache) for file in files if file.is_file()}
        return {**vars(lora), "path": sorted(hashes), "time_grid": None}
