"""What learned rotations gain a language model in MXFP4: KL divergence from the unquantised one, with and without.

They are learned on the text of this project's licence, and scored on the unrelated text that `quality.py` uses.
"""

import tempfile
from functools import partial
from pathlib import Path

from common import run_command, seconds
from quality import figures, parser_for, python_reference

import halfbyte

LICENSE = Path(__file__).parent.parent / "LICENSE"


def main() -> None:
    parser = parser_for(__doc__, tokens=2048)
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--calibration", type=Path, default=LICENSE, help="a text to learn on")
    args = parser.parse_args()

    how = {"device": args.device, "dtype": "f32", "threads": args.threads}
    reference = halfbyte.load(args.model, precision="w4a16", **how)
    calibration = ["--calibration", args.calibration, "--device", args.device]
    variants = [
        ("none", ["mxfp4"], ["w4a16"]),
        ("learned on the text", ["paro-mxfp4", *calibration], ["w4a16", "w4a8"]),
        ("angles learned on the weights alone", ["paro-mxfp4"], ["w4a16"]),
    ]
    print("| rotations | convert | precision | perplexity | KL | same top token |\n|---|--:|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        for name, flags, precisions in variants:
            path = f"{scratch}/{name}"
            words = ["convert", args.model, "--threads", args.threads, "-o", path, "--to", *flags]
            taken = seconds(partial(run_command, *words))
            for precision in precisions:
                model = halfbyte.load(path, precision=precision, **how)
                report = model.perplexity(python_reference(), reference=reference, context=1024, max_tokens=args.tokens)
                print(f"| {name} | {taken:.0f} s | {precision} | {figures(report)} |", flush=True)
    print(f"\nunquantised perplexity: {report['reference_perplexity']:.2f}")


if __name__ == "__main__":
    main()
