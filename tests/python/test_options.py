"""The table of options reaches the command, `halfbyte.load` and the C++ header alike."""

import ast
import inspect
import re
import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest

import halfbyte
from halfbyte import _cli, _core

ROOT = Path(__file__).parents[2]
TABLE = _core.option_table()


@pytest.fixture(scope="module")
def denoiser(tmp_path_factory):
    path = tmp_path_factory.mktemp("options") / "h3.safetensors"
    assert _cli.main(["synth", "h3-tiny", "--layers", "1", "--to", "bf16", "-o", str(path)]) == 0
    return path


def test_each_member_of_the_public_struct_has_a_row():
    members = re.findall(r"^  \S+ (\w+)(?:\{\}| = \w+);", (ROOT / "include/halfbyte/load_options.h").read_text(), re.M)
    assert sorted(members) == sorted(TABLE)


def test_each_row_is_a_keyword_of_load_with_the_default_of_the_struct():
    keywords = inspect.signature(halfbyte.load).parameters
    assert {name: keywords[name].default for name in TABLE} == {
        name: None if row["default"] == "" else row["default"] for name, row in TABLE.items()
    }


def test_each_row_is_a_flag_of_some_command():
    assert set(TABLE) <= {action.dest for parser in _cli.command_parsers().values() for action in parser._actions}


@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row["names"]])
def test_the_engine_takes_the_listed_names_and_no_other(denoiser, name):
    for value in TABLE[name]["names"]:
        needs_gpu = value in ("int8", "int8-fp8", "sage2")
        with pytest.raises(halfbyte.Error, match="GPU") if needs_gpu else nullcontext():
            halfbyte.load(denoiser, device="cpu", **{name: value})
    with pytest.raises(halfbyte.Error, match=f"unknown .* 'other': expected one of {TABLE[name]['names'][0]}"):
        halfbyte.load(denoiser, device="cpu", **{name: "other"})


def test_an_empty_or_mistyped_value_is_refused(denoiser, command, tmp_path):
    assert command("sample", denoiser, "-o", tmp_path / "out", "--max-memory", "").refused("max_memory is empty")
    with pytest.raises(TypeError, match="threads cannot be '2'"):
        halfbyte.load(denoiser, threads="2")


def test_the_flag_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts/flag_reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "run python scripts/flag_reference.py"


def test_the_library_parses_no_flags_and_imports_nothing_of_the_command():
    package = ROOT / "python/halfbyte"
    library = set(package.rglob("*.py")) - {package / "__main__.py", *package.glob("_cli/**/*.py")}
    statements = [(path.name, node) for path in library for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imports = [(name, ast.unparse(node)) for name, node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports
    assert not [(name, line) for name, line in imports if re.search(r"\b(argparse|_cli)\b", line)]
