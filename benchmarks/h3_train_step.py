"""Whole steps of H3 training on random latents: seconds and peak memory, on any device.

halfbyte synth h3 -o h3.safetensors
python benchmarks/h3_train_step.py h3.safetensors
"""

import argparse
import tempfile

import numpy as np

import halfbyte
from halfbyte import _core
from halfbyte_testing import train_example


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--size", default="512x512x39", help="width, height and 17n + 5 frames")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--guidance", type=float, default=4, help="applied in every step, unless it is 1")
    parser.add_argument("--max-memory")
    args = parser.parse_args()
    width, height, frames = map(int, args.size.split("x"))
    model = halfbyte.load(args.model, precision="w4a16", max_memory=args.max_memory)
    random = np.random.default_rng(0)
    video, audio, text, blank = (
        random.standard_normal(shape, np.float32)
        for shape in (
            (1, 24, 2 + frames // 17 * 5, height // 16, width // 16),
            (1, 32, 2, round(frames * 5 / 3)),
            (100, model.info["text_width"]),
            (1, model.info["text_width"]),
        )
    )
    with tempfile.TemporaryDirectory() as folder:
        given = {"rank": args.rank, "guidance": args.guidance, "guidance_from": 0}
        settings = _core.begin_train_run(folder, given, False)["settings"]
    examples = [train_example("random", video, audio, True, text)]
    trainer = _core.Trainer(model._native, settings, examples, blank)
    for _ in range(args.steps):
        step = trainer.step()
        print("step {step}: {seconds:.2f} s, loss {loss:.4f}, gradient norm {adapter_grad_norm:.3g}".format(**step))
    about = trainer.describe()
    plan, where = about["plan"], about["run"].get("card", "the CPU")
    print(f"{where}: {plan['rows']:,} rows, {plan['resident_blocks']} of {plan['blocks']} blocks resident")
    print(f"attention's results kept: {about['keeps_attention']}")
    print(f"peak {_core.format_bytes(about['peak_bytes'])}, planned {_core.format_bytes(plan['total_bytes'])}")


if __name__ == "__main__":
    main()
