"""Sample clips with the LoRA as it stands, at each save."""

import argparse
from pathlib import Path
from typing import Any

from halfbyte import _core
from halfbyte._calls import Report
from halfbyte._cli import flags
from halfbyte._cli.console import note, noting_warnings
from halfbyte._core import Error
from halfbyte._h3 import lora_strengths
from halfbyte._video import inputs
from halfbyte._video.parts import Found
from halfbyte._video.pipeline import H3Pipeline
from halfbyte._video.prompt_file import Entry, naming


class Samples:
    """Make it before the trainer takes the device, so that it knows how much memory there is."""

    def __init__(self, entries: list[Entry], found: Found, args: argparse.Namespace, settings: Report) -> None:
        self._entries, self._folder = entries, Path(args.output)
        self._pipeline = H3Pipeline(found, flags.load_options(args), args.cache or True)
        self._size = {key: settings[key] for key in ("width", "height", "frames")}
        for entry in entries:
            with naming(entry):
                options, path = self._options(entry), self._path(entry, 0)
                inputs.check(options)
                maker = self._pipeline._for(options)
                maker._prepare(entry.prompt, path, options, maker._read(options, path))
        self._pipeline.release()

    def render(self, trainer: _core.Trainer) -> None:
        """A sample that fails does not end the run."""
        with noting_warnings():
            trainer.step_aside(lambda: self._render(trainer.steps_done))

    def _render(self, step: int) -> None:
        for entry in self._entries:
            options, path = self._options(entry), self._path(entry, step)
            options["lora"] = lora_strengths(options.get("lora")) | {self._folder / "lora.safetensors": 1.0}
            try:
                note(f"step {step}: wrote {self._pipeline.video(entry.prompt, output=path, **options)['output']}")
            except (Error, OSError, MemoryError) as error:
                note(f"warning: {path} could not be made: {error}")
        self._pipeline.release()

    def _options(self, entry: Entry) -> Any:
        """A picture or a clip gives its proportions, and a source or a soundtrack its length, as in `video`."""
        size, given = dict(self._size), entry.options.keys()
        if given & {"first_frame", "last_frame", "guides", "source", "extend"}:
            del size["width"]
        if given & {"source", "soundtrack", "extend"} or entry.is_still:
            del size["frames"]
        return size | entry.options

    def _path(self, entry: Entry, step: int) -> Path:
        is_still = entry.is_still or self._options(entry).get("frames") == 1
        return self._folder / "samples" / f"{step:06}-{entry.name}{'.png' if is_still else '.mp4'}"
