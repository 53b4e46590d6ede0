"""The jobs of `breadth.py` that read, write and compare files."""

import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from breadth_floors import DenoiserFloors, LanguageFloors, Machine
from breadth_inputs import Inputs, random_ids
from breadth_sheet import Sheet
from common import run_command
from safetensors.numpy import save_file

CHECKED_ROWS = 160  # the default of `check`
TRACED_LAYERS = 2


def time_checkpoints(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    model, dense, denoiser = inputs.language_model(), inputs.language_model("bf16"), inputs.denoiser()
    output = inputs.outputs / "written"

    def time_writing(job: str, interface: str, work: Callable[[], object], *sources: Path) -> None:
        sheet.time(job, interface, work, lambda _: machine.host_start + machine.read(*sources) + machine.write(output))
        shutil.rmtree(output)

    sheet.time("inspect", "command", partial(run_command, "inspect", model), machine.host_start)
    verify = partial(run_command, "inspect", model, "--verify")
    sheet.time("inspect --verify", "command", verify, machine.host_start + machine.read(model))
    time_writing("synth", "command", partial(run_command, "synth", *inputs.size.language.split(), "-o", output))
    time_writing("convert to nvfp4", "C++", partial(inputs.run_example, "convert", dense, output), dense)
    conversions = [(dense, "to", "nvfp4"), (dense, "to", "mxfp4"), (model, "to", "bf16"), (model, "dialect", "comfy")]
    for source, flag, value in conversions:
        convert = partial(run_command, "convert", source, "-o", output, f"--{flag}", value)
        time_writing(f"convert to {value}", "command", convert, source)
    convert = partial(run_command, "convert", denoiser, "-o", output, "--dialect", "modelopt")
    time_writing("convert H3 to modelopt", "command", convert, denoiser)


def write_case(folder: Path, model: Path, tokens: int) -> Path:
    stages = ("norm1", "qkv", "attention", "attention_out", "norm2", "out")
    order = ["embedded", *(f"layers.{layer}.{stage}" for layer in range(TRACED_LAYERS) for stage in stages)]
    folder.mkdir()
    (folder / "case.json").write_text(json.dumps({"family": "lm", "model": str(model), "order": order}))
    save_file({"input_ids": np.array(random_ids(tokens), np.int32)}, folder / "inputs.safetensors")
    return folder


def time_verifying(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    """A check needs at least the fast pass and the one in float32. Both count at the device's best rate."""
    model, tokens = inputs.language_model(), inputs.size.prompt_tokens
    floors, opening = LanguageFloors(machine, model), machine.start + machine.load(model)
    checking = opening + 2 * floors.forward(CHECKED_ROWS)
    sheet.time("check", "command", partial(run_command, "check", model), checking)
    sheet.time("check", "C++", partial(inputs.run_example, "check", model), checking)
    block = inputs.outputs / "block.safetensors"
    run_command("synth", "h3-tiny" if "tiny" in inputs.size.pipeline else "h3", "--layers", 1, "-o", block)
    checking = machine.start + machine.load(block) + 2 * DenoiserFloors(machine, block).step(CHECKED_ROWS)
    sheet.time("check an H3 block", "command", partial(run_command, "check", block), checking)
    probing = partial(run_command, "train", block, "--probe", "-o", inputs.outputs / "probe")
    sheet.time("train --probe", "command", probing, checking)
    sheet.time(
        "train --probe", "C++", partial(inputs.run_example, "train_probe", block, inputs.outputs / "again"), checking
    )

    case = write_case(inputs.outputs / "case", model, tokens)
    fast, exact = inputs.outputs / "fast.safetensors", inputs.outputs / "exact.safetensors"
    trace = partial(run_command, "trace", case, "--device", machine.device, "-o")
    sheet.time("trace", "command", partial(trace, exact), opening + floors.forward(tokens))
    trace(fast, "--dtype", "bf16")
    sheet.time(
        "diff", "command", partial(run_command, "diff", fast, exact), machine.host_start + machine.read(fast, exact)
    )
    replay = partial(run_command, "diff", fast, "--model", model)
    replaying = floors.forward(tokens, scored=0) * TRACED_LAYERS / floors.depth
    sheet.time("diff --model", "command", replay, machine.host_start + machine.read(fast) + replaying)
