"""Checks that the installed package holds what the checkout's does, and nothing else, and what it declares."""

import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import halfbyte

SOURCE = Path(__file__).parents[1] / "python/halfbyte"


def files_in(package: Path) -> set[str]:
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix not in {".pyc", ".so"})
    return {path.relative_to(package).as_posix() for path in files}


def main() -> None:
    package = Path(halfbyte.__file__).parent
    assert package.is_relative_to(sys.prefix), package
    differing = files_in(package) ^ (files_in(SOURCE) | {"_core.pyi", "py.typed"})
    assert not differing, differing
    (extension,) = package.glob("*.so")
    assert sys.version_info < (3, 12) or extension.name == "_core.abi3.so", extension

    installed = distribution("halfbyte")
    folders = {path.parts[0] for path in installed.files or ()}
    assert folders == {"..", "halfbyte", f"halfbyte-{installed.version}.dist-info"}, folders
    assert installed.read_text("licenses/LICENSE")
    (plug_in,) = installed.entry_points.select(group="vllm.general_plugins")
    assert callable(plug_in.load())
    printed = subprocess.run(["halfbyte", "--version"], capture_output=True, text=True, check=True).stdout
    assert printed.split()[:2] == ["halfbyte", installed.version], printed


if __name__ == "__main__":
    main()
