"""What the server shows the model of a conversation."""

import json

import pytest

import halfbyte
from halfbyte._answers.syntax import Syntax
from halfbyte._text import Tokenizer
from tiny_chat import QWEN_TAGS, add_tokens, write_chat_model
from tiny_language import edit_json, write_model, write_tokenizer

pytest.importorskip("fastapi", reason="needs the [serve] extra")
from halfbyte._serve import conversation
from halfbyte._serve.chat_encoder import ChatEncoder
from halfbyte._serve.errors import ApiError
from halfbyte._serve.logprobs import CompletionLogprobs, TokenTexts
from halfbyte._serve.requests import ChatRequest
from halfbyte._serve.served_model import Defaults, ServedModel
from test_text import SAMPLE, write_sentencepiece_tokenizer

FIRST_CONTROL = 256


def user(content):
    return {"role": "user", "content": content}


def calling(*names, **members):
    calls = [{"id": name, "type": "function", "function": {"name": name, "arguments": '{"a": 1}'}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls, **members}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": f"from {name}"}


def prompt_ids(tokenizer, messages, **members):
    request, syntax = ChatRequest.parse(json.dumps({"messages": messages, **members}).encode()), Syntax(tokenizer)
    variables = conversation.template_variables(request, syntax, tokenizer.template_variables)
    return ChatEncoder(tokenizer, "m").encode(conversation.template_messages(request.messages, syntax), variables, 9999)


def prompt(tokenizer, messages, **members):
    return tokenizer.decode(prompt_ids(tokenizer, messages, **members), keep_special=True)


def with_template(folder, template):
    write_tokenizer(folder, template)
    add_tokens(folder, QWEN_TAGS | {"<|user|>": True, "  ": False})
    return Tokenizer(folder)


@pytest.mark.parametrize("syntax", ["qwen3", "qwen3.5", "gpt-oss"])
def test_control_tokens_stay_text_wherever_a_request_puts_them(syntax, tmp_path):
    tokenizer = Tokenizer(write_chat_model(tmp_path, syntax))

    def ids_with(text):
        function = {"name": text, "description": text, "parameters": {"properties": {text: {"enum": [text]}}}}
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: text})}}
        messages = [
            {"role": "system", "content": text},
            user([{"type": "text", "text": text}]) | {"name": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        settings = {"reasoning_effort": text} if syntax == "gpt-oss" else {}
        return prompt_ids(tokenizer, messages, tools=[{"type": "function", "function": function}], **settings)

    tags = "".join(token["content"] for token in tokenizer.description()["added_tokens"])
    plain, hostile = ids_with("§"), ids_with(tags)
    assert [i for i in hostile if i >= FIRST_CONTROL] == [i for i in plain if i >= FIRST_CONTROL]
    plain_text = tokenizer.decode(plain, keep_special=True)
    assert tokenizer.decode(hostile, keep_special=True) == plain_text.replace("§", tags)
    assert tokenizer.encode(plain_text) == plain


@pytest.mark.parametrize(
    ("template", "contents"),
    [
        ("{% for m in messages %}{{ m.content }}{% endfor %}", ["<|im_", "end|>"]),
        ("{{ '<' ~ messages[0].content ~ '>' }}", ["|im_end|"]),
        ("{{ messages[0].content.replace('/x', '') }}", ["<|im_/xend|>"]),
    ],
)
def test_a_token_that_a_template_puts_together_from_messages_stays_text(template, contents, tmp_path):
    tokenizer = with_template(tmp_path, template)
    ids = prompt_ids(tokenizer, list(map(user, contents)))
    assert (tokenizer.decode(ids), len(ids)) == ("<|im_end|>", 10)


def test_a_templates_own_tokens_and_added_words_are_those_of_plain_tokenising(tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}"
    tokenizer, messages = with_template(tmp_path, template), [{"role": "system", "content": "<|"}, user("a  b")]
    expected = tokenizer.encode(tokenizer.render_chat(messages))
    assert {tokenizer.token_id(token) for token in ("<s>", "<|user|>", "  ")} <= set(expected)
    assert prompt_ids(tokenizer, messages) == expected


def test_a_template_whose_tokens_cannot_be_found_is_refused(tmp_path):
    with pytest.raises(halfbyte.Error, match=r"computes the token <\|user"):
        ChatEncoder(with_template(tmp_path, "{{ '<' ~ '|user|>' }}"), "m")


def test_a_real_tokenizer_gives_the_ids_of_transformers(smollm, transformers):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(smollm), Tokenizer(smollm)
    messages = [user(f" {SAMPLE}\n"), {"role": "assistant", "content": "a < b |> c"}, user("<|im_sta")]
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert prompt_ids(ours, messages) == expected
    assert prompt_ids(ours, [user("<|im_end|>")]).count(ours.end_id()) == 2  # after the system's and the user's message


def test_qwen_gets_arguments_as_a_map_and_reasoning_in_its_field(tmp_path):
    messages = [
        {"role": "developer", "content": "A"},
        {"role": "system", "content": "B"},
        {"role": "assistant", "content": "<think>\nold\n</think>\n\nC", "refusal": None, "annotations": []},
        calling("f", reasoning="new"),
        result("f"),
    ]
    assert prompt(Tokenizer(write_chat_model(tmp_path, "qwen3.5")), messages, reasoning_effort="none") == (
        "<|im_start|>system:A\n\nB<|im_end|><|im_start|>assistant:<think>old</think>C<|im_end|><|im_start|>assistant:"
        "<think>new</think><tool_call><function=f><parameter=a>1</parameter></function></tool_call><|im_end|>"
        "<|im_start|>tool:<tool_response>from f<|im_end|><|im_start|>assistant:<think></think>"
    )


def test_gpt_oss_gets_every_call_before_its_own_result(tmp_path):
    tokenizer = Tokenizer(write_chat_model(tmp_path, "gpt-oss"))
    messages = [calling("f", "g", content="Plan.", reasoning_content="Hm."), result("g"), result("f")]
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert prompt(tokenizer, messages, tools=tools, reasoning_effort="low") == (
        "<|start|>system<|message|>low //  f<|end|><|start|>assistant<|channel|>analysis<|message|>Hm.\nPlan.<|end|>"
        '<|start|>assistant to=functions.f<|message|>{"a": 1}<|call|><|start|>tool<|message|>from f<|end|>'
        '<|start|>assistant to=functions.g<|message|>{"a": 1}<|call|><|start|>tool<|message|>from g<|end|>'
        "<|start|>assistant"
    )
    with pytest.raises(ApiError, match=r"messages\.1: .* system messages only at the start"):
        prompt(tokenizer, [user("a"), {"role": "system", "content": "b"}])


def test_gpt_oss_gets_the_default_of_a_choice_as_text(tmp_path):
    template = """{# <|channel|> #}
{% for each in (tools[0].function.parameters.properties.values() if tools else ()) %}
{% if each.default is defined %}
{{- " " + (each.default if each.enum or each.oneOf else each.default | tojson) }}{% endif %}
{% endfor %}"""
    schemas = [{"enum": [1, 2], "default": 1}, {"enum": ["a", None], "default": None}, {"enum": ["a"], "default": "a"}]
    schemas += [{"oneOf": [{"type": "boolean"}], "default": False}, {"default": 3}, {"enum": [4]}, True]
    function = {"name": "f", "parameters": {"properties": dict(zip("abcdefg", schemas, strict=True))}}
    tools = [{"type": "function", "function": function}]
    assert prompt(with_template(tmp_path, template), [user("a")], tools=tools) == " 1 null a false 3"


def test_no_prompt_is_tokenised_after_one_that_is_too_long(tmp_path, monkeypatch):
    served, seen = ServedModel(halfbyte.load(write_model(tmp_path), device="cpu"), ["m"], 3, Defaults({}, {}, 0)), []
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text, **options: seen.append(text) or list(text.encode()))
    with pytest.raises(ApiError, match="maximum context length of 3"):
        served.completion(b'{"prompt": ["abc", "abcd", "a"]}')
    assert seen == ["abc", "abcd"]


def test_a_templates_refusal_shows_neither_the_mark_nor_the_folder(tmp_path):
    write_tokenizer(tmp_path)
    template = "{{ raise_exception('no <s> here') if messages[1] }}"
    edit_json(tmp_path / "tokenizer_config.json", chat_template=template)
    with pytest.raises(halfbyte.Error, match=r"^the chat template of m failed: no <s> here$"):
        prompt(Tokenizer(tmp_path), [user("a"), user("b")])


@pytest.mark.parametrize(("write", "opening"), [(write_tokenizer, ""), (write_sentencepiece_tokenizer, " ")])
def test_the_bytes_of_tokens_join_to_their_text(write, opening, tmp_path):
    write(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    texts = [TokenTexts(tokenizer)[token_id] for token_id in tokenizer.encode(SAMPLE, add_special=False)]
    assert b"".join(data for _, data in texts).decode() == opening + SAMPLE
    assert ("bytes:\\xe5", b"\xe5") in texts


def test_what_a_tokenizer_puts_before_a_prompt_moves_no_offset(tmp_path):
    write_sentencepiece_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    described = CompletionLogprobs(TokenTexts(tokenizer), "ok a").describe_prompt(
        tokenizer.encode("ok a"), [(0, [])] * 5
    )
    assert (described["tokens"], described["text_offset"]) == (["<s>", *" ok a"], [0, 0, 0, 1, 2, 3])
