"""`otx select` against chance, and on many images. `python -m benchmarks.selection OUTPUT [PART ...]`"""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA, Targets, otx, run_parts
from otx.algorithms.common.backbones import Backbone
from otx.algorithms.common.coverage import embed_images, pick_covering
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.entities.train_parameters import TrainParameters
from otx.api.templates import default_template
from otx.commands.label_studio.tasks import open_task
from otx.data import load_dataset
from otx.data.checks.near_duplicates import SIDE, read_thumbnail
from otx.runtime.machine import chunks

DRAWS, PER_CLASS, RANDOM_PICKS = 5, 5, 2
TEMPLATE = default_template(TaskType.CLASSIFICATION, "CPU")
HEAD_ONLY = {"learning_parameters.num_iters": 1, "augmentation.horizontal_flip": False}


def train_head(
    items: Sequence[DatasetItemEntity], schema: LabelSchemaEntity, test: DatasetEntity, cache: Path
) -> float:
    """The test accuracy of the default classifier without fine-tuning. It holds out its own validation images."""
    task, curves = open_task(TEMPLATE, schema, None, HEAD_ONLY), {}
    options = TrainParameters(
        update_curves=lambda _, values: curves.update(values), validation_sets={"test": test}, feature_cache=cache
    )
    task.train(DatasetEntity(items), ModelEntity(None, task.task_environment.get_model_configuration()), options)
    task.unload()
    return curves["val_test/Accuracy"]


def measure_gain(name: str, output: Path, targets: Targets) -> float:
    """Each draw picks five images a class, on average, from a random four fifths of the training images."""
    dataset, schema = load_dataset(DATA / name, test_data_roots=DATA / name)
    train, test = dataset.get_subset(Subset.TRAINING), dataset.get_subset(Subset.TESTING)
    backbone = Backbone(TEMPLATE.default_settings().model, (SIDE, SIDE), pretrained=True)
    features = np.concatenate([embed_images(backbone, own) for own in chunks(map(read_thumbnail, train.items()), 8)])
    count, scores = PER_CLASS * len(schema.get_labels(False)), []
    for seed in range(DRAWS):
        random = np.random.default_rng(seed)
        pool = random.permutation(len(train))[: len(train) * 4 // 5]
        sides = [pool[list(pick_covering(features[pool], count))]]
        sides += [random.permutation(pool)[:count] for _ in range(RANDOM_PICKS)]
        scores.append([train_head([train[at] for at in own.tolist()], schema, test, output) for own in sides])
    picked, *by_chance = np.mean(scores, axis=0)
    targets.note(f"{name}: picked", picked)
    targets.note(f"{name}: random", np.mean(by_chance))
    return picked - np.mean(by_chance)


def gain(output: Path, targets: Targets) -> None:
    gains = [measure_gain(name, output, targets) for name in ("trashnet", "grocery", "beans")]
    targets.at_least("Gain in accuracy", float(np.mean(gains)), 0.05)


def growth(output: Path, targets: Targets) -> None:
    """Each image is a blend of two photos. ResNet-18 compares them, beside which all other work shows more."""
    photos = [cv2.imread(str(file)) for file in sorted((DATA / "trashnet/train").rglob("*.jpg"))]
    random, runs = np.random.default_rng(0), {}
    for number in range(10_000):
        first, second = (cv2.resize(photos[at], (288, 216)) for at in random.integers(len(photos), size=2))
        (folder := output / "images" / ("few" if number < 2000 else "more")).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(folder / f"{number}.jpg"), cv2.addWeighted(first, 0.5, second[::-1], 0.5, 0))
    for count, folder in {2000: output / "images/few", 10_000: output / "images"}.items():
        runs[count] = otx("select", output / "picked", folder, "--template", "ResNet-18")
    targets.at_most("Time for five times the images", runs[10_000].cpu_seconds / runs[2000].cpu_seconds, 5.5)
    targets.at_most("Memory for 10,000 images, GB", runs[10_000].peak_gb, 2)


if __name__ == "__main__":
    run_parts(gain, growth)
