"""Runs the GPU tests under compute-sanitizer, and holds the kernels that ran against those in the program.

    python tests/sanitize_kernels.py build/tests/cpp/halfbyte_tests [--quick]

A plain run first learns which kernels each test launches. Exits with 0 if every test passed, nothing was reported and
every kernel ran under each tool.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from pathlib import Path

TOOLS = {
    # Without a gap between allocations, an overrun that lands in the next one is not seen.
    "memcheck": ["--padding=4096", "--report-api-errors=no"],
    "racecheck": [],
}


@dataclass
class Test:
    name: str
    kernels: list[str] = field(default_factory=list)
    outcome: str = "UNFINISHED"
    seconds: float = 0


def output_of(*command: str | Path, given: str = "") -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def readable(kernels: set[str]) -> list[str]:
    names = output_of("c++filt", "--no-params", given="\n".join(kernels))
    return sorted(re.sub(r"halfbyte::(kernels::)?|\(anonymous namespace\)::", "", names).splitlines())


def gpu_tests(program: Path) -> list[Test]:
    tests, suite = [], ""
    for line in output_of(program, "--gtest_list_tests", "--gtest_filter=*/gpu_*:Hopper*").splitlines():
        if line.startswith(" "):
            tests.append(Test(suite + line.split()[0]))
        elif line:
            suite = line.split()[0]
    return tests


def read_log(log: str) -> list[Test]:
    tests: list[Test] = []
    for event, name, milliseconds in re.findall(r"^\[ +([A-Z]+) +\] (\S+)(?:.* \((\d+) ms\))?", log, re.MULTILINE):
        if event == "RUN":
            tests.append(Test(name))
        elif event == "LAUNCHED":
            tests[-1].kernels.append(name)
        elif milliseconds:
            tests[-1].outcome, tests[-1].seconds = event, int(milliseconds) / 1000
    return tests


def run(stage: str, prefix: list[str], tests: list[Test], flags: argparse.Namespace) -> tuple[list[Test], str]:
    """What became of each test, and all that was printed."""
    shards: list[list[Test]] = [[] for _ in range(min(flags.jobs, len(tests)))]
    for test in sorted(tests, key=lambda test: -test.seconds):
        min(shards, key=lambda shard: (sum(other.seconds for other in shard), len(shard))).append(test)

    def run_shard(index: int) -> str:
        path = flags.logs / f"{stage}-{index}.log"
        chosen = "--gtest_filter=" + ":".join(test.name for test in shards[index])
        with path.open("w") as log:
            command = [
                "timeout",
                "--signal=KILL",
                str(flags.timeout),
                *prefix,
                flags.program,
                "--watch-kernels",
                chosen,
            ]
            subprocess.run(command, stdout=log, stderr=subprocess.STDOUT, check=False)
        return path.read_text(errors="replace")

    with ThreadPoolExecutor(flags.jobs) as pool:
        logs = list(pool.map(run_shard, range(len(shards))))
    started = {test.name: test for log in logs for test in read_log(log)}
    return [started.get(test.name, Test(test.name, outcome="NOT STARTED")) for test in tests], "\n".join(logs)


def survey(flags: argparse.Namespace) -> list[Test]:
    """The tests that launch a kernel, or may. Kept beside the logs until the program changes."""
    path = flags.logs / "survey.json"
    if not path.exists() or path.stat().st_mtime < flags.program.stat().st_mtime:
        tests, _ = run("plain", [], gpu_tests(flags.program), flags)
        wanted = [test for test in tests if test.kernels or test.outcome not in {"OK", "SKIPPED"}]
        path.write_text(json.dumps([asdict(test) for test in wanted]))
    return [Test(**fields) for fields in json.loads(path.read_text())]


def cheapest_cover(tests: list[Test]) -> list[Test]:
    """Tests that launch all the kernels that `tests` do, chosen greedily by kernels gained a second."""
    chosen, left = [], {kernel for test in tests for kernel in test.kernels}
    while left:
        chosen.append(max(tests, key=lambda test: len(left.intersection(test.kernels)) / (test.seconds + 0.05)))
        left.difference_update(chosen[-1].kernels)
    return chosen


def sanitize(tool: str, tests: list[Test], kernels: set[str], flags: argparse.Namespace) -> bool:
    start = time.monotonic()
    results, log = run(tool, ["compute-sanitizer", f"--tool={tool}", *TOOLS[tool]], tests, flags)
    passed = [test for test in results if test.outcome == "OK"]
    missed = kernels.difference(*(test.kernels for test in passed))
    reports = Counter(re.findall(r"^========= (?!COMPUTE-SANITIZER|\w+ SUMMARY: 0 )(\S.*)", log, re.MULTILINE))
    print(
        f"{tool}: {len(passed)} of {len(tests)} tests passed, {len(kernels) - len(missed)} of {len(kernels)} kernels"
        f" ran, {reports.total()} reports, {time.monotonic() - start:.0f} s"
    )
    faults = [f"{test.outcome}: {test.name}" for test in results if test.outcome != "OK"]
    faults += [f"{count} x {report}" for report, count in reports.items()]
    faults += [f"never ran: {name}" for name in readable(missed)]
    print("".join(f"  {fault}\n" for fault in faults), end="", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=lambda path: Path(path).resolve(), help="halfbyte_tests, built with CUDA")
    parser.add_argument("--tools", nargs="*", choices=TOOLS, default=list(TOOLS), help="none: only the plain run")
    parser.add_argument("--quick", action="store_true", help="only as many tests as it takes to launch every kernel")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that share the card")
    parser.add_argument("--timeout", type=int, default=1800, help="seconds for each process")
    parser.add_argument("--logs", type=Path, help="a folder; a later run on it skips the plain run")
    flags = parser.parse_args()
    flags.logs = flags.logs or Path(tempfile.mkdtemp(prefix="halfbyte-sanitizer-"))
    flags.logs.mkdir(parents=True, exist_ok=True)

    kernels = set(output_of(flags.program, "--list-kernels").split())
    tests = survey(flags)
    if not tests:
        sys.exit("no test launched a kernel: this needs a CUDA build and an NVIDIA card")
    print(f"{len(tests)} tests launch kernels; logs are in {flags.logs}", flush=True)
    chosen = cheapest_cover(tests) if flags.quick else tests
    clean = [sanitize(tool, chosen, kernels, flags) for tool in flags.tools]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
