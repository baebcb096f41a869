"""Finding datasets and subsets, images that cannot be used, and the split."""

import logging
import pickle
import shutil
import subprocess
import sys
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.cache import ImageCache
from otx.data.loading import check_data, detect_task, load_test_data, load_training_data
from otx.runtime.inputs import InputReader
from otx.runtime.machine import parse_size
from tests.data.builders import class_folders, coco, datumaro, image, kinds, names_of, save, stripes, write

BOX = [{"bbox": [1, 2, 3, 4]}]


def sizes(data):
    return {name: len(items) for name, items in data.subsets.items()}


def test_litter_and_odd_names_change_nothing(tmp_path):
    root = class_folders(tmp_path / "my data, é", **{"кот": 2, "a dog": 2, "train": 1})
    image(root / "кот/0.JPG")
    before = check_data(str(root))
    for name in (".ipynb_checkpoints/0.png", "__MACOSX/кот/._0.png", "кот/.ipynb_checkpoints/0.png", "кот/._1.png"):
        image(root / name)
    for name in ("README.md", "notes.json", "кот/Thumbs.db", "кот/notes.txt", ".DS_Store"):
        write(root / name, "litter")
    files = set(root.rglob("*"))
    after = check_data(str(root))
    assert after.report() == before.report()
    assert after.schema == before.schema
    assert (after.counts("train"), after.problems) == ({"a dog": 2, "train": 1, "кот": 3}, [])
    assert set(root.rglob("*")) == files


@pytest.mark.parametrize(("train", "val"), [("Train", "VALID"), ("training", "validation"), ("train2017", "val_set")])
def test_subsets_are_taken_by_name(tmp_path, train, val):
    class_folders(tmp_path / train, a=2, **{unicodedata.normalize("NFC", "é"): 2})
    class_folders(tmp_path / val, a=1, **{unicodedata.normalize("NFD", "é"): 1})
    for arguments in ([tmp_path], [tmp_path, tmp_path], [tmp_path / train, tmp_path / val]):
        data = load_training_data(*arguments)
        assert (sizes(data), data.problems) == ({"train": 4, "val": 2}, [])
    assert sizes(check_data(f"{tmp_path / train},{tmp_path / val}")) == {"train": 4, "val": 2}
    tested = load_test_data(tmp_path, data.task, data.schema)
    assert (sizes(tested), kinds(tested)) == ({"test": 2}, {"no test subset": 1})


def test_training_opens_no_test_file(tmp_path):
    coco(tmp_path / "set", BOX, "train")
    coco(tmp_path / "set", BOX, "test")
    script = (
        "import sys; from otx.data.loading import load_training_data\n"
        "sys.addaudithook(lambda event, args: event == 'open' and '/set/' in str(args[0]) and print(args[0]))\n"
        "load_training_data(sys.argv[1], sys.argv[1]); assert 'torch' not in sys.modules"
    )
    opened = subprocess.run(
        [sys.executable, "-c", script, tmp_path / "set"], capture_output=True, text=True, check=True
    )
    assert "instances_train.json" in opened.stdout
    assert "test" not in opened.stdout.replace(str(tmp_path), "")


def test_classes_are_matched_by_name_when_a_subset_differs(tmp_path):
    class_folders(tmp_path / "train", ant=2, bee=2, cat=2)
    class_folders(tmp_path / "val", ant=0, cat=1, cats=2)
    data = load_training_data(tmp_path)
    assert [item.truth.labels.tolist() for item in data.subsets["val"]] == [[2]]
    assert kinds(data) == {"empty class folder": 1, "unknown class": 2, "class not measured": 2}
    assert any("'cats'" in problem.message and "'cat'?" in problem.message for problem in data.problems)
    foreign = load_test_data(class_folders(tmp_path / "other", dog=1, eel=1), data.task, data.schema)
    with pytest.raises(InputError, match="no usable image"):
        foreign.raise_or_warn()


