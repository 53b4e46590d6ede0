"""`sample --audit` and the guard, on a model with planted outlier channels."""

import json

import numpy as np
import pytest

from halfbyte import _cli

CLIP = ["--width=96", "--height=64", "--frames=20", "--steps=2", "--text-tokens=7", "--json"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "model.safetensors"
    assert _cli.main(["synth", "h3-tiny", "-o", str(path), "--layers", "3"]) == 0
    return path


@pytest.fixture(scope="module")
def planted(model):
    """Two input channels of block 1's fc1 are 1024 times too large and carry no signal: int8's worst case.

    Block 2's logits are 128 times too large, and so are the errors that 8 bits leave in them.
    """
    raw = np.fromfile(model, np.uint8)
    start = 8 + int(raw[:8].view("<u8")[0])
    header = json.loads(raw[8:start].tobytes())

    def tensor(name, dtype):
        begin, end = header[name]["data_offsets"]
        return raw[start + begin : start + end].view(dtype).reshape(header[name]["shape"])

    tensor("blocks.1.norm2.weight", "<u2")[:2] += 10 << 7
    tensor("blocks.1.mlp.fc1.weight", "u1")[:, 0] = 0
    tensor("blocks.2.attn.q_norm.weight", "<u2")[:] += 7 << 7
    path = model.with_name("planted.safetensors")
    raw.tofile(path)
    return path


@pytest.fixture
def sample(command, tmp_path):
    def run(path, *flags):
        outcome = command("sample", path, "-o", tmp_path / "out.safetensors", *CLIP, *flags)
        return outcome, json.loads(outcome.stdout), (tmp_path / "out.safetensors").read_bytes()

    return run


def test_an_honest_run_passes_and_the_audit_changes_no_bit(sample, model, device):
    outcome, report, latents = sample(model, "--audit", "--device", device)
    assert (outcome.status, report["audit"]["first_out_of_bounds"], report["guarded"]) == (0, None, [])
    stages = report["audit"]["stages"]
    layers = ["qkv", "attention", "fc1", "fc2"]
    assert [stage["name"] for stage in stages] == [f"blocks.{block}.{name}" for block in range(3) for name in layers]
    assert all(1e-3 < stage["errors"][rows] < 0.02 for stage in stages for rows in ("text", "audio", "video"))
    assert "12 8-bit or sparse operations checked in" in outcome.stderr
    assert latents == sample(model, "--device", device)[2]


def test_a_planted_outlier_is_named_when_the_user_insists_on_int8(sample, planted, device):
    outcome, report, _ = sample(planted, "--audit", "--recipe=int8-hadamard", "--device", device)
    assert (outcome.status, report["audit"]["first_out_of_bounds"], report["guarded"]) == (1, "blocks.1.fc1", [])
    assert "first out of bounds: blocks.1.fc1 in int8-hadamard" in outcome.stderr


@pytest.mark.gpu
def test_by_default_the_guard_moves_that_layer_alone_to_e4m3(sample, planted):
    outcome, report, _ = sample(planted, "--audit", "--device=auto")
    assert [(layer["name"], layer["recipe"]) for layer in report["guarded"]] == [("blocks.1.fc1", "e4m3-token")]
    assert (outcome.status, report["audit"]["first_out_of_bounds"]) == (0, None)
    assert "blocks.1.fc1 is out of bounds in int8-hadamard" in outcome.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("mode", "least", "most"), [("int8", 1e-3, 0.025), ("sage2", 3e-3, 0.05)])
def test_eight_bit_attention_is_audited(sample, command, model, tmp_path, mode, least, most):
    if (
        "needs an NVIDIA GPU"
        in command("sample", model, "-o", tmp_path / "x.safetensors", *CLIP, "--attention", mode).stderr
    ):
        pytest.skip("this GPU lacks the mode")
    stages = sample(model, "--audit", "--attention", mode)[1]["audit"]["stages"]
    errors = [stage["errors"]["video"] for stage in stages if stage["name"].endswith(".mixed")]
    assert len(errors) == 3
    assert all(least < error < most for error in errors)


@pytest.mark.gpu
def test_the_guard_moves_only_the_block_that_errs_to_exact_attention(sample, planted):
    outcome, report, _ = sample(planted, "--attention=int8", "--precision=w4a16")
    assert [(stage["name"], stage["recipe"]) for stage in report["guarded"]] == [("blocks.2.mixed", "exact")]
    assert "blocks.2.mixed is out of bounds in int8" in outcome.stderr
