"""`halfbyte diff A B`."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from checkpoint_files import write_tensors
from other_runtime import CAPTURED, Model, Run, bf16

RANDOM = np.random.default_rng(0)
STAGES = {name: RANDOM.normal(size=(64, 256)).astype(np.float32) for name in ("first", "middle", "a last")}


@pytest.fixture
def diff(command: Any, tmp_path: Path) -> Any:
    """Compares `STAGES` with `changes` against `STAGES` with `theirs`."""

    def run(changes: dict[str, Any], *flags: str, theirs: dict[str, Any] | None = None) -> Any:
        for name, stages in {"a": STAGES | changes, "b": STAGES | (theirs or {})}.items():
            kept = {key: ("F32", values.astype(np.float32)) for key, values in stages.items() if values is not None}
            write_tensors(tmp_path / f"{name}.safetensors", kept, {"order": json.dumps(list(stages))})
        outcome = command("diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--json", *flags)
        if outcome.status == 2:
            return outcome
        report = json.loads(outcome.stdout)
        assert outcome.status == (report["first_divergence"] is not None)
        return report

    return run


def scaled(place: Any, factor: float = 1.03) -> np.ndarray:
    values = STAGES["middle"].copy()
    values[place] *= factor
    return values


def test_statistics_match_float64_formulas(diff: Any) -> None:
    wanted = STAGES["middle"].astype(np.float64)
    got = (wanted + RANDOM.normal(0, 0.1, wanted.shape)).astype(np.float32).astype(np.float64)
    report = diff({"middle": got, "a last": got})
    stage = report["stages"][1]
    assert [stage["name"] for stage in report["stages"]] == list(STAGES)
    assert (report["first_divergence"], report["cause"]) == ("middle", "unknown")
    assert stage["max_abs"] == pytest.approx(np.abs(got - wanted).max())
    assert stage["mean_abs"] == pytest.approx(np.abs(got - wanted).mean())
    assert stage["relative"] == pytest.approx(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))
    assert stage["cosine"] == pytest.approx((got * wanted).sum() / np.linalg.norm(got) / np.linalg.norm(wanted))
    assert np.shape(report["heat_map"]["values"]) == (32, 16)


def test_bf16_rounding_is_no_divergence_unless_exact(diff: Any) -> None:
    rounded = {name: bf16(STAGES[name]) for name in ("middle", "a last")}
    assert diff(rounded)["first_divergence"] is None
    assert diff(rounded, "--exact")["first_divergence"] == "middle"
    assert diff({}, "--exact")["first_divergence"] is None
    zeros = np.zeros(4)
    assert diff({"zeros": -zeros}, "--exact", theirs={"zeros": zeros})["first_divergence"] == "zeros"


@pytest.mark.parametrize(
    ("place", "key", "ranges"),
    [
        (np.s_[7:9], "rows", [[7, 9]]),
        (np.s_[:, 32:48], "scale_blocks", [[2, 3]]),
        (np.s_[:, 101], "columns", [[101, 102]]),
        (np.s_[5, 64:80], "scale_blocks", [[4, 5]]),
    ],
)
def test_three_percent_in_a_small_part_of_a_bf16_trace_is_located(diff: Any, place: Any, key: str, ranges: Any) -> None:
    report = diff({"first": bf16(STAGES["first"]), "middle": bf16(scaled(place))})
    assert report["first_divergence"] == "middle"
    assert report["stages"][1]["where"][key]["ranges"] == ranges


def test_values_that_are_not_finite_are_counted_and_diverge_only_if_unmatched(diff: Any) -> None:
    masked = scaled(np.s_[3, :2], np.inf)
    assert diff({"middle": masked}, theirs={"middle": masked})["first_divergence"] is None
    report = diff({"middle": scaled(np.s_[3, 5], np.nan)})
    assert report["cause_kind"] == "non_finite"
    assert report["stages"][1]["non_finite"] == {"actual": 1, "expected": 0, "unmatched": 1}
    assert report["stages"][1]["where"]["worst"] == {"row": 3, "column": 5}


def test_odd_shapes_compare(diff: Any) -> None:
    vector = RANDOM.normal(size=300)
    odd = {"scalar": np.array(2.5), "empty": np.zeros((0, 4)), "no columns": np.zeros((4, 0)), "vector": vector}
    report = diff(odd | {"vector": bf16(vector)[None], "first": STAGES["first"][None]}, theirs=odd)
    assert (report["first_divergence"], len(report["stages"])) == (None, 7)
    assert diff({"zeros": np.ones(3)}, theirs={"zeros": np.zeros(3)})["first_divergence"] == "zeros"


def test_a_wrong_shape_and_a_missing_stage_are_named(diff: Any, command: Any, tmp_path: Path) -> None:
    assert diff({"middle": STAGES["middle"].T.copy()}).refused("middle", "[256, 64]", "[64, 256]")
    assert diff({"middle": None})["skipped"] == ["middle"]
    assert diff({"other": np.ones(2), **dict.fromkeys(STAGES)}).refused("no stage in common")
    assert diff({}, "--isolate").refused("--isolate needs --model")
    assert command("diff", tmp_path / "a.safetensors", tmp_path / "gone").refused("gone")
    assert command("diff", tmp_path / "a.safetensors").refused("--model")


@pytest.mark.parametrize(
    ("family", "stage", "kind", "cause"),
    [
        ("h3", "activated", "gelu", "GELU"),
        ("h3", "activated", "swapped", "gate and value"),
        ("h3", "fc1", "swapped", "gate and value"),
        ("h3", "fc2", "factor", "constant factor of 1.0"),
        ("llama", "qkv", "qkv", "QKV order"),
        ("llama", "fc1", "shared", "shared global scale"),
    ],
)
def test_causes_that_need_no_weights(
    command: Any, tmp_path: Path, family: str, stage: str, kind: str, cause: str
) -> None:
    model = Model(family, tmp_path / "model")
    wrong = Run(model, 0, "bf16", "w4a16", stage, kind, 0.04).write(tmp_path / "a.safetensors")
    outcome = command("diff", wrong, Run(model, 0).write(tmp_path / "b.safetensors"))
    assert outcome.status == 1
    assert f"first divergence: {model.prefix}{stage} " in outcome.stdout
    assert cause in outcome.stdout.splitlines()[-1]


def test_the_modality_of_bad_rows_is_named(command: Any, tmp_path: Path) -> None:
    run = Run(Model("h3", tmp_path / "model"), 0)
    right = run.write(tmp_path / "b.safetensors", CAPTURED)
    run.stages["fc1"][6:16] *= 1.03
    assert "where: rows 6-15 (audio)" in command("diff", run.write(tmp_path / "a.safetensors"), right).stdout


def test_memory_does_not_grow_with_the_traces(tmp_path: Path) -> None:
    """Two sparse files of one 512 MB stage each."""
    shape = [2**15, 2**12]
    header = json.dumps({"fc1": {"dtype": "F32", "shape": shape, "data_offsets": [0, 2**29]}}).encode()
    for name, last in {"a": 1.0, "b": 0.0}.items():
        with (tmp_path / f"{name}.safetensors").open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.seek(2**29 - 4, 1)
            file.write(np.float32(last).tobytes())
    script = (
        "import sys; from halfbyte import _cli; _cli.main(sys.argv[1:]);"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    words = [sys.executable, "-c", script, "diff", tmp_path / "a.safetensors", tmp_path / "b.safetensors", "--json"]
    report, kilobytes = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    assert json.loads(report)["stages"][0]["where"]["worst"] == {"row": shape[0] - 1, "column": shape[1] - 1}
    assert int(kilobytes) < 200_000


@pytest.mark.parametrize(
    ("place", "key", "ranges"), [(np.s_[7:10], "rows", [[7, 10]]), (np.s_[:, 32:64], "scale_blocks", [[2, 4]])]
)
def test_three_percent_is_located_behind_a_whole_layer_of_bf16(diff: Any, place: Any, key: str, ranges: Any) -> None:
    """The floor is over 1% there, so only the error's shape tells a wrong scale from noise of the same size."""
    theirs = {"layers.0.out": STAGES["middle"]}
    noise = RANDOM.normal(size=STAGES["middle"].shape)
    report = diff({"layers.0.out": bf16((scaled(place) + 0.005 * noise).astype(np.float32))}, theirs=theirs)
    assert report["stages"][-1]["where"][key]["ranges"] == ranges
    noisy = STAGES["middle"] + 0.02 * noise
    assert diff({"layers.0.out": bf16(noisy.astype(np.float32))}, theirs=theirs)["first_divergence"] is None


