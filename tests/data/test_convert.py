"""Writing each format and reading it back, the formats that Datumaro reads, and data in memory."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import otx
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data import load_dataset
from otx.data.formats.bridge import datumaro_warnings
from otx.data.in_memory import store
from otx.data.loading import check_data, load_training_data
from otx.data.records import Kind
from otx.data.splitting.groups import group_images
from otx.data.writers.datasets import TARGETS
from tests.data.builders import (
    HEIGHT,
    WIDTH,
    coco,
    image,
    kinds,
    names_of,
    objects,
    stripes,
    summary,
    tree,
)
from tests.support import quick

NAMES = {1: "grün", 2: "bolt"}
TASKS = {
    Kind.BOXES: TaskType.DETECTION,
    Kind.ROTATED: TaskType.ROTATED_DETECTION,
    Kind.INSTANCES: TaskType.INSTANCE_SEGMENTATION,
    Kind.PIXELS: TaskType.SEGMENTATION,
    Kind.LABELS: TaskType.CLASSIFICATION,
    Kind.ANOMALY: TaskType.ANOMALY_CLASSIFICATION,
}


def source(root, kind):
    """Both subsets have an image of one name."""
    if kind is Kind.LABELS:
        return tree(root, *(f"{subset}/{name}/{{}}.png" for subset in ("train", "val") for name in NAMES.values()))
    if kind is Kind.ANOMALY:
        return tree(root, "train/good/{}.png", "val/a/{}.png", "val/gt/{}.png=5", "test/a/{}.png", "test/gt/{}.png=9")
    shapes = [
        {"segmentation": [[2, 6, 8, 2, 12, 8, 6, 12]]},
        {"category_id": 2, "segmentation": [[15, 3, 27, 3, 27, 17, 15, 17]]},
    ]
    for subset in ("train", "val"):
        coco(root, shapes, subset, NAMES, ["a b.png"])
    return root


def truths(data):
    """By subset and pixels, since names may change."""
    found = {}
    for subset, items in data.subsets.items():
        for item in items:
            order = np.argsort(names_of(data, item))
            shapes = item.truth.boxes if item.truth.corners is None else item.truth.corners
            names = np.array(["", *data.counts(subset)])
            pixels = item.index_map and names[item.index_map()]
            found[subset, item.source.read().tobytes()] = (
                sorted(names_of(data, item)),
                None if shapes is None else shapes[order],
                pixels,
            )
    return found


@pytest.mark.parametrize(
    ("name", "kind"), [(name, kind) for name, held in TARGETS.items() for kind in TASKS if kind in held], ids=str
)
def test_each_format_reads_back(tmp_path, name, kind):
    task = TASKS[kind]
    before = check_data(source(tmp_path / "in", kind), task)
    otx.convert(tmp_path / "in", format=name, task=task.name, output=tmp_path / "out")
    after = check_data(tmp_path / "out", task)
    expected, found = truths(before), truths(after)
    assert found.keys() == expected.keys()
    for key, (labels, shapes, pixels) in expected.items():
        assert found[key][0] == labels
        if shapes is not None:
            np.testing.assert_allclose(found[key][1], shapes, atol=1.01)
        if pixels is not None:
            assert (found[key][2] == pixels).mean() >= (0.9 if name == "yolo" else 1)


def test_losses_are_reported(tmp_path):
    coco(
        tmp_path / "in",
        [{"segmentation": [[2, 2, 9, 2, 9, 9]]}, {"segmentation": [[12, 2, 19, 2, 19, 9]], "iscrowd": 1}],
    )
    result = otx.convert(tmp_path / "in", format="KITTI", output=tmp_path / "out")
    assert (result["task"], result["subsets"]["train"]["labels"]) == ("DETECTION", {"cat": 1})
    assert ["became its box" in result["losses"][0], "1 crowds" in result["losses"][1]] == [True, True]


def test_what_the_task_does_not_use_is_a_loss(tmp_path):
    coco(tmp_path / "a", [{"bbox": [1, 1, 5, 5]}, {"bbox": [2, 2, 7, 7], "segmentation": [[2, 2, 9, 2, 9, 9]]}])
    image(tmp_path / "a/images/train/unlisted.png")
    losses = otx.convert(tmp_path / "a", format="coco", output=tmp_path / "coco")["losses"]
    assert ["outline (1)" in losses[0], "unlisted.png" in losses[1]] == [True, True]
    losses = otx.convert(source(tmp_path / "b", Kind.ANOMALY), format="mvtec", output=tmp_path / "mvtec")["losses"]
    assert "kind of defect (4)" in losses[0]


@pytest.mark.parametrize("name", ["coco", "imagenet", "datumaro", "memory"])
def test_the_frames_of_a_video_stay_a_group(tmp_path, name):
    def groups(root):
        items = check_data(root).subsets["train"]
        return {frozenset(items[at].digest for at in group.positions) for group in group_images(items, 0)}

    tree(tmp_path / "in", *(f"{label}/{video}/frame_{{}}.png" for label in ("ok", "bad") for video in "abc"))
    files = sorted(tmp_path.rglob("*.png"))
    in_memory = store((files, [file.parts[-3] for file in files]))
    result = (
        in_memory if name == "memory" else otx.convert(tmp_path / "in", format=name, output=tmp_path / "out")["output"]
    )
    assert groups(result) == groups(tmp_path / "in") and len(groups(result)) == 6


@pytest.mark.parametrize("name", [name for name, held in TARGETS.items() if Kind.LABELS in held])
def test_a_class_name_is_never_a_path(tmp_path, name):
    data = (pixels(2), [str(tmp_path / "outside"), "../../../../up"])
    with suppress(InputError):
        otx.convert(data, format=name, output=tmp_path / "out")
    assert {path.name for path in tmp_path.iterdir()} <= {"out"}


def test_voc_takes_an_image_without_instances(tmp_path):
    coco(tmp_path / "in", [{"segmentation": [[2, 2, 9, 2, 9, 9]]}], images=["a.png", "b.png"])
    result = otx.convert(tmp_path / "in", format="voc", output=tmp_path / "out")
    assert result["subsets"] == {"train": {"images": 2, "labels": {"cat": 1}}}


def test_force_does_not_mix_two_datasets(tmp_path):
    tree(tmp_path / "out", "train/old/{}.png")
    with pytest.raises(InputError, match="old"):
        otx.convert(source(tmp_path / "in", Kind.LABELS), format="imagenet", output=tmp_path / "out", force=True)


def test_an_image_that_was_labelled_without_its_exif_rotation_is_written_as_labelled(tmp_path):
    image(tmp_path / "in/images/train/a.jpg", orientation=6)
    coco(tmp_path / "in", [{"bbox": [20, 2, 8, 4]}], images=["a.jpg"])
    otx.convert(tmp_path / "in", format="yolo", output=tmp_path / "out")
    assert objects(check_data(tmp_path / "out")) == [("cat", 20, 2, 28, 6)]


def test_convert_replaces_only_its_own_files(cli, tmp_path):
    source(tmp_path / "in", Kind.BOXES)
    assert cli("convert", "in", "--format", "coco", "-o", "out").status == 0
    cli("convert", "in", "--format", "yolo", "-o", "out").assert_refused("--force")
    cli("convert", "in", "--format", "yolo", "-o", "in/yolo").assert_refused("lies in the dataset")
    cli("convert", "in", "--format", "yoloo", "-o", "new").assert_refused("'yolo'")
    cli("convert", "in", "--format", "imagenet", "-o", "new").assert_refused("cannot hold")
    Path("out/notes.md").write_text("mine")
    assert cli("convert", "in", "--format", "yolo", "-o", "out", "--force").status == 0
    assert {path.name for path in Path("out").glob("[!.]*")} == {"data.yaml", "images", "labels", "notes.md"}
    assert "val: images/val" in Path("out/data.yaml").read_text(encoding="utf-8")
    assert not Path("new").exists()


KITTI = "Car 0 0 1.8 2 3 12 13 1 1 3 -16 2 58 1\nDontCare -1 -1 -10 20 3 28 13 -1 -1 -1 -1000 -1000 -1000 -10\n"


def test_the_bridge_accounts_for_every_file(tmp_path):
    texts = {f"training/label_2/{name}_txt": KITTI for name in ("0", "1", "gone")}
    tree(tmp_path, "training/image_2/{}.png", "testing/image_2/{}.png", **texts)
    image(tmp_path / "training/image_2/0.jpg")
    handlers = list(logging.getLogger().handlers)
    data = check_data(tmp_path)
    assert (data.format, summary(data)) == ("kitti_detection", "DETECTION train 2: Car 2")
    assert data.subsets["train"][0].truth.crowd.tolist() == [False, True]
    assert kinds(data) == {"folder not read": 1, "image not in the annotations": 1, "missing image": 1}
    assert logging.getLogger().handlers == handlers
    (tmp_path / "training/label_2/1.txt").write_text("Car 1 2")
    assert kinds(check_data(tmp_path), "error") == {"malformed annotation": 1}


def test_ade20k_without_the_parts_of_objects(tmp_path):
    described = '001 # 0 # 0 # chair # chair # ""\n001 # 1 # 0 # leg # leg # ""\n'
    tree(
        tmp_path, "images/training/room/a{}.jpg", **{f"images/training/room/a{n}_atr_txt": described for n in range(2)}
    )
    for number in range(2):
        for ending in ("seg", "parts_1"):
            Image.fromarray(np.dstack([stripes(0, 0, 90)] * 3)).save(
                tmp_path / f"images/training/room/a{number}_{ending}.png"
            )
    data = check_data(tmp_path)
    assert (data.format, summary(data), data.problems) == ("ade20k2017", "SEGMENTATION train 2: chair 2", [])


def pixels(count, dtype=np.uint8):
    values = np.random.default_rng(0).random((count, HEIGHT, WIDTH, 3))
    return (values if dtype == np.float32 else values * np.iinfo(dtype).max).astype(dtype)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_arrays_keep_their_pixels(dtype):
    images = pixels(2, dtype)
    folder = store((images, ["train", "a/b"]))
    data = check_data(folder)
    assert [names_of(data, item) for item in data.subsets["train"]] == [["train"], ["a/b"]]
    assert np.array_equal([item.source.read() for item in data.subsets["train"]], images)
    assert store((list(images), ["train", "a/b"])) == folder


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.array([10, 2]), "CLASSIFICATION train 2: 2 1, 10 1"),
        ([["a", "b"], []], "CLASSIFICATION train 2: a 1, b 1"),
        (np.array([[1, 0, 1], [1, 0, 0]]), "CLASSIFICATION train 2: 0 2, 2 1"),
        (["Normal", "Anomalous"], "ANOMALY_CLASSIFICATION train 2: Normal 1, Anomalous 1"),
        ([stripes(0, 1, 2), stripes(0, 2, 255)], "SEGMENTATION train 2: class_1 1, class_2 2"),
        ([stripes(0, 255) > 0, stripes(0) > 0], "SEGMENTATION train 2: object 1"),
        ([{"boxes": [[1, 2, 9, 9]], "labels": ["a"]}, {"boxes": [], "labels": []}], "DETECTION train 2: a 1"),
        ([{"masks": [stripes(0, 1)], "labels": [3]}] * 2, "INSTANCE_SEGMENTATION train 2: 3 2"),
    ],
)
def test_the_form_of_the_labels_gives_the_task(labels, expected):
    assert summary(check_data(store((pixels(2), labels)))) == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ((pixels(2), ["a"]), "2 images and 1 labels"),
        ((pixels(2), [0.3, 0.7]), "neither text nor a whole number"),
        ((pixels(2), [{"labels": ["a"]}] * 2), "lacks 'boxes'"),
        ((pixels(2).transpose(0, 3, 1, 2), ["a", "b"]), "H x W x C"),
    ],
)
def test_faulty_arrays_are_refused(tmp_path, data, words):
    with pytest.raises(InputError, match=words):
        otx.check(data, output=tmp_path)


@pytest.mark.parametrize("kind", [Kind.BOXES, Kind.PIXELS, Kind.LABELS, Kind.ANOMALY], ids=str)
def test_entities_read_as_their_files(tmp_path, kind):
    root = source(tmp_path, kind)
    dataset, _ = load_dataset(root, task=TASKS[kind])
    expected = summary(load_training_data(root, task=TASKS[kind]))
    assert summary(check_data(store(dataset))) == expected
    assert sorted(summary(check_data(store(DatasetEntity(list(dataset))))).split()) == sorted(expected.split())


def test_two_spellings_of_a_class_in_memory_are_one_class():
    data = check_data(store((pixels(3), ["cat", "cat ", "dog"])))
    assert [names_of(data, item) for item in data.subsets["train"]] == [["cat"], ["cat"], ["dog"]]


def test_soft_masks_and_crowds_in_memory():
    labels = [{"masks": [[stripes(0, 1, 0) * 0.9 + 0.02]], "labels": ["a"], "iscrowd": [flag]} for flag in (0, 1)]
    data = check_data(store((pixels(2), labels)))
    assert (objects(data), data.counts("train")) == ([("a", 10, 0, 20, HEIGHT)] * 2, {"a": 1})


def test_a_datumaro_dataset_keeps_its_colours(tmp_path):
    with datumaro_warnings():
        import datumaro as dm

        [rgb] = pixels(1)
        item = dm.DatasetItem(
            "a",
            media=dm.Image.from_numpy(rgb[..., ::-1]),
            annotations=[dm.Bbox(1, 2, 3, 4, label=0)],
        )
        dataset = dm.Dataset.from_iterable([item], categories=["cat"])
    assert otx.check(dataset, output=tmp_path)["subsets"] == {"train": {"images": 1, "labels": {"cat": 1}}}
    assert np.array_equal(check_data(store(dataset)).subsets["train"][0].source.read(), rgb)


def test_the_page_of_check_shows_counts_sizes_and_pictures(tmp_path):
    coco(tmp_path / "in", [{"bbox": [1, 2, 16, 4]}, {"bbox": [1, 1, 0, 0]}], categories={1: "<b>cat"})
    otx.check(tmp_path / "in", output=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    assert '<td>&lt;b&gt;cat</td><td class="number">8</td>' in page
    assert (page.count("data:image/jpeg"), "empty box" in page, "<b>cat" in page) == (1, True, False)
    assert str(tmp_path) not in page


def test_training_and_scoring_take_arrays_and_archives(tmp_path, colours):
    files = sorted(colours.glob("train/*/*"))
    arrays = [np.array(Image.open(file)) for file in files], [file.parent.name for file in files]
    run = otx.train("ConvNeXt-Atto", train_data_roots=arrays, output=tmp_path / "run", params=quick(num_iters=1))
    archive = shutil.make_archive(str(tmp_path / "test"), "zip", colours / "test")
    from_archive = otx.eval(load_weights=run, test_data_roots=archive, output=tmp_path / "a")
    entities, _ = load_dataset(test_data_roots=colours / "test")
    assert otx.eval(load_weights=run, test_data_roots=entities, output=tmp_path / "b") == from_archive


def test_a_result_keeps_the_frame_that_it_was_given(colour_run):
    [frame] = pixels(1)
    result, before = otx.load(colour_run).predict(frame), frame.copy()
    frame[:] = 0
    assert np.array_equal(result.image, before)
