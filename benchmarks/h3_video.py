"""Times `halfbyte video` from a prompt to frames and samples, and watches its memory from outside.

    halfbyte synth h3-pipeline -o models && python benchmarks/h3_video.py models [FLAGS OF VIDEO]

Each run is a new process, with no cached prompt. It writes a Y4M and a WAV, which are checked, so the H.264 and AAC
encoders are left out; `--encoders` in place of the model times those alone. GPU memory needs the package nvidia-ml-py.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from common import HALFBYTE

PROMPT = "integrated_multimodal_description: [Shot 1] A lighthouse keeper climbs the stairs in a storm. " * 5


def gpu_meter() -> Callable[[], int]:
    """Gives the bytes that have been taken of GPU 0 since now, CUDA's own included."""
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return lambda: 0
    gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
    before = pynvml.nvmlDeviceGetMemoryInfo(gpu).used
    return lambda: pynvml.nvmlDeviceGetMemoryInfo(gpu).used - before


def host_bytes(pid: int) -> int:
    """Resident memory that is no file's: the heap, and page-locked buffers."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith(("RssAnon:", "RssShmem:")))


def check(report: dict) -> None:
    frame_bytes = len(b"FRAME\n") + report["width"] * report["height"] * 3 // 2
    with Path(report["output"]).open("rb") as file:
        file.readline()
        frames = np.fromfile(file, np.uint8).reshape(report["frames"], frame_bytes)
    assert frames[0].std() > 1
    assert (frames[0] != frames[-1]).any()
    assert report["sound"]["samples"] == round(report["frames"] / 24 * 32000)
    assert not report["sound"]["not_finite"]
    assert not report["sound"]["constant"]


def measure(model: str, flags: list[str], folder: str) -> None:
    words = ["video", model, "--prompt", PROMPT, "--steps", "1", "--no-cache", "-o", f"{folder}/clip.y4m", "--json"]
    on_gpu = gpu_meter()
    gpu = host = 0
    start = time.monotonic()
    with subprocess.Popen([*HALFBYTE, *words, *flags], stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            gpu, host = max(gpu, on_gpu()), max(host, host_bytes(process.pid))
            time.sleep(0.01)
        wall = time.monotonic() - start
        assert process.returncode == 0
        report = json.load(process.stdout)
    check(report)

    phases = {"text and keyframes": "encode", "loading the denoiser": "setup", "sound": "sound", "frames": "frames"}
    seconds = {name: report[f"{key}_seconds"] for name, key in phases.items()}
    outside = wall - report["seconds"]
    seconds["start, checks, noise and exit"] = outside - sum(seconds.values())
    print("{width}x{height}x{frames}, {text_tokens} rows of text".format(**report), *flags)
    for name, spent in {**seconds, "all but denoising": outside, "a step": report["seconds"] / report["steps"]}.items():
        print(f"  {name:30} {spent:6.2f} s")
    print(f"  peak on the GPU {gpu / 1e9:.1f} GB; on the host, without mapped files, {host / 1e9:.1f} GB")


def time_encoders(folder: str) -> None:
    """The default clip's worth of a grainy pattern that pans, and of a tone."""
    from halfbyte._video import media

    y, x, channel = np.ogrid[:768, : 1344 + 4 * 124, :3]
    grain = np.random.default_rng(0).normal(0, 6, (y.size, x.size, 1))
    scene = (128 + 90 * np.sin(x / 40 + channel) * np.cos(y / 23) + grain).clip(0, 255).astype(np.uint8)
    frames = np.stack([scene[:, 4 * index : 4 * index + 1344] for index in range(124)])
    waveform = np.sin(np.arange(2 * 165333, dtype=np.float32) / 9).reshape(2, -1) / 2
    start, cpu_start = time.monotonic(), time.process_time()
    with media.writing(Path(folder, "clip.mp4"), media.Shape(1344, 768, 32000), waveform, {}) as sink:
        sink(frames)
    print(f"H.264 and AAC: {time.monotonic() - start:.1f} s, and {time.process_time() - cpu_start:.1f} s of CPU time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?")
    what.add_argument("--encoders", action="store_true")
    args, video_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        time_encoders(scratch) if args.encoders else measure(args.model, video_flags, scratch)
