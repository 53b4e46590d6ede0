"""What all benchmarks share, without PyTorch: a timer, and the halfbyte command."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

HALFBYTE = [sys.executable, "-m", "halfbyte"]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def run_command(*words: object) -> dict[str, Any]:
    """The JSON report of a halfbyte command, which must succeed."""
    outcome = subprocess.run([*HALFBYTE, *map(str, words), "--json"], capture_output=True, text=True)
    if outcome.returncode != 0:
        raise SystemExit(f"halfbyte {words[0]} failed:\n{outcome.stdout}{outcome.stderr}")
    return json.loads(outcome.stdout)


def layers_of(model: Path) -> list[dict[str, Any]]:
    return list(run_command("inspect", model)["layers"])


def synthesize(preset: str, path: Path, *flags: object) -> Path:
    """Writes a synthetic checkpoint, unless an earlier run has left it there."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        run_command("synth", preset, "-o", path, *flags)
    return path
