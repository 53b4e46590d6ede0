"""Where a ComfyUI installation keeps its models, so that they can be named as its menus name them."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from halfbyte._calls import FilePath
from halfbyte._core import Error
from halfbyte._text import read_text

KINDS = {
    "denoiser": ["diffusion_models", "unet"],
    "text_encoder": ["text_encoders", "clip"],
    "video_vae": ["vae"],
    "audio_vae": ["vae"],
    "lora": ["loras"],
}
"""ComfyUI's names for the folders of each kind of file."""

_EXTRA_PATHS = "extra_model_paths.yaml"
_LEVELS_ABOVE_A_FILE = 3


@dataclass
class ComfyFolders:
    """Empty outside an installation."""

    models: Path | None = None
    listed: list[tuple[str, Path]] = field(default_factory=list)  # by ComfyUI's names, in the order of its search

    @staticmethod
    def around(model: Path) -> "ComfyFolders":
        """`model` is the installation, its `models` folder, or a file in that."""
        whole = Path(os.path.abspath(model))  # noqa: PTH100 (links stay)
        places = whole.parents[:_LEVELS_ABOVE_A_FILE] if whole.is_file() else [whole / "models", whole]
        names = sorted({name for kind in KINDS.values() for name in kind})
        models = next((place for place in places if any((place / name).is_dir() for name in names)), None)
        if models is None:
            return ComfyFolders()
        listed = [(name, models / name) for name in names]
        for file in filter(Path.is_file, (models.parent / _EXTRA_PATHS, models / _EXTRA_PATHS)):
            for name, folder, is_default in _extra_folders(file):
                listed.insert(0 if is_default else len(listed), (name, folder))
        return ComfyFolders(models, listed)

    def of(self, *kinds: str) -> list[Path]:
        names = {name for kind in kinds for name in KINDS.get(kind, ())}
        return list(dict.fromkeys(folder for name, folder in self.listed if name in names and os.path.isdir(folder)))  # noqa: PTH112 (never raises)

    def find(self, name: FilePath, kind: str) -> FilePath:
        """A path that exists is left alone, and so is a name that no folder has."""
        if _is_model(os.path.expanduser(name), kind) or not os.fspath(name) or Path(name).is_absolute():  # noqa: PTH111
            return name
        bare = os.fspath(name).replace("\\", "/")  # from a workflow saved on Windows
        spellings = (bare, f"{bare}.safetensors")
        for folder in self.of(kind):
            if whole := [folder / spelling for spelling in spellings if _is_model(folder / spelling, kind)]:
                return whole[0]
        below = {
            Path(parent, file).resolve(): Path(parent, file)
            for folder in self.of(kind)
            for parent, _, files in os.walk(folder, followlinks=True)
            for file in files
            if file in spellings
        }
        if len(below) > 1:
            raise Error(f"{name} could be any of {', '.join(sorted(map(str, below.values())))}; name its folder too")
        return next(iter(below.values()), name)

    def find_lora(self, name: FilePath) -> str:
        path = os.fspath(self.find(name, "lora"))
        if self.models and not os.path.lexists(os.path.expanduser(path)) and not Path(path).is_absolute():  # noqa: PTH111
            folders = [
                f"{one}{' (no such folder)' * (one not in self.of('lora'))}"
                for kind, one in self.listed
                if kind == "loras"
            ]
            raise Error(f"{path} is missing, and is not the name of a LoRA in {', '.join(folders)}")
        return path


def _is_model(path: FilePath, kind: str) -> bool:
    """A folder of other things may have a LoRA's name."""
    if kind == "lora" and os.path.isdir(path):  # noqa: PTH112 (never raises)
        return any(any(Path(path).glob(pattern)) for pattern in ("*.safetensors", "adapter_*"))
    return os.path.exists(path)  # noqa: PTH110 (never raises)


def _extra_folders(file: Path) -> Iterator[tuple[str, Path, bool]]:
    import yaml

    try:
        sections = yaml.safe_load(read_text(file)) or {}
        for section in filter(None, sections.values()):
            given = (section.get("base_path") or "").replace("\\", "/")
            base = file.parent / os.path.expandvars(os.path.expanduser(given))  # noqa: PTH111 (never raises)
            for name in filter(section.get, (name for kind in KINDS.values() for name in kind)):
                for line in filter(None, map(str.strip, section[name].replace("\\", "/").split("\n"))):
                    yield name, Path(os.path.normpath(base / line)), bool(section.get("is_default"))
    except (yaml.YAMLError, RecursionError) as error:
        raise Error(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    except (AttributeError, TypeError):
        raise Error(f"{file} must hold sections, each of which gives folders by kind, one to a line") from None
