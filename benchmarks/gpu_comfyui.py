"""H3 in a real ComfyUI server, through halfbyte's loader and through ComfyUI's own.

    python benchmarks/gpu_comfyui.py COMFYUI FOLDER

COMFYUI is ComfyUI's folder, and this Python needs its requirements. FOLDER gets 35 GB of synthetic files, which repeat
one block. A step is the last of a short run of the default clip, from one of the sampler's callbacks to the next.
"""

import argparse
import json
import struct
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from checks import relative_error, require
from common import run_command, synthesize
from gpu_h3_files import write_files
from safetensors.torch import load_file

sys.path.append(str(Path(__file__).parents[1] / "tests" / "comfyui"))
from comfy_server import Node, Server, loader, probed, sampled, stock_loader, with_lora

NVFP4, INT8 = "nvfp4.safetensors", "int8_tensorwise.safetensors"
LORAS = {"whole.safetensors": 50, "part.safetensors": 10}  # by their blocks
DEFAULT_CLIP = (1344, 768, 124)
SMALL_CLIPS = [(512, 288, 22), (864, 480, 39), (640, 352, 5), (256, 256, 56)]
MODES = [("exact", "none"), ("int8-fp8", "none"), ("int8-fp8", "sol")]
TEXT_WIDTH, TEXT_TOKENS = 5120, 100


def repeat_block(source: Path, target: Path, blocks: int) -> None:
    data = memoryview(source.read_bytes())
    start = 8 + struct.unpack("<Q", data[:8])[0]
    entries = json.loads(bytes(data[8:start]))
    header, pieces, size = {"__metadata__": entries.pop("__metadata__", {})}, [], 0
    # The widest types first, so that every tensor stays aligned.
    for name, entry in sorted(
        entries.items(), key=lambda item: (item[1]["dtype"] != "F32", "16" not in item[1]["dtype"])
    ):
        piece = data[start:][slice(*entry["data_offsets"])]
        for block in range(blocks if name.startswith("blocks.") else 1):
            header[name.replace("blocks.0.", f"blocks.{block}.")] = entry | {"data_offsets": [size, size + len(piece)]}
            pieces.append(piece)
            size += len(piece)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 64)
    with target.open("wb") as file:
        file.writelines([struct.pack("<Q", len(text)), text, *pieces])


def write_models(folder: Path, blocks: int = 50) -> None:
    (folder / "models/diffusion_models").mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        jobs = [
            pool.submit(synthesize, "h3-lora", folder / "models/loras" / name, "--layers", min(count, blocks))
            for name, count in LORAS.items()
        ]
        write_files(folder / "block", ["int8_tensorwise"], 1)
        for name in (NVFP4, INT8):
            jobs.append(
                pool.submit(repeat_block, folder / "block" / name, folder / "models/diffusion_models" / name, blocks)
            )
    for job in jobs:
        job.result()


def workflow(model: Node, size: tuple[int, int, int], steps: int = 2, seed: int = 1) -> Node:
    encoder = Node("ProbeEncoder", width=TEXT_WIDTH)
    sides = dict(zip(("width", "height", "length"), size, strict=True))
    clip = Node("MiniMaxH3ImageToVideo", clip=encoder, vae=encoder[1], prompt="a" * TEXT_TOKENS, **sides)
    return sampled(probed(model, "timer"), clip, steps=steps, seed=seed)


def video_error(report: dict, other: dict) -> float:
    return relative_error(*(load_file(one["latents"])["video"] for one in (report, other)))


def time_node(server: Server) -> None:
    print(f"{'halfbyte':44}{'node':>8}{'sample':>8}")
    for name, (attention, sparse) in [*((NVFP4, mode) for mode in MODES), (INT8, MODES[-1])]:
        steps = 3 if sparse == "sol" else 2  # Sol's first step is dense, and the guard runs in its second
        report = server.run(workflow(loader(name, attention=attention, sparse=sparse), DEFAULT_CLIP, steps))
        line = f"{f'{Path(name).stem}, {attention}, {sparse}':44}{report['step_seconds'][-1]:8.3f}"
        if name == NVFP4:
            sides = [f"--{side}={size}" for side, size in zip(("width", "height", "frames"), DEFAULT_CLIP, strict=True)]
            words = [*sides, "--steps", steps, "--attention", attention, "--sparse", sparse]
            output = server.base / f"{time.time_ns()}.safetensors"
            alone = run_command("sample", server.base / "models/diffusion_models" / name, "-o", output, *words)
            line += f"{alone['step_seconds'][-1]:8.3f}  density {alone['density']:.1%}"
        print(line, flush=True)
        if sparse == "sol":
            model = probed(loader(name, attention=attention), "sol node like kitchen_sol")
            seconds = server.run(workflow(model, DEFAULT_CLIP))["step_seconds"][-1]
            print(f"{'  in every block, as the sparse node asks':44}{seconds:8.3f}", flush=True)


