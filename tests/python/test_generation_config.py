"""generation_config.json, against transformers."""

import json

import numpy as np
import pytest

import halfbyte
from tiny_language import edit_json, random_ids, write_endless_model, write_model

PROMPT = random_ids(9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_endless_model(tmp_path_factory.mktemp("endless"))


@pytest.fixture
def declare(folder):
    path = folder / "generation_config.json"

    def write(settings):
        path.write_text(json.dumps(settings))
        return halfbyte.load(folder, device="cpu", dtype="f32", threads=1)

    yield write
    path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def theirs(folder, torch, transformers):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


# Each is made from `a`, the answer without rules, so that it has something to change.
RULES = {
    "sequence_bias": lambda a: {"sequence_bias": [[[a[0]], -50.0], [[a[0]], -0.01], [[a[1], 7], 50.0]]},
    "infinite_bias": lambda a: {"sequence_bias": [[[7], float("inf")], [[a[0]], -float("inf")]]},
    "bad_words": lambda a: {"bad_words_ids": [a[2:4], [a[-1]]], "eos_token_id": a[-1]},
    "prompt_penalty": lambda a: {"encoder_repetition_penalty": 5.0, "repetition_penalty": 1.1},
    "ngrams": lambda a: {"no_repeat_ngram_size": 2, "sequence_bias": [[[7], 50.0]]},
    "prompt_ngrams": lambda a: {
        "encoder_no_repeat_ngram_size": 2,
        "sequence_bias": [[[PROMPT[0]], 50.0], [PROMPT[:2], 99.0]],
    },
    "min_length": lambda a: {"min_length": len(PROMPT) + 4, "eos_token_id": [7, 9], "sequence_bias": [[[7], 50.0]]},
    "min_new": lambda a: {"min_new_tokens": 3, "min_length": 99, "eos_token_id": 7, "sequence_bias": [[[7], 50.0]]},
    "forced": lambda a: {"forced_bos_token_id": 5, "forced_eos_token_id": 6, "begin_suppress_tokens": list(range(200))},
    "decay": lambda a: {"exponential_decay_length_penalty": [2, 2.5], "eos_token_id": 7},
    "suppress": lambda a: {"suppress_tokens": [a[1], 10**6], "begin_suppress_tokens": [a[0]]},
    "max_length": lambda a: {"max_new_tokens": None, "max_length": 14, "forced_eos_token_id": 6},
}


@pytest.mark.parametrize("name", RULES)
def test_greedy_answers_follow_each_rule_as_in_transformers(name, theirs, declare, torch, transformers):
    plain = declare({}).generate(PROMPT, max_tokens=12)["token_ids"]
    settings = {"max_new_tokens": 12} | RULES[name](plain)
    model = declare(settings)
    config = transformers.GenerationConfig(**settings)
    prompts = [PROMPT, [3]]
    expected = [
        theirs.generate(torch.tensor([ids]), generation_config=config)[0, len(ids) :].tolist() for ids in prompts
    ]
    assert expected[0] != plain
    assert [answer["token_ids"] for answer in model.generate_batch(prompts)["generations"]] == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 5.0},  # top_k is 50
        {"top_k": 0, "min_p": 0.3},
        {"top_k": 0, "typical_p": 0.1},
        {"top_k": 0, "epsilon_cutoff": 0.015},
        {"top_k": 20, "eta_cutoff": 0.6},
        {"top_k": 0, "top_h": 0.4},
        {"temperature": 2.0, "top_p": 0.8, "min_p": 0.2, "typical_p": 0.7, "suppress_tokens": list(range(99))},
    ],
    ids=str,
)
def test_sampling_draws_from_the_distribution_of_transformers(settings, theirs, declare, torch, transformers):
    settings = settings | {"do_sample": True, "max_new_tokens": 1}
    model = declare(settings)
    config = transformers.GenerationConfig(**settings, output_scores=True, return_dict_in_generate=True)
    shares = theirs.generate(torch.tensor([[3]]), generation_config=config).scores[0][0].softmax(0).numpy()
    assert 1 < np.count_nonzero(shares) <= 50
    draws = 1500  # the rarest token that is kept is then expected over 10 times
    counts = np.bincount([model.generate([3], seed=seed)["token_ids"][0] for seed in range(draws)], None, len(shares))
    assert np.array_equal(counts > 0, shares > 0)
    assert np.all(np.abs(counts - draws * shares) <= 4.5 * np.sqrt(draws * shares))


def test_a_stop_string_ends_the_answer_with_its_last_token(declare):
    letters = {"sequence_bias": [[[a - 33, b - 33], 99.0] for a, b in zip(b"abcde", b"bcdef", strict=True)]}
    for stop, expected in [("cd", "bcd"), ("ab", "b"), ("a", "bcdef")]:  # the second begins in the prompt
        model = declare(letters | {"stop_strings": ["zz", stop], "max_new_tokens": 5})
        report = model.generate("a", raw=True)
        assert (report["text"], report["finish_reason"]) == (expected, "length" if stop == "a" else "stop")


def test_limits_come_from_the_file_unless_given(declare, tmp_path):
    model = declare({"max_length": 4})
    assert len(model.generate(PROMPT, max_tokens=6)["token_ids"]) == 6
    with pytest.raises(halfbyte.Error, match="max_length of 4"):
        model.generate(PROMPT)
    model = declare({"max_time": 0})
    assert model.generate(PROMPT)["finish_reason"] == "time"
    old = write_model(tmp_path, eos_token_id=..., max_length=20, do_sample=True, top_k=7, max_position_embeddings=40)
    report = halfbyte.load(old).generate(PROMPT)
    assert (report["sampling"]["top_k"], report["finish_reason"]) == (7, "context")


@pytest.mark.parametrize(
    "settings",
    [{"num_beams": 4}, {"penalty_alpha": 0.6}, {"guidance_scale": 1.5}, {"watermarking_config": {}}, {"min_p": 2}],
    ids=str,
)
def test_what_cannot_be_served_is_refused_by_name_until_it_is_replaced(settings, folder, declare, command):
    declare(settings)
    (key,) = settings
    words = ["generate", folder, "--prompt", "a", "--max-tokens", 1]
    assert command(*words).refused("generation_config.json", key)
    assert command(*words, "--generation-config", f"{key}=null").status == 0
    assert command(*words, "--generation-config", f"{key}=null", "--generation-config", "minp=1").refused("minp")


@pytest.mark.parametrize(
    "key", ["presence_penalty", "frequency_penalty", "seed", "max_tokens", "stop", "logprobs", "drafts"]
)
def test_a_flag_given_as_a_key_is_pointed_to(key, folder, command):
    result = command("generate", folder, "--prompt", "a", "--generation-config", f"{key}=1")
    assert result.refused(f"{key} is no key of generation_config.json", f"--{key.replace('_', '-')}")


def test_a_loaded_model_keeps_its_settings_and_its_tokenizer(tmp_path):
    expected = halfbyte.load(write_model(tmp_path)).generate("a", max_tokens=9)["text"]
    model = halfbyte.load(tmp_path)
    edit_json(tmp_path / "generation_config.json", do_sample=True, temperature=9)
    edit_json(tmp_path / "tokenizer_config.json", chat_template="another")
    (tmp_path / "tokenizer.json").unlink()
    assert model.generate("a", max_tokens=9)["text"] == expected
