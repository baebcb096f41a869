"""How often the 95% intervals hold the truth, on simulated answers: python -m benchmarks.intervals OUTPUT [PART ...]

Two models are equally good by construction, and err on partly the same images. Their answers go through each family's
real evaluator. The true score is that of 20,000 simulated images.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Targets, run_parts
from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.reports.intervals import paired_interval, score_interval
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.media.images import ArraySource
from otx.runtime.pipeline import Pipeline

LABELS, SHARES = ["a", "b", "c"], [0.6, 0.3, 0.1]
SIZES, TRIALS, POPULATION = (50, 200), 1000, 20_000
_NO_PIXELS = ArraySource(np.zeros((1, 1, 3), np.uint8))

Random = np.random.Generator
Outcome = tuple[Item, list[Prediction]]  # an image, and the answer of each model


def shared_noise(random: Random, count: int = 1) -> np.ndarray:
    """For each of two models, standard normal values that correlate by 0.7: what is hard for one is for the other."""
    return 0.7**0.5 * random.normal(size=count) + 0.3**0.5 * random.normal(size=(2, count))


def classified(random: Random, margin: float) -> Outcome:
    label = random.choice(3, p=SHARES)
    answers = [np.eye(3)[(label + (noise > margin)) % 3] for noise in shared_noise(random)[:, 0]]
    return Item(_NO_PIXELS, "", 1, 1, Annotations(np.array([label]))), [
        Prediction(probabilities=row) for row in answers
    ]


def detected(random: Random) -> Outcome:
    """Up to six objects, whose difficulty depends on the image, and two false candidates."""
    count = random.integers(1, 7)
    labels = random.choice(3, count + 2, p=SHARES)
    boxes = np.arange(count + 2)[:, None] * 100.0 + [0, 0, 40, 40]
    answers = []
    for noise in shared_noise(random, count + 2) + random.normal(0, 0.5):
        scores = 1 / (1 + np.exp(noise - np.where(np.arange(count + 2) < count, 1, -1)))
        found = Annotations(labels, scores, boxes + 2 * np.exp(0.7 * noise)[:, None])
        answers.append(Prediction(found[np.argsort(-scores)]))
    return Item(_NO_PIXELS, "", 900, 900, Annotations(labels[:count], boxes=boxes[:count])), answers


def segmented(random: Random) -> Outcome:
    """Four regions, of which a varying part is taken for the next class."""
    truth = np.repeat(random.choice(4, 4, p=[0.3, 0.4, 0.2, 0.1]), 25).reshape(4, 25)
    wrong = [np.arange(25) < 3 * np.exp(noise)[:, None] for noise in shared_noise(random, 4)]
    return Item(_NO_PIXELS, "", 25, 4, index_map=lambda: truth), [Prediction(index_map=(truth + w) % 4) for w in wrong]


def inspected(random: Random) -> Outcome:
    is_defect = int(random.random() < 0.4)
    distances = 10 + 2 * is_defect + shared_noise(random)[:, 0]
    answers = [Prediction(saliency=np.full((1, 1, 1), distance)) for distance in distances]
    return Item(_NO_PIXELS, "", 1, 1, Annotations(np.array([is_defect]))), answers


def coverage(name: str, pipeline: Pipeline, outcome: Callable[[Random], Outcome], targets: Targets) -> None:
    random, evaluator = np.random.default_rng(0), pipeline.evaluator()
    items, answers = zip(*(outcome(random) for _ in range(POPULATION)), strict=True)
    condensed = [[evaluator.condense(item, one) for one in both] for item, both in zip(items, answers, strict=True)]
    true_score = next(iter(evaluator.score(items, [both[0] for both in condensed]).values()))
    for size in SIZES:
        paired = single = 0
        for _ in range(TRIALS):
            drawn, sides = random.choice(POPULATION, size, replace=False), random.integers(2, size=size)
            truth = [items[n] for n in drawn]
            first, second = (
                evaluator.weighted_score(truth, [condensed[n][side] for n, side in zip(drawn, own, strict=True)])
                for own in (sides, 1 - sides)  # dealt at random, so that the two are exactly as good
            )
            a, b = (float(score(np.ones((1, size), int))[0]) for score in (first, second))
            low, high = paired_interval(b - a, first, second, size)
            paired += low <= 0 <= high
            low, high = score_interval(a, first, size)
            single += low <= true_score <= high
        label = f"{name} {true_score:.2f}, {size} images"
        targets.at_least(f"{label}: compare holds zero", paired / TRIALS, 0.93)
        targets.at_most(f"{label}: compare holds zero", paired / TRIALS, 0.98)
        targets.note(f"{label}: a score's holds the truth", single / TRIALS)


def classification(_: Path, targets: Targets) -> None:
    groups = {"exclusive": [[0, 1, 2]], "independent": [], "parents": [-1] * 3}
    pipeline = ClassificationPipeline(labels=LABELS, input_size=(1, 1), **groups)
    for margin in (0.67, 1.28):
        coverage("Accuracy", pipeline, partial(classified, margin=margin), targets)


def detection(_: Path, targets: Targets) -> None:
    coverage("mAP", DetectionPipeline(labels=LABELS, input_size=(1, 1)), detected, targets)


def segmentation(_: Path, targets: Targets) -> None:
    coverage("mIoU", SegmentationPipeline(labels=LABELS, input_size=(1, 1), threshold=0), segmented, targets)


def anomaly(_: Path, targets: Targets) -> None:
    coverage("AUROC", AnomalyPipeline(labels=["good", "bad"], input_size=(1, 1)), inspected, targets)


if __name__ == "__main__":
    run_parts(classification, detection, segmentation, anomaly)