def test_integers_too_large_for_f32_must_be_equal(command: Any, tmp_path: Path) -> None:
    np.save(tmp_path / "a.npy", np.array([2**30, 5]))
    np.save(tmp_path / "b.npy", np.array([2**30 + 1, 5]))
    outcome = command("diff", tmp_path / "a.npy", tmp_path / "b.npy", "--json")
    assert (outcome.status, json.loads(outcome.stdout)["cause"]) == (1, "unknown")
    assert command("diff", tmp_path / "a.npy", tmp_path / "a.npy").status == 0


@pytest.mark.parametrize(
    "order",
    [
        ["sigmas", "step.0.video", "step.0.audio", "step.1.video", "video", "audio"],
        ["weight", "y", "act_global_scale", "act_block_scales", "act_values", "y_w4a4"],
        ["embedded", *(f"layers.0.{role}" for role in ("norm1", "qkvz", "delta", "gated", "attention_out", "fc2"))],
        ["hidden", *(f"blocks.2.{role}" for role in ("qkv", "gate_compress", "mixed", "attention", "fc2", "out"))],
        ["streams", *(f"layers.9.{role}" for role in ("q", "kv", "wo_b", "router", "out")), "layers.10.q", "logits"],
    ],
)
def test_a_trace_without_metadata_is_compared_in_execution_order(command: Any, tmp_path: Path, order: Any) -> None:
    for name in order:
        np.save(tmp_path / f"{name}.npy", np.ones(3))
    assert [stage["name"] for stage in command("diff", tmp_path, tmp_path, "--json").json()["stages"]] == order


