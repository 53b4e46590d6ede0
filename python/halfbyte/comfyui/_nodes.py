"""The node."""

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import ComfyExtension, io

from halfbyte import _core
from halfbyte.comfyui._attention import Choices
from halfbyte.comfyui._patcher import load_model


class Loader(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        options = _core.option_table()
        return io.Schema(
            node_id="HalfbyteH3Loader",
            display_name="Load MiniMax H3 (halfbyte)",
            category="model/loaders",
            description="Takes the place of Load Diffusion Model, and runs MiniMax H3 on halfbyte's kernels.",
            inputs=[
                io.Combo.Input("unet_name", options=folder_paths.get_filename_list("diffusion_models")),
                io.Combo.Input(
                    "precision",
                    options=["auto", *options["precision"]["names"]],
                    default="auto",
                    tooltip="auto is w4a8, the fastest. w4a16 rounds no activation. w4a4 imitates Blackwell's FP4.",
                ),
                io.Combo.Input(
                    "attention",
                    options=["auto", "fastest", "exact", "int8", "int8-fp8"],
                    default="auto",
                    tooltip="auto is exact, or the fastest if the workflow asks for comfy kitchen's 8-bit attention.",
                ),
                io.Combo.Input(
                    "sparse",
                    options=list(_core.SPARSE_METHODS),
                    default="auto",
                    tooltip="auto follows the workflow's sparse attention node, and else is vsa for FastH3 and none "
                    "for other models. sol is faster, and gives a different clip of similar quality.",
                ),
                io.Float.Input(
                    "sol_tau",
                    default=1.0,
                    min=0.0,
                    max=4.0,
                    step=0.05,
                    advanced=True,
                    tooltip="Only when sparse is sol. Higher skips more.",
                ),
                io.Float.Input(
                    "vsa_sparsity",
                    default=Choices.vsa_sparsity,
                    min=0.0,
                    max=0.99,
                    step=0.01,
                    advanced=True,
                    tooltip="When sparse is vsa, or nothing else says: 0.8 for FastH3 V2, 0.9 for its 4-step model.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, unet_name: str | None = None, **_: Any) -> tuple[int, ...] | None:
        """Has ComfyUI run the node again when its file changes, as the engine goes on reading that."""
        if unet_name is None or (path := folder_paths.get_full_path("diffusion_models", unet_name)) is None:
            return None
        status = Path(path).stat()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

    @classmethod
    def execute(cls, unet_name: str, precision: str, **choices: Any) -> Any:
        path = Path(folder_paths.get_full_path_or_raise("diffusion_models", unet_name))
        return io.NodeOutput(load_model(path, None if precision == "auto" else precision, Choices(**choices)))


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [Loader]
