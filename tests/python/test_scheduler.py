"""The scheduler as the server drives it. tests/cpp/runtime has its policies."""

import os
import select
import threading
from collections import defaultdict

import numpy as np
import pytest

import halfbyte
import tiny_deepseek
from halfbyte import _core
from tiny_language import HYBRID, edit_weights, log_softmax, random_ids, read_weights, write_model

EXACT = {"dtype": "f32", "precision": "w4a16"}


def settings(model, **options):
    made = _core.GenerateSettings(model._native, **options)
    made.stop_ids = []
    return made


def drain(scheduler):
    events = defaultdict(list)
    while scheduler.has_work():
        for event in scheduler.step():
            events[event.request].append(event)
    return events


def ids_of(events):
    return [token for event in events for token in event.ids]


@pytest.fixture(params=["llama", "qwen3_5", "deepseek_v4"])
def folder(request, tmp_path):
    if request.param == "deepseek_v4":
        return tiny_deepseek.write_model(tmp_path)
    return write_model(tmp_path, **(HYBRID if request.param == "qwen3_5" else {}))


def test_on_the_cpu_sixteen_streams_have_the_very_bits_that_each_has_alone(folder):
    model = halfbyte.load(folder, device="cpu")
    system = random_ids(50, seed=99)
    prompts = [system * (index % 2) + random_ids(1 + 3 * index, seed=index) for index in range(16)]

    def answers(prompts, drafts):
        scheduler = _core.Scheduler(model._native)
        requests = [scheduler.submit(ids, settings(model, max_tokens=12, logprobs=0, drafts=drafts)) for ids in prompts]
        events = drain(scheduler)
        reused = sum(events[request][0].reused_tokens for request in requests)
        return [[(e.ids[i], e.logprobs[i]) for e in events[r] for i in range(len(e.ids))] for r in requests], reused

    together, reused = answers(prompts, None)
    assert together == [answers([ids], 0)[0][0] for ids in prompts]
    assert reused >= 6 * len(system)


def test_on_the_cpu_a_token_has_the_same_bits_decoded_as_in_a_prompt(folder):
    model, prompt = halfbyte.load(folder, device="cpu"), random_ids(20)
    scheduler = _core.Scheduler(model._native, 1)
    scheduler.submit(prompt, settings(model, max_tokens=15, logprobs=1))
    events = drain(scheduler)[0]
    scheduler.submit(prompt + ids_of(events), settings(model, max_tokens=0, logprobs=1, prompt_logprobs=True))
    assert drain(scheduler)[1][0].prompt_logprobs[-15:] == [entry for event in events for entry in event.logprobs]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_a_prompts_log_probabilities_are_those_of_its_logits(folder, device, max_tokens):
    model = halfbyte.load(folder, device=device, **EXACT)
    prompt = random_ids(300)
    expected = log_softmax(model.logits(prompt))
    scheduler = _core.Scheduler(model._native, 2)
    for _ in range(2):  # the second finds its prompt in the cache, and must run it all the same
        request = scheduler.submit(prompt, settings(model, max_tokens=max_tokens, logprobs=1, prompt_logprobs=True))
        first, *later = events = drain(scheduler)[request]
        assert (len(ids_of(events)), events[-1].finish) == (max_tokens, "length")
        assert not any(event.prompt_logprobs for event in later)
        own, tops = zip(*first.prompt_logprobs, strict=True)
        # f32 sums in another order.
        assert np.abs(np.array(own) - expected[range(299), prompt[1:]]).max() <= 1e-4
        assert np.abs(np.array([top[0][1] for top in tops]) - expected[:-1].max(1)).max() <= 1e-4
        assert all(
            top == [(token, value)] for e in events for token, (value, top) in zip(e.ids, e.logprobs, strict=True)
        )


