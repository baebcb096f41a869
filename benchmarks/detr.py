"""A brief fine-tuning of the real DETR, small enough for a CPU: python -m benchmarks.detr OUTPUT

It shows that the path works from checkpoint to INT8. It says little about what DETR reaches on a GPU.
"""

import sys
from pathlib import Path

from benchmarks.harness import DATA, Targets, otx, score

BCCD = DATA / "bccd"
BRIEF = {
    "model.trainable_fraction": 0,
    "learning_parameters.input_size": "192x256",
    "learning_parameters.num_iters": 2,
    "learning_parameters.batch_size": 2,
}


def main(output: Path) -> None:
    targets = Targets()
    brief = [word for name, value in BRIEF.items() for word in (f"--{name}", value)]
    run = otx("train", output / "train", "detection-detr-resnet50", "--train-data-roots", BCCD, "params", *brief)
    targets.note("training, seconds", run.seconds)
    targets.note("training, CPU seconds", run.cpu_seconds)
    targets.at_most("training, peak GB", run.peak_gb, 4)
    test = score(run.output, BCCD, output / "test")
    for metric in ("AP50", "mAP"):
        targets.note(f"test {metric}", test[metric])

    reference = max(epoch["validation"]["mAP"] for epoch in run.read("metrics.json")["epochs"])
    targets.note("validation mAP in torch", reference)
    export = otx("export", output / "openvino", "--load-weights", run.output)
    calibration = ("params", "--pot_parameters.stat_subset_size", 32)
    int8 = otx("optimize", output / "int8", "--load-weights", export.output, "--train-data-roots", BCCD, *calibration)
    report = int8.read("metrics.json")
    targets.at_most("OpenVINO FP32, gap in validation mAP", abs(reference - report["before"]["metrics"]["mAP"]), 0.005)
    targets.at_most(f"INT8 ({report['recipe']}), drop", reference - report["after"]["metrics"]["mAP"], 0.01)
    targets.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
