"""What the server refuses, and that clients who misbehave or leave harm no other."""

import json
import signal
import socket
import sys

import pytest

import tiny_deepseek
from running_server import openai, serving
from tiny_language import edit_json, write_model, write_tokenizer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
ENDLESS = {"prompt": "a", "max_tokens": 10**9}
TOOL = {"type": "function", "function": {"name": "f"}}
CONTEXT = 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("endless"), eos_token_id=..., max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(folder):
    with serving(folder, "--batch", 2, "--queue", 1, "--cache-memory", "1G") as running:
        yield running


def assistant(**members):
    return {"messages": [{"role": "assistant", **members}]}


@pytest.mark.parametrize(
    ("path", "changes", "param"),
    [
        (CHAT, {"mirostat": 1}, "mirostat"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tools": [TOOL]}, "tools"),
        (CHAT, {"tools": [TOOL | {"function": {"name": "f", "strict": True}}]}, "tools.0.function.strict"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": False}}, "chat_template_kwargs.enable_thinking"),
        (CHAT, {"chat_template_kwargs": {"bos_token": ""}}, "chat_template_kwargs.bos_token"),
        (CHAT, {"stream": True, "temperature": -1}, "temperature"),
        (CHAT, {"temperature": "0"}, "temperature"),
        (CHAT, {"max_tokens": 2**63}, "max_tokens"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias.a.[key]"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "</s>", "content": "a"}]}, "messages.0.role"),
        (CHAT, assistant(content=[{"type": "image_url", "image_url": {"url": "data:,"}}]), "messages.0.content"),
        (CHAT, assistant(function_call={"name": "f"}), "messages.0.function_call"),
        (CHAT, assistant(content="a", prefix=True), "messages.0.prefix"),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["aGk="]}]}, "messages.0.images"),
        (CHAT, {"messages": [{"role": "user", "tool_calls": [TOOL]}]}, "messages.0.tool_calls"),
        (CHAT, assistant(tool_calls=[TOOL]), "messages.0.tool_calls"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages.0.role"),
        (COMPLETIONS, {"suffix": "b"}, "suffix"),
        (COMPLETIONS, {"best_of": 2}, "best_of"),
        (COMPLETIONS, {"logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"prompt": None}, "prompt"),
        (COMPLETIONS, {"prompt": [1, -1]}, "prompt.ids.0.1"),
        (COMPLETIONS, {"prompt": ["a"] * 65, "n": 2}, "n"),
        (COMPLETIONS, {"prompt": [0] * 50_000, "echo": True, "logprobs": 20}, "logprobs"),
        (COMPLETIONS, {"prompt": [0] * (CONTEXT + 1)}, "prompt"),
    ],
)
def test_a_parameter_that_is_not_honoured_is_named(path, changes, param, server):
    status, reply = server.ask(path, (HELLO if path == CHAT else {"prompt": "a"}) | changes)
    assert (status, reply["error"]["param"], reply["error"]["type"]) == (400, param, "invalid_request_error")
    assert reply["error"]["message"].startswith(param)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "not valid JSON"),
        (b"[]", "expected an object"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": 1e999}', "temperature"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [[1], [258]], "max_tokens": 10**9, "stream": True}, "258"),
        ({"prompt": "a", "logit_bias": {"258": 1}}, "258"),
        ({"prompt": "a", "n": 4}, "the limit is 3"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_body_is_refused_and_leaves_nothing_running(body, words, server):
    status, reply = server.ask(COMPLETIONS, body)
    assert status == 400
    assert words in reply["error"]["message"]
    server.wait_for(running=0, waiting=0, free_places=3)


def test_a_body_saved_with_a_byte_order_mark_gets_the_same_answer(server):
    text = '{"prompt": "é",\r\n "max_tokens": 3, "temperature": 0}'
    plain, marked = (server.ask(COMPLETIONS, text.encode(codec))[1]["choices"] for codec in ("utf-8", "utf-8-sig"))
    assert marked == plain


def test_a_large_body_is_refused_before_it_is_sent_or_once_it_passes_the_limit(server):
    assert server.ask(COMPLETIONS, b"", {"Content-Length": str(8 * 2**20 + 1)})[0] == 413
    assert server.ask(COMPLETIONS, iter([b" " * 2**20] * 9))[0] == 413
    assert server.ask(COMPLETIONS, {"prompt": "a", "metadata": [[]] * 250_000})[0] == 413
    assert server.ask(COMPLETIONS, b'{"prompt": "a"}'.ljust(8 * 2**20))[0] == 200


def test_other_routes_are_refused_in_openais_form(server):
    for path, expected in (("/v1/embeddings", 404), ("/docs", 404), (CHAT, 405)):
        status, reply = server.ask(path)
        assert (status, CHAT in reply["error"]["message"]) == (expected, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_a_client_leaves(stream, server):
    server.wait_for(free_places=3)
    before = server.metrics()
    clients = [server.send(COMPLETIONS, ENDLESS | {"stream": stream}) for _ in range(3)]
    server.wait_for(running=2, waiting=1)
    with pytest.raises(openai.RateLimitError) as refusal:
        server.complete("a")
    assert refusal.value.response.headers["retry-after"] == "1"
    assert server.ask("/health") == (200, {"status": "ok"})
    for client in clients[:2]:
        client.close()
    server.wait_for(running=1, waiting=0, free_places=2)
    assert server.complete("a", max_tokens=4).usage.completion_tokens == 4
    clients[2].close()
    server.wait_for(running=0, free_places=3)
    after = server.metrics()
    assert [after[status] - before.get(status, 0) for status in ("200", "429", "499")] == [1, 1, 3]


@pytest.mark.parametrize("model", ["private/model", "private/model/model.safetensors"])
def test_a_refusal_calls_the_model_by_its_name_and_not_by_its_path(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private").mkdir()
    folder = write_model(tmp_path / "private/model")
    write_tokenizer(folder, "{% broken %}")
    edit_json(folder / "generation_config.json", do_sample=True, penalty_alpha=0.5)
    refused = {
        "outside the vocabulary of public,": (COMPLETIONS, {"prompt": [1, 258]}),
        "public/generation_config.json": (COMPLETIONS, {"prompt": "a", "temperature": 0}),
        "the chat template of public failed": (CHAT, HELLO),
    }
    with serving(model, "--name", "public") as server:
        for cause, request in refused.items():
            status, reply = server.ask(*request)
            assert (status, cause in reply["error"]["message"], "private" in str(reply)) == (400, True, False), reply


def test_a_request_that_fails_in_the_model_is_logged_and_the_server_goes_on(folder, capsys):
    all_but_three = f"suppress_tokens={list(range(3, 258))}"
    with serving(
        folder, "--generation-config", all_but_three, "--generation-config", "no_repeat_ngram_size=1"
    ) as server:
        status, reply = server.ask(COMPLETIONS, {"prompt": "a private text"})
        assert (status, "no token" in reply["error"]["message"]) == (500, True)
        assert server.complete("a", max_tokens=3).usage.completion_tokens == 3
    logged = capsys.readouterr().out
    assert f"a request failed: {reply['error']['message']}" in logged
    assert "private" not in logged


def test_a_client_that_leaves_in_mid_body_frees_its_place(server):
    client = server.send(COMPLETIONS, b"{", {"Content-Length": "100"})
    server.wait_for(free_places=2)
    client.close()
    server.wait_for(free_places=3)


def test_without_a_key_no_web_page_gets_an_answer(server):
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": f"example.com:{server.port}"}):
        assert [server.ask(*request, headers)[0] for request in ((CHAT, HELLO), ("/v1/models", None))] == [403, 403]
    for host, expected in {"localhost:1": 200, "[::1]:1": 200, "127.0.0.1": 200, "127.0.0.1.example.com": 403}.items():
        assert server.ask("/v1/models", None, {"Host": host})[0] == expected


def test_with_a_key_only_health_is_open(tmp_path):
    write_tokenizer(write_model(tmp_path), template=None)
    with serving(tmp_path, "--name", "org/base", key="secret") as server:
        for given in ("", "Bearer", "Bearer secre", "Bearer secret2", "Basic secret", "Bearer s\xe9cret"):
            for request in (("/v1/models", None), ("/metrics", None), (COMPLETIONS, {"prompt": "a"}), (CHAT, HELLO)):
                assert server.ask(*request, {"Authorization": given})[0] == 401
        assert server.ask("/health")[0] == 200
        page = {"Origin": "https://example.com", "Host": "example.com", "Authorization": "Bearer secret"}
        assert server.send("/v1/models", None, page).getresponse().getheader("access-control-allow-origin") == "*"
        assert server.client.models.retrieve("org/base").id == "org/base"
        assert server.complete("a", max_tokens=1).usage.completion_tokens == 1
        with pytest.raises(openai.BadRequestError, match="no chat template; use /v1/completions"):
            server.chat("a")


def test_what_cannot_be_served_is_refused_at_the_start(folder, command, monkeypatch):
    monkeypatch.delenv("HALFBYTE_API_KEY", raising=False)
    assert command("serve", "absent", "--host", "0.0.0.0").refused("0.0.0.0", "--api-key")
    assert command("serve", "absent", "--api-key", "").refused("not empty")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert command("serve", "absent", "--port", taken.getsockname()[1]).refused("cannot listen", "in use")
    assert command("serve", folder, "--port", 0, "--generation-config", "num_beams=2").refused("beam search")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert command("serve", folder).refused("uvicorn", "[serve]")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--drafts", 2], "cannot verify drafts"),
        (["--generation-config", "repetition_penalty=0"], "repetition penalty"),
        (["--generation-config", "forced_eos_token_id=99999"], "vocabulary"),
    ],
)
def test_settings_that_would_fail_every_request_are_refused_at_the_start(tmp_path, command, monkeypatch, flags, words):
    monkeypatch.setattr("halfbyte._serve.server.serve", lambda *_, **__: pytest.fail("the server started"))
    write_tokenizer(folder := tiny_deepseek.write_model(tmp_path))
    assert command("serve", folder, "--port", 0, "--device", "cpu", *flags).refused(words)


def wait_until_closed(server):
    for _ in range(12_000):
        try:
            server.ask("/health")
        except ConnectionError:
            return
    pytest.fail("the server still takes requests")


def test_sigterm_lets_requests_finish_and_a_second_one_ends_them_with_an_error(folder):
    with serving(folder, "--drain-seconds", 1000) as server:
        stream = server.send(COMPLETIONS, ENDLESS | {"stream": True})
        whole = server.send(COMPLETIONS, ENDLESS)
        body = json.dumps({"prompt": "a", "max_tokens": 50}).encode()
        late = server.send(COMPLETIONS, body[:-1], {"Content-Length": str(len(body))})
        server.wait_for(running=2, free_places=16 + 256 - 3)
        server.process.send_signal(signal.SIGTERM)
        wait_until_closed(server)
        late.send(body[-1:])
        assert json.load(late.getresponse())["usage"]["completion_tokens"] == 50
        server.process.send_signal(signal.SIGTERM)
        last_event = stream.getresponse().read().decode().split("data: ")[-1]
        assert json.loads(last_event)["error"]["message"] == "the server is shutting down"
        assert whole.getresponse().status == 503
        server.process.wait()


def test_draining_has_a_deadline(folder):
    with serving(folder, "--drain-seconds", 0) as server:
        endless = server.send(COMPLETIONS, ENDLESS)
        server.wait_for(running=1)
        server.process.send_signal(signal.SIGINT)
        assert endless.getresponse().status == 503
        server.process.wait()
