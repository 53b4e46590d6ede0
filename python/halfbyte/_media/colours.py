"""From any kind of pixel to 8-bit sRGB."""

import io
from fractions import Fraction
from functools import cache

import numpy as np
from PIL import Image, ImageCms, ImageFilter

# ITU-T H.273's numbers, which libav, PNG and AVIF share
UNSPECIFIED = 2
_BT709, _BT2020 = 1, 9
_WIDE_PRIMARIES = (_BT2020, 11, 12)  # and the two P3s
_HDR_TRANSFERS = (16, 18)  # PQ and HLG

_BITS_PER_SAMPLE, _PHOTOMETRIC, _WHITE_IS_ZERO = 258, 262, 0  # TIFF's
_FLOAT_OVERSHOOT = 0.25  # resampling and sharpening leave some
_LUT_SIDE = 65


def to_srgb(image: Image.Image, primaries: int = UNSPECIFIED, transfer: int = UNSPECIFIED) -> Image.Image:
    """On white where it is transparent. HDR is tone-mapped. Raises ValueError if the pixels have no clear range."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("L") if image.mode == "LA" else image.convert("RGBA").convert("RGB")
    if transfer in _HDR_TRANSFERS:
        image = image.convert("RGB").filter(_lut(_BT2020 if primaries == UNSPECIFIED else primaries, transfer))
    elif profile:
        image = _apply_profile(image, profile)
    elif primaries in _WIDE_PRIMARIES:
        image = image.convert("RGB").filter(_lut(primaries, _BT709 if transfer == UNSPECIFIED else transfer))
    rgb = image.convert("RGB")
    return rgb if alpha is None else Image.composite(rgb, Image.new("RGB", rgb.size, "white"), alpha)


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Deep greyscale, which Pillow's own conversion would clip."""
    tags = getattr(image, "tag_v2", {})
    stored = np.asarray(image)
    bits = tags.get(_BITS_PER_SAMPLE, (16,))[0]
    if image.mode != "F" and bits > 16:
        raise ValueError(f"its pixels are {bits}-bit integers, which have no agreed white; save it with 8 or 16 bits")
    white, margin = (1, _FLOAT_OVERSHOOT) if image.mode == "F" else (2**bits - 1, 0)
    levels = stored.astype(np.float32) / white
    if not (levels.min() >= -margin and levels.max() <= 1 + margin):
        raise ValueError(f"its pixels run from {stored.min():g} to {stored.max():g}, but black is 0 and white {white}")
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
    """libswscale's tone and gamut mapping. It takes seconds to set up, so it runs once, on a lattice of colours."""
    import av

    from halfbyte._media import filters

    levels = np.linspace(0, 65535, _LUT_SIDE).round().astype(np.uint16)
    blue, green, red = np.meshgrid(levels, levels, levels, indexing="ij")
    lattice = av.VideoFrame.from_ndarray(np.stack([red, green, blue], -1).reshape(_LUT_SIDE, -1, 3), format="rgb48le")
    lattice.color_primaries, lattice.color_trc, lattice.time_base = primaries, transfer, Fraction(1)
    tones = ":out_transfer=bt709:intent=perceptual" * (transfer in _HDR_TRANSFERS)
    (mapped,) = filters.apply([lattice], [f"scale=out_primaries=bt709{tones}", "format=rgb48le"], threads=0)
    return ImageFilter.Color3DLUT(_LUT_SIDE, mapped.to_ndarray().reshape(-1).astype(np.float32) / 65535)
