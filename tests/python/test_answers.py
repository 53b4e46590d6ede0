"""Reasoning, tool calls and stop strings, read from tokens. How a text is cut into tokens must change nothing."""

import json
import random
from functools import partial
from itertools import groupby, pairwise

import answers
import pytest

from halfbyte._answers.bare_calls import BareCallsParser
from halfbyte._answers.harmony import HarmonyParser
from halfbyte._answers.last_calls import LastCallsParser
from halfbyte._answers.parts import Parser, Text, ToolCall
from halfbyte._answers.reader import AnswerReader
from halfbyte._answers.scanner import Scanner
from halfbyte._answers.think import ThinkParser
from halfbyte._answers.tool_calls import read_json_call, read_xml_call
from halfbyte._text import Tokenizer
from tiny_chat import HARMONY_TAGS, QWEN_TAGS, write_chat_model

SCHEMA = {
    "properties": {
        "text": {"type": "string"},
        "count": {"type": "integer"},
        "ratio": {"type": "number"},
        "flag": {"type": "boolean"},
        "items": {"type": "array"},
        "table": {"type": ["object", "null"]},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"type": ["string", "integer"]},
        "zip": {"$ref": "#/$defs/zip"},
        "loop": {"$ref": "#/properties/loop"},
    },
    "$defs": {"zip": {"enum": ["10115", "80331"]}},
}
PARSERS = {
    "qwen3": lambda: LastCallsParser(False, partial(read_json_call, schemas={})),
    "qwen3.5": lambda: BareCallsParser(
        LastCallsParser(True, partial(read_xml_call, schemas={"f": SCHEMA})), {"f": SCHEMA}
    ),
    "no tools": lambda: ThinkParser(False),
    "gpt-oss": lambda: HarmonyParser(has_tools=True),
}
content, reasoning = partial(Text, "content"), partial(Text, "reasoning")


def call(name, **arguments):
    return ToolCall(name, json.dumps(arguments, ensure_ascii=False))


class Pieces:
    """A tokenizer whose vocabulary is one text's pieces, none of which it knows for a tag."""

    def __init__(self, pieces):
        self.decode = lambda ids: "".join(pieces[token_id] for token_id in ids)
        self.token_id = lambda spelling: None


def joined(parts):
    runs = groupby(parts, lambda part: isinstance(part, Text) and part.field)
    return [each for field, run in runs for each in ([Text(field, "".join(p.text for p in run))] if field else run)]


def read(tokenizer, ids, parser, **options):
    reader, parts = AnswerReader(tokenizer, parser, **options), []
    for token_id in ids:
        parts += reader.push(token_id)
        if reader.is_stopped:
            break
    return joined(parts + reader.finish())


def read_cut(text, cuts, parser, **options):
    pieces = [text[start:end] for start, end in pairwise(sorted({0, *cuts, len(text)}))]
    return read(Pieces(pieces), range(len(pieces)), parser, **options)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    qwen, oss = (Tokenizer(write_chat_model(tmp_path_factory.mktemp("m"), name)) for name in ("qwen3", "gpt-oss"))
    return {name: oss if name == "gpt-oss" else qwen for name in PARSERS}