@pytest.mark.parametrize("changes", [{}, HYBRID], ids=["llama", "qwen3_5"])
def test_logits_that_are_not_finite_end_only_their_own_request(tmp_path, device, changes):
    folder = write_model(tmp_path, **changes, eos_token_id=...)
    table = read_weights(folder)["model.embed_tokens.weight"].copy()
    table[7] = np.nan
    edit_weights(folder, {"model.embed_tokens.weight": table})
    model = halfbyte.load(folder, device=device, **EXACT)
    scheduler = _core.Scheduler(model._native, 2)
    good = [[1, 2], [3] * 30, [4]]
    for ids in good:
        scheduler.submit(ids, settings(model, max_tokens=9, logit_bias=[(7, -np.inf)]))
        scheduler.submit([5] * 40, settings(model, logit_bias=[(7, 99)]))
    events = drain(scheduler)
    for index, ids in enumerate(good):
        assert ids_of(events[2 * index]) == model.generate(ids, max_tokens=9, logit_bias={7: -np.inf})["token_ids"]
        assert (ids_of(events[2 * index + 1]), events[2 * index + 1][-1].finish) == ([7], "error")
        assert "not finite" in events[2 * index + 1][-1].error


def test_run_serves_other_threads_until_it_is_stopped(tmp_path, device):
    model = halfbyte.load(write_model(tmp_path, eos_token_id=...), device=device, **EXACT)
    expected = model.generate([1, 2], max_tokens=7)["token_ids"]
    scheduler, signal, events = _core.Scheduler(model._native, 2), os.eventfd(0, os.EFD_NONBLOCK), []
    worker = threading.Thread(target=scheduler.run, args=[signal])
    worker.start()
    try:
        scheduler.cancel(scheduler.submit([3], settings(model)))
        request = scheduler.submit([1, 2], settings(model, max_tokens=7))
        while not (events and events[-1].finish):
            assert select.select([signal], [], [], 60)[0]
            os.eventfd_read(signal)
            events += [event for event in scheduler.take_events() if event.request == request]
    finally:
        scheduler.stop()
        worker.join()
        os.close(signal)
    assert ids_of(events) == expected
    assert (scheduler.counters()["running"], scheduler.has_work()) == (0, False)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "deepseek_v4"])
def test_memory_is_given_back_after_a_long_text_and_a_running_answer_is_unchanged(family, tmp_path, device):
    write = tiny_deepseek.write_model if family == "deepseek_v4" else write_model
    folder = write(tmp_path, **(HYBRID if family == "qwen3_5" else {}), max_position_embeddings=4096)
    model = halfbyte.load(folder, device=device, **EXACT)
    scheduler, prompt = _core.Scheduler(model._native, 2), random_ids(30, seed=1)
    scheduler.submit(random_ids(2100), settings(model, max_tokens=1))
    drain(scheduler)
    running = scheduler.submit(prompt, settings(model, max_tokens=40, drafts=0))
    first = scheduler.step() + scheduler.step()
    peak = scheduler.counters()["cache_bytes"]
    for token_id in range(4):  # they take the long text's place
        scheduler.submit([token_id], settings(model, max_tokens=2))
    answer = ids_of(first + drain(scheduler)[running])
    assert scheduler.counters()["cache_bytes"] < 0.6 * peak
    alone = _core.Scheduler(model._native, 1)
    alone.submit(prompt, settings(model, max_tokens=40, drafts=0))
    assert answer == ids_of(drain(alone)[0])


def test_a_budget_bounds_the_context_or_is_refused(folder):
    model = halfbyte.load(folder, device="cpu")
    least = model.bench(prompt_tokens=1, new_tokens=1, repeats=1)["cache_bytes"]
    assert _core.Scheduler(model._native, 1, least).max_context == 256
    with pytest.raises(halfbyte.Error, match="the cache needs at least"):
        _core.Scheduler(model._native, 1, least - 1)


def test_a_batch_may_be_larger_than_the_scheduler_runs_together(tmp_path):
    model = halfbyte.load(write_model(tmp_path), device="cpu")
    assert len(model.generate_batch([[1]] * 4097, batch=4097, max_tokens=0)["generations"]) == 4097
