"""What FP4 costs a language model: perplexity and KL divergence for each format and precision.

The reference is the unquantised model in f32. The text is the language reference that ships with Python as
`pydoc_data.topics`; it differs a little between Python versions, so the script prints its checksum.
"""

import argparse
import hashlib
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from common import run_command

import halfbyte

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ["objects", "execmodel", "exceptions", "calls", "comparisons", "try", "function", "class"]
PRECISIONS = {
    "wide": {"precision": "w4a16"},
    **{recipe: {"precision": "w4a8", "recipe": recipe} for recipe in ("int8-block", "int8-hadamard", "e4m3-token")},
    "fp4": {"precision": "w4a4"},
}


def python_reference() -> str:
    """With each paragraph on one line, so that the tokens are prose and not indentation."""
    paragraphs = [paragraph for topic in TOPICS for paragraph in topics[topic].split("\n\n")]
    return "\n\n".join(" ".join(paragraph.split()) for paragraph in paragraphs)


def parser_for(description: str | None, tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default=SMALL_MODEL, help="an unquantised model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, default=tokens, help="to score")
    return parser


def figures(report: dict) -> str:
    return f"{report['perplexity']:.2f} | {report['kl']:.4f} | {report['top_token_agreement']:.1%}"


def main() -> None:
    parser = parser_for(__doc__, tokens=4096)
    parser.add_argument("--recipes", nargs="+", choices=PRECISIONS, default=PRECISIONS, help="wide is w4a16; fp4, w4a4")
    parser.add_argument("--dtype", help="of the runs that are judged; default: the device's")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to use instead")
    parser.add_argument("--calibrate", action="store_true", help="convert with that flag")
    parser.add_argument("--context", type=int, default=1024)
    args = parser.parse_args()

    text = args.text.read_text(encoding="utf-8-sig") if args.text else python_reference()
    print(f"{args.model} on {args.device}; text {hashlib.sha256(text.encode()).hexdigest()[:12]}\n")
    print("| weights | activations | perplexity | KL | same top token |\n|---|---|--:|--:|--:|")
    reference = halfbyte.load(args.model, device=args.device, dtype="f32", precision="w4a16")

    def print_row(weights: str, path: str, choices: dict[str, str]) -> None:
        model = halfbyte.load(path, device=args.device, dtype=args.dtype, **choices)
        report = model.perplexity(text, reference=reference, context=args.context, max_tokens=args.tokens)
        how = ", ".join([report["run"]["dtype"], *choices.values()])
        print(f"| {weights} | {how} | {figures(report)} |", flush=True)

    print_row("unquantised", args.model, {"precision": "w4a16"})
    with tempfile.TemporaryDirectory() as scratch:
        for weights in ("nvfp4", "mxfp4"):
            path = f"{scratch}/{weights}"
            run_command("convert", args.model, "--to", weights, "-o", path, *["--calibrate"] * args.calibrate)
            for recipe in args.recipes:
                print_row(weights.upper(), path, PRECISIONS[recipe])


if __name__ == "__main__":
    main()
