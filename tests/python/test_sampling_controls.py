"""Penalties, biases, min-p and log-probabilities, against transformers and float64."""

from collections import Counter

import numpy as np
import pytest

import halfbyte
from tiny_language import log_softmax, random_ids, write_endless_model

PROMPT = random_ids(9)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_endless_model(tmp_path_factory.mktemp("endless"))


@pytest.fixture
def model(folder, device):
    return halfbyte.load(folder, device=device, dtype="f32", precision="w4a16")


# A rule that changes nothing here moves the choice to the host.
@pytest.mark.parametrize("rules", [{}, {"no_repeat_ngram_size": 50}], ids=["device", "host"])
def test_biases_and_penalties_follow_their_formulas(model, rules):
    bias = {5: 6.0, 6: 5.0, PROMPT[0]: 7.0, 8: 50.0, model.generate(PROMPT, max_tokens=1)["token_ids"][0]: -np.inf}
    options = {"repetition_penalty": 1.2, "presence_penalty": 0.7, "frequency_penalty": 1.5, "logit_bias": bias}
    report = model.generate(PROMPT, max_tokens=45, generation_config=rules, **options)
    ids = report["token_ids"]
    assert len(set(ids)) > 3
    assert (report["sampling"]["presence_penalty"], report["sampling"]["frequency_penalty"]) == (0.7, 1.5)
    for index, logits in enumerate(model.logits(PROMPT + ids[:-1])[len(PROMPT) - 1 :].astype(np.float64)):
        logits[list(bias)] += list(bias.values())
        for seen in {*PROMPT, *ids[:index]}:
            logits[seen] *= 1.2 if logits[seen] < 0 else 1 / 1.2
        for seen, count in Counter(ids[:index]).items():
            logits[seen] -= 0.7 + 1.5 * count
        assert logits.max() - logits[ids[index]] <= 1e-4  # a near tie may fall either way


def test_a_seed_draws_the_same_on_the_host_as_on_the_device(model):
    options = {"temperature": 1.5, "top_k": 30, "top_p": 0.9, "min_p": 0.05, "seed": 4, "max_tokens": 30}
    on_host = model.generate(PROMPT, generation_config={"no_repeat_ngram_size": 50}, **options)
    assert on_host["token_ids"] == model.generate(PROMPT, **options)["token_ids"]


def test_min_p_turns_sampling_on_and_keeps_the_likely(model):
    shares = np.exp(log_softmax(model.logits([3]))[0])
    seeds = [{"seed": seed} for seed in range(400)]
    answers = model.generate_batch([[3]] * 400, per_prompt=seeds, min_p=0.4, max_tokens=1)["generations"]
    assert {answer["token_ids"][0] for answer in answers} == set(np.flatnonzero(shares >= 0.4 * shares.max()))


@pytest.mark.parametrize("options", [{"logit_bias": {7: 3.0}}, {"generation_config": {"typical_p": 0.5}}], ids=str)
def test_log_probabilities_are_those_of_transformers(model, folder, options, torch, transformers):
    report = model.generate(PROMPT, max_tokens=6, temperature=2, logprobs=3, **options)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    logits = theirs(torch.tensor([PROMPT + report["token_ids"][:-1]])).logits[0, len(PROMPT) - 1 :].detach().numpy()
    assert [token["id"] for token in report["logprobs"]] == report["token_ids"]
    for token, expected in zip(report["logprobs"], log_softmax(logits), strict=True):
        assert [entry["id"] for entry in token["top"]] == np.argsort(-expected)[:3].tolist()
        for entry in (token, *token["top"]):
            assert entry["logprob"] == pytest.approx(expected[entry["id"]], abs=1e-4)  # f32 sums in another order


def test_the_command_prints_log_probabilities_with_their_text(folder, command):
    words = ["generate", folder, "--prompt", "a", "--max-tokens", 2, "--logprobs", 1]
    words += ["--generation-config", f"sequence_bias=[[[{ord('x') - 33}], 99.0]]"]
    tokens = command(*words, "--json").json()["logprobs"]
    assert [token["text"] for token in tokens] == ["x", "x"]
    text, *lines = command(*words).stdout.splitlines()
    assert (text, [line.split()[:2] for line in lines]) == ("xx", [[f"{t['logprob']:.4f}", "'x'"] for t in tokens])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"min_p": 1.5}, "min-p must be 0 to 1"),
        ({"presence_penalty": 2.5}, "presence penalty must be -2 to 2"),
        ({"frequency_penalty": np.nan}, "frequency penalty"),
        ({"logit_bias": {258: 1.0}}, "token 258"),
        ({"logit_bias": {-1: 1.0}}, "-1 is no token id"),
        ({"logit_bias": {1: np.inf}}, "a bias of inf"),
        ({"logit_bias": dict.fromkeys(range(258), -np.inf)}, "no token to choose"),
        ({"logprobs": 21}, "logprobs must be 0 to 20"),
        ({"drafts": 8}, "drafts must be 0 to 7"),
        ({"seed": 2**64 - 1}, "the seed must be from"),
    ],
)
def test_bad_settings_are_refused(folder, options, words):
    with pytest.raises(halfbyte.Error, match=words):
        halfbyte.load(folder, device="cpu").generate(PROMPT, max_tokens=1, **options)
