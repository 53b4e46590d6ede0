"""`generate`: sampling, stopping, chats and interruption."""

import io
import itertools
import json
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import halfbyte
from halfbyte._cli.console import plain
from tiny_chat import write_chat_model
from tiny_language import END, edit_json, random_ids, write_model, write_tokenizer

PROMPT = random_ids(9)


@pytest.fixture
def endless(tmp_path):
    """A model that no token stops."""
    edit_json(write_model(tmp_path, eos_token_id=...) / "tokenizer_config.json", eos_token=None)
    return tmp_path


def test_greedy_tokens_are_the_likeliest_while_the_cache_grows(endless, device):
    model = halfbyte.load(endless, device=device, dtype="f32")
    report = model.generate(PROMPT, max_tokens=800)
    ids = report["token_ids"]
    assert (len(ids), report["finish_reason"]) == (800, "length")
    logits = model.logits(PROMPT + ids[:-1])[len(PROMPT) - 1 :]
    # One pass sums in another order than steps do, so a near tie may fall the other way.
    assert (logits.max(1) - logits[range(800), ids]).max() <= 1e-4


def test_a_long_prompt_gives_the_token_that_its_logits_name(endless, device):
    model = halfbyte.load(endless, device=device, dtype="f32")
    prompt = random_ids(777)
    assert model.generate(prompt, max_tokens=1)["token_ids"] == [model.logits(prompt)[-1].argmax()]


def test_the_seed_decides_the_sample(endless, device):
    model = halfbyte.load(endless, device=device)
    first, again, other = (model.generate(PROMPT, temperature=1, seed=seed, max_tokens=20) for seed in (5, 5, 6))
    assert first["token_ids"] == again["token_ids"] != other["token_ids"]


@pytest.mark.parametrize("penalty", [1.3, 0.8])
def test_the_repetition_penalty_is_that_of_transformers(penalty, endless, device, torch, transformers):
    edit_json(endless / "generation_config.json", repetition_penalty=penalty)
    prompts = [list(range(0, 200, 2)), [5]]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(endless, dtype=torch.float32)
    expected = [theirs.generate(torch.tensor([ids]), max_new_tokens=20)[0, len(ids) :].tolist() for ids in prompts]
    model = halfbyte.load(endless, device=device, dtype="f32")
    assert [answer["token_ids"] for answer in model.generate_batch(prompts, max_tokens=20)["generations"]] == expected
    assert model.generate(prompts[0], max_tokens=20)["token_ids"] == expected[0]
    assert model.generate(prompts[0], max_tokens=20, repetition_penalty=1)["token_ids"] != expected[0]
    with pytest.raises(halfbyte.Error, match="repetition penalty"):
        model.generate([1], repetition_penalty=0)


def test_open_settings_follow_the_generation_config(endless, command):
    def sampling(*flags):
        return command("generate", endless, "--prompt", "a", "--max-tokens", 1, "--json", *flags).json()["sampling"]

    assert sampling() == {"temperature": 0, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "seed": 0}
    assert sampling("--top-k", 3)["temperature"] == 1
    edit_json(endless / "generation_config.json", temperature=0.6, top_k=20, top_p=0.95)
    assert sampling()["temperature"] == 0
    edit_json(endless / "generation_config.json", do_sample=True)
    assert sampling("--top-p", 0.5, "--seed", 4) == {
        "temperature": 0.6,
        "top_k": 20,
        "top_p": 0.5,
        "repetition_penalty": 1,
        "seed": 4,
    }
    assert sampling("--temperature", 0)["temperature"] == 0


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_a_stop_token_ends_the_answer_and_is_not_in_its_text(file, endless):
    model = halfbyte.load(endless)
    ids = model.generate(PROMPT, temperature=2, max_tokens=12)["token_ids"]
    end = ids.index(ids[-1])
    before = model.generate(PROMPT, temperature=2, max_tokens=end)["text"]
    edit_json(endless / file, eos_token_id=[END + 5, ids[-1]])
    report = halfbyte.load(endless).generate(PROMPT, temperature=2)
    assert (report["token_ids"], report["finish_reason"], report["text"]) == (ids[: end + 1], "stop", before)


def test_the_tokenizers_end_of_turn_stops_a_chat(tmp_path):
    model = halfbyte.load(write_model(tmp_path, eos_token_id=..., max_position_embeddings=8192))
    report = model.generate("a", temperature=100)
    assert (report["token_ids"][-1], report["finish_reason"]) == (END, "stop")


def test_the_models_longest_sequence_is_kept(tmp_path):
    model = halfbyte.load(write_model(tmp_path, eos_token_id=..., max_position_embeddings=16))
    report = model.generate(PROMPT)
    assert (len(report["token_ids"]), report["finish_reason"]) == (16 - len(PROMPT) + 1, "context")
    with pytest.raises(halfbyte.Error, match=r"17 tokens.*at most 16"):
        model.generate(random_ids(17))


