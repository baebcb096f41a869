"""Classes that differ only in motion, and real video: python -m benchmarks.actions OUTPUT [PART ...]"""

from pathlib import Path

import cv2
import numpy as np

from benchmarks.harness import DATA, Targets, otx, run_parts, score
from otx.runtime.items import Array
from otx.runtime.media.images import write_picture
from otx.testing.datasets import write_video

HEIGHT, WIDTH, FRAMES, KEY = 144, 192, 16, 8
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
TURNS = {"clockwise": 1, "anticlockwise": -1}


class Studio:
    """Cuts objects and scenery from the photos of one subset, at random, so that only motion tells the class."""

    def __init__(self, subset: str) -> None:
        self.random = np.random.default_rng(list(subset.encode()))
        self.photos = sorted((DATA / "trashnet" / subset).rglob("*.jpg"))

    def photo(self, width: int, height: int) -> Array:
        return cv2.resize(
            np.asarray(cv2.imread(str(self.photos[self.random.integers(len(self.photos))]))), (width, height)
        )

    def path(self, action: str) -> Array:
        """Offsets from the key frame's place."""
        steps, speed = np.arange(FRAMES) - KEY, self.random.uniform(1.5, 4)
        if action in DIRECTIONS:
            return steps[:, None] * speed * (np.array(DIRECTIONS[action]) + self.random.normal(0, 0.15, 2))
        angles = self.random.uniform(0, 2 * np.pi) + TURNS[action] * steps * 2 * np.pi / FRAMES
        circle = np.column_stack([np.cos(angles), np.sin(angles)]) * speed * FRAMES / (2 * np.pi)
        return circle - circle[KEY]

    def film(self, actions: list[str]) -> tuple[list[Array], list[list[int]]]:
        """Each action gets its own strip of the picture. An object that leaves on one side comes in on the other."""
        frames, boxes, strip = np.repeat(self.photo(WIDTH, HEIGHT)[None], FRAMES, axis=0), [], WIDTH // len(actions)
        for place, action in enumerate(actions):
            width, height = self.random.integers(32, 56, 2).tolist()
            x, y = self.random.integers((place * strip, 0), ((place + 1) * strip - width, HEIGHT - height)).tolist()
            cutout = 255 - self.photo(width, height)
            for frame, (right, down) in zip(frames, self.path(action).round().astype(int), strict=True):
                frame[np.ix_((y + down + np.arange(height)) % HEIGHT, (x + right + np.arange(width)) % WIDTH)] = cutout
            boxes.append([x, y, x + width, y + height])
        return list(np.clip(frames + self.random.normal(0, 3, frames.shape), 0, 255).astype(np.uint8)), boxes


def classes(output: Path, targets: Targets) -> None:
    for subset, count in {"train": 25, "val": 6, "test": 20}.items():
        studio = Studio(subset)
        for action in [*DIRECTIONS, *TURNS]:
            for number in range(count):
                frames, _ = studio.film([action])
                write_video(output / "clips" / subset / action / f"{number}.mp4", frames)
                write_picture(output / "frames" / subset / action / f"{number}.png", frames[KEY])
    run = otx("train", output / "train", "--train-data-roots", output / "clips")
    targets.note("classes: training, seconds", run.seconds)
    targets.at_least("classes: test accuracy", score(run.output, output / "clips", output / "test")["Accuracy"], 0.95)
    words = ("--train-data-roots", output / "frames", "params", "--learning_parameters.num_iters", 1)
    stills = otx("train", output / "stills", "classification-resnet18", *words)
    found = score(stills.output, output / "frames", output / "stills-test")["Accuracy"]
    targets.at_most("classes: test accuracy from single frames; chance is 0.167", found, 0.25)


def boxes(output: Path, targets: Targets) -> None:
    data, actions = output / "data", list(DIRECTIONS)
    for subset, count in {"train": 150, "val": 30, "test": 80}.items():
        studio, rows = Studio(subset), []
        for number in range(count):
            chosen = studio.random.integers(len(actions), size=studio.random.integers(1, 3)).tolist()
            frames, corners = studio.film([actions[action] for action in chosen])
            write_video(data / "videos" / f"{subset}{number}.mp4", frames, rate=KEY)
            for action, box in zip(chosen, np.divide(corners, (WIDTH, HEIGHT) * 2), strict=True):
                rows.append(",".join(map(str, [f"{subset}{number}", 1, *box, action, 0])))
        (data / f"ava_{subset}.csv").write_text("\n".join(rows))
    (data / "actions.pbtxt").write_text("".join(f'item {{ name: "{a}" id: {n} }}\n' for n, a in enumerate(actions)))
    run = otx("train", output / "train", "--train-data-roots", data)
    test = score(run.output, data, output / "test")
    targets.note("boxes: training, seconds", run.seconds)
    targets.at_least("boxes: test frame mAP at IoU 0.5; single frames allow about 0.25", test["AP50"], 0.95)
    targets.note("boxes: test frame mAP at IoU 0.5 to 0.95", test["mAP"])


def home_actions(output: Path, targets: Targets) -> None:
    data = DATA / "home_actions"
    run = otx("train", output / "train", "--train-data-roots", data)
    int8 = otx("optimize", output / "int8", "--load-weights", run.output, "--train-data-roots", data)
    targets.note("home_actions: training, seconds", run.seconds)
    for name, model in {"torch": run, "INT8": int8}.items():
        targets.note(f"home_actions: test accuracy, {name}", score(model.output, data, output / name)["Accuracy"])
    for stage in ("before", "after"):
        targets.note(f"home_actions: milliseconds a clip {stage} INT8", int8.read("metrics.json")[stage]["latency_ms"])


if __name__ == "__main__":
    run_parts(classes, boxes, home_actions)
