"""The OpenAI API, through the `openai` package."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import halfbyte
from halfbyte._text import Tokenizer
from running_server import openai, serving
from tiny_chat import write_chat_model
from tiny_language import END, HYBRID, log_softmax, random_ids, write_model

LETTERS = {str(token_id): -100 for token_id in range(94, 258)}  # leaves the printable ASCII characters
LANDS = ["France", "Peru", "Japan", "Kenya", "Italy", "Chile", "India", "Egypt"]
LANDS += ["Spain", "Cuba", "China", "Ghana", "Norway", "Canada", "Nepal", "New Zealand"]
PARAMETERS = {"type": "object", "properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "Will it?", "parameters": PARAMETERS}}]
_JSON = '<tool_call>\n{"name": "rain", "arguments": {"zip": "10115", "days": 2}}\n</tool_call>'
_XML = "<tool_call>\n<function=rain>\n<parameter=zip>\n10115\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
_XML += "</function>\n</tool_call>"
_ANALYSIS = "<|channel|>analysis<|message|>Hm. So.<|end|><|start|>assistant<|channel|>"
SCRIPTS = {
    "qwen3": {
        "?": f"<think>\nHm. So.\n</think>\n\n{_JSON}\n{_JSON}<|im_end|>",
        "!": "<think>\nHm. So.\n</think>\n\nNein. Schön.<|im_end|>",
    },
    "qwen3.5": {
        "?": f"Hm. So.\n</think>\n\n{_XML}\n{_XML}<|im_end|>",
        "%": f"Hm. So.\n\n{_XML}<|im_end|>",
        "&": f"Hm. So.\n</think>\n\n{_XML.removeprefix('<tool_call>')}<|im_end|>",
        "!": "Hm. So.\n</think>\n\nNein. Schön.<|im_end|>",
    },
    "gpt-oss": {
        "?": _ANALYSIS + 'commentary to=functions.rain <|constrain|>json<|message|>{"zip":"10115","days":2}<|call|>',
        "%": "<|channel|>commentary to=functions.rain<|message|><|call|>",
        "!": _ANALYSIS + "final<|message|>Nein. Schön.<|return|>",
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="module")
def model(folder):
    return halfbyte.load(folder, device="cpu", threads=1)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder) as running:
        yield running


@pytest.fixture(scope="module", params=SCRIPTS)
def scripted(request, tmp_path_factory):
    syntax, changes = request.param, HYBRID if request.param == "qwen3.5" else {}
    with serving(
        write_chat_model(tmp_path_factory.mktemp("m") / syntax, syntax, SCRIPTS[syntax], **changes)
    ) as running:
        yield running


def streamed_chat(server, content, **options):
    """The reply that the client puts together from the chunks."""
    from openai.lib.streaming.chat import ChatCompletionStreamState

    state = ChatCompletionStreamState()
    for chunk in server.chat(content, stream=True, stream_options={"include_usage": True}, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def whole_chat(server, content, **options):
    return server.chat(content, **options)


each_way = pytest.mark.parametrize("chat", [whole_chat, streamed_chat])


def test_the_model_is_listed_under_its_folders_name(server, folder):
    assert [(each.id, each.max_model_len) for each in server.client.models.list()] == [("tiny", 1024)]
    assert server.client.models.retrieve("tiny").id == "tiny"
    assert server.client.completions.create(model=str(folder), prompt="a").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="has the model 'tiny', not 'gpt-4'"):
        server.client.completions.create(model="gpt-4", prompt="a")


@each_way
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.9, "top_p": 0.8, "seed": 5},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5},
        {"temperature": 1.2, "seed": 1, "extra_body": {"top_k": 7, "min_p": 0.3, "repetition_penalty": 1.3}},
    ],
)
def test_a_chat_answers_as_generate_does(chat, options, server, model):
    ours = dict(options)
    expected = model.generate("Hello", max_tokens=30, **ours.pop("extra_body", {}), **ours)
    reply = chat(server, "Hello", max_completion_tokens=30, **options)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected["text"])
    assert choice.finish_reason == expected["finish_reason"]
    counts = expected["prompt_tokens"], len(expected["token_ids"])
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (
        *counts,
        sum(counts),
    )


def test_a_stream_has_the_role_first_then_the_finish_then_usage_then_done(server):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3, "logit_bias": LETTERS, "stream": True}
    _, text = server.ask("/v1/chat/completions", body | {"stream_options": {"include_usage": True}})
    *events, done, rest = text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 3)
    assert {(chunk["id"], chunk["object"]) for chunk in chunks} == {(usage["id"], "chat.completion.chunk")}
    assert '"usage"' not in server.ask("/v1/chat/completions", body)[1]


def test_draws_differ_without_a_seed_and_each_choice_takes_the_next_one(server):
    def texts(**options):
        return [each.text for each in server.complete("a", temperature=1, logit_bias=LETTERS, **options).choices]

    assert texts() != texts()
    assert texts(seed=3, n=2) == texts(seed=3) + texts(seed=4)
    assert texts(seed=3) != texts(seed=4)


def test_prompts_may_be_texts_or_ids_and_are_matched_by_index(server, model, folder):
    prompts = ["one", "another"]
    expected = [model.generate(prompt, raw=True, max_tokens=16)["text"] for prompt in prompts]
    ids = list(map(Tokenizer(folder).encode, prompts))
    for given in (prompts, ids):
        reply = server.complete(given)
        assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(expected))
        assert reply.usage.prompt_tokens == 10
    assert server.complete(ids[1]).choices[0].text == expected[1]
    pieces = [chunk.choices[0] for chunk in server.complete(prompts, stream=True, echo=True)]
    for index, prompt in enumerate(prompts):
        assert "".join(piece.text for piece in pieces if piece.index == index) == prompt + expected[index]


def test_the_text_ends_before_a_stop_string(server):
    options = {"max_tokens": 40, "logit_bias": LETTERS, "temperature": 1, "seed": 0}
    whole = server.complete("a", **options).choices[0].text
    stops = [whole[10:13], whole[2:5] + "\n"]
    assert whole.index(stops[0]) == 10
    reply = server.complete("a", stop=stops, **options)
    assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        whole[:10],
        "stop",
        13,
    )
    assert (
        "".join(chunk.choices[0].text for chunk in server.complete("a", stop=stops, stream=True, **options))
        == whole[:10]
    )
    assert server.complete("a", stop=whole[-2:] + "\n", **options).choices[0].text == whole


def test_logit_bias_can_force_the_end_which_ignore_eos_passes(server):
    ended = server.complete("a", logit_bias={str(END): 100}, logprobs=0).choices[0]
    assert (ended.text, ended.finish_reason, ended.logprobs.tokens) == ("", "stop", ["</s>"])
    assert server.chat("a", logit_bias={str(END): 100}, logprobs=True).choices[0].logprobs.content == []
    endless = server.chat("a", logit_bias={str(END): 100}, max_tokens=5, extra_body={"ignore_eos": True})
    assert (endless.choices[0].finish_reason, endless.usage.completion_tokens) == ("length", 5)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_each_token_of_the_prompt_as_lm_eval_reads_them(max_tokens, server, model):
    ids = random_ids(300)
    ids += model.generate(ids, max_tokens=3)["token_ids"]
    exact = log_softmax(model.logits(ids))
    scored = server.complete([ids], echo=True, logprobs=1, max_tokens=max_tokens, temperature=0).choices[0].logprobs
    assert (scored.token_logprobs[0], scored.top_logprobs[0]) == (None, None)
    targets = [*ids[1:], exact[-1].argmax()][: len(ids) - 1 + max_tokens]
    # The same logits, with the softmax in f32.
    np.testing.assert_allclose(scored.token_logprobs[1:], exact[range(len(targets)), targets], atol=1e-5)
    pairs = zip(scored.token_logprobs[1:], scored.top_logprobs[1:], strict=True)
    is_greedy = [logprob == max(top.values()) for logprob, top in pairs]
    assert is_greedy == [exact[row].argmax() == target for row, target in enumerate(targets)]
    assert set(is_greedy) == {True, False}


@pytest.mark.parametrize("echo", [False, True])
def test_text_offsets_count_the_characters_of_prompt_and_answer(echo, server):
    choice = server.complete("é!", echo=echo, logprobs=2, max_tokens=2, logit_bias=LETTERS).choices[0]
    assert choice.logprobs.text_offset == [0, 0, 1] * echo + [2, 3]
    assert choice.logprobs.tokens == ["bytes:\\xc3", "bytes:\\xa9", "!"] * echo + list(choice.text[-2:])


def test_a_special_token_moves_offsets_only_where_the_text_shows_it(server):
    options = {"logit_bias": {str(END): 100}, "extra_body": {"ignore_eos": True}}
    choice = server.complete("<s>a", echo=True, logprobs=0, max_tokens=2, **options).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("<s>a", [0, 3, 4, 4])


@each_way
def test_a_chats_log_probabilities_are_the_models(chat, server, model, folder):
    choice = chat(server, "Hello", max_tokens=12, logprobs=True, top_logprobs=3).choices[0]
    tokenizer = Tokenizer(folder)
    prompt = tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": "Hello"}]))
    exact = log_softmax(model.logits(prompt + model.generate(prompt, max_tokens=11)["token_ids"]))[-12:]
    entries = choice.logprobs.content
    top = [[rival.logprob for rival in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(top, np.sort(exact)[:, :-4:-1], atol=1e-5)  # as above
    assert [entry.logprob for entry in entries] == [row[0] for row in top]
    assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content


def test_a_repeated_prefix_is_not_computed_again(server):
    ids = random_ids(400, seed=9)
    first, second = server.complete(ids), server.complete([*ids, 1, 2])
    assert first.usage.prompt_tokens_details.cached_tokens < 8
    assert second.usage.prompt_tokens_details.cached_tokens >= 400


def test_what_clients_send_by_default_is_taken(server):
    defaults = {"n": 1, "stop": None, "seed": None, "tools": [], "tool_choice": "auto", "user": "ann", "store": False}
    defaults |= {"response_format": {"type": "text"}, "parallel_tool_calls": True, "logit_bias": {}, "audio": None}
    defaults |= {"presence_penalty": 0, "logprobs": False, "top_logprobs": None, "stream_options": None}
    texts = [server.chat("a", max_tokens=5, **given).choices[0].message.content for given in (defaults, {})]
    assert texts[0] == texts[1]


@each_way
def test_reasoning_comes_apart_from_the_content_and_from_stop_strings(chat, scripted):
    for stop, content in ((None, "Nein. Schön."), (".", "Nein")):
        choice = chat(scripted, "!", stop=stop, max_tokens=200).choices[0]
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm. So.", content)
        assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None)


@each_way
def test_a_tool_is_called_and_its_result_is_read(chat, scripted):
    choice = chat(scripted, "?", tools=TOOLS, max_tokens=400).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm. So.")
    assert not choice.message.content
    expected = [("function", "rain", {"zip": "10115", "days": 2})] * (1 if scripted.name == "gpt-oss" else 2)
    assert [(call.type, call.function.name, json.loads(call.function.arguments)) for call in calls] == expected
    assert len({call.id for call in calls}) == len(calls)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "dry!"} for call in calls]
    history = [{"role": "user", "content": "?"}, choice.message.model_dump(), *results]
    assert chat(scripted, history, tools=TOOLS, max_tokens=200).choices[0].message.content == "Nein. Schön."


@each_way
@pytest.mark.parametrize("scripted", ["qwen3.5"], indirect=True)
@pytest.mark.parametrize("question", ["%", "&"])
def test_a_call_counts_though_the_reasoning_is_open_or_its_first_tag_is_missing(question, chat, scripted):
    choice = chat(scripted, question, tools=TOOLS, max_tokens=200).choices[0]
    assert (choice.finish_reason, choice.message.reasoning_content) == ("tool_calls", "Hm. So.")
    assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"zip": "10115", "days": 2}]


@each_way
@pytest.mark.parametrize("scripted", ["gpt-oss"], indirect=True)
def test_a_call_without_arguments_counts_unless_it_was_cut_off(chat, scripted):
    reply = chat(scripted, "%", tools=TOOLS, max_tokens=200)
    assert [(call.function.name, call.function.arguments) for call in reply.choices[0].message.tool_calls] == [
        ("rain", "{}")
    ]
    cut = chat(scripted, "%", tools=TOOLS, max_tokens=reply.usage.completion_tokens - 1).choices[0]
    assert (reply.choices[0].finish_reason, cut.finish_reason, cut.message.tool_calls) == ("tool_calls", "length", None)


def test_calls_can_be_limited_to_one_or_none_and_half_of_one_is_no_call(scripted):
    one = scripted.chat("?", tools=TOOLS, parallel_tool_calls=False, max_tokens=400)
    assert (one.choices[0].finish_reason, len(one.choices[0].message.tool_calls)) == ("tool_calls", 1)
    for options, reason in [
        ({"tool_choice": "none"}, "stop"),
        ({"max_tokens": one.usage.completion_tokens - 4}, "length"),
    ]:
        choice = scripted.chat("?", tools=TOOLS, **{"max_tokens": 400} | options).choices[0]
        assert (choice.finish_reason, choice.message.tool_calls) == (reason, None)
        assert "10115" in choice.message.content


def test_each_of_16_concurrent_answers_of_a_real_model_is_its_answer_alone(smollm, command, tmp_path):
    assert command("convert", smollm, "--to", "nvfp4", "-o", tmp_path / "smol").status == 0
    questions = [f"{'Be brief. ' * (n % 3)}What is the capital of {land}?" for n, land in enumerate(LANDS)]
    alone = halfbyte.load(tmp_path / "smol", device="cpu")
    expected = [alone.generate(question, max_tokens=10)["text"] for question in questions]
    assert "Paris" in expected[0]
    with serving(tmp_path / "smol", "--threads", 0) as server, ThreadPoolExecutor(16) as clients:
        replies = list(clients.map(lambda question: streamed_chat(server, question, max_tokens=10), questions))
        metrics = server.metrics()
    assert [reply.choices[0].message.content for reply in replies] == expected
    assert metrics["steps_total"] < metrics["generated_tokens_total"]  # they shared steps
