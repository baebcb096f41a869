"""A host's process over many trainings, two tasks at once, and the time that a cancel takes. All with ResNet-18.

python benchmarks/embedding.py OUTPUT [cycles] [threads] [cancel_classification] [cancel_detection] [cancel_patchcore]
"""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from harness import DATA, Targets, run_parts

from otx.api.configuration.helper import create, substitute_values
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.train_parameters import TrainParameters
from otx.api.templates import find_template
from otx.api.utils.importing import get_impl_class
from otx.data import load_dataset

CYCLES, SETTLED = 50, 5
BRIEF = {"num_iters": 2, "head_steps": 10, "head_views": 1, "input_size": "96x96"}  # both stages, in seconds
SHORT = {"num_iters": 3, "head_steps": 4, "head_views": 1}


class Host:
    def __init__(self, template: str, data: str, images: int | None = None, **learning: Any) -> None:
        self.template, self.learning = find_template(template), learning
        self.dataset, self.schema = load_dataset(DATA / data, task=self.template.task_type)
        if images:
            subsets = (self.dataset.get_subset(subset) for subset in (Subset.TRAINING, Subset.VALIDATION))
            self.dataset = DatasetEntity([item for own in subsets for item in own[:: max(1, len(own) // images)]])

    def task(self) -> tuple[Any, ModelEntity]:
        parameters = create(self.template.hyper_parameters.data)
        substitute_values(parameters, {"learning_parameters": self.learning}, allow_missing_values=True)
        environment = TaskEnvironment(self.template, None, parameters, self.schema)
        task = get_impl_class(self.template.entrypoints.base)(task_environment=environment)
        return task, ModelEntity(self.dataset, environment.get_model_configuration())

    def cycle(self) -> list[float]:
        """Train, infer and unload. Gives the score of every prediction."""
        task, model = self.task()
        task.train(self.dataset, model)
        found = task.infer(self.dataset.get_subset(Subset.VALIDATION).with_empty_annotations())
        task.unload()
        return [label.probability for item in found for shape in item.get_annotations() for label in shape.get_labels()]


def cycles(output: Path, targets: Targets) -> None:
    """Each cycle runs in a new thread, as in a server."""
    output.mkdir(parents=True, exist_ok=True)
    tempfile.tempdir = str(output)
    host, process, rows = Host("classification-resnet18", "trashnet", 12, **BRIEF), psutil.Process(), []
    for number in range(1, CYCLES + 1):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(host.cycle).result()
        time.sleep(0.05)  # the kernel lists a joined thread a moment longer
        counts = process.num_threads(), len(process.children()), process.num_fds(), len(list(output.rglob("*")))
        rows.append((process.memory_info().rss / 1e6, *counts))
        print(number, *rows[-1], flush=True)
    settled, later = np.array(rows[SETTLED - 1]), np.array(rows[SETTLED:])
    targets.note("memory after the fifth cycle, MB", settled[0])
    targets.at_most("its growth by the last cycle", later[-1, 0] / settled[0] - 1, 0.05)
    targets.at_most("its largest growth after any cycle", later[:, 0].max() / settled[0] - 1, 0.05)
    for column, name in enumerate(("threads", "processes", "descriptors", "temporary files"), 1):
        targets.at_most(f"{name} gained since the first cycle", later[:, column].max() - rows[0][column], 0)
    # Importing torch makes an empty folder there.
    targets.at_most("temporary files left at the end", sum(path.is_file() for path in output.rglob("*")), 0)


def threads(output: Path, targets: Targets) -> None:
    hosts = Host("classification-resnet18", "trashnet", 24, **BRIEF), Host("detection-resnet18", "bccd", 12, **BRIEF)
    alone = [host.cycle() for host in hosts]
    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(Host.cycle, hosts))
    targets.at_least("scores compared", min(map(len, alone)), 1)
    targets.at_most("tasks whose scores differ from those alone", sum(map(list.__ne__, alone, together)), 0)


def cancel_classification(output: Path, targets: Targets) -> None:
    _cancel(Host("classification-resnet18", "trashnet", 16, batch_size=8, **SHORT), targets)


def cancel_detection(output: Path, targets: Targets) -> None:
    _cancel(Host("detection-resnet18", "bccd", 8, **SHORT), targets)


def cancel_patchcore(output: Path, targets: Targets) -> None:
    _cancel(Host("anomaly-segmentation-patchcore", "ball_screw", 24), targets)


def _cancel(host: Host, targets: Targets) -> None:
    """At the default input size. Each cancel comes just after a step has begun, which is the worst moment."""
    steps, _ = _run(host, None)
    runs = [_run(host, round(share * len(steps))) for share in (0, 0.05, 0.3, 0.55, 0.7, 0.8, 0.9)]
    step, name = max(max(own, default=0) for own in (steps, *(own for own, _ in runs))), host.template.name
    print(name, "waited", *(f"{wait:.2f}" for _, wait in runs))
    targets.note(f"{name}: the longest step, s", step)
    targets.at_most(f"{name}: the longest wait for a cancel, s", max(wait for _, wait in runs), max(2, step))


def _run(host: Host, cancel_after: int | None) -> tuple[list[float], float]:
    """The seconds between reports of progress, and those from the cancel until `train` returned."""
    (task, model), stamps = host.task(), []
    options = TrainParameters(update_progress=lambda _: stamps.append(time.perf_counter()))
    worker = threading.Thread(target=task.train, args=(host.dataset, model, options))
    worker.start()
    while worker.is_alive() and (cancel_after is None or len(stamps) < cancel_after):
        time.sleep(0.005)
    time.sleep(0.02)
    began = time.perf_counter()
    task.cancel_training()
    worker.join()
    waited = time.perf_counter() - began
    task.unload()
    return np.diff(stamps).tolist(), waited


if __name__ == "__main__":
    run_parts(cycles, threads, cancel_classification, cancel_detection, cancel_patchcore)
