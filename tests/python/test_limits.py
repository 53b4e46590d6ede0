"""Input past a stated limit is refused by the command within a cap on memory and time, and what is inside loads."""

import json
import os
import pickle
import resource
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import trace_files
from safetensors.numpy import load_file, save_file

import halfbyte
from checkpoint_files import f32, write_tensors
from halfbyte import _chat_template, _hub, _traces
from halfbyte._media import pictures
from halfbyte._text import Tokenizer
from halfbyte._video import hub_parts
from tiny_language import write_model, write_tokenizer

MEMORY_BYTES = 1_500_000_000
CPU_SECONDS = 10
INDEX = "model.safetensors.index.json"


def refusal(*words: object) -> str:
    """The message of a command that must end with status 2 under the caps."""

    def cap() -> None:
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    one_thread = os.environ | {"OPENBLAS_NUM_THREADS": "1", "RAYON_NUM_THREADS": "1"}  # each reserves address space
    command = [sys.executable, "-m", "halfbyte", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=cap, env=one_thread, check=False)
    assert done.returncode == 2, done.stderr[-1000:]
    return done.stderr


def with_header(text: str) -> bytes:
    return len(text).to_bytes(8, "little") + text.encode()


def empty_tensor(name: str, shape: list[int]) -> bytes:
    return with_header(json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}))


def index_of(shards) -> bytes:
    return ('{"weight_map":{' + ",".join(f'"{i}":"{shard}"' for i, shard in enumerate(shards)) + "}}").encode()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("model.safetensors", lambda: (2**40).to_bytes(8, "little") + b'{"a', "the limit is 100.0 MB"),
        ("model.safetensors", lambda: with_header('{"a":' + "[" * 10**5), "deeper than 64"),
        ("model.safetensors", lambda: with_header('{"a":[' + "0," * 10**7 + "0]}"), "values than the limit of 4000000"),
        ("model.safetensors", lambda: empty_tensor("a." * 10**5, [0]), "the limit is 1024"),
        ("model.safetensors", lambda: empty_tensor("a", [0] * 17), "17 axes"),
        ("model.safetensors", lambda: empty_tensor("a", [2**48, 0]), "impossible size for an empty tensor"),
        ("config.json", lambda: (f'{{"{"k" * 256}":' * 60 + "[" + "0," * 200_000).encode(), "not valid JSON"),
        (INDEX, lambda: index_of(["a"] * 1_000_001), "more tensors than the limit of 1000000"),
        (INDEX, lambda: index_of(["../model.safetensors"]), "not a path inside its folder"),
    ],
)
def test_a_checkpoint_past_a_limit_is_refused(file, content, message, tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    for place in (tmp_path, folder):
        write_tensors(place / "model.safetensors", {"0": f32([1])})
    (folder / file).write_bytes(content())
    assert message in refusal("inspect", folder, "--verify")


@pytest.mark.parametrize("file", ["config.json", INDEX])
def test_a_vast_json_file_is_not_read(file, tmp_path):
    write_tensors(tmp_path / "model.safetensors", {"0": f32([1])})
    with (tmp_path / file).open("wb") as sparse:
        sparse.truncate(10**10)
    assert "the limit for JSON is 100.0 MB" in refusal("inspect", tmp_path)


def test_shards_are_counted(tmp_path):
    write_tensors(tmp_path / "one", {"0": f32([1])})
    for index in range(10_001):
        (tmp_path / f"{index}.safetensors").symlink_to("one")
    assert "more shards than the limit of 10000" in refusal("inspect", tmp_path)


def test_the_tensors_of_the_largest_model_are_within_the_limits(command, tmp_path):
    """DeepSeek-V4-Pro in NVFP4 has 61 x 384 experts of 12 tensors. Its shards are links here, as in the Hub's cache."""
    (tmp_path / "model").mkdir()
    places = {}
    for layer in range(61):
        names = [f"model.layers.{layer}.mlp.experts.{index // 12}.part{index % 12}" for index in range(384 * 12)]
        entries = ",".join(f'"{name}":{{"dtype":"U8","shape":[0],"data_offsets":[0,0]}}' for name in names)
        (tmp_path / f"blob{layer}").write_bytes(with_header("{" + entries + "}"))
        (tmp_path / f"model/{layer}.safetensors").symlink_to(f"../blob{layer}")
        places |= dict.fromkeys(names, f"{layer}.safetensors")
    (tmp_path / "model" / INDEX).write_text(json.dumps({"weight_map": places}))
    assert command("inspect", tmp_path / "model", "--json").json()["tensors"] == 61 * 384 * 12


@pytest.mark.parametrize("name", ["../a.safetensors", "in/../../a.safetensors", "{tmp}/a.safetensors"])
def test_no_index_names_a_place_outside_its_folder(name, command, tmp_path):
    name = name.format(tmp=tmp_path)
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / INDEX).write_bytes(index_of([name]))
    (folder / "model_index.json").write_text(json.dumps({"transformer": ["a", "b", {"subfolder": name}]}))
    with pytest.raises(halfbyte.Error, match="not a path inside its folder"):
        _hub.weight_patterns(folder, lambda _: True)
    with pytest.raises(halfbyte.Error, match="not a path inside its folder"):
        hub_parts._subfolders(folder)
    assert command("video", folder, "--prompt", "a", "-o", tmp_path / "a.mp4").refused("not a path inside its folder")


