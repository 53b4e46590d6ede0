"""Times every feature through every interface that has it, with default settings, and ranks the gaps.

Each figure is one run, on a small and a large input, beside a peer or a floor. A floor is what the job's bytes and
arithmetic take at the rates of PyTorch's copies and GEMMs here, plus the start of a bare process for a program. Kernels
in 8 bits can beat it. A job that fails or gives a wrong result is listed, and the exit status is then 1.

It needs the extras [serve] and [torch]. FOLDER keeps the synthetic inputs: 25 GB, or 90 GB with a GPU.
"""

import argparse
import sys
from pathlib import Path

import breadth_checkpoints
import breadth_h3
import breadth_language
import breadth_video
import torch
from breadth_floors import Machine
from breadth_inputs import SIZES, Inputs
from breadth_sheet import Sheet

PARTS = {
    "checkpoints": breadth_checkpoints.time_checkpoints,
    "verifying": breadth_checkpoints.time_verifying,
    "language": breadth_language.time_language,
    "server": breadth_language.time_server,
    "transformers": breadth_language.time_transformers,
    "sampling": breadth_h3.time_sampling,
    "diffusers": breadth_h3.time_diffusers,
    "comfyui": breadth_h3.time_comfyui,
    "video": breadth_video.time_video,
    "training": breadth_video.time_training,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", metavar="FOLDER", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--sizes", nargs="+", choices=("small", "large"), default=["small", "large"])
    parser.add_argument("--examples", type=Path, default=Path("build/examples"), help="the built C++ examples")
    parser.add_argument("--comfyui", type=Path, help="ComfyUI's folder; this Python needs its requirements")
    parser.add_argument("--timeout", type=int, default=120, metavar="SECONDS", help="after which a job is stopped")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    args.folder.mkdir(parents=True, exist_ok=True)
    machine = Machine(device, args.folder)
    print(machine, flush=True)
    sheet = Sheet(args.timeout)
    for size in args.sizes:
        inputs = Inputs(args.folder.resolve(), SIZES[device][size], args.examples, args.comfyui)
        for part in args.parts:
            with sheet.part(part, size), inputs.with_outputs():
                PARTS[part](sheet, machine, inputs)
    sheet.print_ranking()
    return 1 if sheet.failures else 0


if __name__ == "__main__":
    sys.exit(main())
