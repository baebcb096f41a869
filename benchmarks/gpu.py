"""Training on a GPU beside a bare PyTorch loop on the same learner: python -m benchmarks.gpu OUTPUT [PART ...]

It needs no download and no dataset. The photos are drawn, and the default networks start from random weights, which
take as long as trained ones. Without a GPU it runs on the CPU.
"""

import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import cv2
import numpy as np
import timm
import torch

import otx
from benchmarks.harness import Targets, run_parts
from otx.algorithms.common.backbones import timm_name
from otx.api.templates import installed_template
from otx.data.loading import load_training_data
from otx.runtime.files import write_bytes
from otx.runtime.machine import tune_process
from otx.training.events import Event, Progress
from otx.training.hardware import half_precision_type
from otx.training.loaders import collate
from otx.training.seeding import generator

LEAST_RATIO = 0.8
_COUNTS = {"train": 480, "val": 32} if torch.cuda.is_available() else {"train": 16, "val": 4}
_COUNTED_EPOCHS = "Epoch 3", "Epoch 4", "Epoch 5"
_BARE_BATCHES = 8


def classification(folder: Path, targets: Targets) -> None:
    for subset, number, photo, boxes in _draw_photos():
        write_bytes(folder / "data" / subset / f"class {boxes[0][0]}" / f"{number}.jpg", photo)
    _compare("classification-dinov2-small", folder, targets)


def detection(folder: Path, targets: Targets) -> None:
    for subset, number, photo, boxes in _draw_photos():
        write_bytes(folder / "data/images" / subset / f"{number}.jpg", photo)
        rows = "".join(" ".join(map(str, box)) + "\n" for box in boxes)
        write_bytes(folder / "data/labels" / subset / f"{number}.txt", rows.encode())
    write_bytes(folder / "data/data.yaml", b"train: images/train\nval: images/val\nnames: [red, green, blue]\n")
    _compare("detection-convnext-tiny", folder, targets)


def _draw_photos() -> Iterator[tuple[str, int, bytes, list[tuple]]]:
    """JPEGs of 640 x 480 pixels, with six boxes each as YOLO gives them."""
    random = np.random.default_rng(0)
    for subset, count in _COUNTS.items():
        for number in range(count):
            pixels, boxes = cv2.resize(random.integers(0, 160, (60, 80, 3), np.uint8), (640, 480)), []
            for label in random.integers(0, 3, 6).tolist():
                centre, sides = random.uniform(0.2, 0.8, 2), random.uniform(0.08, 0.3, 2)
                (x1, y1), (x2, y2) = (np.array([centre - sides / 2, centre + sides / 2]) * (640, 480)).astype(int)
                pixels[y1:y2, x1:x2, label] = 255
                boxes.append((label, *centre, *sides))
            yield subset, number, cv2.imencode(".jpg", pixels)[1].tobytes(), boxes


def _compare(template: str, folder: Path, targets: Targets) -> None:
    """Whole epochs of fine-tuning, with their loading, and then as many steps of the bare loop."""
    ends: list[float] = []
    seconds: list[float] = []

    def watch(event: Event) -> None:
        ends.append(time.perf_counter())
        if isinstance(event, Progress) and event.activity in _COUNTED_EPOCHS:
            seconds.append(ends[-1] - ends[-2])

    tune_process()
    backbone = timm_name(installed_template(template).default_settings().model.backbone)
    torch.save(timm.create_model(backbone).state_dict(), folder / "random.pth")
    learning = {
        "head_steps": 20,
        "head_views": 1,
        "num_iters": 2 + len(_COUNTED_EPOCHS),
        "enable_early_stopping": False,
    }
    params = {"model": {"pretrained_weights": str(folder / "random.pth")}, "learning_parameters": learning}
    data, run = folder / "data", folder / "run"
    otx.train(template, train_data_roots=data, output=run, params=params, force=True, progress=watch)

    warm_up = 2 * _BARE_BATCHES
    bare_ends = [time.perf_counter() for _ in islice(bare_steps(run, data), warm_up + len(seconds))]
    images = len(seconds) * otx.load(run).spec.settings.learning_parameters.batch_size
    ours, bare = images / sum(seconds), images / (bare_ends[-1] - bare_ends[warm_up - 1])
    targets.note(f"{template}: images a second", ours)
    targets.at_least(f"{template}: over the bare loop's {bare:.0f}", ours / bare, LEAST_RATIO)


def bare_steps(run: Path, data: Path) -> Iterator[float]:
    """With what any careful loop has: batches in memory, channels last, a fused optimizer, and otx's autocast."""
    model = otx.load(run)
    learner, device = model.learner.train().to(memory_format=torch.channels_last), model.device
    size = model.spec.settings.learning_parameters.batch_size
    ((name, stream),) = learner.streams(load_training_data(data).subsets["train"]).items()
    examples = [stream.example(index % stream.size, generator(index)) for index in range(_BARE_BATCHES * size)]
    batches = [collate(examples[first::_BARE_BATCHES], device) for first in range(_BARE_BATCHES)]
    optimizer, half = torch.optim.AdamW(learner.parameters(), 1e-4, fused=True), half_precision_type(device)
    for batch in cycle(batches):
        with torch.autocast(device.type, half, enabled=half is not None):
            loss = sum(learner({name: batch}).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


if __name__ == "__main__":
    run_parts(classification, detection)
