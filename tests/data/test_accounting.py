"""Every file, row and field is used, known to carry no label, or reported."""

import json
import random
import re
import shutil
from functools import partial

import pytest

import otx
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.loading import check_data, load_training_data
from tests.data.builders import coco, image, kinds, names_of, objects, summary, tree, write
from tests.support import quick

SUBSETS = ("train", "val")
NAMES = [f"{subset[0]}{letter}x.png" for subset in SUBSETS for letter in "abcd"]
CONVERTED = {
    "DETECTION": "coco yolo cvat voc label_me datumaro dota kitti",
    "SEGMENTATION": "common_semantic_segmentation cityscapes",
    "CLASSIFICATION": "imagenet coco imagenet_txt",
    "ANOMALY_CLASSIFICATION": "mvtec",
}
ROWS = [(name, "train" if name[0] == "t" else "val", "ab"[at % 2]) for at, name in enumerate(NAMES)]
TABLES = {
    "labels.csv": ["image,split,label", *map(",".join, ROWS)],
    "boxes.csv": ["image,split,label,xmin,ymin,xmax,ymax", *(f"{','.join(row)},2,3,12,14" for row in ROWS)],
    "metadata.jsonl": [
        json.dumps({"file_name": name, "split": subset, "objects": {"bbox": [[2, 3, 10, 11]], "category": [label]}})
        for name, subset, label in ROWS
    ],
}
FORMATS = [*((task, name) for task, names in CONVERTED.items() for name in names.split()), *(("", t) for t in TABLES)]


def write_dataset(folder, task, name):
    if name in TABLES:
        for each in NAMES:
            image(folder / "clean/images" / each)
        return write(folder / "clean" / name, "\n".join(TABLES[name]) + "\n").parent
    for subset in SUBSETS:
        own = [each for each in NAMES if each[0] == subset[0]]
        shapes = [{"image_id": n, "category_id": 1 + n % 2, "segmentation": [[2, 3, 12, 3, 12, 14]]} for n in range(4)]
        if "CLASSIFICATION" not in task:
            coco(folder / "source", shapes, subset, {1: "a", 2: "b"}, own)
        for number, each in enumerate(own if "CLASSIFICATION" in task else ()):
            image(folder / "source" / subset / ("good", "bad")[number % 2] / each)
    return otx.convert(folder / "source", format=name, task=task, output=folder / "clean")["output"]


def photos(root):
    return [file for file in sorted(root.rglob("*.png")) if re.fullmatch(r"..x(_leftImg8bit)?", file.stem)]


def annotation_files(root):
    files = (file for file in sorted(root.rglob("[!.]*")) if file.suffix in (".json", ".jsonl", ".xml", ".txt", ".csv"))
    return [
        file for file in files if "ImageSets" not in file.parts and re.search("[tv][a-d]x", f"{file}{file.read_text()}")
    ]


def add_image(root, chance):
    return image(chance.choice(photos(root)).with_name("stray.png")).stem


def add_folder(root, chance):
    return image(root / "more" / "one.png").parent.name


def add_scan(root, chance):
    return write(chance.choice(photos(root)).with_name("scan.dcm"), "DICM").stem


def remove_image(root, chance):
    (file := chance.choice(photos(root))).unlink()
    return file.stem[:3]


def damage_image(root, chance):
    return write(chance.choice(photos(root)), "<html>").stem[:3]


def cut_file(root, chance):
    file = chance.choice(annotation_files(root))
    text = file.read_text().rstrip()
    write(file, text[: text.rindex("\n") + 4] if "\n" in text else text[:5])
    return f"{file.stem}|[tv][a-d]x"


def remove_file(root, chance):
    (file := chance.choice(annotation_files(root))).unlink()
    return f"{file.stem}|train|val|images"


def open_quote(root, chance):
    file = chance.choice(annotation_files(root))
    lines = file.read_text().splitlines()
    at = chance.randrange(len(lines))
    write(file, "\n".join([*lines[:at], f'"{lines[at]}', *lines[at + 1 :]]))
    return file.stem


def misspell_subset(root, chance):
    for file in annotation_files(root):
        write(file, file.read_text().replace('"val"', '"vla"').replace(",val,", ",vla,"))
    for path in sorted(root.rglob("*val*"), reverse=True):
        path.rename(path.with_name(path.name.replace("val", "vla")))
    return "vla|v[a-d]x"


SPOILERS = (add_image, add_folder, add_scan, remove_image, damage_image, misspell_subset)
OF_FILES = (cut_file, remove_file, open_quote)


def content(data):
    return {
        (subset, item.digest, *names_of(data, item), str(item.truth.boxes))
        for subset, items in data.subsets.items()
        for item in items
    }