@pytest.mark.parametrize("key", ["num_hidden_layers", "vocab_size", "hidden_size", "max_position_embeddings"])
def test_a_config_cannot_ask_for_more_than_its_tensors_hold(key, tmp_path):
    config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, key: 10**12}
    (tmp_path / "config.json").write_text(json.dumps(config))
    write_tensors(tmp_path / "model.safetensors", {"0": f32([1])})
    assert f"{key} is 1000000000000, but must be 1 to" in refusal("bench", tmp_path, "--device", "cpu")


@pytest.fixture(scope="module")
def h3(tmp_path_factory) -> Path:
    from halfbyte import _cli

    path = tmp_path_factory.mktemp("limits") / "h3.safetensors"
    assert _cli.main(["synth", "h3-tiny", "--layers", "1", "-o", str(path)]) == 0
    return path


def sample(h3: Path, *flags: object) -> list[object]:
    sizes = ["--width", 32, "--height", 32, "--frames", 5, "--steps", 1, "--text-tokens", 4]
    return ["sample", h3, "-o", h3.with_name("out.safetensors"), "--device", "cpu", "--threads", 1, *sizes, *flags]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--width", 65536, "--height", 65536, "--frames", 10**6], "rows, and the limit is 2000000"),
        (["--frames", 10**9], "from 1 to 1048576"),
        (["--steps", 10**9], "from 1 to 1000"),
        (["--text-tokens", 10**9], "from 1 to 65536"),
    ],
)
def test_a_clip_past_a_limit_is_refused(flags, message, h3):
    assert message in refusal(*sample(h3, *flags))


@pytest.mark.parametrize("pattern", ["(a{32767}){32767}", "a" + "+" * 40, "(" * 10**5, r"(.*)\1"])
def test_a_costly_pattern_in_an_adapter_is_refused(pattern, h3, tmp_path):
    factors = {"blocks.0.a.lora_A.weight": f32([[1]]), "blocks.0.a.lora_B.weight": f32([[1]])}
    write_tensors(tmp_path / "lora", factors, {"lora_adapter_metadata": json.dumps({"alpha_pattern": {pattern: 1}})})
    assert "too long or too intricate" in refusal(*sample(h3, "--lora", tmp_path / "lora"))


def test_a_sequence_past_a_limit_is_refused(command, tmp_path):
    config = {"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_attention_heads": 1}))
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"] + [f"mlp.{part}_proj" for part in ("up", "gate", "down")]
    matrices = ["lm_head", "model.embed_tokens", *(f"model.layers.0.{name}" for name in matrices)]
    norms = ["model.norm", "model.layers.0.input_layernorm", "model.layers.0.post_attention_layernorm"]
    tensors = {f"{name}.weight": f32(np.ones(8 if name in norms else (8, 8))) for name in matrices + norms}
    write_tensors(tmp_path / "model.safetensors", tensors)
    for flag in ("--prompt-tokens", "--new-tokens"):
        assert "2048" in refusal("bench", tmp_path, "--device", "cpu", "--threads", 1, flag, 10**9)
    write_tokenizer(tmp_path)
    with pytest.raises(halfbyte.Error, match="the limit is 8,000,000"):
        halfbyte.load(tmp_path, device="cpu").generate("a" * 8_000_001, raw=True)


