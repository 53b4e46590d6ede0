"""The gain from drafts that are looked up in the context, on a real model's greedy answers, which must not change."""

import argparse
import statistics
from pathlib import Path

import halfbyte

TEXTS = Path(__file__).parent / "texts"
CODE = """def read_scores(path):
    scores = {}
    with open(path) as file:
        for line in file:
            name, value = line.strip().split(",")
            if name not in scores:
                scores[name] = []
            scores[name].append(float(value))
    return {name: sum(values) / len(values) for name, values in scores.items()}
"""


def prompts() -> dict[str, str]:
    passage = " ".join((TEXTS / "fiction.txt").read_text("utf-8").split()[:120])
    return {
        "edit code": f"Add type annotations to this function, and write it out in full.\n\n```python\n{CODE}```",
        "proofread": f"Repeat this passage, and correct any spelling mistakes.\n\n{passage}",
        "explain": "Explain how a refrigerator works.",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as SmolLM2-135M-Instruct in NVFP4")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = halfbyte.load(args.model, device=args.device, threads=args.threads)
    print(model)
    for name, prompt in prompts().items():
        reports = [
            model.generate(prompt, max_tokens=args.max_tokens, temperature=0, drafts=drafts)
            for _ in range(args.rounds)
            for drafts in (0, None)
        ]
        if any(report["token_ids"] != reports[0]["token_ids"] for report in reports):
            raise SystemExit(f"{name}: drafts changed the answer")
        plain, drafted = (statistics.median(r["decode_tokens_per_second"] for r in reports[i::2]) for i in (0, 1))
        last = reports[-1]
        print(f"{name:10} {len(last['token_ids']):4} tokens: {plain:7.1f} -> {drafted:7.1f} tokens/s,", end=" ")
        print(f"{drafted / plain:.2f}x; {last['accepted_drafts']} of {last['drafted_tokens']} drafts accepted")


if __name__ == "__main__":
    main()
