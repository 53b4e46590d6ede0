"""The jobs of `breadth.py` on all of H3. Their floors leave out the sound, the vision tower and the media's codecs."""

from functools import partial
from pathlib import Path
from typing import Any

from breadth_floors import DenoiserFloors, Machine, VaeFloors, weights_of
from breadth_inputs import EXAMPLES, Inputs, as_flags, clip_options
from breadth_sheet import Sheet
from common import run_command

import halfbyte

PROMPT = "A baker lifts a tray of loaves from the oven while rain drums on the window."
STEPS = 2
TRAINING_STEPS = 6
# The blank prompt's forward, the clip's, and the gradient of each layer's input.
TRAINING_PASSES = 3


def vae_of(inputs: Inputs) -> Path:
    return inputs.pipeline() / "vae/video_vae.safetensors"


def time_video(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    path, clip = inputs.pipeline(), inputs.size.clip
    denoiser, vae = DenoiserFloors(machine, inputs.denoiser()), VaeFloors(machine, vae_of(inputs))
    text_weights = weights_of(path / "text_encoders/text_encoder.safetensors", ".layers.")
    picture, footage = inputs.captioned(".jpg") / "0.jpg", inputs.captioned(".mp4") / "0.mp4"
    options = clip_options(clip) | {"steps": STEPS}
    output = inputs.outputs / "clip.mp4"

    def floor(report: dict[str, Any], besides: float) -> float:
        decoding = vae.decode(report["width"], report["height"], report["frames"])
        encoding = machine.run(2 * text_weights * report["text_tokens"])
        return machine.load(path) + encoding + report["steps"] * denoiser.step(report["rows"]) + decoding + besides

    def time_command(job: str, target: Path, encoding: float = 0, **more: object) -> dict[str, Any]:
        flags = as_flags(prompt=f"{PROMPT} ({job})", cache=inputs.outputs / "cache", **options | more)
        work = partial(run_command, "video", path, "-o", target, *flags)
        return dict(sheet.time(job, "command", work, partial(floor, besides=machine.start + encoding)))

    latents = time_command("video", output)["latents"]
    decode = partial(run_command, "video", path, "--decode", latents, "-o", inputs.outputs / "decoded.mp4")
    sheet.time("video --decode", "command", decode, machine.start + machine.load(vae_of(inputs)) + vae.decode(*clip))
    time_command("a still", inputs.outputs / "still.png", frames=1)
    time_command("video from a picture", inputs.outputs / "picture.mp4", vae.encode(*clip[:2], 1), first_frame=picture)
    time_command("video from a clip", inputs.outputs / "changed.mp4", vae.encode(*clip), source=footage)
    if machine.device == "cuda":  # at 2,048 pixels a side, a reference takes a CPU many minutes
        time_command(
            "video with a reference", inputs.outputs / "like.mp4", vae.encode(3648, 2048, 1), reference=picture
        )

    pipeline = halfbyte.load(path, cache=False)
    sheet.time("video", "Python", partial(pipeline.video, PROMPT, **options), partial(floor, besides=0))
    again = partial(pipeline.video, f"{PROMPT} Again.", **options)
    sheet.time("a second video", "Python", again, partial(floor, besides=0))


def time_training(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    path, (width, height, frames) = inputs.pipeline(), inputs.size.training_clip
    denoiser, vae = DenoiserFloors(machine, inputs.denoiser()), VaeFloors(machine, vae_of(inputs))
    flags = as_flags(width=width, height=height, frames=frames, steps=TRAINING_STEPS, cache=inputs.outputs / "cache")

    def floor(report: dict[str, Any], length: int) -> float:
        passes = TRAINING_PASSES * TRAINING_STEPS * denoiser.step(report["plan"]["rows"])
        return machine.start + machine.load(path) + EXAMPLES * vae.encode(width, height, length) + passes

    for kind, suffix, length in (("stills", ".jpg", 1), ("clips", ".mp4", frames)):
        train = partial(
            run_command, "train", path, "--data", inputs.captioned(suffix), "-o", inputs.outputs / kind, *flags
        )
        sheet.time(f"train on {kind}", "command", train, partial(floor, length=length))
