"""Fixtures that tests share. What a machine lacks (a GPU, the Hub, a reference package) is a skip with its reason."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import pytest

import halfbyte
from halfbyte import _cli, _core, _hub


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--pin", action="store_true", help="add what is new to the lists of test_public_surface.py")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and _core.gpu_count() == 0:
        pytest.skip(f"needs a GPU: {_core.why_no_gpu()}")
    if item.get_closest_marker("gpu") and _core.gpu_kind() == "hip" and item.path.match("test_torch_*"):
        pytest.skip("halfbyte.torch does not run on AMD GPUs")


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    for item in items:
        if "hub_model" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.hub)


@pytest.fixture(params=["cpu", pytest.param(_core.gpu_kind(), marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    """Runs a test on the CPU and on a GPU."""
    return request.param


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str

    def json(self) -> Any:
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)

    def refused(self, *words: str) -> bool:
        """True for exit status 2 with a message that holds all of `words`."""
        return self.status == 2 and all(word in self.stderr for word in words)


@pytest.fixture
def command(capfd: pytest.CaptureFixture[str]) -> Callable[..., Outcome]:
    """Runs `halfbyte WORDS...` in this process."""

    def run(*words: object) -> Outcome:
        capfd.readouterr()
        try:
            status = _cli.main([str(word) for word in words])
        except SystemExit as stop:
            status = int(stop.code or 0)
        return Outcome(status, *capfd.readouterr())

    return run


@pytest.fixture(scope="session")
def hub_model() -> Callable[[str], Path]:
    """Gives the folder of a Hub model, or skips the test."""

    @cache
    def fetch(name: str) -> Path | str:
        try:
            folder = _hub.resolve(name)
        except halfbyte.Error as error:
            return str(error)
        return folder if any(folder.glob("*.safetensors")) else f"the cached {name} has no weights"

    def find(name: str) -> Path:
        found = fetch(name)
        if isinstance(found, str):
            pytest.skip(f"needs the Hub: {found}")
        return found

    return find


@pytest.fixture(scope="session")
def smollm(hub_model: Callable[[str], Path]) -> Path:
    return hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def torch() -> Any:
    return pytest.importorskip("torch", reason="needs the [reference] extra")


@pytest.fixture(scope="session")
def transformers(torch: Any) -> Any:
    return pytest.importorskip("transformers", reason="needs the [reference] extra")
