"""What users may rely on, one fact a line in `public/`. A line may be added there, but never changed or removed.

To add what is new: pytest tests/python/test_public_surface.py --pin
"""

import inspect
import re
import typing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import halfbyte
from halfbyte import _cli, _core
from tiny_language import write_case, write_model

ROOT = Path(__file__).parents[2]
# Only `load` and the methods of its results make these.
NO_CONSTRUCTOR = {"Capture", "Chat", "Error", "H3Model", "H3Pipeline", "LanguageModel", "Layer", "Prepared"}
NO_CONSTRUCTOR |= {"Block", "Velocity"}
NAMED_BY_MODEL_OR_MACHINE = {"formats", "key_mapping", "machine"}
CLIP = ("--width", 32, "--height", 32, "--frames", 5, "--steps", 1)


@pytest.fixture
def hold(request):
    def to_file(name, facts, *, whole=True):
        path = Path(__file__).parent / "public" / name
        pinned, facts = set(path.read_text().splitlines()), set(facts)
        if request.config.getoption("--pin"):
            pinned |= facts
            path.write_text("".join(f"{line}\n" for line in sorted(pinned)))
        assert sorted(pinned - facts) == [], "users rely on these"
        assert not whole or sorted(facts - pinned) == [], "these would be public for good; if they should be, use --pin"

    return to_file


def parameters_of(name, function):
    yield name
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.kind is parameter.VAR_KEYWORD:
            (options,) = typing.get_args(parameter.annotation)
            yield from (f"{name}: keyword {option}" for option in options.__annotations__)
        elif parameter.kind is parameter.KEYWORD_ONLY:
            yield f"{name}: keyword {parameter.name}{default}"
        elif parameter.name not in ("self", "cls"):
            yield f"{name}: {place} {'*' * (parameter.kind is parameter.VAR_POSITIONAL)}{parameter.name}{default}"


def members_of(name, kind):
    yield name
    special = {"__call__", "__enter__"} | ({"__init__"} if kind.__name__ not in NO_CONSTRUCTOR else set())
    if not issubclass(kind, tuple):  # the fields of `Prepared` may change
        yield from (f"{name}.{member}" for member in inspect.get_annotations(kind) if not member.startswith("_"))
    for member, value in vars(kind).items():
        if isinstance(value, property) and not member.startswith("_"):
            yield f"{name}.{member}"
        elif inspect.isfunction(function := getattr(value, "__func__", value)) and (
            member in special or not member.startswith("_")
        ):
            yield from parameters_of(f"{name}.{member}", function)


def names_of(module):
    shown = {name for name in vars(module) if not name.startswith("_")} - {"comfyui", "torch", "vllm"}
    assert shown <= set(module.__all__)
    for name in module.__all__:
        value, whole = getattr(module, name), f"{module.__name__}.{name}"
        describe = members_of if inspect.isclass(value) else parameters_of if callable(value) else None
        yield from describe(whole, value) if describe else [whole]


def flags_of(command, parser):
    for action in parser._actions:
        for name in action.option_strings or [action.metavar]:
            default = action.default if isinstance(action.default, int | float | str) and action.nargs != 0 else None
            yield f"{command} {name}" + ("" if default is None else f" = {default}")
            yield from (f"{command} {name} {choice}" for choice in action.choices or ())


def declarations_of(header):
    """Each member and function with the type that holds it, without comments."""
    owner, text = "", re.sub(r"//.*|#.*|(?s: private:.*?(?=^};))", "", header.read_text(), flags=re.MULTILINE)
    for piece in re.split(r";|^(?:namespace halfbyte \{|\})|(?<=\{)$| public:", text, flags=re.MULTILINE):
        line = " ".join(piece.split())
        if opening := re.match(r"(?:struct|class) (\w+)", line):
            owner = f" {opening[1]}"
        elif line:
            yield f"{header.name}{owner if piece.lstrip(chr(10)).startswith(' ') else ''}: {line}"


