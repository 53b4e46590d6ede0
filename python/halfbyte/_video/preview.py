"""A contact sheet of the sampler's estimate, kept up to date in a file."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from halfbyte import _core
from halfbyte._calls import Array
from halfbyte._core import Error
from halfbyte._video import media

_FORMATS = {".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG"}
_SCREEN_WIDTH = 1400


def check(path: Path, inputs: Sequence[str], output: Path | None) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise Error(f"the preview {path} must end in .png or .jpg")
    if output is not None and path.resolve() == output.resolve():
        raise Error(f"{path} cannot hold both the result and the preview; choose another name")
    _core.require_writable(str(path), inputs)


@contextmanager
def updating(path: Path, palette: Array) -> Iterator[Callable[[_core.Estimate], None]]:
    """A thread writes, so sampling does not wait, and it goes on if the file cannot be written."""
    writes: list[Future[None]] = []
    with ThreadPoolExecutor(1) as writer:

        def show(estimate: _core.Estimate) -> None:
            if writes:
                writes[-1].cancel()
            writes.append(writer.submit(_write, path, _core.contact_sheet(estimate, palette)))

        yield show
    if writes and (fault := writes[-1].exception()):
        warnings.warn(f"the preview is out of date: {fault}", stacklevel=1)


def _write(path: Path, sheet: Array) -> None:
    from PIL import Image

    image = Image.fromarray(sheet)
    scale = max(1, _SCREEN_WIDTH // max(image.size))
    image = image.resize((image.width * scale, image.height * scale), Image.Resampling.BICUBIC)
    with media.staged(path) as target:
        image.save(target, _FORMATS[path.suffix.lower()], compress_level=1, quality=90)
