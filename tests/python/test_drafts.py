"""Speculative decoding, and Qwen3.5's draft head against transformers' own layers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import halfbyte
import tiny_deepseek
import tiny_moe
from halfbyte import _core
from tiny_language import HYBRID, edit_weights, random_ids, read_weights, relative_error, write_case, write_model

EXACT = {"dtype": "f32", "precision": "w4a16"}
# Among so few tokens, even a random guess is often right.
FEW = {"logit_bias": {3: 30.0, 4: 30.0, 5: 30.0}, "frequency_penalty": 0.1, "max_tokens": 40}


def add_head(folder):
    """A head whose layer has the weights of the model's attention layer, which is layer 1."""
    weights, random = read_weights(folder), np.random.default_rng(3)
    hidden = len(weights["model.norm.weight"])
    head = {name.replace("model.layers.1.", "mtp.layers.0."): w for name, w in weights.items() if ".layers.1." in name}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = random.uniform(-0.5, 1, hidden).astype(np.float32)
    head["mtp.fc.weight"] = (random.normal(size=(hidden, 2 * hidden)) / hidden**0.5).astype(np.float32)
    edit_weights(folder, head)
    return folder


@pytest.fixture(params=["dense", "stacked", "experts"])
def folder(request, tmp_path, transformers):
    if request.param == "dense":
        return add_head(write_model(tmp_path / "model", **HYBRID, tie_word_embeddings=True))
    return add_head(tiny_moe.write(tmp_path / "model", "qwen3_5_moe_text", stacked=request.param == "stacked"))


def test_the_head_is_a_layer_of_transformers_between_the_published_norms(folder, tmp_path, command, device, torch):
    theirs, ids = tiny_moe.upstream(folder), torch.tensor([random_ids(12)])
    own = {name: torch.from_numpy(values) for name, values in read_weights(folder).items()}

    def norm(name, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * (1 + own[f"mtp.{name}.weight"])

    with torch.no_grad():
        embedded, hidden = theirs.model.embed_tokens(ids[:, 1:]), theirs.model(ids).last_hidden_state[:, :-1]
        x = torch.cat([norm("pre_fc_norm_embedding", embedded), norm("pre_fc_norm_hidden", hidden)], -1)
        x = x @ own["mtp.fc.weight"].T
        # The model's own attention layer runs on x in place of its input.
        seen, layer = [], theirs.model.layers[1]
        layer.register_forward_pre_hook(lambda _, args: (x, *args[1:]))
        layer.register_forward_hook(lambda _, args, out: seen.append(out))
        theirs.model(ids[:, :-1], use_cache=False)
        expected = theirs.lm_head(norm("norm", seen[0]))[0]

    description = {"family": "lm", "model": str(folder), "order": ["mtp.logits"], "options": {"prefill": [5, 4]}}
    case = write_case(tmp_path / "case", description, input_ids=ids[0].numpy())
    command("trace", case, "-o", tmp_path / "out.safetensors", "--device", device, "--json").json()
    assert relative_error(load_file(tmp_path / "out.safetensors")["mtp.logits"], expected) <= 2e-5


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 2}], ids=["greedy", "sampled"])
def test_a_converted_model_keeps_its_head_and_its_answers(folder, tmp_path, command, device, sampling, capfd):
    command("convert", folder, "-o", tmp_path / "packed", "--to", "nvfp4", "--json").json()
    model = halfbyte.load(tmp_path / "packed", device=device, **EXACT)
    plain, drafted, default = (model.generate(random_ids(9), drafts=n, **FEW, **sampling) for n in (0, 3, None))
    assert plain["token_ids"] == drafted["token_ids"] == default["token_ids"]
    assert plain["drafted_tokens"] == 0 < drafted["accepted_drafts"] < drafted["drafted_tokens"]
    # Only a head has drafts in a text that repeats nothing.
    assert model.generate([1], drafts=2, max_tokens=3)["drafted_tokens"] == 2
    assert not capfd.readouterr().err


def test_a_stop_token_among_the_drafts_ends_the_answer_and_the_chat_goes_on(tmp_path, device):
    model = halfbyte.load(write_model(tmp_path, **HYBRID), device=device, **EXACT)
    letters = [ord(letter) - 33 for letter in "abc"]
    script = {
        "sequence_bias": [[letters[:1], 50.0], [letters[:2], 99.0], [letters[1:], 99.0]],
        "eos_token_id": letters[2],
    }
    chat = model.chat()
    first = chat.send("abcab abcab", drafts=4, generation_config=script)
    assert (first["text"], first["finish_reason"], first["drafted_tokens"]) == ("ab", "stop", 4)
    second = chat.send("more", max_tokens=5)
    assert second["reused_tokens"] > first["prompt_tokens"]
    assert second["token_ids"] == model.generate(chat.messages[:-1], max_tokens=5, drafts=0)["token_ids"]


@pytest.mark.parametrize(("drafts", "drafted"), [(2, 2), (None, 0)])
def test_a_server_runs_the_head_for_drafts_that_are_asked_for_where_the_default_has_none(tmp_path, drafts, drafted):
    model = halfbyte.load(add_head(write_model(tmp_path, **HYBRID)), device="cpu", precision="w4a4")
    scheduler = _core.Scheduler(model._native, drafts=drafts)
    scheduler.submit([1], _core.GenerateSettings(model._native, max_tokens=3, drafts=drafts))
    while scheduler.has_work():
        scheduler.step()
    assert scheduler.counters()["drafted_tokens"] == drafted


def test_a_damaged_head_is_named_and_left_out(tmp_path, command):
    folder = add_head(write_model(tmp_path, **HYBRID))
    words = ["generate", folder, "--prompt", "a", "--max-tokens", 4, "--device", "cpu", "--json"]
    expected = command(*words).json()["token_ids"]
    edit_weights(folder, {"mtp.fc.weight": np.ones((2, 2), np.float32)})
    outcome = command(*words)
    assert json.loads(outcome.stdout)["token_ids"] == expected
    assert "without the draft head" in outcome.stderr
    assert "mtp.fc.weight" in outcome.stderr


@pytest.mark.parametrize("has_head", [False, True])
def test_bench_times_a_step_with_drafts(tmp_path, command, device, has_head):
    folder = write_model(tmp_path, **HYBRID)
    words = ["bench", folder, "--prompt-tokens", 4, "--new-tokens", 6, "--repeats", 1, "--device", device]
    if has_head:
        add_head(folder)
    plain, drafted = (command(*words, "--drafts", drafts, "--json").json() for drafts in (0, 3))
    assert plain["step_seconds"] * plain["decode_tokens_per_second"] == pytest.approx(1)
    assert (drafted["drafts"], drafted["cache_bytes"] > plain["cache_bytes"]) == (3, has_head)
    assert command(*words, "--drafts", 3, "--batch", 2).refused("decodes alone")


def test_deepseek_refuses_drafts_and_takes_none_by_default(tmp_path):
    model = halfbyte.load(tiny_deepseek.write_model(tmp_path), device="cpu")
    assert model.generate([1, 2] * 9, **FEW)["drafted_tokens"] == 0
    with pytest.raises(halfbyte.Error, match="cannot verify drafts"):
        model.generate([1], drafts=1)
