"""`halfbyte serve` in a process of its own, on a free port of the loopback address."""

import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import pytest

pytest.importorskip("fastapi", reason="needs the [serve] extra")
openai = pytest.importorskip("openai", reason="needs the [dev] extra")
from prometheus_client.parser import text_string_to_metric_families  # noqa: E402

PATIENCE = 120  # seconds, only so that a failure does not hang


class Server:
    def __init__(self, process: "subprocess.Popen[str]", report: dict[str, Any], key: str | None) -> None:
        self.process, self.report, self.name, self._key = process, report, report["model"], key
        self.port = urlsplit(report["url"]).port

    @cached_property
    def client(self) -> Any:
        return openai.OpenAI(base_url=self.report["url"], api_key=self._key or "none", max_retries=0, timeout=PATIENCE)

    def chat(self, content: Any, **options: Any) -> Any:
        messages = [{"role": "user", "content": content}] if isinstance(content, str) else content
        return self.client.chat.completions.create(model=self.name, messages=messages, **options)

    def complete(self, prompt: Any, **options: Any) -> Any:
        return self.client.completions.create(model=self.name, prompt=prompt, **options)

    def send(self, path: str, body: Any = None, headers: Mapping[str, str] = {}) -> http.client.HTTPConnection:
        """Starts a request: a POST of JSON or of bytes, or without a body a GET."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, dict(headers))
        return connection

    def ask(self, path: str, body: Any = None, headers: Mapping[str, str] = {}) -> tuple[int, Any]:
        connection = self.send(path, body, headers)
        response = connection.getresponse()
        text = response.read().decode()
        connection.close()
        return response.status, json.loads(text) if "json" in response.getheader("content-type", "") else text

    def metrics(self) -> dict[str, float]:
        """By name, and for the count of requests by status."""
        samples = (
            each for family in text_string_to_metric_families(self.ask("/metrics")[1]) for each in family.samples
        )
        kept = (each for each in samples if not each.name.endswith("_created"))
        return {each.labels.get("status", each.name.removeprefix("halfbyte_")): each.value for each in kept}

    def wait_for(self, **expected: float) -> None:
        deadline = time.monotonic() + PATIENCE
        while not expected.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, metrics
            time.sleep(0.01)


@contextmanager
def serving(folder: Path, *flags: object, key: str | None = None) -> Iterator[Server]:
    """It must end cleanly, and log no failure."""
    words = ["serve", folder, "--port", 0, "--device", "cpu", "--threads", 1, "--json", *flags]
    environment = {name: value for name, value in os.environ.items() if name != "HALFBYTE_API_KEY"}
    environment |= {"HALFBYTE_API_KEY": key} if key else {}
    with tempfile.TemporaryFile("w+") as log:
        command = [sys.executable, "-m", "halfbyte", *map(str, words)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=environment) as process:
            try:
                if line := process.stdout.readline():
                    yield Server(process, json.loads(line), key)
                    process.terminate()
                process.wait(PATIENCE)
            finally:
                process.kill()
                log.seek(0)
                print(logged := log.read())
    assert process.returncode == 0, logged
    assert "Traceback" not in logged
