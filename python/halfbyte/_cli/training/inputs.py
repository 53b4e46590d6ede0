"""What a run is made from, beside its settings. Its state records this, and `--resume` must find the same."""

import argparse
from pathlib import Path

from halfbyte._calls import Report
from halfbyte._core import Error
from halfbyte._h3 import H3Model

# The flags that change a step's arithmetic. The device, the kernels and the memory limit change only the order of sums.
_FLAGS = ("dtype", "precision", "recipe", "attention", "qkv_order", "layout")
# In the order of their causes: other captions have other tokens too.
_CONTENTS = {
    "clips": "other data: a clip has been added, removed, changed or renamed to another place in the order",
    "captions": "other data: a caption has changed",
    "denoiser": "another denoiser",
    "video_vae": "another video VAE, or another config of it",
    "audio_vae": "another audio VAE, or another config of it",
    "text_encoder": "another text encoder, or another config of it",
    "tokenizer": "another tokenizer",
}


def inherit_flags(args: argparse.Namespace, saved: Report | None) -> None:
    for name, value in (saved or {}).get("flags", {}).items():
        if name in _FLAGS and getattr(args, name) is None:
            setattr(args, name, value)


def describe(args: argparse.Namespace, model: H3Model, contents: dict[str, str]) -> Report:
    """`flags` are as they were given, and `used` is what they came to."""
    given = {name: getattr(args, name) for name in _FLAGS}
    run = model.describe_run()
    used = {name: run[name] for name in ("dtype", "precision", "attention")} | {"qkv_order": model.info["qkv_order"]}
    # The default dtype depends on the device, which may change.
    return {"flags": given | {"dtype": run["dtype"]}, "used": given | used, "contents": contents}


def require_same(folder: Path, saved: Report | None, present: Report) -> None:
    """A new run has nothing `saved`. Nor has a state of 0.1.0, which the trainer checks by names and shapes."""
    if saved is None:
        return
    for name, change in _CONTENTS.items():
        if saved.get("contents", {}).get(name) != present["contents"][name]:
            raise Error(f"the run in {folder} was trained with {change}. Restore it, or train into another folder")
    for name in _FLAGS:
        if (before := saved.get("used", {}).get(name)) != (now := present["used"][name]):
            started = f"with --{name.replace('_', '-')} {before}" if before else f"without --{name}"
            raise Error(f"the run was started {started}, so it cannot be resumed with {now}")
