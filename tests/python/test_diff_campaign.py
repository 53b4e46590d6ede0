"""Seeded faults and correct runs from a second runtime. `pytest -s` prints the counts."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from halfbyte import _core, _traces
from other_runtime import CAPTURED, Model, Run

MODES = [("bf16", "w4a16"), ("bf16", "w4a8"), ("bf16", "w4a4"), ("f32", "w4a8"), ("f32", "w4a4"), ("f32", "w4a16")]
CAUSES = {
    "nibbles": "nibble_order",
    "swizzle": "scale_swizzle",
    "inverted": "inverted_global_scale",
    "shared": "shared_global_scale",
    "smoothing": "dropped_pre_quant_scale",
    "rotation": "dropped_rotation",
    "swapped": "gate_value_swapped",
    "gelu": "activation_function",
    "relu": "activation_function",
    "qkv": "qkv_order",
    "rope": "rope_style",
    "factor": "constant_factor",
    "quantised": "activations_quantised",
    "unquantised": "activations_not_quantised",
    "rows": "unknown",
    "blocks": "unknown",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory: pytest.TempPathFactory) -> list[Model]:
    return [Model(family, tmp_path_factory.mktemp("campaign") / family) for family in ("h3", "llama", "qwen3")]


def choices(run: Run) -> _core.LoadOptions:
    """The dtype is left for `diff` to find."""
    return _core.LoadOptions(
        precision=run.precision, recipe="int8-block" if run.precision == "w4a8" else None, threads=1
    )


def against_model(run: Run, path: Path, stages: list[str] | None) -> Any:
    flags = {"reference_input": False, "isolate": True, "exact": False, "allow_missing": False, "rounding": None}
    captures = _traces.open(run.write(path, stages))
    return _core.diff_captures(captures, str(run.model.path), choices(run), progress=None, **flags)


def against_trace(run: Run, folder: Path, stages: list[str] | None) -> Any:
    actual = _traces.open(run.write(folder / "a.safetensors", stages))
    expected = _traces.open(Run(run.model, run.seed).write(folder / "b.safetensors", stages))
    return _core.diff_traces(actual, expected, choices(run), False, None)


def places(model: Model, kind: str) -> list[str]:
    """The stages at which `model` can make the mistake."""
    fp4 = [stage for stage, parts in model.layers.items() if not parts[0].is_rotated]
    if kind in ("factor", "rows", "blocks"):
        return model.stages
    return {
        "shared": [stage for stage in fp4 if len(model.layers[stage]) > 1],
        "smoothing": ["fc2"],
        "rotation": [stage for stage in model.layers if stage not in fp4],
        "swapped": ["fc1", "activated"],
        "gelu": ["activated"],
        "relu": ["activated"],
        "qkv": ["qkv"] * (model.heads == model.key_heads),
        "rope": ["q"],
    }.get(kind, fp4)


def planted(models: list[Model]) -> list[Run]:
    random = np.random.default_rng(5)
    small = ["factor", "rows", "blocks", "shared"]
    runs = []
    kinds = [kind for kind in CAUSES for _ in range(36 if kind in small else 10)]
    for seed, kind in enumerate(kinds):
        sites = [(model, stage) for model in models for stage in places(model, kind)]
        modes = [mode for mode in MODES if {"quantised": "w4a16", "unquantised": "w4a4"}.get(kind, mode[1]) == mode[1]]
        (model, stage), mode = (options[random.integers(len(options))] for options in (sites, modes))
        runs.append(Run(model, seed, *mode, stage, kind, random.choice([-1, 1]) * random.uniform(0.025, 0.045)))
    return runs


def test_planted_faults_are_located_and_named(models: list[Model], tmp_path: Path) -> None:
    count: Counter[str] = Counter()
    missed = []
    for run in planted(models):
        # Half of H3's runs keep only the four stages of a capture folder, so a fault in attention shows at norm2.
        is_sparse = run.model.is_h3 and run.seed % 2 == 0 and (run.stage in CAPTURED or run.kind in ("qkv", "rope"))
        stages = CAPTURED if is_sparse else None
        stage = run.stage if run.stage in (stages or run.model.stages) else "norm2"
        report = against_model(run, tmp_path / "captures.safetensors", stages)
        correct = Run(run.model, run.seed, run.dtype, run.precision).stages[stage].astype(np.float64)
        is_located = str(report["first_divergence"]).removeprefix(run.model.prefix) == stage
        is_named = is_located and report["cause_kind"] == CAUSES[run.kind]
        group = "unknown" if CAUSES[run.kind] == "unknown" else "known"
        count.update({"faults": 1, "located": is_located, group: 1, f"{group} named": is_named})
        count["small"] += int(np.linalg.norm(run.stages[stage] - correct) < 0.05 * np.linalg.norm(correct))
        count["misnamed"] += is_located and report["cause_kind"] not in (CAUSES[run.kind], "unknown")
        found = against_trace(run, tmp_path, stages)["first_divergence"]
        mode = f"without the model in {run.dtype} {run.precision}"
        count.update({mode: 1, f"{mode}, located": found == run.model.prefix + stage})
        if not is_named:
            missed.append((run.model.family, run.dtype, run.precision, run.stage, run.kind, is_sparse, report["cause"]))
    print(*sorted(count.items()), *missed, sep="\n")
    assert count["faults"] >= 200
    assert 2 * count["small"] >= count["faults"]
    assert count["located"] >= 0.95 * count["faults"], missed
    assert count["known named"] >= 0.9 * count["known"], missed
    assert count["misnamed"] == 0, missed


def test_correct_runs_raise_no_alarm(models: list[Model], tmp_path: Path) -> None:
    alarms = []
    for seed, (model, mode, stages, _) in enumerate(itertools.product(models, MODES[:5], [None, CAPTURED], range(8))):
        run = Run(model, 1000 + seed, *mode)
        for report in (against_model(run, tmp_path / "c.safetensors", stages), against_trace(run, tmp_path, stages)):
            alarms += [
                (model.family, mode, "run" in report, s["name"], s["where"]["summary"])
                for s in report["stages"]
                if s["diverges"]
            ]
    assert not alarms, "\n".join(map(str, alarms))