def test_a_root_at_the_wrong_depth_is_resolved_or_explained(tmp_path):
    class_folders(tmp_path / "zip/inner/photos", a=2, b=2)
    assert check_data(tmp_path / "zip").counts("train") == {"a": 2, "b": 2}
    with pytest.raises(InputError, match=r"2 images without annotations.*try .*photos"):
        check_data(tmp_path / "zip/inner/photos/a")
    coco(tmp_path / "sets/one", BOX, "train")
    coco(tmp_path / "sets/one", BOX, "val", images=["a.png", "b.png"])
    assert sizes(check_data(tmp_path / "sets")) == {"train": 1, "val": 2}
    assert sizes(check_data(tmp_path / "sets/one/images/val")) == {"train": 2}
    coco(tmp_path / "sets/two", BOX)
    with pytest.raises(InputError, match=r"2 datasets.*one \(coco\).*two \(coco\)"):
        check_data(tmp_path / "sets")


def test_roots_that_hold_no_dataset_for_the_task(tmp_path):
    with pytest.raises(InputError, match="holds nothing"):
        check_data(tmp_path)
    root = class_folders(tmp_path / "photos", a=1, b=1)
    with pytest.raises(InputError, match=r"does not exist. Did you mean 'photos'"):
        check_data(tmp_path / "fotos")
    with pytest.raises(InputError, match="is a file"):
        check_data(root / "a/0.png")
    with pytest.raises(InputError, match="suits CLASSIFICATION"):
        check_data(root, TaskType.DETECTION)
    assert kinds(check_data(class_folders(tmp_path / "lone", a=3))) == {"too few classes": 1}


def test_folders_and_files_that_are_left_out_are_named(tmp_path):
    class_folders(tmp_path / "train", a=1, b=1)
    for name in ("test/unlabelled.png", "extra/a/0.png", "train/loose.png"):
        image(tmp_path / name)
    write(tmp_path / "train/a/phone.HEIC", "")
    found = {problem.file for problem in check_data(tmp_path).problems}
    assert found == {"test", "extra", "train/loose.png", "train/a/phone.HEIC"}


def test_unreadable_images_are_skipped_and_counted(tmp_path, caplog):
    class_folders(tmp_path, a=5, b=5)
    whole = image(tmp_path / "a/cut.jpg").read_bytes()
    (tmp_path / "a/cut.jpg").write_bytes(whole[:-200])
    for number, content in enumerate(["", "<html>", "", ""]):
        write(tmp_path / f"b/bad{number}.png", content)
    data = load_training_data(tmp_path)
    assert (sum(sizes(data).values()), data.skipped) == (10, {"train": 5, "val": 0})
    with caplog.at_level(logging.WARNING):
        data.raise_or_warn()
    [message] = caplog.messages
    assert "Unreadable image (5)" in message and "a/cut.jpg" in message and "2 more" in message
    for file in tmp_path.glob("*/?.png"):
        file.unlink()
    with pytest.raises(InputError, match=r"no usable image.*unreadable image"):
        load_training_data(tmp_path).raise_or_warn()


def test_an_extra_band_is_reported(tmp_path):
    class_folders(tmp_path, a=1, b=1)
    save(tmp_path / "a/infrared.tif", Image.new("RGBX", (8, 8), (1, 2, 3, 4)))
    data = check_data(tmp_path)
    assert kinds(data) == {"unused bands": 1}
    assert data.subsets["train"][1].source.read()[0, 0].tolist() == [1, 2, 3]


def test_repeated_images_are_reported(tmp_path):
    class_folders(tmp_path / "train", a=1, b=1)
    class_folders(tmp_path / "test", a=1, b=1)
    shutil.copy(tmp_path / "train/a/0.png", tmp_path / "test/a/copy.png")
    [problem] = check_data(tmp_path).problems
    assert (problem.severity, problem.file) == ("warning", "test/a/copy.png")
    assert "train/a/0.png" in problem.message


def test_several_labels_on_an_image_make_the_task_multi_label(tmp_path):
    data = check_data(datumaro(tmp_path, ["b", "a"], [["a", "b"], [], ["a"]]))
    assert [names_of(data, item) for item in data.subsets["train"]] == [["b", "a"], [], ["a"]]
    assert [group.name for group in data.schema.get_groups(True)] == ["labels___b", "labels___a", "empty"]


def test_multi_class_leaves_out_an_image_without_a_label(tmp_path):
    data = check_data(datumaro(tmp_path, ["a", "b"], [["a"], [], ["b"]]))
    assert (sizes(data), kinds(data)) == ({"train": 2}, {"image without a label": 1})
    assert [group.name for group in data.schema.get_groups(True)] == ["labels"]


