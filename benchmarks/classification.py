"""The main job on trashnet with default settings, two ranks beside one, and dubai_multilabel.

python -m benchmarks.classification OUTPUT [main] [ranks] [multilabel]
"""

import sys
from pathlib import Path

from benchmarks.harness import DATA, Targets, otx, score, seconds_to_reach

TRASHNET = DATA / "trashnet"


def main_job(folder: Path, targets: Targets) -> None:
    run = otx("train", folder / "train", "--train-data-roots", TRASHNET)
    in_torch = score(run.output, TRASHNET, folder / "eval-torch")["Accuracy"]
    export = otx("export", folder / "export", "--load-weights", run.output)
    in_fp32 = score(export.output, TRASHNET, folder / "eval-fp32")["Accuracy"]
    int8 = otx("optimize", folder / "int8", "--load-weights", export.output, "--train-data-roots", TRASHNET)
    in_int8 = score(int8.output, TRASHNET, folder / "eval-int8")["Accuracy"]
    predict = otx("predict", folder / "predict", "--load-weights", int8.output, "--input", TRASHNET / "test")
    targets.at_least("trashnet: test accuracy", in_torch, 0.90)
    targets.at_most("trashnet: seconds to 0.88 on validation", seconds_to_reach(run, "Accuracy", 0.88), 120)
    targets.at_most("trashnet: change of test accuracy in FP32", abs(in_fp32 - in_torch), 0.005)
    targets.at_most("trashnet: change of test accuracy in INT8", abs(in_int8 - in_torch), 0.01)
    steps = {"train": run, "export": export, "optimize": int8, "predict": predict}
    targets.at_most("trashnet: peak GB", max(step.peak_gb for step in steps.values()), 3)
    for name, step in steps.items():
        targets.note(f"trashnet: seconds of {name}", step.seconds)
    for side in ("before", "after"):
        report = int8.read("metrics.json")[side]
        targets.note(f"trashnet: MB {side} INT8", report["size_bytes"] / 1e6)
        targets.note(f"trashnet: ms an image {side} INT8", report["latency_ms"])


def ranks(folder: Path, targets: Targets) -> None:
    """ResNet-18 at a small size, because there fine-tuning changes the score a lot, and quickly."""
    words = ("ResNet-18", "--train-data-roots", TRASHNET)
    params = ("params", "--model.input_scale", 96, "--learning_parameters.num_iters", 4)
    runs = [otx("train", folder / f"ranks-{count}", *words, "--processes", count, *params) for count in (1, 2)]
    one, two = (run.read("metrics.json")["validation"]["Accuracy"] for run in runs)
    rescored = score(runs[1].output, TRASHNET / "val", folder / "eval-ranks")["Accuracy"]
    targets.at_most("two ranks: difference from one process on the same weights", abs(two - rescored), 0)
    targets.note("one rank: validation accuracy", one)
    targets.at_least("two ranks: validation accuracy, within 0.02 of one rank's", two, one - 0.02)
    targets.at_most("two ranks: peak GB", runs[1].peak_gb, 3)


def multilabel(folder: Path, targets: Targets) -> None:
    run = otx("train", folder / "multilabel", "--train-data-roots", DATA / "dubai_multilabel", "--time-budget", "3m")
    targets.note(
        "dubai_multilabel: test mAP", score(run.output, DATA / "dubai_multilabel", folder / "eval-multi")["mAP"]
    )
    targets.note("dubai_multilabel: seconds of train", run.seconds)
    targets.at_most("dubai_multilabel: peak GB", run.peak_gb, 3)


if __name__ == "__main__":
    parts, found = {"main": main_job, "ranks": ranks, "multilabel": multilabel}, Targets()
    for part in sys.argv[2:] or parts:
        parts[part](Path(sys.argv[1]), found)
    found.finish()