@pytest.mark.parametrize(("task", "name"), FORMATS)
def test_one_spoilt_thing_changes_nothing_or_is_named(tmp_path, task, name):
    clean = write_dataset(tmp_path, task, name)
    task = TaskType[task] if task else None
    before = check_data(clean, task)
    assert (len(content(before)), before.problems) == (8, [])
    spoilers = SPOILERS + OF_FILES * bool(annotation_files(clean))
    for seed, spoil in enumerate(spoilers * 2):
        if name in ("imagenet", "mvtec") and spoil in (add_image, remove_image):
            continue  # which gives another clean dataset
        thing = spoil(root := shutil.copytree(clean, tmp_path / str(seed)), random.Random(seed))
        try:
            data = check_data(root, task or before.task)
            told = " ".join(f"{problem.file} {problem.message}" for problem in data.problems)
            is_same = content(data) == content(before) and not spoil.__name__.startswith("add")
        except InputError as error:
            told, is_same = str(error), False
        if name in ("kitti", "imagenet_txt") and spoil in OF_FILES:
            thing += '|cannot be read|"[ab]'  # Datumaro names no file
        assert is_same or re.search(thing, told.replace(str(root), "")), (spoil.__name__, thing, told)


BOX = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
RECTANGLE = {"label": "a", "shape_type": "rectangle", "points": [[1, 1], [9, 9]]}
CVAT = (
    '<annotations><image name="0.jpg"><box label="a" xtl="1" ytl="1" xbr="9" ybr="9">{}</box>{}</image></annotations>'
)
COCO = {"images": [{"id": 0, "file_name": "0.jpg"}], "categories": [{"id": 1, "name": "a"}]}
ROW = {"image_id": 0, "category_id": 1, "bbox": [1, 1, 8, 8]}


@pytest.mark.parametrize(
    ("file", "text", "field"),
    [
        ("a.json", COCO | {"annotations": [ROW | {"attributes": {"ripe": True, "occluded": True}}]}, "ripe"),
        ("0.txt", "0 .2 .2 .2 .2 .1 .1 2 .3 .3 1", "keypoints without a kpt_shape"),
        ("0.xml", f"<annotation><object><name>a</name>{BOX}<part>{BOX}</part></object></annotation>", "part"),
        ("0.json", {"shapes": [RECTANGLE, {"label": "a", "shape_type": "point", "points": [[2, 2]]}]}, "point"),
        ("0.json", {"shapes": [RECTANGLE | {"flags": {"ripe": True, "rotten": False}}]}, "ripe"),
        ("a.xml", CVAT.format("", '<cuboid label="a"/>'), "cuboid"),
        ("a.xml", CVAT.format('<attribute name="ripe">true</attribute>', ""), "ripe"),
        ("a.csv", "image,label,xmin,ymin,xmax,ymax,ripe,note\n0.jpg,a,1,1,9,9,very,x", "ripe"),
    ],
)
def test_a_field_that_is_not_used_is_reported_and_is_a_loss(tmp_path, file, text, field):
    image(tmp_path / "in/0.jpg")
    write(tmp_path / "in" / file, text)
    data = check_data(tmp_path / "in")
    [problem] = [each for each in data.problems if each.kind == "unused annotation"]
    assert (data.task, len(objects(data))) == (TaskType.DETECTION, 1)
    assert (problem.file, f"'{field}'" in problem.message) == (file, True)
    assert f"{field} (1)" in " ".join(otx.convert(tmp_path / "in", format="coco", output=tmp_path / "out")["losses"])


def test_a_coco_file_must_not_mix_subsets(tmp_path):
    images = [{"id": n, "file_name": f"{n}.jpg", "split": split} for n, split in enumerate(("train", "test"))]
    data = check_data(tree(tmp_path, "{}.jpg", a_json=COCO | {"images": images, "annotations": [ROW]}))
    assert "mixes the subsets 'test' and 'train'" in data.problems[0].message


@pytest.mark.parametrize(
    ("name", "cause"),
    [("a.dcm", "DICOM"), ("IM0001", "DICOM"), ("a.nii.gz", "Volumes"), ("a.CR2", "type"), ("a.zip.001", "Unpack")],
)
def test_a_file_that_is_not_read_is_given_its_cause(tmp_path, name, cause):
    write(tmp_path / "a" / name, "x" * 128 + "DICM" * (cause == "DICOM"))
    with pytest.raises(InputError, match=cause):
        check_data(tmp_path)
    [problem] = check_data(tree(tmp_path, "a/{}.jpg", "b/{}.jpg")).problems
    assert (problem.file, cause in problem.message) == (f"a/{name}", True)


