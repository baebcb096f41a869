"""The same object in every format, saved in the ways that editors save files."""

import base64
import codecs

import cv2
import numpy as np
import pytest

from otx.api.entities.task_type import TaskType
from otx.data.loading import check_data, load_training_data
from otx.runtime.geometry import masks
from tests.data.builders import image, kinds, objects, save, stripes, write

NAME = "café chat"
VOC = f"""<?xml version="1.0" encoding="UTF-8"?>
<annotation><filename>C:\\old\\other.png</filename><size><width>30.0</width><height>20</height></size>
<object><name> {NAME} </name><bndbox><xmin>3.0</xmin><ymin>4.5</ymin><xmax>15</xmax><ymax>10</ymax></bndbox></object>
</annotation>"""
YOLO = "0 0.3 0.3625 0.4 0.275\n"
CVAT = '<annotations>\n<image name="a.png" width="30" height="20">{}</image></annotations>'
BOX = [3, 4.5, 12, 5.5]

# For each layout: the image, and the text files.
LAYOUTS = {
    "coco": (
        "train/a.png",
        {
            "train/_annotations.coco.json": {
                "annotations": [{"image_id": 1, "category_id": 1, "bbox": BOX}],
                "images": [{"id": 1, "file_name": "a.png"}],
                "categories": [{"id": 1, "name": NAME}],
            }
        },
    ),
    "datumaro": (
        "images/default/a.png",
        {
            "annotations/default.json": {
                "categories": {"label": {"labels": [{"name": NAME}]}},
                "items": [{"id": "a", "annotations": [{"type": "bbox", "label_id": 0, "bbox": BOX}]}],
            }
        },
    ),
    "voc": ("JPEGImages/a.png", {"Annotations/a.xml": VOC, "ImageSets/Main/trainval.txt": "a\n"}),
    "voc beside": ("a.png", {"a.xml": VOC}),
    "yolo": ("images/train/a.png", {"labels/train/a.txt": YOLO, "data.yaml": f"train: images/train\nnames: [{NAME}]"}),
    "yolo named": ("images/x/a.png", {"labels/x/a.txt": YOLO, "s.yml": f"train: /d/images/x\nnames:\n  0: {NAME}"}),
    "yolo darknet": ("obj/a.png", {"obj/a.txt": YOLO, "obj.names": f"{NAME}\n", "train.txt": "D:\\data\\obj\\a.png\n"}),
    "yolo beside": ("a.png", {"a.txt": YOLO, "classes.txt": NAME}),
    "cvat": ("images/a.png", {"x.xml": CVAT.format(f'<box label="{NAME}" xtl="3" ytl="4.5" xbr="15" ybr="10"/>')}),
    "label_me": (
        "a.png",
        {"a.json": {"shapes": [{"label": NAME, "shape_type": "rectangle", "points": [[15, 4.5], [3, 10]]}]}},
    ),
    "dota": ("images/a.png", {"labelTxt/a.txt": f"gsd:0.1\n15 10 15 4.5 3 4.5 3 10 {NAME} 0\n"}),
    "roboflow_create_ml": (
        "a.png",
        {
            "_annotations.createml.json": [
                {
                    "image": "a.png",
                    "annotations": [{"label": NAME, "coordinates": {"x": 9, "y": 7.25, "width": 12, "height": 5.5}}],
                }
            ]
        },
    ),
    "roboflow_tensorflow": (
        "a.png",
        {"_annotations.csv": f"filename;class;xmin;ymin;xmax;ymax\na.png;{NAME};3;4.5;15;10"},
    ),
}
SAVED_AS = {
    "clean": lambda text: text.encode(),
    "BOM and CRLF": lambda text: codecs.BOM_UTF8 + text.replace("\n", " \r\n").encode() + b"\r\n\r\n",
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
}


def build(root, layout):
    picture, texts = LAYOUTS[layout]
    return [image(root / picture), *(write(root / name, content) for name, content in texts.items())]


