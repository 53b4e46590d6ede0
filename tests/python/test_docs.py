"""The manual names only pages, headings, files, commands and flags that exist."""

import re
from functools import cache
from pathlib import Path

import pytest

from halfbyte._cli import command_parsers

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FENCED = re.compile(r"^ *```.*?^ *```$", re.DOTALL | re.MULTILINE)
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")
IMPORT = re.compile(r"^ *(?:from|import) (\w+)", re.MULTILINE)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link's file and anchor."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page.resolve(), anchor


def snippets(page):
    """Each piece of inline code, and each command of a shell example, without its comment."""
    shell = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL)).replace("\\\n", " ")
    pieces = [*re.findall(r"`([^`]+)`", prose(page)), *shell.splitlines()]
    return [command.strip() for piece in pieces for command in piece.partition(" #")[0].split("&&")]


@cache
def commands():
    return {name: parser._option_string_actions for name, parser in command_parsers().items()}


def flags_of(script):
    """Read from its source and from that of the scripts that it imports, since most need a GPU to run."""
    source = script.read_text("utf-8")
    imported = (script.with_stem(name) for name in IMPORT.findall(source))
    return set(FLAG.findall(source)).union(*(flags_of(path) for path in imported if path.exists()))


@each_page
def test_links_lead_to_files_and_headings(page):
    broken = [
        (path, anchor) for path, anchor in links(page) if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert not broken


def test_the_readme_links_to_every_page():
    assert {page.resolve() for page in PAGES if page != README} <= {path for path, _ in links(README)}


def test_every_picture_is_shown():
    shown = {path for page in PAGES for path, _ in links(page)}
    assert {picture.resolve() for picture in (ROOT / "docs" / "images").iterdir()} <= shown


@each_page
def test_paths_in_the_repository_exist(page):
    pattern = r"(?<![\w/.-])(?:src|include|python|tests|benchmarks|examples|scripts|cmake|\.ci)/[\w./-]*"
    paths = {path for snippet in snippets(page) for path in re.findall(pattern, snippet)}
    assert not [path for path in paths if not (ROOT / path).exists()]


@each_page
def test_commands_take_the_flags_and_values_that_they_are_shown_with(page):
    wrong = []
    for snippet in snippets(page):
        if script := re.search(r"python ((?:benchmarks|examples)/\w+\.py)(.*)", snippet):
            wrong += [(snippet, flag) for flag in set(FLAG.findall(script[2])) - flags_of(ROOT / script[1])]
        elif call := re.match(rf"(?:(?:.* -m )?halfbyte (?=[a-z])|(?=(?:{'|'.join(commands())}) ))(\S+)(.*)", snippet):
            options = commands()[call[1]]
            for flag, value in re.findall(rf"({FLAG.pattern})(?: ([a-z][\w-]*))?", call[2]):
                if flag not in options or (value and value not in (options[flag].choices or [value])):
                    wrong.append((snippet, flag))
    assert not wrong


@each_page
def test_flags_that_stand_alone_belong_to_a_command_or_a_benchmark(page):
    known = {"--help", "--quantization", "--no-build-isolation"}  # the last two are vLLM's and pip's
    known = known.union(*commands().values(), *map(flags_of, (ROOT / "benchmarks").glob("*.py")))
    shown = {flag for snippet in snippets(page) if snippet.startswith("--") for flag in FLAG.findall(snippet)}
    assert not shown - known


def test_pages_that_the_code_points_to_exist():
    sources = [path for folder in ("src", "include", "python", "benchmarks") for path in (ROOT / folder).rglob("*")]
    texts = (path.read_text("utf-8") for path in sources if path.suffix in {".h", ".cpp", ".cu", ".cuh", ".py"})
    named = {name for text in texts for name in re.findall(r"docs/[\w/-]+\.md", text)}
    assert named
    assert not [name for name in named if not (ROOT / name).exists()]


def test_every_benchmark_is_in_the_manual_or_used_by_another():
    scripts = {path.stem: path.read_text("utf-8") for path in (ROOT / "benchmarks").glob("*.py")}
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    imported = set(IMPORT.findall("".join(scripts.values())))
    assert not [name for name in scripts if name not in imported and f"benchmarks/{name}.py" not in manual]
