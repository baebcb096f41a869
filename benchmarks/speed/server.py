"""`otx serve` on loopback, under the load generator `wrk` (a package of Debian and Homebrew)."""

import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil

import otx
from benchmarks.harness import Targets
from benchmarks.speed.options import OPTIONS
from benchmarks.speed.serving import prepared
from benchmarks.speed.turns import HERE, OTX, cpu_seconds, environment, in_turn, judge

CLIENTS, LONG_RUN = 8, 20_000
SCRIPT = "benchmarks/speed/sides/post_image.lua"


def model_and_image(output: Path) -> tuple[Path, Path]:
    if OPTIONS.serve:
        return OPTIONS.serve[0].resolve(), OPTIONS.serve[1].resolve()
    model, images = prepared(output.resolve(), "classification")
    return model, images / "0.jpg"


@contextmanager
def serving(model: Path) -> Iterator[tuple[str, psutil.Process]]:
    line = [*OTX, "serve", "--load-weights", model, "--port", "0"]
    with psutil.Popen(line, stderr=subprocess.PIPE, text=True, env=environment(), cwd=HERE) as process:
        try:
            yield process.stderr.readline().split()[-1] + "predict", process
        finally:
            process.terminate()


def send(url: str, image: Path, seconds: int, clients: int) -> tuple[int, float]:
    """How many requests were answered, all of which must succeed, and their median milliseconds."""
    line = ["wrk", "-t", 1, "-c", clients, "-d", seconds, "--timeout", 60, "-s", HERE / SCRIPT, url, "--", image]
    count, failed, microseconds = map(int, subprocess.check_output(list(map(str, line))).splitlines()[-1].split())
    if failed:
        raise RuntimeError(f"{failed} of {count} requests to {url} failed.")
    return count, microseconds / 1000


def server(output: Path, targets: Targets) -> None:
    """Throughput is in CPU time and without either side's start, so that a busy machine will do."""
    path, image = model_and_image(output)
    model, content, count, folder = otx.load(path), image.read_bytes(), 200, output.resolve() / "images"
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count + 1):
        shutil.copy(image, folder / f"{number}{image.suffix}")

    def in_python() -> float:
        times = []
        for _ in range(10):
            began = time.perf_counter()
            model.predict(content)
            times.append(time.perf_counter() - began)
        return 1000 * statistics.median(times)

    def on_a_folder() -> float:
        line = (*OTX, "predict", "--load-weights", path, "-o", folder.with_name("answers"), "--force", "--input")
        return count / (cpu_seconds(HERE, *line, folder) - cpu_seconds(HERE, *line, image))

    def under_load(url: str, process: psutil.Process) -> float:
        before = sum(process.cpu_times()[:2])
        answered, _ = send(url, image, 5, CLIENTS)
        return answered / (sum(process.cpu_times()[:2]) - before)

    with serving(path) as (url, process):
        send(url, image, 1, CLIENTS)
        served, direct = in_turn(lambda: send(url, image, 1, 1)[1], in_python, turns=7)
        targets.note("Model.predict, ms", statistics.median(direct))
        added = [own - other for own, other in zip(served, direct, strict=True)]
        targets.at_most("A request takes more, by ms", statistics.median(added), 3)
        rates = in_turn(partial(under_load, url, process), on_a_folder)
        judge(targets, "Images a CPU second, beside a folder", *rates, least=0.9)


def server_memory(output: Path, targets: Targets) -> None:
    path, image = model_and_image(output)
    with serving(path) as (url, process):
        send(url, image, 5, CLIENTS)
        warm, answered = process.memory_info().rss, 0
        while answered < LONG_RUN:
            answered += send(url, image, 5, CLIENTS)[0]
        targets.note("Memory once it is warm, MB", warm / 1e6)
        targets.at_most(f"It grows over {answered} requests by MB", (process.memory_info().rss - warm) / 1e6, 5)