def test_convert_writes_nothing_that_cannot_be_read(command, tmp_path):
    write_tensors(tmp_path / "stray", {"fc.weight": f32(np.ones((4, 32))), "fc.other": f32([1])})
    assert command("convert", tmp_path / "stray", "-o", tmp_path / "out").refused("fc.other lies under fc")
    write_tensors(tmp_path / "mark", {"scaled_fp8": f32([1])})
    assert command("convert", tmp_path / "mark", "--to", "bf16", "-o", tmp_path / "out").refused("holds no weights")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: trace_files.archive(bytes(10**7), zipfile.ZIP_DEFLATED), "compressed"),
        (lambda: trace_files.archive(bytes(32_000_001)), "the limit is 32,000,000"),
        (lambda: trace_files.archive(pickle.EMPTY_SET * 10**7), "more operations than the limit"),
        (lambda: trace_files.archive(pickle.BYTEARRAY8 + (10**10).to_bytes(8, "little")), "bytes in a bytearray8"),
        (lambda: trace_files.archive(trace_files.tensor((2**40,), (0,)) + b"."), "the limit for such a view"),
        # Keys that are a tuple nested 200,000 deep, and one that holds itself twice at each of 100 levels.
        (lambda: trace_files.archive(b"}N" + pickle.TUPLE1 * 200_000 + b"Ns."), "holds no tensor"),
        (lambda: trace_files.archive(b"}N" + (pickle.DUP + pickle.TUPLE2) * 100 + b"Ns."), "holds no tensor"),
    ],
)
def test_a_bomb_in_a_pt_file_is_refused(content, message, tmp_path):
    (tmp_path / "a.pt").write_bytes(content())
    assert message in refusal("diff", tmp_path / "a.pt", tmp_path / "a.pt")


def test_a_npy_header_cannot_ask_for_memory(tmp_path):
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff{")
    assert "not a .npy file" in refusal("diff", tmp_path / "a.npy", tmp_path / "a.npy")


def test_the_fuzz_target_reads_its_seeds_and_reads_or_refuses_their_mutations(tmp_path):
    for seed in trace_files.seeds():
        if seed[0] == trace_files.NPZ:
            with pytest.raises(halfbyte.Error, match="ZIP archive"):
                trace_files.read(seed, tmp_path)
            continue
        trace_files.read(seed, tmp_path)
        assert _traces.open(next(tmp_path.glob("*.npy" if seed[0] == trace_files.NPY else "*.pt"))).stages
        for draw in range(50):
            with suppress(halfbyte.Error):
                trace_files.read(trace_files.mutate(seed, draw, lambda data: data[:-9]), tmp_path)


@pytest.mark.filterwarnings("ignore:Image size")
def test_a_vast_or_endlessly_narrow_picture_is_refused(tmp_path):
    image = pytest.importorskip("PIL.Image", reason="needs Pillow")
    (tmp_path / "vast.pgm").write_bytes(b"P5 12000 12000 255 ")
    with pytest.raises(halfbyte.Error, match="the limit is 120,000,000 pixels"):
        pictures.read_picture(tmp_path / "vast.pgm")
    with pytest.raises(halfbyte.Error, match="too narrow"):
        pictures.fit(image.new("RGB", (1, 60_000)), (1344, 768), cover=True)


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "limit of 0.5 seconds"),
        ("{{ 9 ** (9 ** (messages | length * 9)) }}", "limit of 0.5 seconds"),
        ("{{ 'a'.ljust(messages | length * 10 ** 10) }}", "limit of 1,000 MB"),
        ("{% for a in range(99999) %}{{ 'a' * 1000 }}{% endfor %}", "limit of 8,000,000 characters"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ cycler.__init__.__globals__ }}", "unsafe"),
        ("{{ ('{0.__class__.__name__}' | attr('format'))(messages) }}", "unsafe"),
        ("{% include 'tokenizer.json' %}", "no loader"),
    ],
)
def test_a_template_is_stopped_and_the_next_conversation_is_unharmed(attack, message, tmp_path, monkeypatch):
    monkeypatch.setattr(_chat_template, "SECONDS", 0.5)
    write_tokenizer(tmp_path, "{% if attack %}" + attack + "{% endif %}{{ messages[0].content }}")
    tokenizer, messages = Tokenizer(tmp_path), [{"role": "user", "content": "fine"}]
    with pytest.raises(halfbyte.Error, match=message):
        tokenizer.render_chat(messages, {"attack": True})
    assert tokenizer.render_chat(messages) == "fine"


def test_one_thread_is_enough_to_open_shards_and_check_them(command, tmp_path):
    def forbid_threads() -> None:  # by stacks that do not fit
        resource.setrlimit(resource.RLIMIT_STACK, (2 * MEMORY_BYTES, resource.getrlimit(resource.RLIMIT_STACK)[1]))
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))

    write_model(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    for shard in range(3):
        save_file(dict(list(tensors.items())[shard::3]), tmp_path / f"model-0000{shard + 1}-of-00003.safetensors")
    words = ["check", str(tmp_path), "--device", "cpu", "--threads", "1", "--rows", "8", "--json"]
    done = subprocess.run(
        [sys.executable, "-m", "halfbyte", *words],
        capture_output=True,
        preexec_fn=forbid_threads,
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        check=True,
    )
    assert json.loads(done.stdout) == command(*words).json()
