"""ComfyUI's own model on a case with guides, at a sigma of 0.8: stock_velocity.py CASE OUTPUT."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

sys.path.insert(0, os.environ["HALFBYTE_COMFYUI"])
importlib.import_module("comfy.cli_args").args.cpu = True
case = json.loads(Path(sys.argv[1], "case.json").read_text())
inputs = load_file(Path(sys.argv[1], "inputs.safetensors"))
model = importlib.import_module("comfy.sd").load_diffusion_model(case["model"], {"dtype": torch.float32}).model

keyframes, references = [], []
for index, kind in enumerate(case["options"]["conditions"]):
    video, audio = (inputs.get(f"cond.{index}.{stream}") for stream in ("video", "audio"))
    streams = {"latent": video, "audio_latent": audio}
    if kind.isdecimal():
        keyframes.append({"resolved_frame_index": int(kind), **streams})
    else:
        size = dict(zip(("latent_t", "latent_h", "latent_w"), video.shape[2:], strict=True))
        references.append({"kind": "video_audio", "ref_audio_t": audio.shape[-1], **size, **streams})
conditions = {"minimax_keyframes": keyframes, "minimax_refs": references, "minimax_token_tags": inputs["text_tags"]}
payload = model.extra_conds(**conditions)["minimax_payload"].cond
# A case gives its conditions with their noise.
network = model.diffusion_model
patchify = importlib.import_module("comfy.ldm.minimax.model").patchify_video
network._cond_video_rows = lambda payload, device: torch.cat(list(map(patchify, payload["cond_video_latents"])))
with torch.no_grad():
    video, audio = network([inputs["video"], inputs["audio"]], torch.tensor([800.0]), inputs["text"], {}, payload)
save_file({"video": -video.contiguous(), "audio": -audio.contiguous()}, sys.argv[2])
