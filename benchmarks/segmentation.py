"""Semantic segmentation with the fast template's defaults: python -m benchmarks.segmentation OUTPUT"""

import shutil
import sys
from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA, Targets, otx, score
from otx.runtime.items import Array

DUBAI = DATA / "dubai_aerial"
TILING = ("params", "--tiling_parameters.enable_tiling", "true")


def patches(folder: str) -> list[Array]:
    flag = cv2.IMREAD_COLOR if folder == "images" else cv2.IMREAD_UNCHANGED
    return [np.asarray(cv2.imread(str(path), flag)) for path in sorted((DUBAI / "val" / folder).iterdir())]


def mosaic(parts: list[Array], across: int, first: int = 0) -> Array:
    chosen = [parts[(first + place) % len(parts)] for place in range(across**2)]
    return np.vstack([np.hstack(chosen[row * across : (row + 1) * across]) for row in range(across)])


def write_mosaics(root: Path) -> None:
    """Five scenes of 4 x 4 validation patches."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True, exist_ok=True)
        parts = patches(folder)
        for number in range(5):
            cv2.imwrite(str(root / folder / f"{number}.png"), mosaic(parts, 4, 16 * number))
    shutil.copyfile(DUBAI / "val" / "dataset_meta.json", root / "dataset_meta.json")


def main(output: Path) -> None:
    targets = Targets()
    run = otx("train", output / "train", "segmentation-resnet18", "--train-data-roots", DUBAI)
    targets.at_most("training, seconds", run.seconds, 480)
    targets.note("training, CPU seconds", run.cpu_seconds)
    targets.at_most("training, peak GB", run.peak_gb, 4)
    test = score(run.output, DUBAI / "test", output / "test")
    targets.at_least("test mIoU", test["mIoU"], 0.68)
    targets.note("test Dice", test["Dice"])

    reference = max(epoch["validation"]["mIoU"] for epoch in run.read("metrics.json")["epochs"])
    targets.note("validation mIoU in torch", reference)
    for kind in ("onnx", "openvino"):
        export = otx("export", output / kind, "--load-weights", run.output, "--export-type", kind)
        gap = abs(score(export.output, DUBAI / "val", output / f"{kind}-val")["mIoU"] - reference)
        targets.at_most(f"{kind} FP32, gap in validation mIoU", gap, 0.005)
    int8 = otx("optimize", output / "int8", "--load-weights", export.output, "--train-data-roots", DUBAI)
    report = int8.read("metrics.json")
    targets.at_most("INT8, drop in validation mIoU", reference - report["after"]["metrics"]["mIoU"], 0.01)
    targets.at_most("INT8, peak GB", int8.peak_gb, 4)
    for stage in ("before", "after"):
        targets.note(f"milliseconds an image {stage} INT8", report[stage]["latency_ms"])

    write_mosaics(output / "mosaics")
    for name, words in (("resized", ()), ("tiled", TILING)):
        found = score(int8.output, output / "mosaics", output / name, *words)
        targets.note(f"mIoU of INT8 on 1024 x 1024 mosaics, {name}", found["mIoU"])

    huge = output / "huge.jpg"
    cv2.imwrite(str(huge), mosaic(patches("images"), 40)[:10_000, :10_000])
    sized = ("--tiling_parameters.enable_adaptive_params", "false", "--tiling_parameters.tile_size", 512)
    mapped = otx("predict", output / "huge", "--load-weights", run.output, "--input", huge, *TILING, *sized)
    targets.at_most("10,000 x 10,000 image in torch, peak GB", mapped.peak_gb, 2)
    targets.note("10,000 x 10,000 image in torch, seconds", mapped.seconds)
    targets.finish()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
