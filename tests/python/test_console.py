"""Strangers' text stays text, and a job outlives the reader of its remarks."""

import os
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from halfbyte._cli import console

NAME = "model.layers.0.x\x1b[2J\x9b\r\x07.weight"


def test_controls_are_spelt_out_and_text_is_kept():
    assert console.plain("\x1b]0;x\x07 \x9b2J a\rb \u202e") == r"\x1b]0;x\x07 \x9b2J a\rb \u202e"
    assert console.plain("雨\té \\n\r\n👩\u200d🚀\n") == "雨\té \\n\r\n👩\u200d🚀\n"


@pytest.mark.parametrize("words", [("inspect", "a"), ("diff", "a", "b"), ("inspect", NAME), ("inspect", "a", NAME)])
def test_no_command_prints_a_control_from_a_name(command, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    for name, value in {"a": 1, "b": 2}.items():
        save_file({NAME: np.full((64, 64), value, np.float32)}, f"{name}.safetensors")
    outcome = command(*(f"{word}.safetensors" if word in ("a", "b") else word for word in words))
    shown = outcome.stdout + outcome.stderr
    assert r"x\x1b[2J\x9b\r\x07" in shown
    assert shown.replace("\n", "").isprintable()


@pytest.mark.parametrize(("words", "status"), [(("sample", "--text-tokens", "2"), 0), (("inspect",), 2)])
def test_a_closed_stderr_changes_nothing(command, tmp_path, words, status):
    model, flags = tmp_path / "model.safetensors", []
    if status == 0:
        assert command("synth", "h3-tiny", "--layers", 1, "-o", model).status == 0
        flags = f"-o {tmp_path}/out --width 32 --height 32 --frames 1 --steps 1 --device cpu".split()
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "halfbyte", *words, model, *flags], stderr=writer)
    os.close(writer)
    assert (done.returncode, (tmp_path / "out").exists()) == (status, status == 0)
