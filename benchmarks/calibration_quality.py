"""What `convert --calibrate` gains: the KL divergence from the unquantised model on four kinds of text, in w4a16.

The technical text is that of quality.py, the code is Python's own `textwrap`, and a language model wrote the fiction
and the chat for this benchmark. Models and scores are kept in a folder, so a second run does only what is missing.
"""

import argparse
import inspect
import json
import resource
import shutil
import subprocess
import textwrap
from pathlib import Path

from common import run_command, seconds
from quality import SMALL_MODEL, python_reference

import halfbyte

HERE = Path(__file__).parent
CALIBRATED, GPTQ = "halfbyte --calibrate", "llm-compressor, GPTQ"
PLAIN, PEER_PLAIN = "halfbyte, to nearest", "llm-compressor, to nearest"
COLOURS = {PEER_PLAIN: "#c9c9c9", PLAIN: "#a6c8e8", GPTQ: "#7d7d7d", CALIBRATED: "#1565b0"}
Scores = dict[str, dict[str, float]]


def texts() -> dict[str, tuple[str, int]]:
    """Each with the number of its tokens that are scored."""
    written = {kind: ((HERE / "texts" / f"{kind}.txt").read_text("utf-8"), 1024) for kind in ("fiction", "chat")}
    return {"technical": (python_reference(), 4096), **written, "code": (inspect.getsource(textwrap), 2048)}


def folder_of(args: argparse.Namespace, method: str) -> Path:
    return args.folder / "".join(filter(str.isalpha, method))


def quantise(args: argparse.Namespace, method: str, output: Path) -> None:
    report = args.folder / "report.json"
    if method in (GPTQ, PEER_PLAIN):
        tokens = ["--report", report] if method == GPTQ else []
        peer = [args.peer_python, HERE / "llm_compressor_peer.py", args.model, output, *tokens]
        subprocess.run(peer, check=True, stdout=subprocess.DEVNULL)
        # One that transformers has saved again may split the text differently.
        for path in folder_of(args, CALIBRATED).glob("tokenizer*.json"):
            shutil.copy(path, output)
    elif method == PLAIN:
        run_command("convert", args.model, "--to", args.to, "-o", output)
    else:
        flags = ("--to", args.to, "--calibrate", "--device", args.device)
        report.write_text(json.dumps(run_command("convert", args.model, *flags, "-o", output)))


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(args: argparse.Namespace, method: str) -> dict[str, float]:
    output = folder_of(args, method)
    costs = output.with_suffix(".json")
    if not output.exists():
        before = cpu_seconds()
        wall = seconds(lambda: quantise(args, method, output))
        costs.write_text(json.dumps({"seconds": wall, "core-seconds": cpu_seconds() - before}))
    known: dict[str, float] = json.loads(costs.read_text())
    for kind, (text, tokens) in texts().items():
        if kind not in known:
            options = {"device": args.device, "dtype": "f32", "precision": "w4a16"}
            model, reference = (halfbyte.load(path, **options) for path in (output, args.model))
            known[kind] = model.perplexity(text, reference=reference, context=1024, max_tokens=tokens)["kl"]
            costs.write_text(json.dumps(known))
    return known


def draw(scores: Scores, title: str, path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "halfbyte", "font.size": 9})
    figure, axes = plt.subplots(figsize=(7.5, 3.3), layout="constrained")
    kinds, methods = list(texts()), [method for method in COLOURS if method in scores]
    width = 0.84 / len(methods)
    for index, method in enumerate(methods):
        places = [place + (index - (len(methods) - 1) / 2) * width for place in range(len(kinds))]
        bars = axes.bar(places, [scores[method][kind] for kind in kinds], width, label=method, color=COLOURS[method])
        axes.bar_label(bars, fmt="%.3f", fontsize=7.5)
    axes.set(title=title, ylabel="KL divergence (lower is better)", xticks=range(len(kinds)), xticklabels=kinds)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="one for each model and format")
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--to", choices=["nvfp4", "mxfp4"], default="nvfp4")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer-python", help="an interpreter that has llm-compressor, to compare with in NVFP4")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw; needs matplotlib")
    args = parser.parse_args()
    if args.peer_python and args.to != "nvfp4":
        parser.error("the peer runs only in NVFP4")

    args.folder.mkdir(parents=True, exist_ok=True)
    scores: Scores = {}
    print(f"| {args.to} | {' | '.join(texts())} | seconds | core-seconds |\n|---|{'--:|' * (len(texts()) + 2)}")
    for method in [CALIBRATED, PLAIN, *([GPTQ, PEER_PLAIN] if args.peer_python else [])]:
        row = scores[method] = measure(args, method)
        cells = [*(f"{row[kind]:.4f}" for kind in texts()), f"{row['seconds']:.0f}", f"{row['core-seconds']:.0f}"]
        print(f"| {method} | {' | '.join(cells)} |", flush=True)
    if args.chart:
        draw(scores, f"{Path(args.model).name} in {args.to.upper()}", args.chart)


if __name__ == "__main__":
    main()