@pytest.mark.parametrize("groups", [[["animal", "plant"], ["cat", "dog"]], []])
def test_children_imply_their_ancestors(tmp_path, groups):
    items = [["cat"], ["plant"], ["animal", "dog"], ["cat", "dog"]]
    parents = {"cat": "animal", "dog": "animal"}
    data = check_data(datumaro(tmp_path, ["animal", "plant", "cat", "dog"], items, groups, parents))
    train = data.subsets["train"]
    assert [names_of(data, item) for item in train] == [["animal", "cat"], ["plant"], ["animal", "dog"], ["animal"]]
    assert (train[3].ignored_labels, kinds(data)) == ((2, 3), {"conflicting labels": 1})


def test_a_circle_of_parents_is_an_error(tmp_path):
    data = check_data(datumaro(tmp_path, ["a", "b"], [["a"], ["b"]], parents={"a": "b", "b": "a"}))
    assert kinds(data, "error") == {"circular labels": 1}


def test_a_group_of_undeclared_labels_is_an_error(tmp_path):
    data = check_data(datumaro(tmp_path, ["a", "b"], [["a"], ["b"]], [["a", "B"]]))
    assert kinds(data) == {"malformed annotation": 1}


def test_names_that_differ_only_by_case_stay_apart_with_a_warning(tmp_path):
    data = check_data(datumaro(tmp_path, ["cat", "Cat"], [["cat"], ["Cat"]]))
    assert (data.counts("train"), kinds(data)) == ({"cat": 1, "Cat": 1}, {"similar classes": 1})


def test_good_images_alone_make_an_anomaly_dataset(tmp_path):
    class_folders(tmp_path, good=5)
    assert detect_task(tmp_path) is TaskType.ANOMALY_CLASSIFICATION
    data = load_training_data(tmp_path / "good", task=TaskType.ANOMALY_SEGMENTATION)
    assert (data.counts("train"), data.problems) == ({"Normal": 4, "Anomalous": 0}, [])
    assert [(label.id_, label.is_anomalous) for label in data.schema.get_labels(False)] == [("0", False), ("1", True)]
    class_folders(tmp_path, scratch=3)
    assert detect_task(tmp_path) is TaskType.CLASSIFICATION
    assert load_training_data(tmp_path, task=data.task).counts("val") == {"Normal": 1, "Anomalous": 3}


def test_missing_and_wrong_size_defect_masks_are_named(tmp_path):
    class_folders(tmp_path / "train", good=2)
    class_folders(tmp_path / "test", good=1, crack=3)
    save(tmp_path / "ground_truth/crack/0_mask.png", stripes(0, 255))
    save(tmp_path / "ground_truth/crack/1_mask.png", stripes(0, 255)[:5])
    data = check_data(tmp_path, TaskType.ANOMALY_SEGMENTATION)
    assert np.array_equal(data.subsets["test"][1].index_map(), stripes(0, 2))
    with pytest.raises(InputError, match=r"(?s)crack/2_mask.png is missing.*crack/1_mask.png: .*30 x 5"):
        data.raise_or_warn()
    assert kinds(check_data(tmp_path), "warning") == {"missing mask": 1, "wrong size": 1}


def test_the_cache_stays_within_its_limit_and_keeps_hitting(tmp_path):
    items = list(InputReader().items(class_folders(tmp_path, a=10)))
    cache = ImageCache(4 * items[0].source.read().nbytes + 1)
    wrapped = cache.wrap(items)
    assert cache.used_bytes == 0
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda item: item.source.read(), wrapped * 3))
    assert cache.used_bytes == cache.limit_bytes - 1
    assert sum(item.source.read() is item.source.read() for item in wrapped) == 4
    assert sum(not item.source.read().flags.writeable for item in wrapped) == 4
    copy = pickle.loads(pickle.dumps(wrapped[0]))
    assert np.array_equal(copy.source.read(), items[0].source.read())
    cache.clear()
    assert cache.used_bytes == 0


def test_sizes():
    texts = ["7KiB", "3MB", "2G", "1.5 kb", "100", "0", "5B"]
    assert list(map(parse_size, texts)) == [7168, 3_000_000, 2 << 30, 1500, 100, 0, 5]
    for text in ("", "-1", "GB", "2X", "1,5G"):
        with pytest.raises(ValueError, match="7KiB"):
            parse_size(text)
    script = "import sys; from otx.runtime.machine import parse_size; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
