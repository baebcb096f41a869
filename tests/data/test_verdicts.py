"""What is good in anomaly data."""

import shutil

import numpy as np
import pytest

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.in_memory import store
from otx.data.loading import check_data, load_test_data, load_training_data
from otx.runtime.seen_images import SeenImages
from tests.data.builders import kinds, tree

TASK = TaskType.ANOMALY_CLASSIFICATION


def counts(root):
    data = check_data(root, TASK)
    return (
        "unclear"
        if {"unclear verdict", "malformed annotation"} & kinds(data).keys()
        else (*data.counts("train").values(),)
    )


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        ("defects", (0, 2)),
        ("bad/monday", (0, 2)),
        ("OK not_ok no_defects scratch", (4, 4)),
        ("good/monday good(2) missed_defects", (4, 2)),
        ("良品 不良品", (2, 2)),
        ("good good_night", "unclear"),
        ("good false_alarms", "unclear"),
        ("good good/defects", "unclear"),
        ("train/one train/two", "unclear"),
    ],
)
def test_folders(tmp_path, folders, expected):
    assert counts(tree(tmp_path / "parts", *(f"{folder}/{{}}.png" for folder in folders.split()))) == expected


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("label", "0 0 0 1", (3, 1)),
        ("defective", "no no no yes", (3, 1)),
        ("is_good", "0 0 0 1", (1, 3)),
        ("label", "ok ok dent NG", (2, 2)),
        ("quality", "0 0 0 1", "unclear"),
        ("label", "fine fine dent dent", "unclear"),
    ],
)
def test_tables(tmp_path, column, cells, expected):
    rows = [f"{name}.png,{cell}" for name, cell in zip(("0", "1", "x0", "x1"), cells.split(), strict=True)]
    assert counts(tree(tmp_path, "{}.png", "x{}.png", a_csv="\n".join([f"image,{column}", *rows]))) == expected


def test_archives_and_arrays(tmp_path):
    assert counts(shutil.make_archive(str(tmp_path / "defects"), "zip", tree(tmp_path / "a", "{}.png"))) == (0, 2)
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 3), np.uint8)
    assert (counts(store((images, ["Anomalous"] * 2))), counts(store((images, ["ok", "dent"])))) == ((0, 2), (1, 1))


def test_a_plain_folder_is_good_only_to_start_from(tmp_path):
    tree(tmp_path, "photos/{}.png", "photos/x{}.png", "missed/{}.png", "good/{}.png")
    data = load_training_data(tmp_path / "photos", task=TASK)
    seen = SeenImages().extended(data.subsets["train"])
    assert load_test_data(tmp_path / "photos", TASK, data.schema, seen=seen).counts("test")["Normal"] == 4
    for load in (
        lambda: load_test_data(tmp_path / "missed", TASK, data.schema, seen=seen),
        lambda: load_training_data(tmp_path / "photos", tmp_path / "missed", TASK),
        lambda: load_training_data([tmp_path / "good", tmp_path / "missed"], task=TASK),
    ):
        with pytest.raises(InputError, match="missed: it is not clear whether these images are good"):
            load()
