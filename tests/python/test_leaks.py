"""Many calls leave the process as they found it."""

import ctypes
import gc
import sys
from pathlib import Path

import pytest

import halfbyte
import tiny_rotated
from tiny_jobs import write_inputs

LIBC = ctypes.CDLL(None)
pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not hasattr(LIBC, "mallinfo2"), reason="needs /proc and glibc"
)


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "used", "g", "h")]


def heap_bytes():
    """glibc caches a few freed chunks of each small size, and counts them as used. So that cache is filled first."""
    LIBC.malloc.restype, LIBC.free.argtypes, LIBC.mallinfo2.restype = ctypes.c_void_p, [ctypes.c_void_p], Heap
    for size in range(24, 1040, 16):
        for chunk in [LIBC.malloc(size) for _ in range(32)]:
            LIBC.free(chunk)
    heap = LIBC.mallinfo2()
    return heap.mapped + heap.used


def holdings():
    gc.collect()
    return {
        "heap bytes": heap_bytes(),
        "python blocks": sys.getallocatedblocks(),
        "mapped pages": int(Path("/proc/self/statm").read_text().split()[0]),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "threads": len(list(Path("/proc/self/task").iterdir())),
    }


def assert_no_leak(call, calls):
    """A leak grows in every round, and a cache that fills does not. Each bound is under one smallest leak a call."""
    bounds = {"heap bytes": 16 * calls, "python blocks": calls / 2, "mapped pages": calls / 2, "mappings": calls / 2}
    call()
    rounds = []
    for _ in range(4):
        before = holdings()
        for _ in range(calls):
            call()
        rounds.append({name: count - before[name] for name, count in holdings().items()})
        if all(min(grown[name] for grown in rounds) <= bounds.get(name, 0) for name in before):
            return
    pytest.fail(f"each {calls} calls took {rounds}")


def test_the_smallest_leak_is_found():
    with pytest.raises(pytest.fail.Exception, match="each 30 calls took"):
        assert_no_leak(lambda: LIBC.malloc(1), 30)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


def test_generating_and_being_refused(home, device):
    model = halfbyte.load(home / "model", device=device, threads=1)

    def call():
        model.generate([1, 2], max_tokens=3)
        with pytest.raises(halfbyte.Error):
            model.generate([10**6])

    assert_no_leak(call, 200)


def test_loading_and_dropping(home, device):
    assert_no_leak(lambda: halfbyte.load(home / "model", device=device, threads=2).logits([1]), 50)


def test_sampling_to_a_file_with_a_lora_on_and_off(home, device, tmp_path):
    model = halfbyte.load(home / "models/diffusion_models/denoiser.safetensors", device=device, threads=1)

    def call():
        model.load_lora(home / "lora.safetensors")
        model.sample(width=32, height=32, frames=5, steps=1, text_tokens=1, output=tmp_path / "latents")
        model.unload_lora("lora")

    assert_no_leak(call, 30)


def test_torch_operators_forward_and_backward(torch, device, tmp_path):
    model = tiny_rotated.write(tmp_path, "modelopt")
    layer = halfbyte.torch.Linear.from_checkpoint(model, ["model.layers.0.self_attn.q_proj"], device=device)
    x = torch.ones(3, layer.in_features, device=device, requires_grad=True)
    assert_no_leak(lambda: layer(x).sum().backward(), 300)
