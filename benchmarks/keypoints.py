"""The default for keypoints, from a folder to INT8: python -m benchmarks.keypoints OUTPUT [horses] [bees] [latency]"""

from pathlib import Path

from benchmarks.harness import DATA, Targets, otx, run_parts, score


def train(name: str, task: str, output: Path) -> tuple[Path, Path, float]:
    """The FP32 export, the INT8 one, and the CPU seconds of all three steps."""
    data = ("--train-data-roots", DATA / name)
    run = otx("train", output / "train", "--task", task, *data)
    export = otx("export", output / "fp32", "--load-weights", run.output)
    int8 = otx("optimize", output / "int8", "--load-weights", export.output, *data)
    return export.output, int8.output, sum(step.cpu_seconds for step in (run, export, int8))


def measure(name: str, least: float, output: Path, targets: Targets) -> None:
    fp32, int8, seconds = train(name, "keypoint_detection", output / name)
    before, after = (score(model, DATA / name, model / "test")["mAP"] for model in (fp32, int8))
    targets.note(f"{name}: CPU seconds", seconds)
    targets.at_least(f"{name}: INT8, test mAP", after, least)
    targets.at_most(f"{name}: INT8, drop in test mAP", before - after, 0.01)


def horses(output: Path, targets: Targets) -> None:
    measure("horses", 0.85, output, targets)


def bees(output: Path, targets: Targets) -> None:
    measure("bees", 0.60, output, targets)


def latency(output: Path, targets: Targets) -> None:
    """Of the models that the other parts have left, beside the detector on the same data."""
    for own in output.glob("*/int8"):
        name = own.parent.name
        _, boxes, _ = train(name, "detection", output / "boxes" / name)
        first, second = (
            otx("benchmark", model / "speed", "--load-weights", model).read("benchmark.json") for model in (own, boxes)
        )
        ratio = first["latency_ms"] / second["latency_ms"]
        targets.at_most(f"{name}: latency, in those of the detector", ratio, 1.5)


if __name__ == "__main__":
    run_parts(horses, bees, latency)
