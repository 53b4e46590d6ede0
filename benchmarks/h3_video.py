"""Times `halfbyte video` from a prompt to an mp4, and watches its memory from outside.

    halfbyte synth h3-pipeline -o models && python benchmarks/h3_video.py models [FLAGS OF VIDEO]

Each run is a new process with a new prompt. The first also has an empty cache, and so hashes the model's files.
GPU memory needs the package nvidia-ml-py.
"""

import argparse
import json
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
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
    with av.open(report["output"]) as clip:
        clip.streams.video[0].thread_type = "AUTO"
        frames = np.stack([frame.to_ndarray() for frame in clip.decode(video=0)])
    assert len(frames) == report["frames"]
    assert frames[0].std() > 1
    assert (frames[0] != frames[-1]).any()
    assert report["sound"]["samples"] == round(report["frames"] / 24 * 32000)
    assert not report["sound"]["not_finite"]
    assert not report["sound"]["constant"]


def measure(model: str, prompt: str, flags: list[str], folder: str) -> None:
    words = [
        "video",
        model,
        "--prompt",
        prompt,
        "--steps",
        "1",
        "--cache",
        folder,
        "-o",
        f"{folder}/clip.mp4",
        "--json",
    ]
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

    phases = {"encoding": "encode", "loading the denoiser": "setup", "sound": "sound", "frames": "frames"}
    seconds = {name: report[f"{key}_seconds"] for name, key in phases.items()}
    outside = wall - report["seconds"]
    seconds["start, checks, noise and exit"] = outside - sum(seconds.values())
    print("{width}x{height}x{frames}, {text_tokens} rows of text, {rows} in all".format(**report), *flags)
    for name, spent in {**seconds, "all but denoising": outside, "a step": report["seconds"] / report["steps"]}.items():
        print(f"  {name:30} {spent:6.2f} s")
    print(f"  peak on the GPU {gpu / 1e9:.1f} GB; on the host, without mapped files, {host / 1e9:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--runs", type=int, default=2)
    args, video_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        for _ in range(args.runs):
            measure(args.model, f"{PROMPT}Take {time.time_ns()}.", video_flags, scratch)