JSON_CALL = '<tool_call>\n{"name": "f", "arguments": {"city": "Köln"}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=text>\n\n a\nb\n\n</parameter>\n</function>\n</tool_call>"
BARE_CALL = "<function=f>\n<parameter=count>\n1\n</parameter>\n</function>\n</tool_call>"
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
EXAMPLES = [
    ("qwen3", "<think>\nA\n\nB\n</think>\n\nC\n", [reasoning("A\n\nB"), content("C\n")]),
    ("qwen3", "<think>\n\n</think>\n\n    code", [content("    code")]),
    ("qwen3", "\n a <think> b </think>", [content("\n a <think> b </think>")]),
    ("qwen3", "<think>cut short", [reasoning("cut short")]),
    ("qwen3", f"So.\n{JSON_CALL}\n{JSON_CALL}", [content("So."), call("f", city="Köln"), call("f", city="Köln")]),
    ("qwen3", f"<think>{JSON_CALL}</think>No.", [reasoning(JSON_CALL), content("No.")]),
    (
        "qwen3",
        '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>"}}</tool_call>',
        [call("f", a="</tool_call>")],
    ),
    ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [call("f", a=1)]),
    *[
        ("qwen3", f'<tool_call>{{"name": "f", "arguments": {none}}}</tool_call>', [call("f")])
        for none in ("null", '""')
    ],
    ("no tools", JSON_CALL, [content(JSON_CALL)]),
    ("qwen3.5", f"Hm.\n</think>\n\nSo.\n\n{XML_CALL}", [reasoning("Hm."), content("So."), call("f", text="\n a\nb\n")]),
    ("qwen3", f"<think>A\n{JSON_CALL}\n{JSON_CALL}\n", [reasoning("A"), *[call("f", city="Köln")] * 2]),
    ("qwen3", f"<think>{JSON_CALL}</think>{JSON_CALL}", [reasoning(JSON_CALL), call("f", city="Köln")]),
    ("qwen3", f"<think>{JSON_CALL} No. {JSON_CALL}", [reasoning(f"{JSON_CALL} No. "), call("f", city="Köln")]),
    ("qwen3", "<think>Use <tool_call>?</think>No.", [reasoning("Use <tool_call>?"), content("No.")]),
    ("qwen3", '<think><tool_call>{"name": "f"}', [reasoning('<tool_call>{"name": "f"}')]),
    ("qwen3.5", f"Hm.\n\n{XML_CALL}\n</think>\n\n", [reasoning("Hm."), call("f", text="\n a\nb\n")]),
    ("qwen3.5", "</think><tool_call>\n<function=g>\n</function>\n</tool_call>", [call("g")]),
    ("qwen3.5", f"</think>So.\n\n{BARE_CALL}\n{BARE_CALL}\n", [content("So."), *[call("f", count=1)] * 2]),
    ("qwen3.5", f"</think>{BARE_CALL}\n<tool_call>{BARE_CALL}\n{BARE_CALL}", [call("f", count=1)] * 3),
    ("qwen3.5", f"{BARE_CALL}</think>No.", [reasoning(BARE_CALL), content("No.")]),
    *[
        ("qwen3.5", f"</think>{prose}", [content(prose)])
        for prose in (f"As in {BARE_CALL}", BARE_CALL.replace("=f", "=g"), BARE_CALL.removesuffix("</tool_call>"))
    ],
    ("gpt-oss", f"{ANALYSIS}<|channel|>final<|message|>4.<|return|>", [reasoning("Hm."), content("4.")]),
    (
        "gpt-oss",
        f'{ANALYSIS}<|channel|>commentary to=functions.get-it <|constrain|>json<|message|>{{"a":1}}',
        [reasoning("Hm."), call("get-it", a=1)],
    ),
    ("gpt-oss", " to=functions.f<|channel|>commentary json<|message|>{}<|call|>", [call("f")]),
    (
        "gpt-oss",
        "<|channel|>commentary<|message|>Plan.<|end|><|start|>assistant<|channel|>commentary to=functions.f"
        "<|constrain|>json<|message|>{}",
        [content("Plan."), call("f")],
    ),
    ("gpt-oss", f"{ANALYSIS}<|channel|>analysis to=python<|message|>1+1<|call|>", [reasoning("Hm.\n1+1")]),
    ("gpt-oss", '<|channel|>commentary to=functions.f<|message|>{"a":', [content('{"a":')]),
    ("gpt-oss", f"{ANALYSIS}<|channel|>fin", [reasoning("Hm.")]),
    ("gpt-oss", "No header.", [content("No header.")]),
]


