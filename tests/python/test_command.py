"""What all commands share: start-up, flags, exit statuses and Hub names."""

import json
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub.utils import filter_repo_objects

import halfbyte
from halfbyte import _core, _hub
from tiny_language import write_model

QUICK = ["--prompt-tokens", 3, "--new-tokens", 2, "--repeats", 1]


def modules_imported_by(*words):
    command = [sys.executable, "-X", "importtime", "-m", "halfbyte", *words]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.split("|")[-1].strip() for line in log.splitlines()}


def test_a_command_imports_only_what_it_needs(tmp_path):
    heavy = {"torch", "transformers", "huggingface_hub", "numpy", "rich"}
    assert not modules_imported_by("--help") & {*heavy, "jinja2", "tokenizers"}
    used = modules_imported_by("generate", write_model(tmp_path), "--prompt", "a", "--max-tokens", "1")
    assert "tokenizers" in used
    assert not used & heavy


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--device", "tpu"], ["tpu", "cuda:N"]),
        (["--device", "cuda:99"], ["cuda:99"]),
        (["--device", "hip:99"], ["cannot use hip:99"]),
        (["--precision", "w4a16", "--recipe", "int8-block"], ["--recipe", "w4a16"]),
        (["--threads", "-1"], ["--threads"]),
        (["--layout", "sideways"], ["sideways", "modelopt"]),
        (["--revision", "main"], ["--revision", "local"]),
        (["--new-tokens", "1024"], ["1024"]),
    ],
)
def test_a_bad_flag_is_refused(flags, words, tmp_path, command):
    outcome = command("bench", write_model(tmp_path), *QUICK, *flags)
    assert outcome.refused(*words), outcome
    assert outcome.stdout == ""


def test_a_path_that_is_no_model_is_refused(tmp_path, command):
    assert command("bench", tmp_path / "absent").refused("absent", "no such file")
    (write_model(tmp_path) / "config.json").unlink()
    assert command("bench", tmp_path).refused("config.json")


def test_closed_standard_streams_are_harmless(tmp_path):
    def generate(closing, *flags):
        words = [sys.executable, "-m", "halfbyte", "generate", write_model(tmp_path), "--max-tokens", "2", *flags]
        return subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *words], capture_output=True, check=True).stdout

    assert generate("<&-") == b""
    assert generate(">&-", "--prompt", "a") == b""
    assert json.loads(generate("2>&-", "--prompt", "a", "--json"))["token_ids"]


def test_defaults_follow_the_device(tmp_path, command, device):
    def run(*flags):
        found = command("bench", write_model(tmp_path), *QUICK, "--device", device, "--json", *flags).json()["run"]
        return found["dtype"], found["precision"]

    assert run() == (("f32", "w4a8") if device == "cpu" else ("bf16", "w4a16"))
    assert run("--dtype", "f32", "--recipe", "e4m3-token") == ("f32", "w4a8")


def test_bench_reports_speed_and_memory_without_a_tokenizer(tmp_path, command, device):
    (write_model(tmp_path) / "tokenizer.json").unlink()
    words = ["bench", tmp_path, *QUICK, "--device", device, "--dtype", "f32"]
    report = command(*words, "--json").json()
    assert min(report["prefill_tokens_per_second"], report["decode_tokens_per_second"]) > 0
    assert report["checkpoint_bytes"] <= report["weight_bytes"] <= 1.15 * report["checkpoint_bytes"]
    assert report["cache_bytes"] == 2 * 2 * 2 * 256 * 16 * 4  # k and v, layers, heads, positions, channels, bytes
    assert f"weights {_core.format_bytes(report['weight_bytes'])}" in command(*words).stdout


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """Serves the given files as any repository, and returns the folder that downloads arrive in."""

    def serve(files):
        def download(repository, revision, allow_patterns, ignore_patterns):
            for name in filter_repo_objects(files, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns):
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).write_text(files[name])
            return str(tmp_path)

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        return tmp_path

    return serve


def test_fetching_leaves_the_hub_clients_progress_bars_as_they_were(fake_hub):
    from huggingface_hub.utils import are_progress_bars_disabled

    fake_hub({"config.json": "", "model.safetensors": ""})
    before = are_progress_bars_disabled()
    _hub.resolve("owner/name")
    assert are_progress_bars_disabled() == before


def test_a_hub_name_fetches_only_the_shards_of_its_folder(fake_hub):
    index = json.dumps({"weight_map": {"a": "model-1.safetensors"}})
    wanted = {"config.json": "", "model.safetensors.index.json": index, "model-1.safetensors": ""}
    others = ["consolidated.safetensors", "pytorch_model.bin", "part/config.json", "part/model.safetensors"]
    cache = fake_hub(wanted | dict.fromkeys(others, ""))
    assert _hub.resolve("owner/name") == cache
    assert {path.name for path in cache.iterdir()} == set(wanted)
    assert {path.name for path in _hub.resolve("owner/name/part").iterdir()} == {"config.json", "model.safetensors"}


def test_a_failure_of_the_hub_is_an_error_that_names_the_model(monkeypatch):
    def download(*arguments, **options):
        raise RuntimeError("404 Client Error\nRequest ID: 7")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(halfbyte.Error, match=r"owner/name.*404 Client Error$"):
        halfbyte.load("owner/name")
