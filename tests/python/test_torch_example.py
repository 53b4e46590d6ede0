"""examples/peft_lora.py, on two processes."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import tiny_rotated

EXAMPLE = Path(__file__).parents[2] / "examples" / "peft_lora.py"


@pytest.mark.skipif(find_spec("peft") is None, reason="needs the [reference] extra")
def test_the_example_fine_tunes_under_torchrun(tmp_path):
    nvfp4 = tiny_rotated.write(tmp_path, "modelopt")
    (tmp_path / "text").write_text("half a byte is a nibble. " * 60)
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--local-addr=127.0.0.1",
        "--standalone",
    ]
    flags = ["--text", tmp_path / "text", "-o", tmp_path / "lora", "--steps", "8", "--tokens", "32"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*launch, EXAMPLE, nvfp4, *flags],
        capture_output=True,
        text=True,
        env=environment,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    report = dict(line.rsplit(maxsplit=1) for line in done.stdout.splitlines())
    assert float(report["held-out loss after"]) < float(report["held-out loss before"]) - 0.5
    assert float(report["native logits differ by"]) <= 2e-5