@pytest.mark.parametrize(("syntax", "text", "expected"), EXAMPLES)
def test_an_answer_has_its_parts_wherever_it_is_cut(syntax, text, expected, tokenizers):
    assert read(tokenizers[syntax], tokenizers[syntax].encode(text), PARSERS[syntax]()) == expected
    for cut in range(len(text)):
        assert read_cut(text, [cut], PARSERS[syntax]()) == expected, cut


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "arguments": {"a": ',
        '{"name": "f", "arguments": [1]}</tool_call>',
        '{"name": "f", "parameters": {"a": 1}}</tool_call>',
        '{"name": "f", "arguments": {"a": 1e999}}</tool_call>',
        '{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>',
        '{"arguments": {}}</tool_call> and more',
        "[" * 20_000 + "</tool_call>",
    ],
    ids=lambda body: body[:50],
)
def test_a_malformed_call_is_content(body):
    assert read_cut(f"So.\n<tool_call>{body}", [], PARSERS["qwen3"]()) == [content(f"So.\n<tool_call>{body}")]


@pytest.mark.parametrize(
    "middle", ["\n", "\n</parameter>\n</function>\n<function=g>\n", "</function></tool_call><tool_call><function=g>"]
)
def test_a_value_that_runs_on_into_the_next_makes_no_call(middle):
    text = f"<tool_call><function=f><parameter=text>\na{middle}<parameter=b>\n2\n</parameter></function></tool_call>"
    assert read_cut(f"</think>{text}", [], PARSERS["qwen3.5"]()) == [content(text)]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        *[("text", text, text) for text in ("12", "true", "null", '"quoted"', "[1]", "", "a</parameter>b")],
        ("count", "12", 12),
        ("count", "a dozen", "a dozen"),
        ("ratio", "1.5", 1.5),
        ("ratio", "NaN", "NaN"),
        ("flag", "True", True),
        ("flag", "false", False),
        ("items", '[1, {"a": null}]', [1, {"a": None}]),
        *[("items", repr(value), value) for value in (["it's", "a\nb", True], [{"a": None}, -1.5])],
        ("items", r" ['\d']", ["\\d"]),
        ("table", "{'a': (1, False)}", {"a": [1, False]}),
        *[("items", text, text) for text in ("[len('a')]", "{1}", "[b'a']", "[1e999,]", r"['\ud800']", "['a'", "'a'")],
        pytest.param("items", "-" * 20_000 + "1", "-" * 20_000 + "1", id="deep"),
        *[(key, "['a']", "['a']") for key in ("text", "undeclared")],
        ("maybe", "None", None),
        ("maybe", "7", "7"),
        ("either", "7", 7),
        ("either", "7.5", "7.5"),
        ("zip", "10115", "10115"),
        ("loop", "1", 1),
        ("undeclared", "word", "word"),
    ],
)
def test_the_schema_gives_a_bare_value_its_type(key, text, value):
    body = f"<function=f>\n<parameter={key}>\n{text}\n</parameter>\n<parameter=end>\n0\n</parameter>\n</function>"
    assert read_xml_call(body, {"f": SCHEMA}) == call("f", **{key: value}, end=0)


@pytest.mark.parametrize("syntax", PARSERS)
def test_any_jumble_of_syntax_reads_alike_however_it_is_cut(syntax, tokenizers):
    draws, tokenizer = random.Random(0), tokenizers[syntax]
    words = [*PARSERS[syntax]().tags, "\n", "\n", " ", "a", "b", "é", "<", "</", "{}", '{"name": "f"}', JSON_CALL]
    words += [XML_CALL, BARE_CALL, "<function=f>", "</function>", "<|channel|>analysis", " to=functions.f<|message|>{}"]
    known = HARMONY_TAGS | QWEN_TAGS
    words = [word for word in words if all(tag not in word or tag in PARSERS[syntax]().tags for tag in known)]
    kinds = set()
    for _ in range(400):
        text = "".join(draws.choices(words, k=draws.randrange(12)))
        options = {"stop": draws.choice([(), ("ab", "b\n", "é<")]), "stops_at_call": draws.random() < 0.3}
        whole = read_cut(text, [], PARSERS[syntax](), **options)
        for count in (3, len(text)):
            cuts = draws.sample(range(len(text)), min(count, len(text)))
            assert read_cut(text, cuts, PARSERS[syntax](), **options) == whole, (text, cuts)
        assert read(tokenizer, tokenizer.encode(text), PARSERS[syntax](), **options) == whole, text
        assert all(isinstance(json.loads(part.arguments), dict) for part in whole if isinstance(part, ToolCall))
        kinds |= {getattr(part, "field", "call") for part in whole}
    assert kinds == {"content", "reasoning"} | (set() if syntax == "no tools" else {"call"})