def test_a_fault_in_a_delta_net_is_not_blamed_on_the_stages_after_it(command: Any, tmp_path: Path) -> None:
    values = np.random.default_rng(0).standard_normal((8, 64), np.float32)
    for side, factor in (("ours", 1), ("theirs", 2)):
        (tmp_path / side).mkdir()
        for role in ("norm1", "delta", "gated", "fc2"):
            np.save(tmp_path / side / f"layer0_{role}.npy", values if role == "norm1" else factor * values)
    outcome = command("diff", tmp_path / "theirs", tmp_path / "ours", "--json")
    assert json.loads(outcome.stdout)["first_divergence"] == "layers.0.delta"


def test_a_few_fp4_scales_may_move_one_step_in_bf16_only(diff: Any) -> None:
    scales = np.full((64, 16), 128.0)
    moved = scales.copy()
    moved[::9, 3] = 144
    theirs = {"act_block_scales": scales}
    assert diff({"act_block_scales": moved}, theirs=theirs)["first_divergence"] == "act_block_scales"
    assert diff({"act_block_scales": moved}, "--dtype", "bf16", theirs=theirs)["first_divergence"] is None
    assert diff({"act_block_scales": scales * 1.125}, "--dtype", "bf16", theirs=theirs)["first_divergence"]


def test_a_stage_too_short_to_show_its_rounding_takes_that_of_the_last(diff: Any) -> None:
    short = np.array([1, 0.923, 0], np.float32)
    assert diff({"first": bf16(short)}, theirs={"first": short})["first_divergence"] == "first"
    rounded = {"first": bf16(short), "a last": bf16(STAGES["a last"])}
    assert diff(rounded, theirs={"first": short})["first_divergence"] is None
