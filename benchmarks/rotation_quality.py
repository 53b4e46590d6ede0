"""What learned rotations gain a language model in MXFP4: KL divergence from the unquantised one, with and without.

They are learned on this project's documentation, and scored on the other text that `quality.py` uses.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from quality import python_reference

import halfbyte

DOCS = Path(__file__).parent.parent / "docs"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="an unquantised model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--tokens", type=int, default=2048, help="to score")
    parser.add_argument("--calibration-tokens", type=int, default=4096)
    args = parser.parse_args()

    how = {"device": args.device, "dtype": "f32", "threads": args.threads}
    reference = halfbyte.load(args.model, precision="w4a16", **how)
    print("| rotations | convert | precision | perplexity | KL | same top token |\n|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "calibration.txt")
        text.write_text("\n".join(path.read_text("utf-8") for path in sorted(DOCS.glob("*.md"))), "utf-8")
        calibration = ["--calibration", str(text), "--max-tokens", str(args.calibration_tokens)]
        variants = [
            ("none", ["mxfp4"], ["w4a16"]),
            ("learned on the text", ["paro-mxfp4", *calibration, "--device", args.device], ["w4a16", "w4a8"]),
            ("angles learned on the weights alone", ["paro-mxfp4"], ["w4a16"]),
        ]
        for name, flags, precisions in variants:
            path = f"{scratch}/{name}"
            convert = [sys.executable, "-m", "halfbyte", "convert", args.model, "--threads", str(args.threads)]
            start = time.perf_counter()
            subprocess.run([*convert, "-o", path, "--to", *flags], check=True, stdout=subprocess.DEVNULL)
            seconds = time.perf_counter() - start
            for precision in precisions:
                model = halfbyte.load(path, precision=precision, **how)
                report = model.perplexity(python_reference(), reference=reference, context=1024, max_tokens=args.tokens)
                figures = f"{report['perplexity']:.2f} | {report['kl']:.4f} | {report['top_token_agreement']:.1%}"
                print(f"| {name} | {seconds:.0f} s | {precision} | {figures} |", flush=True)
    print(f"\nunquantised perplexity: {report['reference_perplexity']:.2f}")


if __name__ == "__main__":
    main()