def time_stock(server: Server) -> None:
    errors = []
    for name in (INT8, NVFP4):
        ours, theirs = (server.run(workflow(model, SMALL_CLIPS[0])) for model in (loader(name), stock_loader(name)))
        errors.append(video_error(ours, theirs))
        print(f"ComfyUI's loader, {Path(name).stem}: halfbyte's latents differ by {errors[-1]:.2%}", flush=True)
        stock = stock_loader(name)
        eight_bit = Node("ModelAttentionBackend", model=stock, attention="comfy kitchen attention")
        for label, model in {"dense": stock, "dense, 8-bit": eight_bit, "Sol": probed(stock, "kitchen_sol")}.items():
            print(f"  {label:42}{server.run(workflow(model, DEFAULT_CLIP))['step_seconds'][-1]:8.3f}", flush=True)
    # Each side rounds its activations to 8 bits or to bf16, which moves one block's update by 2 to 3%.
    require(max(errors), 0.1, "halfbyte's loader")


def watch_memory(server: Server) -> None:
    model, first = loader(NVFP4, attention="int8-fp8", sparse="sol"), {}

    def run(label: str, last: Node | None, **others: int) -> dict:
        start = time.perf_counter()
        report = server.run(Node("ProbeReport", model=model, **({"latent": last} if last else {}), **others))
        sizes = "".join(
            f"{report.get(key, 0) / 1e6:10.0f}" for key in ("gpu_bytes", "held_bytes", "loaded", "host_bytes")
        )
        print(f"{label:44}{sizes}{report['resident_blocks']:8}{time.perf_counter() - start:7.1f}", flush=True)
        return report

    print(f"{'MB after':44}{'GPU':>10}{'held':>10}{'reported':>10}{'host':>10}{'blocks':>8}{'s':>7}")
    idle = run("opening", None)
    for index in range(21):
        lora, size = [None, *LORAS, *list(LORAS)[1:] * 2][index % 5], SMALL_CLIPS[index % 4]
        adapted = with_lora(model, lora, 1 - index / 40) if lora else model
        report = run(f"{index}: {size}, {lora}", workflow(adapted, size))
        first = first or report
    require(video_error(report, first), 0, "the first run again")

    whole = run("a large clip", workflow(model, DEFAULT_CLIP, 3))
    run("leaving ComfyUI 14 GB", None, reserved_bytes=idle.get("gpu_total_bytes", 0) - 14 * 10**9)
    streamed = run("that clip again", workflow(probed(model, "watch_reserve"), DEFAULT_CLIP, 3))
    print(f"a step took {whole['step_seconds'][-1]:.3f} s, and then {streamed['step_seconds'][-1]:.3f} s")
    print(
        f"it held {streamed['during']['held_bytes'] / 1e6:.0f} MB, with a reserve of {streamed['reserve'] / 1e6:.0f} MB"
    )
    require(video_error(streamed, whole), 0, "streamed blocks")
    server.ask("/free", {"unload_models": True})
    run("asking to unload", None, reserved_bytes=400 << 20)
    run("unloading", None)


def main(*server_flags: str) -> None:
    parts = {"memory": watch_memory, "node": time_node, "stock": time_stock}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("comfyui", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    args = parser.parse_args()
    # With this cache a model leaves when the next workflow lacks it, so no more than one is held.
    with Server(args.comfyui, args.folder, "--cache-classic", *server_flags) as server:
        if not (args.folder / "block").exists():
            write_models(args.folder)
        for part in args.parts:
            parts[part](server)


if __name__ == "__main__":
    main()
