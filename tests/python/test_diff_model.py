"""`halfbyte diff CAPTURES --model MODEL`."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from checkpoint_files import read_tensors
from other_runtime import CAPTURED, Model, Run

FILES = dict(zip(CAPTURED, ["norm2", "mlp_fc1", "mlp_activated", "mlp_fc2"], strict=True))


@pytest.fixture(scope="module")
def h3(tmp_path_factory: pytest.TempPathFactory) -> Model:
    return Model("h3", tmp_path_factory.mktemp("h3") / "model")


@pytest.fixture
def diff(command: Any, h3: Model) -> Any:
    def run(captures: Path, *flags: str, model: Path = h3.path) -> Any:
        outcome = command("diff", captures, "--model", model, "--json", *flags)
        assert outcome.status < 2, outcome.stderr
        report = json.loads(outcome.stdout)
        assert outcome.status == (report["first_divergence"] is not None)
        return report | {"relative": {stage["name"]: stage["relative"] for stage in report["stages"]}}

    return run


def save_captures(torch: Any, run: Run, folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    inputs = {name: torch.tensor(values) for name, values in run.inputs.items()}
    torch.save(inputs | {"segments": [tuple(row) for row in inputs["segments"].tolist()]}, folder / "input.pt")
    for stage, name in FILES.items():
        values = torch.tensor(run.stages[stage])
        torch.save(values.bfloat16() if run.dtype == "bf16" else values, folder / f"block0_{name}.pt")
    return folder


def test_feeding_separates_own_error_from_inherited(diff: Any, h3: Model, tmp_path: Path, device: str) -> None:
    def wrong_stages(stage: str, *flags: str) -> list[str]:
        captures = Run(h3, 0, stage=stage, kind="factor").write(tmp_path / "run.safetensors", CAPTURED)
        report = diff(captures, "--device", device, *flags)
        assert [entry["name"] for entry in report["stages"] if entry["diverges"]] == [stage]
        return [name for name, error in report["relative"].items() if error > 1e-5]

    assert wrong_stages("norm2") == CAPTURED
    assert wrong_stages("norm2", "--reference-input") == ["norm2"]
    assert wrong_stages("fc1", "--reference-input") == CAPTURED[1:]
    assert wrong_stages("fc1", "--isolate") == ["fc1"]


def test_a_mistake_in_a_stage_that_was_not_captured_is_named(diff: Any, h3: Model, tmp_path: Path) -> None:
    run = Run(h3, 0, "bf16", stage="attention", kind="nibbles")
    report = diff(run.write(tmp_path / "run.safetensors", CAPTURED))
    assert (report["first_divergence"], report["cause_kind"], report["block"]) == ("norm2", "nibble_order", 0)
    assert report["cause"].endswith("(at attention)")


def test_a_missing_file_and_a_wrong_shape_are_named(
    command: Any, diff: Any, h3: Model, torch: Any, tmp_path: Path
) -> None:
    folder = save_captures(torch, Run(h3, 0, "bf16"), tmp_path / "captures")
    assert diff(folder)["first_divergence"] is None
    torch.save(torch.zeros(40, 100), folder / "block0_mlp_fc1.pt")
    assert command("diff", folder, "--model", h3.path).refused("block0_mlp_fc1.pt", "[40, 100]", "[40, 384]")
    (folder / "block0_mlp_fc1.pt").unlink()
    assert command("diff", folder, "--model", h3.path).refused("block0_mlp_fc1.pt", "--allow-missing")
    assert list(diff(folder, "--allow-missing")["relative"]) == ["norm2", "activated", "fc2"]
    (folder / "input.pt").unlink()
    assert command("diff", folder, "--model", h3.path).refused("input.pt")


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize("precision", ["w4a16", "w4a4"])
def test_comfy_kitchen_is_reproduced(
    diff: Any, h3: Model, torch: Any, tmp_path: Path, dtype: str, precision: str
) -> None:
    eager = pytest.importorskip("comfy_kitchen.backends.eager.quantization", reason="needs the [reference] extra")
    stored = {name: torch.tensor(values) for name, (_, values) in read_tensors(h3.path.parent).items()}
    wide = torch.bfloat16 if dtype == "bf16" else torch.float32

    def linear(name: str, x: Any) -> Any:
        codes, scales, scale = (stored[f"blocks.0.mlp.{name}.weight{end}"] for end in ("", "_scale", "_scale_2"))
        scales = scales.view(torch.float8_e4m3fn)
        x = x * stored.get(f"blocks.0.mlp.{name}.pre_quant_scale", torch.ones(1)).to(wide)
        if precision == "w4a16":
            return x @ eager.dequantize_nvfp4(codes, scale, scales, wide).T
        x_scale = (x.abs().amax() / (448 * 6)).float()
        x_codes, x_scales = eager.quantize_nvfp4(x, x_scale, pad_16x=True)
        # As FP4 tensor cores do: exact products, summed in f32.
        rows = eager.dequantize_nvfp4(x_codes, x_scale, x_scales, torch.float32)[: len(x)]
        return (rows @ eager.dequantize_nvfp4(codes, scale, scales, torch.float32).T).to(wide)

    run = Run(h3, 1, dtype, precision)
    fc1 = linear("fc1", torch.tensor(run.stages["norm2"]).to(wide))
    gate, value = fc1.chunk(2, 1)
    activated = torch.nn.functional.silu(gate) * value
    stages = {"fc1": fc1, "activated": activated, "fc2": linear("fc2", activated)}
    run.stages |= {name: values.float().numpy() for name, values in stages.items()}
    folder = save_captures(torch, run, tmp_path / "captures")

    assert diff(folder, "--precision", precision)["first_divergence"] is None
    report = diff(folder, "--precision", precision, "--isolate", *(["--rounding", "comfy"] * (dtype == "bf16")))
    # Only the order of the sums differs, which in bf16 moves a rare last bit. Other roundings would leave 2e-3.
    assert max(report["relative"][name] for name in stages) <= (2e-4 if dtype == "bf16" else 1e-6)
    other = diff(folder, "--precision", "w4a4" if precision == "w4a16" else "w4a16")
    assert other["cause_kind"] == ("activations_quantised" if precision == "w4a4" else "activations_not_quantised")


def test_diffusers_roundings_are_reproduced(diff: Any, torch: Any, tmp_path: Path) -> None:
    import tiny_h3
    from halfbyte.torch import capture

    path = tiny_h3.save_as(tiny_h3.make_model(), "diffusers", tmp_path)
    model = tiny_h3.diffusers.MiniMaxH3Transformer3DModel.from_pretrained(path, torch_dtype=torch.bfloat16)
    case = tiny_h3.Case()
    with capture(model) as run:
        case.their_velocity(model)
    run.save(tmp_path / "run.safetensors")
    assert diff(tmp_path / "run.safetensors", model=path)["first_divergence"] is None
    report = diff(tmp_path / "run.safetensors", "--isolate", "--rounding", "diffusers", model=path)
    exact = [f"blocks.1.{name}" for name in ("norm1", "post_attention", *CAPTURED, "out")]
    assert np.max([report["relative"][name] for name in exact]) <= 2e-4, report["relative"]