def keys_of(name, result):
    if isinstance(result, list):
        for item in result:
            yield from keys_of(f"{name}[]", item)
    elif isinstance(result, dict):
        for key, value in result.items():
            yield f"{name}.{key}"
            if key not in NAMED_BY_MODEL_OR_MACHINE:
                yield from keys_of(f"{name}.{key}", value)


def test_the_python_package_keeps_its_names(hold):
    import halfbyte.comfyui
    import halfbyte.vllm

    hold("python.txt", [*names_of(halfbyte), *names_of(halfbyte.comfyui), *names_of(halfbyte.vllm)])


def test_the_torch_package_keeps_its_names_and_operators(hold, torch):
    names = list(names_of(halfbyte.torch))
    schemas = [str(schema) for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("halfbyte::")]
    hold("torch.txt", names + schemas)


def test_the_commands_keep_their_flags(hold):
    flags = [flag for command, parser in _cli.command_parsers().items() for flag in flags_of(command, parser)]
    hold("flags.txt", flags + [f"synth PRESET {name}" for name in _core.synth_presets()])


def test_a_model_that_declares_no_schedule_keeps_the_usual_one(command, tmp_path):
    """These defaults follow the model, so the parser does not show them."""
    command("synth", "h3-tiny", "--layers", 1, "-o", tmp_path / "h3.safetensors")
    report = command("sample", tmp_path / "h3.safetensors", "-o", tmp_path / "out", *CLIP[:-2], "--json").json()
    assert [report[key] for key in ("steps", "sampler", "shift_video", "shift_audio")] == [20, "res_multistep", 12, 3]


def test_the_headers_keep_their_declarations(hold):
    hold("headers.txt", [line for header in (ROOT / "include/halfbyte").iterdir() for line in declarations_of(header)])


def test_reports_keep_their_keys(hold, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(tmp_path / "dense")
    write_case(tmp_path / "case", {"family": "lm", "model": "../dense", "order": ["logits"]}, input_ids=np.arange(3))
    Path("data").mkdir()
    Image.new("RGB", (32, 32), "orange").save("data/still.png")
    Path("data/still.txt").write_text("some words to score")
    how = ("--device", "cpu", "--threads", 1)
    jobs = {
        "synth": ("synth", "h3-pipeline-tiny", "--layers", 1, "-o", "h3"),
        "convert": ("convert", "dense", "-o", "nvfp4"),
        "convert --calibrate": ("convert", "dense", "-o", "calibrated", "--calibrate", "--max-tokens", 64, *how),
        "inspect": ("inspect", "nvfp4"),
        "generate": ("generate", "nvfp4", "--prompt", "a", "--max-tokens", 2, *how),
        "perplexity": ("perplexity", "nvfp4", "--text", "data/still.txt", "--reference", "dense", *how),
        "bench": ("bench", "nvfp4", "--prompt-tokens", 2, "--new-tokens", 2, "--repeats", 1, *how),
        "trace": ("trace", "case", "-o", "trace.safetensors", *how),
        "diff": ("diff", "trace.safetensors", "trace.safetensors", *how),
        "check": ("check", "nvfp4", "--layers", 0, "--rows", 4, *how),
        "sample": ("sample", "h3", "-o", "latents.safetensors", "--text-tokens", 2, *CLIP, *how),
        "video": ("video", "h3", "--prompt", "a", "-o", "clip.y4m", "--cache", "cache", *CLIP, *how),
        "train": ("train", "h3", "--data", "data", "-o", "run", "--cache", "cache", "--rank", 1, *CLIP, *how),
        "train --probe": ("train", "h3", "--probe", "-o", "probe", *how),
        "doctor": ("doctor", "--precision", "w4a16", *how),
    }
    keys = [key for name, words in jobs.items() for key in keys_of(name, command(*words, "--json").json())]
    hold("keys.txt", keys, whole=False)
