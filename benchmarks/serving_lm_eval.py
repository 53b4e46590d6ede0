"""lm-eval's scores through `halfbyte serve` beside those through transformers, on three small tasks written here.

Fails unless they are equal. Needs the extras [serve] and [reference], and `lm-eval[api]`.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from serving_common import serving

FACTS = {
    "The capital of France is": ["Paris", "Lyon", "Rome"],
    "The capital of Australia is": ["Canberra", "Sydney", "Melbourne"],
    "The largest planet is": ["Jupiter", "Saturn", "the Earth"],
    "A spider walks on": ["eight legs", "six legs", "four legs"],
    "Bees turn nectar into": ["honey", "milk", "silk"],
    "17 + 26 =": ["43", "33", "42"],
    "Plants take in the gas": ["carbon dioxide", "oxygen", "helium"],
    "Hamlet was written by": ["William Shakespeare", "Charles Dickens", "Jane Austen"],
    "The German word for cheese is": ["Käse", "Brötchen", "Gemüse"],
    "The only liquid metal is": ["mercury", "iron", "gold"],
    "The longest river in Africa is": ["the Nile", "the Congo", "the Niger"],
    "Frozen water is called": ["ice", "steam", "fog"],
}
_QUESTION = {"doc_to_text": "{{question}}", "doc_to_target": "{{choices[0]}}"}
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", **_QUESTION, "doc_to_target": 0},
    "score": {"output_type": "loglikelihood", **_QUESTION, "doc_to_target": " {{choices[0]}}"},
    "write": {
        "output_type": "generate_until",
        **_QUESTION,
        "generation_kwargs": {"until": ["\n", ".", ","], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["^ "]}],
    },
}
# In f32 the two sets of logits differ by up to 1e-4, and an answer has a few tokens.
LOGPROB_BOUND = 5e-4


def evaluate(folder: Path, backend: str, **arguments: Any) -> Any:
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    return lm_eval.simple_evaluate(backend, arguments, list(TASKS), task_manager=manager, batch_size=8, device="cpu")


def write_tasks(folder: Path) -> None:
    data = folder / "facts.jsonl"
    data.write_text("\n".join(json.dumps({"question": key, "choices": value}) for key, value in FACTS.items()))
    source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)}}
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "test", **source, **task}))


def agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, list | tuple):
        return len(ours) == len(theirs) and all(map(agree, ours, theirs))
    return abs(ours - theirs) <= LOGPROB_BOUND if isinstance(ours, float) else bool(ours == theirs)


def run(model: str, folder: Path) -> None:
    write_tasks(folder)
    with serving(model, "--device", "cpu", "--dtype", "f32", "--precision", "w4a16") as (_, report):
        ours = evaluate(folder, "local-completions", model=model, base_url=f"{report['url']}/completions")
    theirs = evaluate(folder, "hf", pretrained=model, dtype="float32")
    print(f"{'':<24}{'halfbyte':>12}{'transformers':>14}")
    for task in TASKS:
        for key, score in ours["results"][task].items():
            if key.endswith(",none") and "stderr" not in key:
                other, metric = theirs["results"][task][key], key.removesuffix(",none")
                print(f"{f'{task}, {metric}':<24}{score:>12.4f}{other:>14.4f}")
                if not math.isclose(score, other, rel_tol=LOGPROB_BOUND if metric == "perplexity" else 0):
                    raise SystemExit("the scores differ")
        for one, other in zip(ours["samples"][task], theirs["samples"][task], strict=True):
            if not agree(one["resps"], other["resps"]):
                raise SystemExit(f"{one['doc']}: {one['resps']}, but through transformers {other['resps']}")
    print(f"Every text and greedy flag is equal, and every log-likelihood within {LOGPROB_BOUND}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as temporary:
        run(parser.parse_args().model, Path(temporary))
