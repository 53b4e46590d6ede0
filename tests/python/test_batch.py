"""Several prompts decode together, and each gives what it gives alone."""

import pytest

import halfbyte
from tiny_language import HYBRID, edit_json, write_model

PROMPTS = ["Tell me a long story about a fox.", "Hi", "What is 2 + 2?", "é", "Hi"]
SAME = ("text", "token_ids", "finish_reason", "prompt_tokens")


@pytest.fixture(params=[{}, HYBRID], ids=["llama", "qwen3_5"])
def folder(request, tmp_path):
    # With so many stop ids the answers end at different times.
    return write_model(tmp_path / "model", **request.param, eos_token_id=list(range(0, 258, 9)))


def essentials(report):
    return {key: report[key] for key in SAME}


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "seed": 3}])
def test_each_prompt_gives_what_it_gives_alone(folder, device, sampling):
    model = halfbyte.load(folder, device=device, dtype="f32", precision="w4a16")
    prompts = [*PROMPTS, [5, 6, 7], [{"role": "user", "content": "Why?"}]]
    alone = [essentials(model.generate(prompt, max_tokens=20, **sampling)) for prompt in prompts]
    assert len({len(report["token_ids"]) for report in alone}) > 1
    for batch in (1, 3, 16):
        together = model.generate_batch(prompts, batch=batch, max_tokens=20, **sampling)["generations"]
        assert [essentials(report) for report in together] == alone


def test_options_for_one_prompt_overrule_those_of_the_batch(folder):
    model = halfbyte.load(folder, device="cpu")
    shared, own = {"max_tokens": 6, "temperature": 0.8}, [{}, {"seed": 5}, {"max_tokens": 1}]
    together = model.generate_batch(["Hi"] * 3, per_prompt=own, **shared)["generations"]
    assert list(map(essentials, together)) == [essentials(model.generate("Hi", **shared | each)) for each in own]
    with pytest.raises(halfbyte.Error, match="3 entries for 1 prompts"):
        model.generate_batch(["Hi"], per_prompt=own)


def test_the_command_takes_repeated_prompts_or_a_file(folder, command, tmp_path):
    flags = ["--max-tokens", 6, "--system", "Be brief.", "--dtype", "f32"]
    alone = [essentials(command("generate", folder, "--prompt", p, *flags, "--json").json()) for p in PROMPTS[:2]]
    (tmp_path / "prompts.txt").write_text(f"{PROMPTS[0]}\r\n\n{PROMPTS[1]}\n")
    for source in (["--prompt", PROMPTS[0], "--prompt", PROMPTS[1]], ["--prompts", tmp_path / "prompts.txt"]):
        report = command("generate", folder, *source, *flags, "--json").json()
        assert [essentials(generation) for generation in report["generations"]] == alone
    assert command("generate", folder, *source, *flags).stdout.startswith("[1] ")


def test_bench_holds_a_cache_for_each_sequence(folder, command):
    flags = ["--prompt-tokens", 4, "--new-tokens", 2, "--repeats", 1, "--json"]
    one, three = (command("bench", folder, "--batch", batch, *flags).json() for batch in (1, 3))
    assert (three["batch"], three["cache_bytes"]) == (3, 3 * one["cache_bytes"])


def test_the_edges_of_a_batch(tmp_path, command):
    folder = write_model(tmp_path / "model", eos_token_id=None)
    edit_json(folder / "config.json", max_position_embeddings=8)
    model = halfbyte.load(folder)
    assert model.generate_batch([])["generations"] == []
    assert [g["token_ids"] for g in model.generate_batch([[1], [2]], max_tokens=0)["generations"]] == [[], []]
    full = model.generate_batch([[1] * 8, [2] * 3])["generations"]
    assert [(g["finish_reason"], len(g["token_ids"])) for g in full] == [("context", 1), ("context", 6)]
    with pytest.raises(halfbyte.Error, match="prompt 2 of 2: the prompt has 9 tokens"):
        model.generate_batch([[1], [1] * 9])
    with pytest.raises(halfbyte.Error, match="at least 1 sequence"):
        model.generate_batch([[1]], batch=0)
    with pytest.raises(TypeError, match="one string"):
        model.generate_batch("Hi")
    (tmp_path / "empty.txt").write_text("\n")
    assert command("generate", folder, "--prompts", tmp_path / "empty.txt").refused("holds no prompt")
