"""The anomaly templates with their defaults: python -m benchmarks.anomaly OUTPUT [PART ...]"""

from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA, Targets, otx, run_parts, score
from otx.runtime.items import Array
from otx.runtime.results import write_picture

BALL_SCREW = DATA / "ball_screw"
DEFAULT = "anomaly-segmentation-patchcore"
MANY = 5000


def surface(random: np.random.Generator, defective: bool) -> tuple[Array, Array]:
    """Woven cloth in any size and under any light, and the mask of its stain, scratch or pulled threads."""
    y, x = np.mgrid[:256, :256] + cv2.resize(random.normal(0, 0.8, (8, 8)), (256, 256), interpolation=cv2.INTER_CUBIC)
    mask, kind = np.zeros((256, 256), np.uint8), random.integers(3)
    centre = random.integers(30, 226, 2)
    if defective and kind == 0:
        cv2.line(
            mask, centre.tolist(), (centre + random.integers(20, 45, 2) * random.choice([-1, 1], 2)).tolist(), 1, 3
        )
    elif defective:
        cv2.ellipse(mask, centre.tolist(), random.integers(7, 18, 2).tolist(), random.uniform(0, 180), 0, 360, 1, -1)
    soft, turn = cv2.GaussianBlur(mask.astype(float), (0, 0), 1), random.normal(0, 0.04)
    across, along = x + turn * y + random.uniform(0, 10), y - turn * x + random.uniform(0, 10)
    weave = np.sin(across / 1.6) * np.where(soft * (kind == 1) > 0.5, 1, np.sin(along / 1.6))
    grain = cv2.GaussianBlur(random.normal(0, 20, (256, 256)), (0, 0), 0.8)
    grey = (130 + 35 * weave + grain) * (1 + soft * (0.35, 0, -0.3)[kind])
    light = random.uniform(0.6, 1.2) * cv2.resize(random.uniform(0.6, 1.2, (2, 3)), (256, 256), interpolation=2)
    pixels = np.clip((grey * light)[..., None] * (1, 0.9, 0.75), 0, 255).astype(np.uint8)
    size = random.integers(256, 520, 2).tolist()
    return cv2.resize(pixels, size), cv2.resize(mask * 255, size, interpolation=cv2.INTER_NEAREST)


def write_surfaces(root: Path, counts: dict[str, int]) -> Path:
    for seed, (folder, count) in enumerate(counts.items()):
        random = np.random.default_rng(seed)
        for number in range(count):
            pixels, mask = surface(random, not folder.endswith("good"))
            write_picture(root / folder / f"{seed}_{number}.jpg", pixels)
            if mask.any():
                write_picture(root / "ground_truth" / "flaw" / f"{seed}_{number}_mask.png", mask)
    return root


def ball_screw(output: Path, targets: Targets) -> None:
    run = otx("train", output / "train", DEFAULT, "--train-data-roots", BALL_SCREW)
    test = score(run.output, BALL_SCREW, output / "test")
    targets.at_most("ball_screw: training, seconds", run.seconds, 60)
    targets.at_least("ball_screw: test image AUROC", test["image_AUROC"], 0.95)
    targets.at_least("ball_screw: test pixel AUROC", test["pixel_AUROC"], 0.98)
    targets.note("ball_screw: test image F1", test["image_F1"])
    targets.note("ball_screw: test pixel F1", test["pixel_F1"])
    export = otx("export", output / "openvino", "--load-weights", run.output)
    exported = score(export.output, BALL_SCREW, output / "openvino-test")
    targets.at_most("ball_screw: OpenVINO, largest gap", max(abs(exported[key] - test[key]) for key in test), 0.005)
    int8 = otx("optimize", output / "int8", "--load-weights", export.output, "--train-data-roots", BALL_SCREW)
    report = int8.read("metrics.json")
    targets.at_most(f"ball_screw: INT8 ({report['recipe']}), drop on validation", report["drop"], 0.01)
    for stage in ("before", "after"):
        targets.note(f"ball_screw: milliseconds an image {stage} INT8", report[stage]["latency_ms"])


def other_methods(output: Path, targets: Targets) -> None:
    for method in ("padim", "stfpm"):
        run = otx(
            "train",
            output / method,
            f"anomaly-segmentation-{method}",
            "--train-data-roots",
            BALL_SCREW,
            "--time-budget",
            "3m",
        )
        test = score(run.output, BALL_SCREW, output / f"{method}-test")
        targets.note(f"{method}: training, seconds", run.seconds)
        for metric in ("image_AUROC", "pixel_AUROC"):
            targets.note(f"{method}: test {metric}", test[metric])


def surfaces(output: Path, targets: Targets) -> None:
    """Trained on good images alone, so that the threshold comes from the false-alarm rate."""
    data = write_surfaces(output / "data", {"train/good": 100, "test/good": 60, "test/flaw": 60})
    run = otx("train", output / "train", DEFAULT, "--train-data-roots", data)
    for metric, value in score(run.output, data, output / "test").items():
        targets.note(f"surfaces: test {metric}", value)


def many(output: Path, targets: Targets) -> None:
    """At 128 x 128, to be quick. Both sets have enough patches to fill the pool several times."""
    peaks = []
    for count in (MANY // 5, MANY):
        data = write_surfaces(output / f"data-{count}", {"train/good": count, "val/good": 20})
        run = otx(
            "train",
            output / f"train-{count}",
            DEFAULT,
            "--train-data-roots",
            data,
            "params",
            "--model.input_scale",
            128,
        )
        targets.note(f"{count} images: seconds", run.seconds)
        targets.note(f"{count} images: peak GB", run.peak_gb)
        peaks.append(run.peak_gb)
    targets.at_most("growth of the peak, GB", peaks[1] - peaks[0], 0.5)  # the image cache's limit


if __name__ == "__main__":
    run_parts(ball_screw, other_methods, surfaces, many)
