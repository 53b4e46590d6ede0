"""The source tree keeps its shape."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = ["core", "formats", "io", "kernels", "ops", "nn", "models", "jobs", "api"]


def sources(folder):
    found = [path for path in (ROOT / folder).rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".cuh"}]
    assert found
    return found


def includes(path):
    return re.findall(r'^\s*#\s*include "(\w+)/', path.read_text(), re.MULTILINE)


def test_each_layer_includes_only_those_before_it():
    assert {path.name for path in (ROOT / "src").iterdir() if path.is_dir()} == set(LAYERS)
    upward = [
        f"{path.relative_to(ROOT)} includes {other}/"
        for rank, layer in enumerate(LAYERS)
        for path in sources(f"src/{layer}")
        for other in includes(path)
        if other in LAYERS[rank + 1 :]
    ]
    assert upward == []


def test_public_headers_and_examples_need_no_private_header():
    private = [path.name for path in sources("include") + sources("examples") if set(includes(path)) - {"halfbyte"}]
    assert private == []


def test_models_know_no_device_and_no_kernel():
    pattern = re.compile(r'is_gpu|gpu::|kernels::|"kernels/(kernels\.h|cpu|gpu|reference)')
    assert [path.name for path in sources("src/models") if pattern.search(path.read_text())] == []
