"""`otx select` against chance: a linear probe on DINOv2's features, with five labels a class on average.

Each of five draws picks from a random four fifths of the training images. `python -m benchmarks.selection OUTPUT`
"""

from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegression

from benchmarks.harness import DATA, Targets, run_parts
from otx.algorithms.common.backbones import Backbone
from otx.algorithms.common.coverage import embed_image, pick_covering
from otx.algorithms.parameters import ModelParameters
from otx.data.checks.near_duplicates import SIDE, read_thumbnail
from otx.data.loading import check_data

SETS, DRAWS, PER_CLASS, RANDOM_PICKS = ("trashnet", "grocery", "beans"), 5, 5, 10


def load_features(output: Path, name: str, subset: str) -> tuple[np.ndarray, np.ndarray]:
    """With their labels. They are computed once."""
    if not (file := output.parent / f"{name}-{subset}.npz").is_file():
        backbone = Backbone(ModelParameters(backbone="facebook/dinov2-small"), (SIDE, SIDE), pretrained=True)
        items = check_data(DATA / name).subsets[subset]
        file.parent.mkdir(parents=True, exist_ok=True)
        features = [embed_image(backbone, read_thumbnail(item)) for item in items]
        np.savez(file, features=features, labels=[item.truth.labels[0] for item in items])
    with np.load(file) as stored:
        return stored["features"], stored["labels"]


def gain(output: Path, targets: Targets, subset: str = "test") -> None:
    gains = []
    for name in SETS:
        (features, labels), scored = load_features(output, name, "train"), load_features(output, name, subset)
        count, scores = PER_CLASS * len(set(labels)), []
        for seed in range(DRAWS):
            random = np.random.default_rng(seed)
            pool = random.permutation(len(labels))[: len(labels) * 4 // 5]
            sides = [pool[list(pick_covering(features[pool], count, seed))]]
            sides += [random.permutation(pool)[:count] for _ in range(RANDOM_PICKS)]
            scores.append([LogisticRegression().fit(features[own], labels[own]).score(*scored) for own in sides])
        picked, by_chance = np.mean(scores, axis=0)[0], np.mean(scores, axis=0)[1:].mean()
        targets.note(f"{name}: picked", picked)
        targets.note(f"{name}: random", by_chance)
        gains.append(picked - by_chance)
    targets.at_least("Gain in accuracy", float(np.mean(gains)), 0.05)


if __name__ == "__main__":
    run_parts(gain)
