"""halfbyte's H3 loader for ComfyUI, whose `custom_nodes` takes the folder `integrations/comfyui`."""

import typing as _typing

__all__ = ["comfy_entrypoint"]


async def comfy_entrypoint() -> _typing.Any:
    """The extension that ComfyUI asks a node pack for. Only this imports ComfyUI."""
    from halfbyte.comfyui._nodes import Extension

    return Extension()