def test_streamed_text_is_the_reported_text(endless, command):
    flags = ["--prompt", "héllo", "--temperature", 2, "--max-tokens", 60]
    streamed = command("generate", endless, *flags)
    assert streamed.stdout == plain(command("generate", endless, *flags, "--json").json()["text"]) + "\n"
    assert "60 new tokens at" in streamed.stderr
    assert "w4a" in streamed.stderr


def test_ids_need_no_tokenizer_and_text_says_that_it_does(endless, command):
    (endless / "tokenizer.json").unlink()
    report = halfbyte.load(endless).generate(PROMPT, max_tokens=2)
    assert (report["text"], len(report["token_ids"])) == (None, 2)
    assert command("generate", endless, "--prompt", "a").refused("tokenizer.json")


def test_a_model_without_a_template_continues_the_prompt(endless, command):
    raw = command("generate", endless, "--prompt", "abc", "--max-tokens", 5, "--json", "--raw").json()
    write_tokenizer(endless, template=None)
    plain = command("generate", endless, "--prompt", "abc", "--max-tokens", 5, "--json").json()
    assert (plain["prompt_tokens"], plain["token_ids"]) == (3, raw["token_ids"])
    assert command("generate", endless, "--prompt", "abc", "--system", "s").refused("no chat template")


def test_a_chat_reuses_its_cache_and_answers_as_a_fresh_run_does(endless, device):
    model = halfbyte.load(endless, device=device, dtype="f32")
    chat = model.chat(system="Be brief.")
    first = chat.send("one", max_tokens=8)

    def interrupt(piece):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        chat.send("never finished", max_tokens=50, on_text=interrupt)
    second = chat.send("two", max_tokens=8)
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant", "user", "assistant"]
    assert second["reused_tokens"] >= first["prompt_tokens"]
    assert second["token_ids"] == model.generate(chat.messages[:-1], max_tokens=8)["token_ids"]


def test_without_a_prompt_each_line_is_a_turn(endless, command, monkeypatch):
    chat = halfbyte.load(endless).chat()
    expected = "".join(chat.send(line, max_tokens=4)["text"] + "\n" for line in ("one", "two"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("one\r\n\ntwo".encode("utf-8-sig"))))
    outcome = command("generate", endless, "--max-tokens", 4)
    assert (outcome.status, outcome.stdout) == (0, expected)


def test_threads_can_share_a_model(endless, device):
    model = halfbyte.load(endless, device=device)

    def answer(seed):
        return model.generate(PROMPT, temperature=1, seed=seed, max_tokens=20)["token_ids"]

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, range(6))) == [answer(seed) for seed in range(6)]


@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 141)])
def test_ctrl_c_or_a_closed_pipe_stops_without_a_traceback(how, status, endless):
    edit_json(endless / "config.json", max_position_embeddings=10**6)
    words = [sys.executable, "-m", "halfbyte", "generate", endless, "--prompt", "a", "--temperature", "5"]
    with subprocess.Popen(
        words,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        try:
            assert process.stdout.read(1)
            if how == "interrupt":
                process.send_signal(signal.SIGINT)
            else:
                process.stdout.close()
            assert process.wait(60) == status
            assert b"Traceback" not in process.stderr.read()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--prompt", "a", "--temperature", "-1"], ["temperature"]),
        (["--prompt", "a", "--temperature", "nan"], ["temperature"]),
        (["--prompt", "a", "--top-p", "1.5"], ["top-p"]),
        (["--prompt", "a", "--max-tokens", "-3"], ["--max-tokens"]),
        (["--prompt", "a", "--template-variable", "a b"], ["NAME=VALUE"]),
        (["--prompt", "", "--raw"], ["no tokens"]),
        (["--prompt", "\udcff"], ["UTF-8"]),
        (["--json"], ["--prompt"]),
    ],
)
def test_bad_settings_are_refused(flags, words, endless, command):
    outcome = command("generate", endless, *flags)
    assert outcome.refused(*words), outcome


@pytest.mark.parametrize("token_id", [-1, 258, 2**40])
def test_an_id_outside_the_vocabulary_is_refused(token_id, endless):
    with pytest.raises(halfbyte.Error, match=str(token_id)):
        halfbyte.load(endless).generate([1, token_id])