def test_each_seed_of_the_fuzzer_reaches_a_call():
    assert [answers.read(seed)[-1] for seed in answers.seeds()] == [
        call("f", a=1),
        call("f", a="1", b=2),
        call("f", a=1),
    ]


def test_a_tag_that_the_model_spells_out_is_text(tokenizers):
    tokenizer = tokenizers["qwen3"]
    ids = [token_id for letter in JSON_CALL for token_id in tokenizer.encode(letter)]
    assert read(tokenizer, ids, PARSERS["qwen3"]()) == [content(JSON_CALL)]


def test_a_stop_string_is_found_where_it_first_ends_and_no_more_than_its_start_is_held():
    draws = random.Random(0)
    for _ in range(2000):
        strings = ["".join(draws.choices("ab]", k=draws.randint(1, 4))) for _ in range(draws.randint(1, 3))]
        text = "".join(draws.choices("ab]c", k=12))
        scanner, shown, found = Scanner(strings), "", None
        for start, end in pairwise([0, *sorted(draws.sample(range(1, 12), 4)), 12]):
            piece, found, _ = scanner.push(text[start:end])
            shown += piece
            if found:
                break
            held = text[len(shown) : end]
            assert any(string.startswith(held) for string in strings)
        first = next((text[:end] for end in range(13) if text[:end].endswith(tuple(strings))), None)
        if first is None:
            assert (shown + scanner.flush(), found) == (text, None)
        else:
            assert (shown + found, found) == (first, max(filter(first.endswith, strings), key=len))


def test_stop_strings_leave_reasoning_alone_and_may_be_special_tokens(tokenizers):
    tokenizer = tokenizers["qwen3"]
    ids = tokenizer.encode("<think>a. b</think>c. d")
    assert read(tokenizer, ids, PARSERS["qwen3"](), stop=["."]) == [reasoning("a. b"), content("c")]
    assert read(tokenizer, tokenizer.encode("a<|im_start|>b"), Parser(), stop=["<|im_start|>"]) == [content("a")]


@pytest.mark.parametrize(
    ("syntax", "form"),
    [
        ("qwen3", '<tool_call>{"name": "f", "arguments": {"items": ["%s"]}}</tool_call>'),
        ("qwen3.5", '</think><tool_call><function=f><parameter=items>["%s"]</parameter></function></tool_call>'),
        ("gpt-oss", ' to=functions.f<|message|>{"items": ["%s"]}<|call|>'),
    ],
)
def test_unescaped_control_characters_in_a_string_reach_the_client_escaped(syntax, form):
    expected = ToolCall("f", r'{"items": ["\tif a:\r\n\u001b"]}')
    assert read_cut(form % "\tif a:\r\n\x1b", [], PARSERS[syntax]()) == [expected]


@pytest.mark.parametrize("text", ["", " ", "none"])
def test_a_blank_value_is_null_or_left_out_where_it_cannot_be_a_string(text):
    keys = ("count", "flag", "items", "table", "text", "maybe", "undeclared")
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key in keys)
    expected = call("f", table=None, text=text, maybe=text, undeclared=text)
    assert read_xml_call(f"<function=f>\n{body}</function>", {"f": SCHEMA}) == expected
