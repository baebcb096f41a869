"""The anomaly templates with their defaults: python -m benchmarks.anomaly OUTPUT [PART ...]"""

import shutil
from collections.abc import Iterable, Sequence
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from benchmarks import anomaly_cases
from benchmarks.harness import DATA, Targets, otx, run_parts, score
from otx import load, train
from otx.api.utils.image_files import read_image
from otx.runtime.files import write_bytes
from otx.runtime.items import Array
from otx.runtime.media.images import write_picture
from otx.runtime.model import Model

BALL_SCREW = DATA / "ball_screw"
SETS = ("ball_screw", "marble")
TASK, DEFAULT = "anomaly_segmentation", "anomaly-segmentation-dinov2-small"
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


def write_disturbed(source: Path, root: Path) -> Path:
    """A copy of a dataset in which each image has its own size, shape and exposure."""
    random = np.random.default_rng(0)
    for file in sorted(source.glob("*/*/*.jpg")):
        pixels, stretch = read_image(file), 1.3 ** random.uniform(-0.5, 0.5)
        sides = np.array(pixels.shape[1::-1]) * random.uniform(0.7, 1.4) * (stretch, 1 / stretch)
        size, gain = sides.round().astype(int).tolist(), random.uniform(0.7, 1.3)
        changed = (cv2.resize(pixels, size) * gain).round().clip(0, 255).astype(np.uint8)
        write_picture(root / file.relative_to(source).with_suffix(".png"), changed)
        if (mask := mask_of(file)).exists():
            resized = cv2.resize(read_image(mask)[..., 0], size, interpolation=cv2.INTER_NEAREST_EXACT)
            write_picture(root / mask.relative_to(source), resized)
    return root


def mask_of(image: Path) -> Path:
    return image.parents[2] / "ground_truth" / image.parent.name / f"{image.stem}_mask.png"


def copy_images(files: Sequence[Path], root: Path) -> Path:
    """These images of a dataset with their masks, as the training data of another."""
    for file in files:
        write_bytes(root / "train" / file.parent.name / file.name, file.read_bytes())
        if (mask := mask_of(file)).exists():
            write_bytes(root / mask.relative_to(file.parents[2]), mask.read_bytes())
    return root


def misjudged(model: Model, files: Iterable[Path]) -> list[Path]:
    return [file for file in files if (model.predict(file)["anomaly_score"] > 0.5) == (file.parent.name == "good")]


def through_int8(name: str, data: Path, output: Path, targets: Targets) -> dict[str, float]:
    """The INT8 model's scores on test."""
    run = otx("train", output / "train", "--task", TASK, "--train-data-roots", data)
    export = otx("export", output / "openvino", "--load-weights", run.output)
    int8 = otx("optimize", output / "int8", "--load-weights", export.output, "--train-data-roots", data)
    report, test = int8.read("metrics.json"), score(int8.output, data, output / "test")
    targets.at_most(f"{name}: seconds to INT8", run.seconds + export.seconds + int8.seconds, 180)
    targets.note(f"{name}: seconds of CPU to INT8", run.cpu_seconds + export.cpu_seconds + int8.cpu_seconds)
    share = report["after"]["size_bytes"] / report["before"]["size_bytes"]
    targets.at_most(f"{name}: INT8 ({report['recipe']}), share of the size", share, 0.3)
    for metric, value in test.items():
        targets.note(f"{name}: test {metric}", value)
    return test


def robustness(output: Path, targets: Targets) -> None:
    """The default on the sets as they are, and with every image disturbed."""
    tests = {name: through_int8(name, DATA / name, output / name, targets) for name in SETS}
    for name, test in tests.items():
        targets.at_most(f"{name}: false alarms on test", 1 - test["good_passed"], 0.1)
    plain = np.mean([test["image_AUROC"] for test in tests.values()])
    targets.at_least("mean test image AUROC", float(plain), 0.995)
    scores = []
    for name in SETS:
        folder = output / f"{name}-disturbed"
        data = write_disturbed(DATA / name, folder / "data")
        scores.append(through_int8(folder.name, data, folder, targets)["image_AUROC"])
    targets.at_least("mean test image AUROC, disturbed", float(np.mean(scores)), float(plain) - 0.02)


def cases(output: Path, targets: Targets) -> None:
    """Defects that the sets lack. Validation shows some only of the parts, and test has other exposures."""
    for name, (case, counts, suffix) in anomaly_cases.CASES.items():
        data = anomaly_cases.write_case(case, output / name / "data", counts, suffix)
        test = through_int8(name, data, output / name, targets)
        targets.at_least(f"{name}: test image AUROC", test["image_AUROC"], 0.95)


def feed_back(template: str, name: str, seed: int, output: Path) -> dict[str, int]:
    """Train on good images alone, and feed back the mistakes on val. The threshold stays, so it explains no gain."""
    val, test = (sorted((DATA / name / subset).glob("*/*.jpg")) for subset in ("val", "test"))
    run = train(template, train_data_roots=DATA / name / "train" / "good", output=output / "first", seed=seed)
    first = second = load(run)
    if mistakes := misjudged(first, val):
        folder = copy_images(mistakes, output / "mistakes")
        second = load(train(load_weights=run, train_data_roots=folder, output=output / "second", seed=seed))
    counts = {"fed back": len(mistakes), "fed back and still wrong": len(misjudged(second, mistakes))}
    for stage, model in {"before": first, "after": second}.items():
        errors = misjudged(model, test)
        counts[f"test errors {stage}"] = len(errors)
        counts[f"test false alarms {stage}"] = sum(file.parent.name == "good" for file in errors)
    return counts


def feedback(output: Path, targets: Targets) -> None:
    shutil.rmtree(output, ignore_errors=True)  # an earlier run's mistakes must not be fed back too
    for template, name in product((DEFAULT, "anomaly-segmentation-padim"), SETS):
        counts = [feed_back(template, name, seed, output / f"{template}-{name}-{seed}") for seed in range(3)]
        print(template, name, *counts, sep="\n  ")
        mean = {key: float(np.mean([each[key] for each in counts])) for key in counts[0]}
        title = f"{template.removeprefix('anomaly-segmentation-')}, {name}"
        targets.note(f"{title}: mistakes fed back", mean["fed back"])
        targets.at_most(f"{title}: of those, still wrong", mean["fed back and still wrong"], 0)
        for key in ("test false alarms before", "test false alarms after", "test errors before"):
            targets.note(f"{title}: {key}", mean[key])
        targets.at_most(f"{title}: test errors after", mean["test errors after"], mean["test errors before"] - 1 / 3)


def other_methods(output: Path, targets: Targets) -> None:
    for method in ("patchcore", "padim", "stfpm"):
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
    """On ResNet-18 at 128 x 128, to be quick. Both sets have enough patches to fill the pool several times."""
    peaks = []
    for count in (MANY // 5, MANY):
        data = write_surfaces(output / f"data-{count}", {"train/good": count, "val/good": 20})
        run = otx(
            "train",
            output / f"train-{count}",
            "anomaly-segmentation-patchcore",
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
    run_parts(robustness, cases, feedback, other_methods, surfaces, many)
