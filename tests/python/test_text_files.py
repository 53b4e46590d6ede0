"""Text as editors save it, under paths as people name them."""

import io
import json
import os
import shutil
import subprocess
import sys

import pytest

import halfbyte
from tiny_jobs import contents, job, write_inputs
from tiny_language import TEMPLATE, edit_json, write_model

ODD_NAME = "my modèles 模型 [1] 100%"
LINES = "un café\n半字节\n"


def as_on_windows(text):
    return text.replace("\n", "\r\n").encode("utf-8-sig")


def with_blank_lines(text):
    return ("\n" + text.replace("\n", "\n\n") + "\n").encode()


@pytest.fixture
def model(tmp_path):
    """With every text file that `generate` reads."""
    folder = write_model(tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7)
    edit_json(folder / "special_tokens_map.json", eos_token="</s>")
    edit_json(folder / "model.safetensors.index.json", weight_map={"model.norm.weight": "model.safetensors"})
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def answer(model):
    return halfbyte.load(model, device="cpu", threads=1).generate("é", max_tokens=5)["token_ids"]


def test_a_models_text_files_may_have_a_bom_crlf_and_blank_lines(model):
    expected = answer(model)
    for path in model.glob("*.json"):
        path.write_bytes(as_on_windows(with_blank_lines(path.read_text()).decode()))
    (model / "chat_template.jinja").write_bytes(as_on_windows(TEMPLATE))
    assert answer(model) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_utf_16_in_any_of_them_is_named(encoding, model):
    for path in [*model.glob("*.json"), model / "chat_template.jinja"]:
        text = path.read_text()
        path.write_text(text, encoding)
        with pytest.raises(halfbyte.Error, match=f"{path.name}.*UTF-16"):
            answer(model)
        path.write_text(text)


def test_prompts_are_the_same_from_any_file_or_pipe(model, tmp_path, command, monkeypatch):
    def run(data):
        (tmp_path / "prompts.txt").write_bytes(data)
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), "ascii"))
        return [
            command("generate", model, "--max-tokens", 3, *flags)
            for flags in ([], ["--prompts", tmp_path / "prompts.txt"])
        ]

    expected = [(0, outcome.stdout) for outcome in run(LINES.encode())]
    for data in (as_on_windows(LINES), with_blank_lines(LINES), LINES.replace("\n", "\r").encode()):
        assert [(outcome.status, outcome.stdout) for outcome in run(data)] == expected
    assert all(outcome.refused("UTF-16") for outcome in run(LINES.encode("utf-16")))
    assert all(outcome.refused("Windows code page") for outcome in run("un café\n".encode("cp1252")))


def test_a_prompt_that_the_shell_read_from_a_windows_file_gives_the_same_tokens(model, command):
    def run(word):
        report = command("generate", model, "--max-tokens", 3, "--prompt", word, "--system", word, "--json").json()
        return report["prompt_tokens"], report["token_ids"]

    assert run("\ufeffone\r\n\ufefftwo\r") == run("one\ntwo")


def test_calibration_text_gives_the_same_rotations_however_it_is_saved(tmp_path, command):
    model = write_model(
        tmp_path / "model", hidden_size=128, intermediate_size=128, num_attention_heads=4, num_hidden_layers=1
    )
    for name, data in {"plain": LINES.encode(), "odd": as_on_windows(with_blank_lines(LINES).decode())}.items():
        (tmp_path / "text").write_bytes(data)
        flags = ["--to", "paro-mxfp4", "--calibration", tmp_path / "text", "--steps", 2, "--device", "cpu"]
        assert command("convert", model, "-o", tmp_path / name, *flags).status == 0
    assert contents(tmp_path / "plain") == contents(tmp_path / "odd")


def test_odd_paths_in_the_c_locale_and_windows_files_change_no_output(tmp_path, command):
    plain = write_inputs(tmp_path / "plain")
    odd = shutil.copytree(plain, tmp_path / ODD_NAME)
    for path in [*odd.rglob("*.json"), *odd.rglob("*.txt")]:
        path.write_bytes(as_on_windows(path.read_text("utf-8") + "\n"))
    outputs = {"trace": "trace", "sample": "latents", "video": "clip.mp4", "train": "run", "convert": "converted"}
    jobs = {home: [job(name, home, home / "out" / file) for name, file in outputs.items()] for home in (plain, odd)}
    assert [command(*words).status for words in jobs[plain]] == [0] * len(outputs)
    script = "import json, sys; from halfbyte import _cli; sys.exit(max(map(_cli.main, json.loads(sys.argv[1]))))"
    words = [sys.executable, "-c", script, json.dumps(jobs[odd], ensure_ascii=False)]
    subprocess.run(words, env=os.environ | {"LC_ALL": "C"}, check=True)
    expected, found = (
        {name: data for name, data in contents(home / "out").items() if not name.endswith((".json", ".jsonl"))}
        for home in (plain, odd)
    )
    assert found == expected


@pytest.mark.skipif(sys.platform != "linux", reason="other systems name files in UTF-8 whatever the locale")
def test_a_locale_that_cannot_spell_a_path_is_named():
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    run = subprocess.run([sys.executable, "-m", "halfbyte", "inspect", ODD_NAME], env=ascii_only, capture_output=True)
    assert run.returncode == 2
    assert b"PYTHONUTF8=1" in run.stderr
