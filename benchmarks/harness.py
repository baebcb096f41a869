"""What the benchmarks share: running `otx` as a user would, measuring it, and judging the targets."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    peak_gb: float  # resident memory, summed over the process tree
    output: Path

    def read(self, name: str) -> Any:
        return json.loads((self.output / name).read_text())


def otx(command: str, output: Path, *words: object) -> Measured:
    """Run one command as a whole process. Its results in `output` are replaced."""
    line = [sys.executable, "-m", "otx", command, "--output", str(output), "--force", *map(str, words)]
    print("$ otx", *line[3:], flush=True)
    began, before, peak = time.perf_counter(), os.times(), 0
    process = psutil.Popen(line)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, line)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    measured = Measured(time.perf_counter() - began, cpu, peak / 1e9, output)
    print(f"  {measured.seconds:.0f} s, {cpu:.0f} s of CPU, peak {measured.peak_gb:.2f} GB", flush=True)
    return measured


def score(weights: Path, data: Path, output: Path, *words: object) -> dict[str, float]:
    return otx("eval", output, "--load-weights", weights, "--test-data-roots", data, *words).read("performance.json")


def seconds_to_reach(run: Measured, metric: str, level: float) -> float:
    """When the first model at this validation level was saved, from the start of the process; infinite if never."""
    epochs = run.read("metrics.json")["epochs"]
    return min((epoch["seconds"] for epoch in epochs if epoch["validation"][metric] >= level), default=float("inf"))


class Targets:
    """Figures with their targets. `finish` lists them, and exits with 1 if any was missed."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.missed = False

    def note(self, name: str, value: float) -> None:
        self._record(name, value, "", True)

    def at_least(self, name: str, value: float, target: float) -> None:
        self._record(name, value, f">= {target:g}", value >= target - 1e-9)

    def at_most(self, name: str, value: float, target: float) -> None:
        self._record(name, value, f"<= {target:g}", value <= target + 1e-9)

    def _record(self, name: str, value: float, target: str, met: bool) -> None:
        self.lines.append(f"{name:<60}{value:>10.4g}  {target:<10}{'' if met else 'MISSED'}")
        self.missed |= not met
        print("=", self.lines[-1], flush=True)  # at once, so that a run of hours which is cut short leaves its figures

    def finish(self) -> None:
        print("", *self.lines, sep="\n")
        raise SystemExit(int(self.missed))


def run_parts(*parts: Callable[[Path, Targets], None], words: Sequence[str] = ()) -> None:
    """Run the parts that the command line names after the output folder, or else all."""
    targets, by_name = Targets(), {part.__name__: part for part in parts}
    output, *names = words or sys.argv[1:]
    if unknown := [name for name in names if name not in by_name]:
        raise SystemExit(f"There is no part {unknown[0]}. Choose from {', '.join(by_name)}.")
    for name in names or by_name:
        by_name[name](Path(output) / name, targets)
    targets.finish()
