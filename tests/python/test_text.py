"""Chat templates against transformers, and streaming against whole decoding."""

import enum
import random
import types

import numpy as np
import pytest

import halfbyte
from halfbyte import _pieces
from halfbyte._text import TextStream, Tokenizer
from tiny_language import OPENING, START, edit_json, write_tokenizer

MESSAGES = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Qu'est-ce qu'un demi-octet ? 半字节"},
    {"role": "assistant", "content": "<think>hm</think>Four bits."},
    {"role": "user", "content": "{{ 1 + 1 }}"},
]
ELABORATE = """\
{% set seen = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' and tools is not none %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
    {{- bos_token + message | tojson }} {{ message | tojson(indent=1, sort_keys=true) }}
    {% generation %}{{ message.content.split('</think>')[-1] | trim }}{% endgeneration %}
    {% if loop.index > 2 %}{% break %}{% endif %}
{% endfor %}
{{ seen.turns }} {{ strftime_now('%Y') | length }} {{ pad_token }}
{% if add_generation_prompt and enable_thinking is defined and enable_thinking is false %}no thought{% endif %}
"""
SAMPLE = "naïve 半字节 👩‍🔬 ok, \N{REPLACEMENT CHARACTER} end"


@pytest.mark.parametrize("place", ["settings", "named", "file"])
def test_a_template_renders_as_in_transformers(place, tmp_path, transformers):
    write_tokenizer(tmp_path, ELABORATE if place == "settings" else "overridden")
    edit_json(
        tmp_path / "tokenizer_config.json", pad_token={"__type": "AddedToken", "content": "</s>", "special": True}
    )
    if place == "named":
        named = [{"name": "tool_use", "template": "other"}, {"name": "default", "template": ELABORATE}]
        edit_json(tmp_path / "tokenizer_config.json", chat_template=named)
    if place == "file":
        (tmp_path / "chat_template.jinja").write_text(ELABORATE)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        MESSAGES, tokenize=False, add_generation_prompt=True, enable_thinking=False
    )
    assert "no thought" in theirs
    assert Tokenizer(tmp_path).render_chat(MESSAGES, {"enable_thinking": False}) == theirs


def test_messages_may_be_any_mappings_of_plain_data(tmp_path):
    role = enum.StrEnum("Role", ["user"])
    write_tokenizer(tmp_path, "{{ messages[0].role }}: {{ messages[0].content }}")
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.render_chat([types.MappingProxyType({"role": role.user, "content": "é\n"})]) == "user: é\n"
    with pytest.raises(halfbyte.Error, match="plain data, not object"):
        tokenizer.render_chat([{"role": "user", "content": object()}])


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "Expected an expression"),
    ],
)
def test_a_template_is_sandboxed_and_its_failure_is_an_error(template, reason, tmp_path):
    write_tokenizer(tmp_path, template)
    with pytest.raises(halfbyte.Error, match=reason):
        Tokenizer(tmp_path).render_chat(MESSAGES)


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json"])
def test_a_damaged_file_is_named(file, tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / file).write_text("version https://git-lfs")
    with pytest.raises(halfbyte.Error, match=file):
        Tokenizer(tmp_path)


def test_saved_truncation_does_not_cut_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(tmp_path / "tokenizer.json", truncation=truncation)
    assert len(Tokenizer(tmp_path).encode("0123456789")) == 10


def write_sentencepiece_tokenizer(folder):
    """As Llama 2's: spaces belong to words, the first is dropped, and unknown characters become bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), "<s>", "</s>", *"▁naveok,d"]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]
    write_tokenizer(folder)
    edit_json(
        folder / "tokenizer.json",
        model={"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        pre_tokenizer={"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
        post_processor=OPENING,
        decoder={"type": "Sequence", "decoders": decoders},
    )


@pytest.mark.parametrize(("write", "opening_id"), [(write_tokenizer, None), (write_sentencepiece_tokenizer, START)])
def test_streaming_splits_no_character_and_loses_no_space(write, opening_id, tmp_path):
    write(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.opening_id() == opening_id
    ids = tokenizer.encode(SAMPLE)
    for given in ("", "naïve"):
        start = len(tokenizer.encode(given))
        stream = TextStream(tokenizer, ids[:start])
        pieces = [stream.push(token_id) for token_id in ids[start:]]
        assert (given + "".join(pieces), stream.finish()) == (SAMPLE, "")
        assert {"半", "字", "👩"} <= set(pieces)


def test_streaming_random_bytes_equals_decoding_them_at_once(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    ids = np.random.default_rng(0).integers(258, size=3000).tolist()
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, ids)) + stream.finish() == tokenizer.decode(ids)


@pytest.mark.parametrize("run", [[START], [START, 0x80], [0x80], [300]])
def test_streaming_a_long_run_without_whole_characters_decodes_little_at_a_time(run, tmp_path, monkeypatch):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    first, *rest = tokenizer.encode("字")
    ids = [*tokenizer.encode("a"), first, *[START] * 40, *rest, *run * 200, *tokenizer.encode("👩b")]
    decode, lengths = tokenizer.decode, []
    monkeypatch.setattr(tokenizer, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    stream = TextStream(tokenizer)
    assert "".join(map(stream.push, ids)) + stream.finish() == decode(ids)
    assert max(lengths) < 40


@pytest.mark.parametrize("style", ["bytes", "prefixed bytes", "metaspace", "prepend"])
def test_a_long_text_gives_the_ids_of_one_call_in_bounded_pieces(style, monkeypatch):
    import tokenizers
    from tokenizers import normalizers, pre_tokenizers

    draws = random.Random(0)
    words = ["the", " cat", "s ", "  ", "\n\n", "1234567", "雨の日", "e\u0301", "<s>", "'ll", "!!", "🙂"]
    mixed = "".join(draws.choices(words, k=6000))
    text = mixed + "a" * 9001 + mixed[:999] + " " * 700 + "7" * 9001 + mixed
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    if style == "prepend":  # as in Llama 2, where merges span words
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif style == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    else:
        digits = pre_tokenizers.Split(tokenizers.Regex(r"\d{1,3}"), "isolated")
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, pre_tokenizers.ByteLevel(style != "bytes")])
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=200, special_tokens=["<s>"], max_token_length=12, show_progress=False
    )
    tokenizer.train_from_iterator([mixed[:4000], "a" * 99, "7" * 99], trainer)
    lengths = []

    def encode(piece):
        lengths.append(len(piece))
        return tokenizer.encode(piece).ids

    monkeypatch.setattr(_pieces, "PIECE", 4000)
    assert [token for run in _pieces.encode_in_pieces(encode, text) for token in run] == tokenizer.encode(text).ids
    assert max(lengths) <= 8000


def test_tokens_that_only_the_config_adds_are_those_of_transformers(tmp_path, transformers):
    write_tokenizer(tmp_path)
    added = {"259": {"content": "<b>", "special": False}, "258": {"content": "<a>", "special": True}}
    edit_json(tmp_path / "tokenizer_config.json", added_tokens_decoder=added)
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).encode("x<a>y<b>")
    assert Tokenizer(tmp_path).encode("x<a>y<b>") == expected
    assert expected[1::2] == [258, 259]