def test_a_json_file_of_prompts_gives_the_answers_of_single_runs(endless, command):
    def text(*flags):
        return command("generate", endless, "--max-tokens", 5, "--json", *flags).json()

    talk = [{"role": "system", "content": "s"}, {"role": "user", "content": "c"}]
    entries = ["a\nb", {"prompt": "b", "name": "hot", "temperature": 2, "seed": 3, "max_tokens": 7}, {"messages": talk}]
    (endless / "p.json").write_text(json.dumps(entries, indent=2))
    singles = [
        ["--prompt", "a\nb"],
        ["--prompt", "b", "--temperature", 2, "--seed", 3, "--max-tokens", 7],
        ["--prompt", "c", "--system", "s"],
    ]
    answers = text("--prompts", endless / "p.json")["generations"]
    assert [answer["token_ids"] for answer in answers] == [text(*flags)["token_ids"] for flags in singles]
    assert answers[1]["name"] == "hot"
    assert command("generate", endless, "--prompts", endless / "p.json", "--raw").refused("entry 3", "--raw")


@pytest.mark.parametrize("is_special", [False, True])
@pytest.mark.parametrize("field", ["reasoning_content", "thinking", None])
def test_a_chat_keeps_reasoning_where_its_template_reads_it(endless, field, is_special):
    description = json.loads((endless / "tokenizer.json").read_text())
    for token, tag in zip(description["added_tokens"], ("<think>", "</think>"), strict=False):
        token.update(content=tag, special=is_special)
    (endless / "tokenizer.json").write_text(json.dumps(description))
    (endless / "chat_template.jinja").write_text(
        f"{{% for m in messages %}}{{{{ m.{field or 'role'} }}}}{{{{ m.content }}}}{{% endfor %}}<think>"
    )
    think, end = (token["id"] for token in description["added_tokens"][:2])
    chain = [think, ord("R") - 33, end, ord("A") - 33]
    script = {"sequence_bias": [[list(pair), 99.0] for pair in itertools.pairwise(chain)]}
    chat = halfbyte.load(endless).chat()
    chat.send("hi", max_tokens=3, generation_config=script)
    chat.send("cut short", max_tokens=1, generation_config=script)
    whole, cut = (
        ({"content": "A", field: "R"}, {"content": "", field: "R"})
        if field
        else ({"content": "R</think>A"}, {"content": "R"})
    )
    assert chat.messages[1::2] == [{"role": "assistant", **whole}, {"role": "assistant", **cut}]


def test_the_text_ends_before_a_stop_string_and_so_does_a_chats_history(tmp_path, command):
    folder = write_chat_model(tmp_path, "qwen3", {"?": "One, two; three.<|im_end|>"})
    report = command("generate", folder, "--prompt", "?", "--stop", "e.", "--stop", "o;", "--json").json()
    assert (report["text"], report["finish_reason"], len(report["token_ids"])) == ("One, tw", "stop", 9)
    assert command("generate", folder, "--prompt", "?", "--stop", ".!").stdout == "One, two; three.\n"
    assert command("generate", folder, "--prompt", "?", "--stop", "").refused("stop string", "empty")
    chat = halfbyte.load(folder).chat()
    assert chat.send("?", stop=", ")["text"] == chat.messages[-1]["content"] == "One"


def test_a_piped_document_is_one_prompt(endless, command, monkeypatch):
    def piped(data, *flags):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
        return command("generate", endless, "--prompt", "-", "--max-tokens", 8, "--json", *flags)

    model = halfbyte.load(endless)
    for flags, prompt in (((), "é\n\nb"), (("--raw",), "é\n\nb\n")):
        report = piped("\ufeffé\r\n\r\nb\r\n".encode(), *flags).json()
        expected = model.generate(prompt, raw=bool(flags), max_tokens=8)
        assert (report["prompt_tokens"], report["token_ids"]) == (expected["prompt_tokens"], expected["token_ids"])
    assert piped(b"\n").refused("standard input", "empty")
    assert piped("a".encode("utf-16")).refused("UTF-16")


def test_a_template_variable_that_has_no_effect_is_named(tmp_path, command):
    words = ["generate", write_chat_model(tmp_path, "qwen3"), "--prompt", "a", "--max-tokens", 1]
    words += ["--template-variable", "enable_thinking=false", "--template-variable", "think=false"]
    for flags, unused in (((), ["think"]), (("--raw",), ["enable_thinking", "think"])):
        outcome = command(*words, *flags)
        assert (outcome.status, re.findall(r"--template-variable (\w+) is unused", outcome.stderr)) == (0, unused)


def test_gpt_oss_reasons_on_stderr_and_answers_on_stdout(tmp_path, command):
    answer = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Four.<|return|>"
    folder = write_chat_model(tmp_path, "gpt-oss", {"?": answer})
    outcome = command("generate", folder, "--prompt", "?")
    assert (outcome.stdout, outcome.stderr.splitlines()[0]) == ("Four.\n", "Hm.")
    chat = halfbyte.load(folder).chat()
    report = chat.send("?")
    assert (report["text"], report["reasoning"], report["finish_reason"]) == ("Four.", "Hm.", "stop")
    assert chat.messages[-1] == {"role": "assistant", "content": "Four.", "thinking": "Hm."}
