"""`otx benchmark`: a model's size, memory and speed on this machine."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import chain, cycle, starmap, takewhile

import numpy as np
import psutil

from otx.algorithms.model_files import FileModel
from otx.algorithms.task_adapter import create_task
from otx.api.errors import InputError
from otx.api.utils.values import JsonObject
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, output_folder
from otx.experiments.workspace import Workspace
from otx.runtime.files import write_json
from otx.runtime.items import Item
from otx.runtime.latency import load_timing_items, time_in_turns
from otx.runtime.machine import sampling, usable_cpus
from otx.runtime.model import Model
from otx.runtime.output import Output

logger = logging.getLogger(__name__)

BENCHMARK_FILE = "benchmark.json"
FORMAT_VERSION = 1
_SAMPLING_SECONDS = 0.01


def benchmark(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    input: PathLike | None = None,
    seconds: float = 3.0,
    device: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
) -> JsonObject:
    """Measure a model on this machine, from decoded pixels to final answers, and write and return benchmark.json.

    Args:
        input: An image, a folder or a video, of which the first 16 images are used. Default: generated images.
        seconds: For how long to measure the latency, and then the throughput.
    """
    if not 0 < seconds < np.inf:
        raise InputError(f"--seconds must be above 0, not {seconds}.")
    space = Workspace.find(workspace)
    folder = output_folder(output, space, "benchmark")
    with Output(folder, "benchmark", force, [BENCHMARK_FILE]) as results:
        figures = _measure(lambda: open_model(load_weights, template, space, params, device), input, seconds)
        write_json(results.path(BENCHMARK_FILE), figures)
    logger.info("Wrote %s.", folder / BENCHMARK_FILE)
    return figures


def _measure(load: Callable[[], FileModel], input: PathLike | None, seconds: float) -> dict[str, object]:
    process, memory = psutil.Process(), list[int]()  # the system's own peak may be from before
    with sampling(lambda: memory.append(process.memory_info().rss), _SAMPLING_SECONDS):
        began = time.perf_counter()
        model = create_task(stored := load()).inference_model()
        load_seconds = time.perf_counter() - began
        items, began = load_timing_items(model.pipeline, input), time.perf_counter()
        model.predict_item(items[0])  # the first answer compiles the model
        load_seconds += time.perf_counter() - began
        (latencies,) = time_in_turns([lambda turn: model.predict_item(items[turn % len(items)])], seconds)
    # This compiles a second copy, which a device that answers one frame at a time never holds.
    _measure_throughput(model, items, seconds=0)
    return {
        "format_version": FORMAT_VERSION,
        "latency_ms": float(np.median(latencies)),
        "latency_p95_ms": float(np.percentile(latencies, 95)),
        "images_per_second": _measure_throughput(model, items, seconds),
        "size_bytes": _measure_size(stored),
        "load_seconds": load_seconds,
        "peak_memory_bytes": max(memory),
        "device": str(getattr(model, "device", "the task's own")),
        "cpus": usable_cpus(),
        "timed_calls": len(latencies),
        "image_sizes": [list(size) for size in sorted({(item.width, item.height) for item in items})],
    }


def _measure_throughput(model: Model, items: Sequence[Item], seconds: float) -> float:
    """With as many images at once as `otx predict` takes."""
    began = time.perf_counter()
    timely = takewhile(lambda _: time.perf_counter() < began + seconds, cycle(items))
    with closing(model.candidates(chain(items[:1], timely))) as answers:
        done = sum(1 for _ in starmap(model.result, answers))
    return done / (time.perf_counter() - began)


def _measure_size(stored: FileModel) -> int:
    """Of an archive, that of the model in it."""
    if size := getattr(stored.loaded, "size_bytes", 0):
        return size
    paths = [adapter.data_source.path for adapter in stored.model_adapters.values()]
    if stored.loaded:  # another export may share the folder
        paths = [path for path in paths if path.suffix == stored.path.suffix]
    return sum(path.stat().st_size for path in paths)
