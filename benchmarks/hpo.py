"""What `--enable-hpo` gains over the defaults, on the test split: python -m benchmarks.hpo OUTPUT [PART ...]

OTX_SEEDS and OTX_SETS name other seeds, and fewer classification sets.
"""

from pathlib import Path
from statistics import mean

import otx
from benchmarks.few_labels import CLASSIFICATION_SETS, SCORED, Figures, drawn, link, main_score, over_seeds
from benchmarks.harness import DATA, Targets, run_parts

_IMAGES_A_CLASS = 8


def with_and_without_search(data: Path, scored: Path, output: Path, seed: int) -> Figures:
    searched = otx.train(train_data_roots=data, seed=seed, output=output / "searched", enable_hpo=True)
    search = searched.metrics["hpo"]
    before = after = main_score(searched, scored)
    if search["best_trial"] != 0:  # the first trial has the defaults, so otherwise this is the same training
        before = main_score(otx.train(train_data_roots=data, seed=seed, output=output / "default"), scored)
    trainings = search["seconds"] / search["training_seconds"]
    return {"default": before, "gain": after - before, "search, in plain trainings": trainings}


def few_images(output: Path, targets: Targets) -> None:
    """A seed draws eight training images of each class. The validation split stays whole."""

    def measure(output: Path, seed: int) -> Figures:
        figures: Figures = {}
        for name in CLASSIFICATION_SETS:
            data, sample = DATA / name, output / name / "data"
            link(data.glob("val/*/*"), data, sample)
            for folder in (data / "train").iterdir():
                link(drawn(sorted(folder.iterdir()), _IMAGES_A_CLASS, seed), data, sample)
            found = with_and_without_search(sample, data / SCORED, output / name, seed)
            figures |= {f"{name}, {figure}": value for figure, value in found.items()}
        return figures | {"gain": mean(figures[f"{name}, gain"] for name in CLASSIFICATION_SETS)}

    over_seeds(output, targets, measure, gain=0.02)


def aquarium(output: Path, targets: Targets) -> None:
    data = DATA / "aquarium"
    for figure, value in with_and_without_search(data, data / "images" / SCORED, output, seed=0).items():
        targets.note(f"aquarium: {figure}", value)


if __name__ == "__main__":
    run_parts(few_images, aquarium)
