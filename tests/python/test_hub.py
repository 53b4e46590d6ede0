"""The Hub's own client, against a server on this machine."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tiny_language import read_weights, write_model

COMMIT = "a" * 40


@pytest.fixture
def hub(tmp_path):
    """Serves `hub.files` as owner/name. `hub.run` runs a command, and `hub.fetched` gets the files read whole."""
    state = SimpleNamespace(files={}, fetched=set(), refusal=None)

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *words):
            pass

        def answer(self, status, body=b"", headers=()):
            self.send_response(status)
            for key, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        def do_GET(self):
            tags = {name: hashlib.sha1(data).hexdigest() for name, data in state.files.items()}
            sizes = {name: len(data) for name, data in state.files.items()}
            if "/tree/" in self.path:
                listing = [{"type": "file", "path": name, "size": sizes[name], "oid": tags[name]} for name in tags]
                return self.answer(200, json.dumps(listing).encode())
            if self.path.startswith("/api/"):
                siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
                return self.answer(200, json.dumps({"id": "owner/name", "sha": COMMIT, "siblings": siblings}).encode())
            if state.refusal:
                return self.answer(403, headers=state.refusal)
            name = self.path.split("/", 5)[5]
            if span := self.headers.get("Range"):
                begin, end = map(int, span.removeprefix("bytes=").split("-"))
                place = {"Content-Range": f"bytes {begin}-{end}/{sizes[name]}"}
                return self.answer(206, state.files[name][begin : end + 1], place)
            state.fetched.update([name] * (self.command == "GET"))
            return self.answer(200, state.files[name], {"ETag": f'"{tags[name]}"'})

        do_HEAD = do_GET  # noqa: N815

    def run(*words):
        places = {"HF_HOME": str(tmp_path / "hf"), "XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        kept = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment = kept | places | local | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"}
        command = [sys.executable, "-m", "halfbyte", *map(str, words)]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, check=False)

    state.run = run
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield state
        server.shutdown()


def test_a_refusal_gives_its_cause(hub):
    hub.files = {"config.json": b"{}"}
    hub.refusal = {"X-Error-Code": "GatedRepo"}
    outcome = hub.run("inspect", "owner/name")
    assert (outcome.returncode, "gated repository" in outcome.stderr, "HF_TOKEN" in outcome.stderr) == (2, True, True)


def test_a_stale_index_yields_to_the_whole_file(hub, tmp_path):
    (tmp_path / "model").mkdir()
    folder = write_model(tmp_path / "model")
    index = {"weight_map": dict.fromkeys(read_weights(folder), "model-00001-of-00001.safetensors")}
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.files["model.safetensors.index.json"] = json.dumps(index).encode()
    hub.run("inspect", "owner/name")
    assert "model.safetensors" in hub.fetched


def test_only_the_header_of_a_file_that_is_passed_over_is_read(hub, command, tmp_path):
    command("synth", "h3-pipeline-tiny", "--layers", 1, "-o", tmp_path / "made")
    hub.files = {str(path.relative_to(tmp_path / "made")): path.read_bytes() for path in tmp_path.glob("made/*/*")}
    hub.files["diffusion_models/h3_cut.safetensors"] = hub.files["diffusion_models/denoiser.safetensors"][:-8]
    clip = ["--width", 32, "--height", 32, "--frames", 5, "--steps", 1, "--threads", 1]
    outcome = hub.run("video", "owner/name", "--prompt", "a", "-o", "clip.mp4", *clip)
    assert outcome.returncode == 0, outcome.stderr
    assert hub.files.keys() - hub.fetched == {"diffusion_models/h3_cut.safetensors"}


def test_a_single_file_comes_with_the_configs_beside_it(hub, tmp_path):
    (tmp_path / "model").mkdir()
    hub.files = {f"part/{path.name}": path.read_bytes() for path in write_model(tmp_path / "model").iterdir()}
    outcome = hub.run("generate", "owner/name/part/model.safetensors", "--prompt", "a", "--max-tokens", 1)
    assert outcome.returncode == 0, outcome.stderr


@pytest.mark.parametrize("inside", ["transformer", "transformer/model.safetensors"])
def test_a_denoiser_follows_the_schedule_of_the_pipeline_around_it(hub, command, tmp_path, inside):
    assert command("synth", "h3-tiny", "-o", tmp_path / "h3.safetensors", "--layers=1").status == 0
    hub.files = {
        "transformer/model.safetensors": (tmp_path / "h3.safetensors").read_bytes(),
        "model_index.json": b'{"_minimax_h3": {"base_schedule": [1, 0.3, 0]}}',
        "scheduler/scheduler_config.json": b'{"shift": 6}',
    }
    size = ["--width=32", "--height=32", "--frames=5"]
    report = json.loads(hub.run("sample", f"owner/name/{inside}", "-o", "x.safetensors", *size, "--json").stdout)
    assert (report.get("sigmas"), report["shift_video"]) == ([1, 0.3], 6)
