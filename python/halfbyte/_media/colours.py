"""From any kind of pixel to 8-bit sRGB."""

import io
from fractions import Fraction
from functools import cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

from halfbyte._calls import Array

# ITU-T H.273's numbers, which libav, PNG and AVIF share
UNSPECIFIED = 2
_BT709, _BT2020 = 1, 9
_WIDE_PRIMARIES = (_BT2020, 11, 12)  # and the two P3s
_LINEAR, _PQ, _HLG = 8, 16, 18
_WHITE_NITS, _PEAK_NITS = 203, 1000  # ITU-R BT.2408's reference white, and the display that it assumes

_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # TIFF's
_FLOAT_OVERSHOOT = 0.25  # resampling and sharpening leave some
_LUT_SIDE = 65
_SDR_GAMMA = 2.4


def to_srgb(image: Image.Image, primaries: int = UNSPECIFIED, transfer: int = UNSPECIFIED) -> Image.Image:
    """On white where it is transparent. HDR is tone-mapped. Raises ValueError if the pixels have no clear range."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L") if image.mode == "LA" else image.convert("RGBA").convert("RGB")
    if transfer in (_PQ, _HLG):
        image = image.convert("RGB").filter(_lut(_BT2020 if primaries == UNSPECIFIED else primaries, transfer))
    elif profile:
        image = _apply_profile(image, profile)
    elif primaries in _WIDE_PRIMARIES:
        image = image.convert("RGB").filter(_lut(primaries, _BT709 if transfer == UNSPECIFIED else transfer))
    rgb = image.convert("RGB")
    return rgb if alpha is None else Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)


def require_range(pixels: Array, white: int = 1) -> None:
    margin = _FLOAT_OVERSHOOT if pixels.dtype.kind == "f" else 0
    if not (pixels.min() >= -margin and pixels.max() <= white + margin):
        raise ValueError(f"its pixels run from {pixels.min():g} to {pixels.max():g}, but black is 0 and white {white}")


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Deep greyscale, which Pillow's own conversion would clip."""
    tags = getattr(image, "tag_v2", {})
    stored = np.asarray(image)
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    if image.mode != "F" and bits > 16:
        raise ValueError(f"its pixels are {bits}-bit integers, which have no agreed white; save it with 8 or 16 bits")
    white = 1 if image.mode == "F" else 2**bits - 1
    require_range(stored, white)
    levels = stored.astype(np.float32) / white
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:
        levels = 1 - levels
    if "transparency" in image.info:
        levels[stored == image.info["transparency"]] = 1
    return Image.fromarray((levels.clip(0, 1) * 255).round().astype(np.uint8))


def _apply_profile(image: Image.Image, profile: bytes) -> Image.Image:
    """Phones save in Display P3. A profile that is damaged or for other channels is ignored, as viewers ignore it."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
    except (ImageCms.PyCMSError, OSError):
        return image


@cache
def _lut(primaries: int, transfer: int) -> ImageFilter.Color3DLUT:
    """libav's tone and gamut mapping. It is slow to set up, so it runs once, on a lattice of colours."""
    import av

    from halfbyte._media import filters

    def filtered(pixels: Array, form: str, steps: list[str]) -> Array:
        frame = av.VideoFrame.from_ndarray(pixels, format=form)
        frame.color_primaries, frame.color_trc, frame.time_base = primaries, transfer, Fraction(1)
        (mapped,) = filters.apply([frame], [*steps, f"format={form}"], threads=0)
        return mapped.to_ndarray()

    blue, green, red = np.meshgrid(*[np.linspace(0, 1, _LUT_SIDE, dtype=np.float32)] * 3, indexing="ij")
    signal = np.stack([red, green, blue], -1).reshape(_LUT_SIDE, -1, 3)
    if transfer in (_PQ, _HLG):
        # This curve keeps the mid-tones. libswscale's own would show white at two thirds.
        light, transfer = _nits(signal, transfer) / _WHITE_NITS, _LINEAR
        light = filtered(light, "gbrpf32le", [f"tonemap=mobius:peak={_PEAK_NITS / _WHITE_NITS}:desat=0"])
        signal, transfer = light.clip(0, 1) ** (1 / _SDR_GAMMA), _BT709
    mapped = filtered((signal * 65535).round().astype(np.uint16), "rgb48le", ["scale=out_primaries=bt709"])
    return ImageFilter.Color3DLUT(_LUT_SIDE, mapped.reshape(-1).astype(np.float32) / 65535)


def _nits(signal: Array, transfer: int) -> Array:
    """ITU-R BT.2100's two EOTFs. The filter that has them, zscale, is not in av's wheels."""
    if transfer == _PQ:
        root = signal ** (32 / 2523)
        return 10_000 * ((root - 107 / 128).clip(0) / (2413 / 128 - 299 / 16 * root)) ** (8192 / 1305)
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return _PEAK_NITS * scene * (scene @ np.array([[0.2627], [0.6780], [0.0593]], np.float32)) ** 0.2
