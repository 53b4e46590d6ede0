"""`halfbyte doctor`. tests/cpp/jobs/doctor_test.cpp plants wrong kernels."""

from pathlib import Path

from halfbyte import _core


def test_every_kernel_of_this_machine_passes(command, device):
    outcome = command("doctor", "--device", device, "--json")
    report = outcome.json()
    names = [entry["name"] for entry in report["kernels"]]
    assert len(set(names)) == len(names)
    assert all(entry["ok"] and entry["error"] <= entry["bound"] and entry["seconds"] > 0 for entry in report["kernels"])
    for family in ("linear mxfp4 e4m3-token", "rotate pairs", "delta net", "sparse", "experts", "vae", "backward"):
        assert any(name.startswith(family) for name in names), family
    assert ("cuda_driver" in report["versions"]) == (device == "cuda")
    assert str(Path.home() / "_")[:-1] not in outcome.stdout


def test_a_recipe_narrows_the_trials(command):
    outcome = command("doctor", "--device", "cpu", "--dtype", "bf16", "--recipe", "int8-block")
    assert outcome.status == 0, outcome.stdout
    assert "linear nvfp4 int8-block bf16" in outcome.stdout
    assert "e4m3-token" not in outcome.stdout


def test_a_failure_is_named_and_sets_the_status(command, monkeypatch):
    kernels = [
        {"name": "cast", "ok": True, "bound": 0, "error": 0, "seconds": 1, "used": []},
        {"name": "gate", "ok": False, "bound": 0, "message": "no memory", "used": []},
    ]
    report = {"ok": False, "seconds": 1, "run": {}, "machine": {}, "versions": {}, "kernels": kernels}
    monkeypatch.setattr(_core, "doctor", lambda *_: report)
    outcome = command("doctor")
    assert outcome.status == 1
    assert "FAILED gate: no memory\n1 of 2 trials passed" in outcome.stdout
