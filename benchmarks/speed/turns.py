"""Two sides that take turns, so that a machine whose speed drifts treats them alike."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Targets
from benchmarks.speed.options import OPTIONS

HERE = Path(__file__).resolve().parents[2]
OTX = (sys.executable, "-m", "otx")
DEVICE = ("--gpus", OPTIONS.gpus) if OPTIONS.gpus else ("--processes", 1)
_LONG_RUN_SECONDS = 300
_QUIET = ("OPENVINO_TELEMETRY_OPTOUT", "ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY", "NNCF_CI")


def environment() -> dict[str, str]:
    """In which no side reports its usage, or takes a GPU unasked."""
    hidden = {} if OPTIONS.gpus else {"CUDA_VISIBLE_DEVICES": ""}
    return os.environ | dict.fromkeys(_QUIET, "1") | {"CI": "true"} | hidden


def timed(*line: object, **options: Any) -> tuple[float, str]:
    """The seconds of a whole process, and what it printed."""
    began = time.perf_counter()
    done = subprocess.run(list(map(str, line)), capture_output=True, text=True, env=environment(), **options)
    if done.returncode:
        raise RuntimeError(f"{line} failed:\n{done.stderr[-3000:]}")
    return time.perf_counter() - began, done.stdout


def cpu_seconds(code: Path, *line: object) -> float:
    """Of a whole process that imports the otx in this folder."""
    before, variables = os.times(), environment() | {"PYTHONPATH": str(code)}
    done = subprocess.run(list(map(str, line)), cwd=code, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{line} failed:\n{done.stderr[-3000:]}")
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def script(name: str) -> Path:
    return Path(__file__).with_name("sides") / f"{name}.py"


def in_turn(*sides: Callable[[], float], turns: int = OPTIONS.turns) -> list[list[float]]:
    """Each side's figures. A run that takes long averages the drift out by itself, so it stands for every turn."""
    figures: list[list[float]] = [[] for _ in sides]
    for _ in range(turns):
        for own, side in zip(figures, sides, strict=True):
            if len(own) < turns:
                began, figure = time.perf_counter(), side()
                own += [figure] * (turns - len(own) if time.perf_counter() - began > _LONG_RUN_SECONDS else 1)
    return figures


def judge(
    targets: Targets,
    name: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    *,
    least: float | None = None,
    most: float | None = None,
) -> None:
    """By the median of our figure over theirs."""
    ratios = [own / other for own, other in zip(ours, theirs, strict=True)]
    own, other = map(statistics.median, (ours, theirs))
    label = f"{name}: {own:.3g} to {other:.3g} ({min(ratios):.3g} to {max(ratios):.3g})"
    if least is not None:
        targets.at_least(label, statistics.median(ratios), least)
    else:
        targets.at_most(label, statistics.median(ratios), most)
