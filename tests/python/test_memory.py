"""A loaded model costs its checkpoint's size, and repacking leaves no second copy."""

import json
import subprocess
import sys

import pytest

from tiny_language import write_model


def bench(model):
    words = [
        "bench",
        model,
        "--device",
        "cpu",
        "--threads",
        "2",
        "--prompt-tokens",
        "16",
        "--new-tokens",
        "2",
        "--json",
    ]
    run = subprocess.run([sys.executable, "-m", "halfbyte", *words], capture_output=True, check=True)
    return json.loads(run.stdout)


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("weights", ["nvfp4", "bf16"])
def test_peak_memory_is_the_checkpoint_with_the_cache_and_scratch(weights, tmp_path, command):
    layers = {"nvfp4": 8, "bf16": 4}[weights]
    assert command("synth", "llama-500m", "--layers", layers, "--to", weights, "-o", tmp_path / "large").status == 0
    large, empty = bench(tmp_path / "large"), bench(write_model(tmp_path / "tiny"))
    grown = large["peak_resident_bytes"] - empty["peak_resident_bytes"]
    assert large["scratch_bytes"] <= 16 * 2**20
    assert (
        0.9 * large["weight_bytes"]
        <= grown
        <= 1.15 * large["checkpoint_bytes"] + large["cache_bytes"] + large["scratch_bytes"]
    )
