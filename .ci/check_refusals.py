"""Checks that `halfbyte inspect --verify` refuses each damaged checkpoint that a folder's cases.json lists."""

import json
import subprocess
import sys
from pathlib import Path


def fault(folder: Path, must_contain: list[list[str]]) -> str | None:
    run = subprocess.run(["halfbyte", "inspect", "--verify", folder], capture_output=True, text=True, check=False)
    if run.returncode != 2 or "Traceback" in run.stderr:
        return f"exit status {run.returncode}: {run.stderr}"
    lacking = [words for words in must_contain if not any(word.lower() in run.stderr.lower() for word in words)]
    return f"the message lacks {lacking}: {run.stderr}" if lacking else None


def main() -> int:
    root = Path(sys.argv[1])
    cases = json.loads((root / "cases.json").read_text())
    faults = [f"{case['name']}: {why}" for case in cases if (why := fault(root / case["path"], case["must_contain"]))]
    print(*faults, f"refusals: {len(cases) - len(faults)} passed, {len(faults)} failed", sep="\n")
    return 1 if faults or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
