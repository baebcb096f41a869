"""What the values of semantic masks mean."""

import logging
import pickle

import cv2
import numpy as np
import pytest
from PIL import Image

from otx.api.errors import InputError
from otx.data.labels import relabel
from otx.data.loading import check_data, load_test_data
from tests.data.builders import image, kinds, mask_folders, save, stripes, write

LABELS = ["background", "road", "water"]
COLOURS = [[9, 9, 9], [200, 0, 0], [0, 0, 200]]


def first_row(data, subset="train", position=0):
    """The index of each of the three bands of a mask."""
    return pickle.loads(pickle.dumps(data.subsets[subset][position].index_map))()[0, ::10].tolist()


def paletted(indices, palette):
    mask = Image.fromarray(indices)
    mask.putpalette(np.ravel(palette).tolist())
    return mask


@pytest.mark.parametrize(
    "mask",
    [
        stripes(0, 1, 2),
        stripes(0, 1, 2).astype(np.uint16),
        np.dstack([stripes(0, 1, 2)] * 3),
        np.array(COLOURS, np.uint8)[stripes(0, 1, 2)],
        paletted(stripes(0, 1, 2), [[0, 0, 0], [1, 99, 1], [99, 1, 1]]),
        paletted(stripes(2, 1, 0), COLOURS[::-1]),
    ],
    ids=["index", "16-bit", "grey RGB", "colour", "palette for viewing", "palette in another order"],
)
def test_every_way_to_store_a_mask_reads_the_same(tmp_path, mask):
    data = check_data(mask_folders(tmp_path, [mask], LABELS, COLOURS))
    assert (first_row(data), data.problems) == ([0, 1, 2], [])
    assert data.subsets["train"][0].index_map().dtype == np.int16
    assert data.counts("train") == {"road": 1, "water": 1}


@pytest.mark.parametrize("labels", [None, ["background", "crack"], ["crack"]])
@pytest.mark.parametrize("channels", [1, 3])
def test_255_is_the_object_only_in_two_class_masks(tmp_path, caplog, labels, channels):
    def stored(*values):
        return np.dstack([stripes(*values)] * channels).squeeze()

    with caplog.at_level(logging.INFO):
        assert first_row(check_data(mask_folders(tmp_path, [stored(0, 255, 0)], labels))) == [0, 1, 0]
        data = check_data(mask_folders(tmp_path, [stored(0, 255, 0), stored(0, 1, 1)], labels))
    assert (first_row(data), first_row(data, position=1), data.problems) == ([0, -1, 0], [0, 1, 1], [])
    if labels:
        assert "255 is read as 'crack'" in caplog.text
    assert "255 is read as 'ignored'" in caplog.text


def test_masks_without_declared_classes_are_named_by_value(tmp_path):
    numbered = check_data(mask_folders(tmp_path / "a", [stripes(0, 10, 2)]))
    assert (list(numbered.counts("train")), first_row(numbered)) == (["class_2", "class_10"], [0, 2, 1])
    tested = load_test_data(mask_folders(tmp_path / "b", [stripes(10, 0, 0)]), numbered.task, numbered.schema)
    assert first_row(tested, "test") == [2, 0, 0]
    palette = np.array([[0, 0, 0], *COLOURS[1:]], np.uint8)
    files = [palette[stripes(0, 1, 2)], paletted(stripes(2, 1, 0), palette[::-1])]
    coloured = check_data(mask_folders(tmp_path / "c", files))
    assert first_row(coloured) == first_row(coloured, position=1) == [0, 2, 1]


@pytest.mark.parametrize("labels", [None, LABELS[:2]])
@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_soft_edges_and_three_levels_in_a_jpeg_are_an_error_that_lists_the_values(tmp_path, labels, suffix):
    disc = cv2.circle(stripes(0), (15, 10), 7, 255, -1, cv2.LINE_AA) if suffix == "png" else stripes(0, 128, 255)
    with pytest.raises(InputError, match=rf"masks/0.{suffix}: The values \d+, \d+"):
        check_data(mask_folders(tmp_path, [disc], labels, suffix=suffix)).raise_or_warn()


def test_an_undeclared_colour_is_an_error(tmp_path):
    mask = np.array([*COLOURS[:2], [1, 2, 3]], np.uint8)[stripes(0, 1, 2)]
    with pytest.raises(InputError, match="The values #010203 belong to no class"):
        check_data(mask_folders(tmp_path, [mask], LABELS, COLOURS)).raise_or_warn()


def test_subsets_with_other_legends_are_matched_by_name(tmp_path):
    mask_folders(tmp_path / "train", [stripes(0, 1, 2)], LABELS)
    mask_folders(tmp_path / "val", [stripes(0, 1, 2)], ["water", "snow", "background"])
    data = check_data(tmp_path)
    assert first_row(data, "val") == [2, -1, 0]
    assert kinds(data) == {"unknown class": 1, "class not measured": 1}
    [item] = relabel(data.subsets["train"], ["road", "water"], ["water"])
    assert (item.index_map()[0, ::10].tolist(), item.truth.labels.tolist()) == ([0, -1, 1], [0])


def test_all_faulty_masks_are_reported_in_one_pass(tmp_path):
    mask_folders(tmp_path, [stripes(0, 1, 2), stripes(0, 1, 2)[:7], stripes(0)], LABELS)
    write(tmp_path / "masks/2.png", "broken")
    image(tmp_path / "images/lone.png")
    save(tmp_path / "masks/orphan.png", stripes(0))
    assert {problem.kind: problem.file for problem in check_data(tmp_path).problems} == {
        "wrong size": "masks/1.png",
        "unreadable mask": "masks/2.png",
        "missing mask": "images/lone.png",
        "missing image": "masks/orphan.png",
    }


def test_roboflow_masks_lie_beside_their_images(tmp_path):
    image(tmp_path / "train/a.jpg")
    save(tmp_path / "train/a_mask.png", stripes(2, 0, 1))
    write(tmp_path / "train/_classes.csv", "Pixel Value, Class\n0, background\n1, road\n2, water\n")
    data = check_data(tmp_path)
    assert (first_row(data), data.problems) == ([2, 0, 1], [])
