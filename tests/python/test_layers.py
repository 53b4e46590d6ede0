"""The source tree keeps its shape."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
LAYERS = "core formats io kernels ops nn selftest models runtime verify interop jobs api".split()  # noqa: SIM905


def sources(folder):
    found = [path for path in (ROOT / folder).rglob("*") if path.suffix in {".h", ".cpp", ".cu", ".cuh"}]
    assert found
    return found


def includes(path):
    return re.findall(r'^\s*#\s*include "(\w+)/', path.read_text(), re.MULTILINE)


def test_each_layer_includes_only_those_before_it():
    present = {path.name for path in (ROOT / "src").iterdir() if path.is_dir()}
    assert present <= set(LAYERS)
    upward = [
        f"{path.relative_to(ROOT)} includes {other}/"
        for rank, layer in enumerate(LAYERS)
        if layer in present
        for path in sources(f"src/{layer}")
        for other in includes(path)
        if other in LAYERS[rank + 1 :]
    ]
    assert upward == []


def test_a_backend_includes_only_its_own_folder_and_its_parents():
    parents = {"cpu": "reference", "sm80": "generic", "sm90": "sm80", "sm100": "sm80", "hip": "generic"}
    folders = {*parents, *parents.values()}
    strays = []
    for path in sources("src/kernels"):
        allowed = [part for part in path.relative_to(ROOT).parts if part in folders]
        while allowed and allowed[-1] in parents:
            allowed.append(parents[allowed[-1]])
        used = folders.intersection(re.findall(r'#include "kernels/(?:gpu/)?(\w+)/', path.read_text()))
        if allowed and used - set(allowed):
            strays.append(str(path.relative_to(ROOT)))
    assert strays == []


def test_a_familys_headers_stay_in_its_folder_and_its_jobs():
    families = {path.name for path in (ROOT / "src/models").iterdir() if path.is_dir()}
    # H3's pipeline is made of further models, and its text encoder of Qwen's layers.
    built_on = {"h3": {"h3_vae", "qwen_vl"}, "qwen_vl": {"qwen"}}
    # The public API has H3's own jobs.
    dispatchers = {"api/h3_model.cpp", "api/train.cpp"}
    strays = []
    for path in sources("src"):
        name = path.relative_to(ROOT / "src")
        own = {name.parts[1]} & families if name.parts[0] in ("models", "jobs") else set()
        allowed = own.union(*(built_on.get(family, ()) for family in own))
        for layer, folder in re.findall(r'#include "(models|jobs)/(\w+)/', path.read_text()):
            if folder in families - allowed and not (layer == "jobs" and name.as_posix() in dispatchers):
                strays.append(f"{name} includes {layer}/{folder}/")
    assert strays == []


def test_public_headers_and_examples_need_no_private_header():
    private = [path.name for path in sources("include") + sources("examples") if set(includes(path)) - {"halfbyte"}]
    assert private == []


def test_models_know_no_device_and_no_kernel():
    pattern = re.compile(r'is_gpu|gpu::|kernels::|"kernels/(backend\.h|cpu|gpu|reference)')
    assert [path.name for path in sources("src/models") if pattern.search(path.read_text())] == []
