"""SmolLM2-135M-Instruct, converted to NVFP4, against transformers."""

import numpy as np
import pytest

import halfbyte
from halfbyte import _cli
from halfbyte._text import Tokenizer
from tiny_language import log_softmax, relative_error

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
TEXT = (
    "The river rises in the hills to the north of the town and flows south for about forty miles before it reaches "
    "the sea. In winter it often floods the fields on both banks, and for this reason the older houses were built on "
    "higher ground. A stone bridge with five arches has carried the main road across it since 1782."
)


@pytest.fixture(scope="module")
def nvfp4(smollm, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real") / "nvfp4"
    assert _cli.main(["convert", str(smollm), "--to", "nvfp4", "-o", str(folder)]) == 0
    return folder


@pytest.fixture(scope="module")
def twin(smollm, nvfp4, torch, transformers):
    """transformers' model in f32, holding the weights that the NVFP4 codes stand for."""
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32).requires_grad_(False)
    ours = halfbyte.load(nvfp4, device="cpu")
    for name, module in theirs.named_modules():
        if name.endswith("_proj"):
            module.weight.copy_(torch.from_numpy(ours.layer(name).weight()))
    return theirs


def test_logits_and_perplexity_match_transformers_on_the_same_weights(nvfp4, twin, torch, device):
    ids = Tokenizer(nvfp4).encode(TEXT)
    theirs = twin(torch.tensor([ids]), labels=torch.tensor([ids]))
    model = halfbyte.load(nvfp4, device=device, dtype="f32", precision="w4a16")
    # f32 sums in another order, through 30 layers.
    assert relative_error(model.logits(ids), theirs.logits[0]) <= 1e-4
    assert model.perplexity(TEXT)["perplexity"] == pytest.approx(theirs.loss.exp().item(), rel=1e-4)


def test_a_greedy_answer_equals_that_of_transformers(smollm, nvfp4, twin, transformers, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    theirs = twin.generate(**prompt, max_new_tokens=12, do_sample=False)[0, prompt["input_ids"].shape[1] :].tolist()
    ours = halfbyte.load(nvfp4, device=device, dtype="f32", precision="w4a16").generate(QUESTION, max_tokens=12)
    assert ours["prompt_tokens"] == prompt["input_ids"].shape[1]
    assert (ours["token_ids"], ours["text"]) == (theirs, tokenizer.decode(theirs, skip_special_tokens=True))


def test_the_default_path_answers_and_adds_little_to_what_the_weights_lose(smollm, nvfp4, command, device):
    words = ["generate", nvfp4, "--prompt", QUESTION[0]["content"], "--max-tokens", 30, "--device", device, "--json"]
    assert "Paris" in command(*words).json()["text"]

    ids = Tokenizer(nvfp4).encode(TEXT)
    exact = {"device": device, "dtype": "f32", "precision": "w4a16"}
    models = halfbyte.load(smollm, **exact), halfbyte.load(nvfp4, **exact), halfbyte.load(nvfp4, device=device)
    original, quantised, fast = (log_softmax(model.logits(ids)) for model in models)
    of_weights = (np.exp(original) * (original - quantised)).sum()
    assert (np.exp(quantised) * (quantised - fast)).sum() <= of_weights / 10