def test_a_set_that_is_mostly_without_label_files_is_refused_or_cut_down(tmp_path):
    tree(tmp_path, "images/{}.jpg", "images/x{}.jpg", **{"labels/0_txt": "0 .5 .5 .2 .2", "classes_txt": "a"})
    with pytest.raises(InputError, match=r"3 of 4 images have no annotations.*--skip-unlabeled-images"):
        check_data(tmp_path).raise_or_warn()
    data = check_data(tmp_path, skip_unlabeled=True)
    assert (summary(data), kinds(data, "error")) == ("DETECTION train 1: a 1", {})


@pytest.mark.parametrize(
    ("patterns", "texts"),
    [
        ("a/{}.jpg b/{}.jpg a/test/x{}.jpg", {}),
        ("a/train/{}.jpg b/train/{}.jpg a/holdout/x{}.jpg", {}),
        ("train/a/{}.jpg train/b/{}.jpg holdout/a/x{}.jpg", {}),
        ("good/train/{}.jpg good/test/x{}.jpg", {}),
        ("a/{}.jpg b/x{}.jpg", {"splits_csv": "image,split\n0.jpg,train\n1.jpg,train\nx0.jpg,test\nx1.jpg,test"}),
        ("{}.jpg x{}.jpg", {"labels_csv": "image,label\n0.jpg,a\n1.jpg,b", "holdout_csv": "image,label\nx0.jpg,a"}),
        ("train/{}.jpg train/x{}.jpg", {"train/a_csv": "id,label,split\n0,a,train\n1,b,train\nx0,a,test\nx1,b,test"}),
        ("train/{}.jpg holdout/x{}.jpg", {"a_csv": "image,label\n0.jpg,a\n1.jpg,b\nx0.jpg,a"}),
        (
            "images/{}.jpg images/x{}.jpg",
            {f"labels/{name}_txt": "0 .5 .5 .2 .2" for name in ("0", "1", "x0", "x1")}
            | {"train_txt": "images/0.jpg\nimages/1.jpg", "test_txt": "images/x0.jpg\nimages/x1.jpg"},
        ),
    ],
)
def test_held_out_images_are_never_trained_on(tmp_path, patterns, texts):
    data = load_training_data(tree(tmp_path, *patterns.split(), **texts))
    names = [item.name for items in data.subsets.values() for item in items]
    assert names and not [name for name in names if "x" in name]


def test_unpacked_parts_are_not_classes(tmp_path):
    with pytest.raises(InputError, match=r"photos-001 .* named like a part"):
        check_data(tree(tmp_path, "photos-001/cat/{}.jpg", "photos-002/cat/x{}.jpg"))


@pytest.mark.parametrize(("path", "kind"), [("cat/x0.jpg", "missing image"), ("owl/x0.jpg", "ambiguous image")])
def test_another_folders_image_does_not_stand_in(tmp_path, path, kind):
    rows = f"image,xmin,ymin,xmax,ymax\ndog/x0.jpg,1,1,9,9\ndog/x1.jpg,1,1,9,9\n{path},2,2,9,9"
    assert kinds(check_data(tree(tmp_path, "cat/{}.jpg", "dog/x{}.jpg", a_csv=rows)), "error") == {kind: 1}


@pytest.mark.parametrize(("text", "cause"), [("names: {0: a, 0: b}", "a key twice"), ("nc: 2\nnames: [a]", "nc is 2")])
def test_yolo_settings_that_contradict_themselves(tmp_path, text, cause):
    data = check_data(tree(tmp_path, "{}.jpg", **{"0_txt": "0 .5 .5 .2 .2", "data_yaml": text}))
    assert (data.problems[0].file, cause in data.problems[0].message) == ("data.yaml", True)


def test_a_url_is_not_repeated():
    with pytest.raises(InputError, match=r"^A data path is a URL \(http://\.\.\.\)\. Download[^@]*$"):
        otx.check("http://admin:secret@127.0.0.1/d.zip")


def test_training_can_leave_out_the_images_without_label_files(tmp_path):
    labels = {f"labels/{number}_txt": "0 .5 .5 .2 .2" for number in range(2)}
    data = tree(tmp_path / "data", "images/{}.jpg", "images/x{}.jpg", "images/y{}.jpg", classes_txt="a", **labels)
    train = partial(otx.train, "detection-resnet18", train_data_roots=data, params=quick(num_iters=1, head_steps=1))
    with pytest.raises(InputError, match="4 of 6 images have no annotations"):
        train(output=tmp_path / "refused")
    train(output=tmp_path / "run", skip_unlabeled_images=True)
    assert "Images: 1 train, 1 val" in (tmp_path / "run" / "cli_report.log").read_text()
