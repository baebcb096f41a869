"""Fine-tuning beside a bare PyTorch loop, on the same learner."""

import time
from functools import partial
from pathlib import Path

import torch

import otx
from benchmarks.harness import DATA, Targets
from benchmarks.speed.turns import DEVICE, in_turn, judge
from otx.data import load_training_data
from otx.runtime.machine import tune_process
from otx.training.events import Event, Progress
from otx.training.loading import collate
from otx.training.precision import half_precision_type

_WARM_UP, _STEPS = 2, 8


class _Enough(Exception):
    pass


def fine_tuning(output: Path, targets: Targets) -> None:
    tune_process()
    for task, name in {"classification": "trashnet", "detection": "bccd"}.items():
        sides = (partial(side, output / task, task, DATA / name) for side in (_ours, _bare))
        judge(targets, f"{task}, images a second", *in_turn(*sides), least=0.9)


def _ours(folder: Path, task: str, data: Path) -> float:
    """Steps of the second epoch, whose first decoded the images. Later turns resume from that first one."""
    times = {}

    def watch(event: Event) -> None:
        if isinstance(event, Progress) and event.activity == "Epoch 2":
            times[event.done] = time.perf_counter()
            if event.done == _WARM_UP + _STEPS:
                raise _Enough

    first = {
        "train_data_roots": data,
        "output": folder,
        "force": True,
        "params": {"learning_parameters.head_steps": 20},
    }
    words = {"resume_from": folder} if (folder / "checkpoints/last.pth").is_file() else first
    try:
        otx.train(f"{task}-resnet18", **words, **{DEVICE[0][2:]: DEVICE[1]}, progress=watch)
    except _Enough:
        batch = otx.load(folder).description.settings.learning_parameters.batch_size
    return _STEPS * batch / (times[_WARM_UP + _STEPS] - times[_WARM_UP])


def _bare(folder: Path, task: str, data: Path) -> float:
    """With what any careful loop has: channels last, a fused optimizer, and autocast where otx uses it."""
    model = otx.load(folder)
    learner, device = model.learner.train().to(memory_format=torch.channels_last), model.device
    size = model.description.settings.learning_parameters.batch_size
    ((name, stream),) = learner.streams(load_training_data(data).subsets["train"]).items()
    starts = range(0, (_WARM_UP + _STEPS) * size, size)
    batches = [collate([stream.example(start + row, None) for row in range(size)], device) for start in starts]
    optimizer, half = torch.optim.AdamW(learner.parameters(), 1e-4, fused=True), half_precision_type(device)
    times = []
    for batch in batches:
        with torch.autocast(device.type, half, enabled=half is not None):
            loss = sum(learner({name: batch}).values())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        times.append(time.perf_counter())
    return _STEPS * size / (times[-1] - times[_WARM_UP - 1])
