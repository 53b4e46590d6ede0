"""Runs GPU tests under compute-sanitizer, and holds the kernels that ran against those in the program.

    python tests/sanitize_kernels.py build/tests/cpp/halfbyte_tests

Exits with 0 if every test passed, nothing unexcused was reported and every kernel ran under each tool.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# The tour, and the tests that reach kernels for odd sizes and layouts.
SMALL_TESTS = [
    "On/Tour.*",
    "On/AttentionOp.AWholeStepHasTheBitsOfItsParts/gpu_best",
    "On/AttentionOp.TransformingOnTheWayToTheCacheChangesNoBit/gpu_best",
    "On/Backward.OuterProductsAddToWhatIsThere/gpu_best",
    "On/Backward.TheInputsGradientMatchesTheReferenceAtRaggedSizes/gpu_best",
    "On/BlockScaledOperands.LeaveOutTheRowsAroundASlice/gpu_best",
    "On/BlockSparseAttention.TakesHeadsOfAnySize/gpu_generic",
    "On/DeepSeekAttention.WatchingChangesNoBitAndReplacingAStageTakesEffect/gpu_best",
    "On/DeltaNetOp.TentativeRowsHaveTheBitsOfSingleStepsAndCanBeTakenBack/gpu_best",
    "On/Experts.SizesNeedNotFillATileOrAStage/gpu_best",
    "On/Experts.TakeAPromptsPairs/gpu_best",
    "On/Experts.TheGateIsClampedFromAboveAlone/gpu_best",
    "On/FewRows.*/gpu_best",
    "On/HyperConnections.MatchTheFormulas/gpu_best",
    "On/LoadLinear.RepackingOnTheDeviceGivesTheBytesOfRepackingOnTheHost/gpu_best",
    "On/ProducerOp.FollowsItsFormula/gpu_best",
    "On/SamplingOp.ScoresFollowTheirDefinitionsAndFlagWhatIsNotFinite/gpu_best",
    "On/VaeOps.TheStreamKeepsUpdatesThatBf16WouldLose/gpu_best",
    "On/VaeOps.UnfoldingInPiecesGivesTheSameRows/gpu_best",
]
TOOLS = {
    # Without a gap between allocations, an overrun that lands in the next one is not seen.
    "memcheck": ["--padding=4096", "--report-api-errors=no"],
    "racecheck": ["--print-limit=0"],
}
# racecheck does not follow a warp that synchronises and then lets one lane arrive at a barrier, though PTX orders that.
# Ours therefore let every thread arrive, but for Hopper's block-sparse attention, which arrives after each block of
# keys. Its reports, and those of kernels that are not ours, such as cuBLASLt's, are counted and excused.
EXCUSED = re.compile(r"Race reported between \w+ access at (?:(?!.*halfbyte::)|.*::attend_in_steps<)")


def output_of(*command: str | Path, given: str = "") -> str:
    return subprocess.run(command, input=given, capture_output=True, text=True, check=True).stdout


def list_tests(program: Path, pattern: str) -> list[str]:
    tests, suite = [], ""
    for line in output_of(program, "--gtest_list_tests", f"--gtest_filter={pattern}").splitlines():
        if line.startswith(" "):
            tests.append(suite + line.split()[0])
        elif line:
            suite = line.split()[0]
    return tests


def run_shards(tool: str, tests: list[str], flags: argparse.Namespace) -> str:
    """All that the processes printed."""

    def run(shard: int) -> str:
        sanitizer = [
            "timeout",
            "--signal=KILL",
            str(flags.timeout),
            "compute-sanitizer",
            f"--tool={tool}",
            *TOOLS[tool],
        ]
        chosen = "--gtest_filter=" + ":".join(tests[shard :: flags.jobs])
        path = flags.logs / f"{tool}-{shard}.log"
        with path.open("w") as log:
            subprocess.run([*sanitizer, flags.program, "--watch-kernels", chosen], stdout=log, stderr=log, check=False)
        return path.read_text(errors="replace")

    with ThreadPoolExecutor(flags.jobs) as pool:
        return "\n".join(pool.map(run, range(min(flags.jobs, len(tests)))))


def read_log(log: str) -> tuple[dict[str, str], set[str]]:
    """The outcome of each test that started, and the kernels of those that ended."""
    outcomes: dict[str, str] = {}
    launched: set[str] = set()
    for run in re.split(r"^\[ RUN +\] ", log, flags=re.MULTILINE)[1:]:
        name = run.split()[0]
        ending = re.search(rf"^\[ +([A-Z]+) +\] {re.escape(name)}\b", run, re.MULTILINE)
        outcomes[name] = ending[1] if ending else "UNFINISHED"
        launched.update(re.findall(r"\[ LAUNCHED \] (\S+)", run) if ending else ())
    return outcomes, launched


def sanitize(tool: str, tests: list[str], kernels: set[str], flags: argparse.Namespace) -> bool:
    start = time.monotonic()
    log = run_shards(tool, tests, flags)
    outcomes, launched = read_log(log)
    reports = Counter(re.findall(r"^========= (?!COMPUTE-SANITIZER|\w+ SUMMARY)(\S.*)", log, re.MULTILINE))
    excused = sum(reports.pop(report) for report in list(reports) if EXCUSED.search(report))
    print(
        f"{tool}: {list(outcomes.values()).count('OK')} of {len(tests)} tests passed, {len(launched)} of {len(kernels)}"
        f" kernels ran, {reports.total()} reports and {excused} excused, {time.monotonic() - start:.0f} s"
    )
    faults = [f"{outcomes.get(test, 'NOT STARTED')}: {test}" for test in tests if outcomes.get(test) != "OK"]
    faults += [f"{count} x {report}" for report, count in reports.items()]
    missed = output_of("c++filt", "--no-params", given="\n".join(kernels - launched)).splitlines()
    faults += [f"never ran: {name}" for name in sorted(missed)]
    for fault in faults:
        print(" ", re.sub(r"halfbyte::(kernels::)?|(\(anonymous namespace\)|<unnamed>)::", "", fault), flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("program", type=lambda path: Path(path).resolve(), help="halfbyte_tests, built with CUDA")
    parser.add_argument("--tools", nargs="+", choices=TOOLS, default=list(TOOLS))
    parser.add_argument("--tests", default=":".join(SMALL_TESTS), help="a GoogleTest filter, such as '*/gpu_*'")
    parser.add_argument("--jobs", type=int, default=min(16, os.cpu_count() or 1), help="processes that share the GPU")
    parser.add_argument("--timeout", type=int, default=3600, help="seconds for each process")
    parser.add_argument("--logs", type=Path, help="a folder; default: a new temporary one")
    flags = parser.parse_args()
    flags.logs = flags.logs or Path(tempfile.mkdtemp(prefix="halfbyte-sanitizer-"))
    flags.logs.mkdir(parents=True, exist_ok=True)

    kernels = set(output_of(flags.program, "--list-kernels").split())
    if not kernels:
        parser.error(f"{flags.program} was built without CUDA")
    print(f"logs are in {flags.logs}", flush=True)
    clean = [sanitize(tool, list_tests(flags.program, flags.tests), kernels, flags) for tool in flags.tools]
    return 0 if all(clean) else 1


if __name__ == "__main__":
    sys.exit(main())