def assert_is_the_object(root, layout):
    data = check_data(root)
    assert (data.format, objects(data), data.problems) == (layout.split()[0], [(NAME, 3, 4.5, 15, 10)], [])


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_encodings_and_line_ends(tmp_path, layout, saved_as):
    for file in build(tmp_path, layout)[1:]:
        file.write_bytes(SAVED_AS[saved_as](file.read_text(encoding="utf-8")))
    assert_is_the_object(tmp_path, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_capitals_and_stray_files(tmp_path, layout):
    for file in build(tmp_path, layout):
        write(file.with_name("README.txt"), "Labelled in 2021.\n")
        write(file.with_name("notes.json"), {"by": "Ann"})
        write(file.with_name(f"._{file.name}"), "\0\5")
    for path in sorted(tmp_path.rglob("*"), reverse=True):
        path.rename(path.with_name(path.name.upper()))
    assert_is_the_object(tmp_path, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_image_is_an_error(tmp_path, layout):
    picture = build(tmp_path, layout)[0]
    picture.rename(picture.with_name("b.png"))
    assert kinds(check_data(tmp_path), "error") == {"missing image": 1}


@pytest.mark.parametrize("line", ["1 0.5 0.5 0.1 0.1", "0 0.5 0.5 0.1", "cat 0.5 0.5 0.1 0.1"])
def test_a_bad_yolo_line_is_named(tmp_path, line):
    write(build(tmp_path, "yolo")[1], f"{YOLO}\n{line}")
    [problem] = check_data(tmp_path).problems
    assert (problem.severity, problem.file, problem.message[:6]) == ("error", "labels/train/a.txt", "Line 3")


@pytest.mark.parametrize(
    ("line", "task"),
    [
        ("0 0.1 0.1 0.5 0.1 0.5 0.5", TaskType.INSTANCE_SEGMENTATION),
        ("0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5", TaskType.ROTATED_DETECTION),
    ],
)
def test_yolo_polygons_suggest_their_task(tmp_path, line, task):
    _, labels, settings = build(tmp_path, "yolo")
    write(labels, line)
    write(settings, "names: [no]")
    data = check_data(tmp_path)
    assert (data.task, list(data.counts("train"))) == (task, ["no"])
    assert objects(check_data(tmp_path, TaskType.DETECTION)) == [("no", 3, 2, 15, 10)]


def test_darknet_lists_divide_one_folder(tmp_path):
    write(tmp_path / "obj.names", "cat")
    for name, listing in ("a", "train.txt"), ("b", "valid.txt"):
        write(image(tmp_path / f"obj_train_data/{name}.png").with_suffix(".txt"), YOLO)
        write(tmp_path / listing, f"data/obj_train_data/{name}.png")
    subsets = load_training_data(tmp_path).subsets
    assert [[item.name[-5:] for item in items] for items in subsets.values()] == [["a.png"], ["b.png"]]


def test_xml_entities_are_refused(tmp_path):
    file = build(tmp_path, "voc")[1]
    write(file, '<!DOCTYPE annotation [<!ENTITY name "cat">]>' + VOC.partition("\n")[2].replace(NAME, "&name;"))
    [problem] = check_data(tmp_path).problems
    assert (problem.severity, problem.file) == ("error", "Annotations/a.xml")
    assert "entities" in problem.message


def test_voc_instances_take_their_class_from_the_class_mask(tmp_path):
    build(tmp_path, "voc")
    write(tmp_path / "labelmap.txt", "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncat:9,0,0::\n")
    save(tmp_path / "SegmentationClass/a.png", stripes(1, 1, 255))
    save(tmp_path / "SegmentationObject/a.png", stripes(1, 2, 255))
    data = check_data(tmp_path, TaskType.INSTANCE_SEGMENTATION)
    assert objects(data) == [("cat", 0, 0, 10, 20), ("cat", 10, 0, 20, 20)]


def test_cvat_shapes(tmp_path):
    file = build(tmp_path, "cvat")[1]
    shapes = """<mask label="m" rle="0, 2, 1, 3" left="4" top="5" width="3" height="2"/>
        <polygon label="p" group_id="1" points="0,0;2,0;2,2;0,2"/>
        <polygon label="p" group_id="1" points="8,8;9,8;9,9;8,9"/>
        <ellipse label="e" cx="10" cy="10" rx="6" ry="3" rotation="90"/><points label="x" points="1,1"/>"""
    write(file, CVAT.format(shapes))
    data = check_data(tmp_path)
    assert objects(data) == [("m", 4, 5, 7, 7), ("p", 0, 0, 9, 9), ("e", 7, 4, 13, 16)]
    assert masks.decode(data.subsets["train"][0].truth.masks[0])[5:7, 4:7].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert kinds(data) == {"unused annotation": 1}
    write(file, CVAT.format('<box label="r" xtl="6" ytl="9" xbr="14" ybr="11" rotation="30"/>'))
    corners = check_data(tmp_path).subsets["train"][0].truth.corners[0]
    assert corners[1] - corners[0] == pytest.approx([8 * 0.866, 4], abs=0.01)


def test_labelme_circles_and_masks(tmp_path):
    png = base64.b64encode(cv2.imencode(".png", np.ones((2, 3), np.uint8))[1]).decode()
    shapes = [
        {"label": "c", "shape_type": "circle", "points": [[10, 10], [13, 14]]},
        {"label": "m", "shape_type": "mask", "points": [[4, 5], [6, 6]], "mask": png},
    ]
    write(build(tmp_path, "label_me")[1], {"shapes": shapes, "imageHeight": 20, "imageWidth": 30})
    assert objects(check_data(tmp_path)) == [("c", 5, 5, 15, 15), ("m", 4, 5, 7, 7)]
