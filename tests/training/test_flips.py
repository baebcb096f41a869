"""A flip is used only where the data shows that it keeps the labels."""

import numpy as np
import pytest

import otx
from otx.runtime.files import write_bytes, write_json
from otx.runtime.media.images import write_picture
from tests.support import quick

TASKS = ["classification", "detection", "segmentation"]


def write_wedges(root, task, flip):
    """Two classes of wedge. The second is the first one flipped, or with no `flip`, has another colour."""
    random = np.random.default_rng(0)
    for number in range(24):
        label, (x, y) = number % 2, random.integers(4, 20, 2)
        wedge = np.tri(40, dtype=bool)
        wedge = np.flip(wedge, flip) if label and flip is not None else wedge
        pixels, mask = random.integers(0, 60, (64, 64, 3), np.uint8), np.zeros((64, 64), np.uint8)
        mask[y : y + 40, x : x + 40][wedge] = label + 1
        pixels[mask > 0] = (30, 30, 240) if label and flip is None else (240, 200, 30)
        write_picture(root / ("ab"[label] if task == "classification" else "images") / f"{number}.png", pixels)
        if task == "detection":
            row = f"{label} {(x + 20) / 64} {(y + 20) / 64} 0.625 0.625"
            write_bytes(root / "labels" / f"{number}.txt", row.encode())
            write_bytes(root / "classes.txt", b"a\nb")
        elif task == "segmentation":
            write_picture(root / "masks" / f"{number}.png", mask)
            write_json(root / "dataset_meta.json", {"label_map": {0: "background", 1: "a", 2: "b"}})
    return root


def train(task, data, output, **params):
    params = quick(num_iters=1, head_steps=1) | params
    return otx.train(f"{task}-resnet18", train_data_roots=data, output=output, params=params)


def mirrors(run):
    return otx.load(run).spec.settings.augmentation.horizontal_flip


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("flip", [1, None], ids=["mirror images", "colours"])
def test_images_are_mirrored_unless_that_turns_one_class_into_another(task, flip, tmp_path):
    assert mirrors(train(task, write_wedges(tmp_path / "data", task, flip), tmp_path / "run")) == (flip is None)


def test_a_resumed_run_keeps_the_choice_and_a_stated_flip_wins(tmp_path):
    data = write_wedges(tmp_path / "data", "classification", flip=1)
    run = train("classification", data, tmp_path / "run")
    assert not mirrors(otx.train(resume_from=run.output, params={"learning_parameters.num_iters": 2}))
    assert mirrors(train("classification", data, tmp_path / "stated", **{"augmentation.horizontal_flip": True}))


@pytest.mark.parametrize("backbone", ["test_vit", "test_convnext", "swin_tiny_patch4_window7_224"])
def test_any_kind_of_backbone_can_decide(backbone, tmp_path):
    data = write_wedges(tmp_path / "data", "classification", flip=None)
    untrained = {"model.backbone": backbone, "model.pretrained": False, "model.pretrained_weights": ""}
    assert mirrors(train("classification", data, tmp_path / "run", **untrained))
