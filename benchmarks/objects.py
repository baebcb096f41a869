"""The fast object templates with their defaults: python -m benchmarks.objects OUTPUT [bccd] [nuclei] [nuclei_obb]"""

import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.harness import DATA, Measured, Targets, otx, score, seconds_to_reach


@dataclass(frozen=True)
class Case:
    template: str
    seconds: int
    test: dict[str, float]
    early: tuple[float, int] | None = None  # a validation AP50, and the seconds within which it is due


CASES = {
    "bccd": Case("detection-resnet18", 480, {"AP50": 0.90, "mAP": 0.58}, early=(0.85, 120)),
    "nuclei": Case("instance-resnet18", 600, {"AP50": 0.80}),
    "nuclei_obb": Case("rotated-convnext-tiny", 480, {"AP50": 0.75}),
}


def train(name: str, output: Path, targets: Targets) -> Measured:
    case = CASES[name]
    run = otx("train", output / "train", case.template, "--train-data-roots", DATA / name)
    targets.at_most(f"{name}: training, seconds", run.seconds, case.seconds)
    targets.note(f"{name}: training, CPU seconds", run.cpu_seconds)
    targets.at_most(f"{name}: training, peak GB", run.peak_gb, 4)
    if case.early:
        level, seconds = case.early
        targets.at_most(f"{name}: seconds to validation AP50 {level}", seconds_to_reach(run, "AP50", level), seconds)
    test = score(run.output, DATA / name, output / "test")
    for metric in ("AP50", "mAP"):
        if metric in case.test:
            targets.at_least(f"{name}: test {metric}", test[metric], case.test[metric])
        else:
            targets.note(f"{name}: test {metric}", test[metric])
    return run


def export(name: str, run: Measured, output: Path, targets: Targets) -> None:
    reference = max(epoch["validation"]["mAP"] for epoch in run.read("metrics.json")["epochs"])
    targets.note(f"{name}: validation mAP in torch", reference)
    onnx = otx("export", output / "onnx", "--load-weights", run.output, "--export-type", "onnx")
    in_onnx = score(onnx.output, validation_root(name), output / "onnx-val")
    openvino = otx("export", output / "openvino", "--load-weights", run.output)
    int8 = otx("optimize", output / "int8", "--load-weights", openvino.output, "--train-data-roots", DATA / name)
    before, after = (int8.read("metrics.json")[stage] for stage in ("before", "after"))
    targets.at_most(f"{name}: ONNX, gap in validation mAP", abs(in_onnx["mAP"] - reference), 0.005)
    targets.at_most(f"{name}: OpenVINO FP32, gap in validation mAP", abs(before["metrics"]["mAP"] - reference), 0.005)
    targets.at_most(f"{name}: INT8, drop in validation mAP", reference - after["metrics"]["mAP"], 0.01)
    targets.at_most(f"{name}: INT8, peak GB", int8.peak_gb, 4)
    targets.note(f"{name}: milliseconds an image in FP32", before["latency_ms"])
    targets.note(f"{name}: milliseconds an image in INT8", after["latency_ms"])


def validation_root(name: str) -> Path:
    return DATA / name / "val" if name == "nuclei_obb" else DATA / name / "images" / "val"


def main(output: Path, names: list[str]) -> None:
    targets = Targets()
    for name in names or CASES:
        export(name, train(name, output / name, targets), output / name, targets)
    targets.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
