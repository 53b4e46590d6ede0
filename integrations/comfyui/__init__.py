"""The node pack. Its code is in the halfbyte package."""

from halfbyte.comfyui import comfy_entrypoint

__all__ = ["comfy_entrypoint"]
