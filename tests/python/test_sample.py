"""`halfbyte sample` and `H3Model.sample`, as a user runs them."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import halfbyte
from halfbyte import _cli
from halfbyte._cli.commands import sample as sample_command

CLIP = {"width": 96, "height": 64, "frames": 20, "steps": 3, "seed": 5, "text_tokens": 7}
REPORT_KEYS = {
    *("device", "resolution", "frames", "steps", "feature", "seed", "baseline_seconds", "candidate_seconds"),
    *("improvement_percent", "video_equal", "audio_equal", "equal", "video_max_abs", "audio_max_abs"),
    *("reference_checksums", "candidate_checksums"),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("h3")
    paths = folder / "model.safetensors", folder / "style.safetensors"
    for preset, path in zip(("h3-tiny", "h3-tiny-lora"), paths, strict=True):
        assert _cli.main(["synth", preset, "-o", str(path), "--layers", "6"]) == 0
    return paths


@pytest.fixture
def sample(command, files, tmp_path):
    def run(*flags, **changes):
        clip = [f"--{key.replace('_', '-')}={value}" for key, value in (CLIP | changes).items() if value is not None]
        return command("sample", files[0], "-o", tmp_path / "out.safetensors", *clip, *flags)

    return run


def test_the_file_holds_the_latents_and_all_that_decided_them(sample, files, tmp_path, device):
    outcome = sample("--lora", f"{files[1]}:0.5", "--lora-alpha", 32, "--device", device, "--json")
    assert len(outcome.json()["step_seconds"]) == 3
    remarks = [
        "QKV order: banded (adaln_t_table",
        "48 of 48 tensors bound",
        "rank 64, scale 0.5",
        "memory plan",
        "step 1/3",
    ]
    assert re.search(".*".join(map(re.escape, remarks)), outcome.stderr, re.DOTALL)
    written = tmp_path / "out.safetensors"
    latents = load_file(written)
    assert (latents["video"].shape, latents["audio"].shape) == ((1, 24, 7, 4, 6), (1, 32, 2, 37))
    metadata = safe_open(written, "np").metadata()
    assert {"frames": "22", "seed": "5", "sampler": "res_multistep", "precision": "w4a8"}.items() <= metadata.items()
    assert json.loads(metadata["loras"])[0]["strength"] == 0.5
    assert str(files[0].parent) not in str(metadata)

    model = halfbyte.load(files[0], device=device, threads=1)
    model.load_lora(files[1], strength=0.5, alpha=32)
    steps = []
    result = model.sample(**CLIP, output=tmp_path / "again", progress=lambda done, total: steps.append((done, total)))
    assert steps == [(1, 3), (2, 3), (3, 3)]
    assert np.array_equal(result["video"], latents["video"])
    assert (tmp_path / "again").read_bytes() == written.read_bytes()


@pytest.mark.parametrize(
    "change", [{"seed": 6}, {"sampler": "euler"}, {"schedule": "linspace"}, {"shift_video": 6}, {"shift_audio": 2}]
)
def test_each_setting_reaches_the_latents(sample, tmp_path, change):
    def audio(**changes):
        sample("--json", **changes).json()
        return load_file(tmp_path / "out.safetensors")["audio"]

    assert not np.array_equal(audio(), audio(**change))


def test_text_and_conditions_come_from_files_or_arrays(sample, files, tmp_path):
    random = np.random.default_rng(0)
    text = {"text": random.standard_normal((1, 4, 64), np.float32), "text_tags": np.array([1, 0, 0, 1])}
    frame = {"video": random.standard_normal((1, 24, 1, 4, 6), np.float32)}
    save_file(text, tmp_path / "text")
    save_file(frame, tmp_path / "frame")
    report = sample(
        "--text", tmp_path / "text", "--condition", f"first:{tmp_path / 'frame'}", "--json", text_tokens=None
    )
    assert report.json()["rows"] == 4 + 6 + 74 + 42
    result = halfbyte.load(files[0]).sample(**(CLIP | {"text_tokens": None}), **text, conditions=[("first", frame)])
    assert np.array_equal(result["video"], load_file(tmp_path / "out.safetensors")["video"])
    assert sample("--condition", f"last:{tmp_path / 'frame'}", width=64).refused("condition 0 (last)", "6 x 4")
    save_file({"text": text["text"][..., :50].copy()}, tmp_path / "text")
    assert sample("--text", tmp_path / "text", text_tokens=None).refused("[4, 50]", "64")


def test_lora_settings_apply_to_the_lora_before_them_or_to_all(sample, files):
    loras = sample("--lora-alpha", 16, "--lora", files[1], "--lora", f"{files[1]}:-1", "--lora-alpha", 8, "--json")
    assert [(lora["strength"], lora["groups"][0]["scale"]) for lora in loras.json()["loras"]] == [
        (1, 0.25),
        (-1, 0.125),
    ]


def test_the_comparison_reports_every_key(sample, files, tmp_path, device):
    flags = ["--compare-fusion", "lora_producer_fusion", "--lora", files[1], "--report", tmp_path / "report.json"]
    report = sample(*flags, "--device", device, "--json").json()
    assert report == json.loads((tmp_path / "report.json").read_text())
    assert report.keys() >= REPORT_KEYS
    assert (report["equal"], report["video_max_abs"], report["frames"], report["resolution"]) == (True, 0, 22, [96, 64])
    assert report["reference_checksums"] == report["candidate_checksums"]


def test_unequal_latents_exit_with_1_and_keep_the_report(sample, tmp_path, monkeypatch):
    # The C++ tests plant a faulty kernel to get such a report.
    compare = sample_command._sample
    monkeypatch.setattr(sample_command, "_sample", lambda *args: compare(*args) | {"equal": False})
    outcome = sample("--compare-fusion", "swiglu_fusion", "--report", tmp_path / "report.json")
    assert outcome.status == 1
    assert "DIFFER" in outcome.stdout
    assert json.loads((tmp_path / "report.json").read_text())["equal"] is False


@pytest.mark.parametrize(
    ("flags", "words"),
    [(["modulate_fusion", "--precision", "w4a16"], "cannot apply in w4a16"), (["lora_producer_fusion"], "--lora")],
)
def test_a_fusion_that_cannot_apply_is_an_error_with_a_report(sample, tmp_path, flags, words):
    assert sample("--report", tmp_path / "report.json", "--compare-fusion", *flags).refused(words)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report.keys() >= REPORT_KEYS
    assert report["equal"] is False
    assert words in report["error"]


def test_the_size_named_by_a_refusal_fits_and_gives_the_same_file(sample, tmp_path, device):
    sample("--device", device, "--json").json()
    expected = (tmp_path / "out.safetensors").read_bytes()
    refusal = sample("--device", device, "--max-memory", "1M")
    assert refusal.refused("fits with --max-memory")
    assert "step" not in refusal.stderr
    plan = sample("--device", device, "--max-memory", refusal.stderr.split()[-1], "--json").json()["plan"]
    assert plan["resident_blocks"] < plan["blocks"]
    assert (tmp_path / "out.safetensors").read_bytes() == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--height", 720], ["704 or 736"]),
        (["--width", 65536, "--height", 65536, "--frames", 999], ["the limit is 2000000", "smaller or shorter"]),
        (["--steps", 1001], ["1 to 1000"]),
        (["--shift-video", "nan"], ["shift"]),
        (["--max-memory", "lots"], ["'lots' is not a size"]),
        (["--attention", "int8", "--device", "cpu"], ["--attention exact"]),
        (["--lora", "absent.safetensors"], ["absent.safetensors"]),
        (["--lora", "absent.safetensors:strong"], ["no strength"]),
        (["--lora-alpha", 8], ["need a --lora"]),
        (["--condition", "middle:file"], ["unknown condition 'middle'"]),
    ],
)
def test_bad_input_is_refused_before_any_work(sample, tmp_path, flags, words):
    outcome = sample(*flags)
    assert outcome.refused(*words), outcome.stderr
    assert list(tmp_path.iterdir()) == []


def test_outputs_are_checked_before_any_work(sample, files, tmp_path):
    assert sample("-o", files[0]).refused("is an input")
    assert sample("--report", tmp_path / "out.safetensors").refused("both the latents and the report")
    outcome = sample("-o", tmp_path)
    assert outcome.refused(str(tmp_path))
    assert "step" not in outcome.stderr


def test_ctrl_c_stops_within_a_step_and_leaves_nothing(files, tmp_path):
    # On one CPU thread, a single block of this run takes far longer than the test waits.
    words = ["sample", files[0], "-o", tmp_path / "out", "--device", "cpu", "--threads", "1", "--frames", "345"]
    environment = os.environ | {"PYTHONPATH": str(Path(halfbyte.__file__).parents[1])}
    with subprocess.Popen(
        [sys.executable, "-m", "halfbyte", *words],
        stderr=subprocess.PIPE,
        text=True,
        env=environment,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as run:
        try:
            assert any("runtime" in line for line in run.stderr)
            with pytest.raises(subprocess.TimeoutExpired):
                run.wait(1)
            run.send_signal(signal.SIGINT)
            assert run.wait(30) == 130
            assert run.stderr.read().strip() == "halfbyte: interrupted"
        finally:
            run.kill()
    assert list(tmp_path.iterdir()) == []


def test_the_plan_comes_before_any_block_and_a_callback_can_stop_the_run(files):
    model, events = halfbyte.load(files[0]), []
    report = model.sample(**CLIP, on_plan=events.append, on_block=lambda *counts: events.append(counts))
    assert events[0]["memory"] == model.plan(**CLIP)
    assert events[0]["settings"]["steps"] == report["steps"]
    assert len(events[1:]) >= report["steps"] * model.info["blocks"]
    assert [done == total for done, total in events[1:]].index(True) == len(events) - 2
    with pytest.raises(ZeroDivisionError):
        model.sample(**CLIP, on_block=lambda done, total: 1 / 0)


def test_loras_are_switched_by_name(files):
    model = halfbyte.load(files[0])
    base = model.sample(**CLIP)["video"]
    model.load_lora(files[1])
    assert model.loras == {"style": 1}
    assert not np.array_equal(model.sample(**CLIP)["video"], base)
    model.set_loras({})
    assert np.array_equal(model.sample(**CLIP)["video"], base)
    with pytest.raises(halfbyte.Error, match="'style' is loaded already"):
        model.load_lora(files[1])
    with pytest.raises(halfbyte.Error, match="no LoRA named 'other'"):
        model.set_loras({"other": 1})


def test_the_sampling_benchmark_runs_at_a_tiny_size(torch, files, monkeypatch, capsys, device):
    benchmarks = Path(__file__).parents[2] / "benchmarks"
    monkeypatch.syspath_prepend(benchmarks)
    size = ["--width", "64", "--height", "64", "--frames", "5", "--long-frames", "22", "--device", device]
    limit = halfbyte.load(files[0], device=device, dtype="bf16").plan(width=64, height=64, frames=5, steps=3)[
        "total_bytes"
    ]
    arguments = [str(files[0]), "--lora", str(files[1]), "--max-memory", str(limit - 1), *size]
    assert runpy.run_path(str(benchmarks / "h3_sampling.py"))["main"](arguments) == 0
    assert capsys.readouterr().out.count("bit-equal") == 4
