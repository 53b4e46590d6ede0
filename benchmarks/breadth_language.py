"""The jobs of `breadth.py` on language models. Random weights repeat themselves, so only C++ has drafts on."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from breadth_floors import LanguageFloors, Machine
from breadth_inputs import Inputs, as_flags, as_text, random_ids
from breadth_sheet import Sheet, require_same
from checks import relative_error, require
from common import run_command
from serving_common import COMPLETIONS, serving

import halfbyte

SEQUENCES = 11
WINDOW = 2048  # the default of `perplexity`
FEW_TOKENS = 16
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.1, "logprobs": 5}


def time_language(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    path, dense, lora, size = (
        inputs.language_model(),
        inputs.language_model("bf16"),
        inputs.language_lora(),
        inputs.size,
    )
    floors, loading = LanguageFloors(machine, path), machine.load(path)
    ids = random_ids(size.prompt_tokens)
    greedy = {"max_tokens": size.new_tokens, "temperature": 0, "drafts": 0}
    answering = floors.answer(len(ids), size.new_tokens)

    model = sheet.time("load", "Python", partial(halfbyte.load, path), loading)
    answer = sheet.time("the first answer", "Python", partial(model.generate, ids, **greedy), answering)["token_ids"]
    sheet.time("an answer", "Python", partial(model.generate, ids, **greedy), answering)
    sheet.time("sampled, with logprobs", "Python", partial(model.generate, ids, **greedy | SAMPLED), answering)
    command = partial(run_command, "generate", path, "--raw", *as_flags(**greedy))
    whole = machine.start + loading + answering
    report = sheet.time("an answer", "command", partial(command, "--prompt", as_text(ids)), whole)
    require_same("the answer", report["token_ids"], answer)
    printed = sheet.time(
        "an answer", "C++", partial(inputs.run_example, "generate", path, size.new_tokens, *ids), whole
    )
    require_same("the answer's length", len(printed.split()), len(answer))

    prompts = [random_ids(len(ids), seed) for seed in range(SEQUENCES)]
    (file := inputs.outputs / "prompts.txt").write_text("\n".join(map(as_text, prompts)))
    batched = floors.answer(len(ids), size.new_tokens, SEQUENCES)
    sheet.time(f"{SEQUENCES} answers", "Python", partial(model.generate_batch, prompts, **greedy), batched)
    sheet.time(
        f"{SEQUENCES} answers", "command", partial(command, "--prompts", file), machine.start + loading + batched
    )

    long = partial(model.generate, random_ids(size.long_tokens), **greedy)
    sheet.time("a long context", "Python", long, floors.answer(size.long_tokens, size.new_tokens))
    chat = model.chat()
    chat.send(as_text(ids), **greedy)
    sheet.time("a chat's second turn", "Python", partial(chat.send, as_text(prompts[1]), **greedy), answering)

    adapted = sheet.time(
        "load with a LoRA", "Python", partial(halfbyte.load, path, lora=lora), machine.load(path, lora)
    )
    adapted.generate(ids, max_tokens=2)
    sheet.time("an answer with a LoRA", "Python", partial(adapted.generate, ids, **greedy), answering)
    sheet.time("an answer with a LoRA", "command", partial(command, "--prompt", as_text(ids), "--lora", lora), whole)

    text = random_ids(size.long_tokens // 5)
    file.write_text(as_text(text))
    window = min(WINDOW, len(text))
    scoring = len(text) / window * floors.forward(window, scored=window)
    fetching = machine.fetch(4 * len(ids) * floors.vocabulary)
    sheet.time("logits", "Python", partial(model.logits, ids), floors.forward(len(ids), scored=len(ids)) + fetching)
    score = sheet.time("perplexity", "Python", partial(model.perplexity, text), scoring)
    compare = partial(run_command, "perplexity", path, "--text", file, "--reference", dense)
    report = sheet.time(
        "perplexity with KL", "command", compare, machine.start + machine.load(path, dense) + 2 * scoring
    )
    require(abs(report["perplexity"] / score["perplexity"] - 1), 1e-3, "the command's perplexity")


def time_server(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    path, size = inputs.language_model(), inputs.size
    floors = LanguageFloors(machine, path)

    def body(tokens: int, seed: int) -> dict[str, Any]:
        return {"prompt": as_text(random_ids(tokens, seed)), "max_tokens": size.new_tokens}

    with ExitStack() as running:
        start = partial(running.enter_context, serving(path, "--drafts", 0))
        client, _ = sheet.time("load", "server", start, machine.start + machine.load(path))
        for seed, (job, tokens, count) in enumerate(
            [
                ("the first answer", size.prompt_tokens, 1),
                ("an answer", size.prompt_tokens, 1),
                (f"{SEQUENCES} answers", size.prompt_tokens, SEQUENCES),
                ("a long context", size.long_tokens, 1),
            ]
        ):
            bodies = [body(tokens, seed * SEQUENCES + index) for index in range(count)]
            floor = floors.answer(tokens, size.new_tokens, count)
            sheet.time(job, "server", partial(client.together, COMPLETIONS, bodies), floor)


def time_transformers(sheet: Sheet, machine: Machine, inputs: Inputs) -> None:
    """The peer is the same model with dense weights."""
    import peft
    import transformers

    import halfbyte.torch

    path, wide = inputs.language_model(), inputs.outputs / "wide"
    run_command("convert", path, "-o", wide, "--to", "bf16")
    dtype = torch.bfloat16 if machine.device == "cuda" else torch.float32
    transformers.logging.disable_progress_bar()
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(transformers.AutoConfig.from_pretrained(wide))]  # imports its module
    load_dense = partial(
        transformers.AutoModelForCausalLM.from_pretrained, wide, dtype=dtype, device_map=machine.device
    )
    models = sheet.race(
        "load", "PyTorch", partial(halfbyte.torch.load, path, device=machine.device), "dense", load_dense
    )
    ids = torch.tensor([random_ids(inputs.size.prompt_tokens)], device=machine.device)

    def race(job: str, work: Any) -> tuple[Any, Any]:
        ours, theirs = (partial(work, model) for model in models)
        ours(), theirs()
        return sheet.race(job, "PyTorch", ours, "dense", theirs)

    with torch.no_grad():
        # Rounding sends a token to other experts now and then, so the median token counts, after one layer.
        outputs = race("logits", lambda model: model(ids, output_hidden_states=True).hidden_states[1][0])
        errors = map(relative_error, *outputs)
        require(torch.tensor(list(errors)).median().item(), 0.05, "the packed model")
        lengths = {"min_new_tokens": FEW_TOKENS, "max_new_tokens": FEW_TOKENS}
        race("an answer", lambda model: model.generate(ids, do_sample=False, pad_token_id=0, **lengths))
    models = tuple(peft.get_peft_model(one, peft.LoraConfig(target_modules=["q_proj", "v_proj"])) for one in models)
    race("a step of PEFT", lambda model: model(ids, labels=ids).loss.backward())
