"""`perplexity` against the formulas in float64."""

import numpy as np
import pytest

import halfbyte
from tiny_language import OPENING, edit_json, log_softmax, random_ids, write_model

TEXT = "Four bits make half a byte.\nDeux moitiés font un octet.\n"


@pytest.mark.parametrize("context", [None, 300, 7])
def test_perplexity_and_kl_follow_their_formulas_window_by_window(context, tmp_path, device):
    model, reference = (
        halfbyte.load(write_model(tmp_path / str(seed), seed), device=device, dtype="f32") for seed in (0, 1)
    )
    ids = random_ids(420)
    windows = [ids[:-1][begin : begin + (context or 420)] for begin in range(0, 419, context or 420)]
    ours, theirs = (np.concatenate([log_softmax(m.logits(window)) for window in windows]) for m in (model, reference))
    report = model.perplexity(ids, reference=reference, context=context)
    expected = {
        "tokens": 419,
        "perplexity": np.exp(-ours[range(419), ids[1:]].mean()),
        "reference_perplexity": np.exp(-theirs[range(419), ids[1:]].mean()),
        "kl": (np.exp(theirs) * (theirs - ours)).sum(1).mean(),
        "top_token_agreement": (ours.argmax(1) == theirs.argmax(1)).mean(),
    }
    assert {key: report[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_each_window_opens_with_the_token_that_the_tokenizer_puts_first(tmp_path):
    edit_json(write_model(tmp_path) / "tokenizer.json", post_processor=OPENING)
    model = halfbyte.load(tmp_path, dtype="f32")
    halves = [model.perplexity(half)["perplexity"] for half in ("abcd", "efgh")]
    assert model.perplexity("abcdefgh", context=4)["perplexity"] == pytest.approx(np.sqrt(np.prod(halves)), rel=1e-5)


def test_a_model_is_at_no_distance_from_itself(tmp_path, command):
    (tmp_path / "text").write_text(TEXT)
    words = ["perplexity", write_model(tmp_path), "--text", tmp_path / "text", "--max-tokens", 20]
    assert command(*words, "--json").json()["kl"] is None
    report = command(*words, "--reference", tmp_path, "--json").json()
    assert (report["kl"], report["tokens"], report["top_token_agreement"]) == (0, 20, 1)
    assert f"{report['perplexity']:.4f}" in command(*words, "--reference", tmp_path).stdout


def test_a_byte_order_mark_and_windows_line_endings_change_nothing(tmp_path, command):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    report = command("perplexity", write_model(tmp_path), "--text", tmp_path / "text", "--json").json()
    assert report["perplexity"] == halfbyte.load(tmp_path).perplexity(TEXT)["perplexity"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [(TEXT.encode("cp1252"), "UTF-8"), ("plain".encode("utf-16-le"), "UTF-16"), (b"\n", "no text"), (b"a", "2 tokens")],
)
def test_a_text_that_cannot_be_scored_is_refused(content, reason, tmp_path, command):
    (tmp_path / "text").write_bytes(content)
    assert command("perplexity", write_model(tmp_path), "--text", tmp_path / "text").refused(reason)


def test_models_that_cannot_be_compared_are_refused(tmp_path):
    model = halfbyte.load(write_model(tmp_path / "model"))
    with pytest.raises(halfbyte.Error, match=r"258.*300"):
        model.perplexity(TEXT, reference=halfbyte.load(write_model(tmp_path / "larger", vocab_size=300)))
    edit_json(write_model(tmp_path / "lower") / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(halfbyte.Error, match="different tokens"):
        model.perplexity(TEXT, reference=halfbyte.load(tmp_path / "lower"))
    with pytest.raises(halfbyte.Error, match="1024"):
        model.perplexity(TEXT, context=1025)
