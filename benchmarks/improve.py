"""A second round of labelling, over three seeds: python -m benchmarks.improve OUTPUT [PART ...]

A first model learns a random quarter of the training images. Another quarter joins them, by `predict --rank` or at
random. On each half, one model is trained afresh, and one goes on from the first with a budget of under half that
one's time. All have the task's small template, since the part trains fifteen models, and the whole validation split.
Scores are of the test split, or with OTX_SCORE_ON=val, of that one.
"""

import csv
import json
import time
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import otx
from benchmarks.few_labels import SCORED, Figures, drawn, link, main_score, over_seeds
from benchmarks.harness import DATA, Targets, run_parts
from otx.experiments.outputs import Run

BEANS, CHESS = DATA / "beans", DATA / "chess"
WAYS = ("ranked", "random")
BUDGET = 0.45  # of the time of training afresh, which leaves room to finish within half of it

Writer = Callable[[Collection[Path], Path], None]  # makes a dataset of these training images, and all of validation


def write_beans(files: Collection[Path], target: Path) -> None:
    link([*files, *BEANS.glob("val/*/*")], BEANS, target)


def write_chess(files: Collection[Path], target: Path) -> None:
    link([*files, *CHESS.glob("images/val/*"), CHESS / "annotations" / "instances_val.json"], CHESS, target)
    content, names = json.loads((CHESS / "annotations" / "instances_train.json").read_text()), {f.name for f in files}
    images = {image["id"]: image for image in content["images"] if image["file_name"] in names}
    kept = [entry for entry in content["annotations"] if entry["image_id"] in images]
    (target / "annotations" / "instances_train.json").write_text(
        json.dumps(content | {"images": list(images.values()), "annotations": kept})
    )


def ranked(model: Run, files: Collection[Path], root: Path, output: Path) -> list[Path]:
    link(files, root, output / "unlabelled")
    otx.predict(load_weights=model, input=output / "unlabelled", rank=True, output=output / "ranking")
    with (output / "ranking" / "to_label.csv").open(encoding="utf-8-sig") as listing:
        return [root / row["image"] for row in csv.DictReader(listing)]


def timed_training(**arguments: Any) -> tuple[Run, float]:
    began = time.perf_counter()
    return otx.train(**arguments), time.perf_counter() - began


def second_round(template: str, pool: Path, write: Writer, scored: Path, output: Path, seed: int) -> Figures:
    files = sorted(pool.rglob("*.jpg"))
    files, quarter = drawn(files, len(files), seed), len(files) // 4
    labelled, unlabelled = files[:quarter], files[quarter:]
    write(labelled, output / "quarter")
    first = otx.train(template, train_data_roots=output / "quarter", seed=seed, output=output / "first")

    figures = {"a quarter": main_score(first, scored)}
    for way, order in zip(WAYS, (ranked(first, unlabelled, pool, output), unlabelled), strict=True):
        write([*labelled, *order[:quarter]], output / way / "data")
        train = partial(timed_training, template=template, train_data_roots=output / way / "data", seed=seed)
        afresh, seconds = train(output=output / way / "afresh")
        continued, own_seconds = train(
            output=output / way / "continued", load_weights=first, time_budget=BUDGET * seconds
        )
        figures |= {
            f"{way}, afresh": (level := main_score(afresh, scored)),
            f"{way}, afresh, seconds": seconds,
            f"{way}, continued less afresh": main_score(continued, scored) - level,
            f"{way}, share of time saved": 1 - own_seconds / seconds,
        }
    return figures | {"ranked less random": figures["ranked, afresh"] - figures["random, afresh"]}


LEAST = {
    f"{way}, {name}": least
    for way in WAYS
    for name, least in {"continued less afresh": -0.01, "share of time saved": 0.5}.items()
}


def beans(output: Path, targets: Targets) -> None:
    measure = partial(second_round, "classification-convnext-atto", BEANS / "train", write_beans, BEANS / SCORED)
    over_seeds(output, targets, measure, **LEAST)


def chess(output: Path, targets: Targets) -> None:
    images = CHESS / "images"
    measure = partial(second_round, "detection-convnext-atto", images / "train", write_chess, images / SCORED)
    over_seeds(output, targets, measure, **LEAST)


if __name__ == "__main__":
    run_parts(beans, chess)
