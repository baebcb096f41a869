"""The cases of ../shared/samples.py, each with the result that its docstring states, and the chess round trip."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import otx
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.data.loading import check_data, load_training_data
from otx.runtime.geometry import masks
from otx.runtime.items import IGNORED
from tests.data.builders import kinds, names_of, objects, summary

SHARED = Path(__file__).resolve().parents[3] / "shared"
pytestmark = pytest.mark.skipif(not (SHARED / "samples.py").is_file(), reason="../shared/samples.py is not there")

BOTH = "5: bolt 5, nut 5"
GOOD = "train 6: Normal 6; val 2: Normal 2"
SIX = "DETECTION train 6: bolt 6, nut 6"
RESULTS = {
    "coco_two_point_outlines": ("DETECTION train 4: bolt 4, nut 4", []),
    "edge_impulse_export": (f"{SIX}; test 2: bolt 2, nut 2", []),
    "hugging_face_imagefolder": (f"{SIX}; test 2: bolt 2, nut 2", []),
    "tfod_csv": (f"{SIX}; test 2: bolt 2, nut 2", []),
    "label_studio_csv_boxes": (SIX, []),
    "label_studio_csv_choices": ("CLASSIFICATION train 6: bolt 4, nut 4", []),
    "label_studio_json": (SIX, []),
    "yolo_pose_without_shape": (SIX, []),
    "anomalib_folder": ("ANOMALY_CLASSIFICATION train 11: Normal 8, Anomalous 3", [384] * 3),
    "carvana_as_downloaded": ("SEGMENTATION train 6: object 6", [864] * 6),
    "cvat_brush_masks": ("INSTANCE_SEGMENTATION train 5: bolt 5", []),
    "cvat_coco_rotated": ("ROTATED_DETECTION train 5: bolt 5", []),
    "cvat_ultralytics_export": (f"DETECTION train {BOTH}", []),
    "heic_photos": ("CLASSIFICATION train 8: bolt 4, nut 4", []),
    "jpeg_masks": ("SEGMENTATION train 6: object 6", [pytest.approx(900, abs=15)] * 6),
    "kaggle_label_table": ("CLASSIFICATION train 10: bolt 5, nut 5", []),
    "label_studio_yolo": (f"DETECTION train {BOTH}", []),
    "labelme_half_done": ("INSTANCE_SEGMENTATION train 4: bolt 4, nut 4", []),
    "labelme_ignore_label": (f"INSTANCE_SEGMENTATION train {BOTH}", []),
    "multipage_tiff": (f"DETECTION train {BOTH}", []),
    "mvtec_ad2": (f"ANOMALY_CLASSIFICATION {GOOD}; test 5: Normal 2, Anomalous 3", [384] * 3),
    "mvtec_loco": (f"ANOMALY_CLASSIFICATION {GOOD}; test 5: Normal 2, Anomalous 3", [1248, 864, 384]),
    "mvtec_loco_two_images": (f"ANOMALY_CLASSIFICATION {GOOD}; test 4: Normal 2, Anomalous 2", [1248, 864]),
    "roboflow_augmented_copies": ("DETECTION train 30: bolt 30, nut 30", []),
    "variant_decimal_comma": ("DETECTION train 3: bolt 3, nut 3", []),
    "variant_no_break_space": ("DETECTION train 3: hex bolt 3, nut 3", []),
    "via_coco_export": ("INSTANCE_SEGMENTATION train 5: object 10", []),
    "visa_layout": ("ANOMALY_CLASSIFICATION train 11: Normal 8, Anomalous 3", [384] * 3),
    "voc_difficult": ("DETECTION train 5: bolt 4, nut 4", []),
    "yolo_empty_val": ("DETECTION train 10: bolt 10, nut 10", []),
    "zip_as_downloaded": (f"DETECTION train {BOTH}", []),
}
ERRORS = {
    "smoothed_colour_masks": ("masks/part_0.png", "smoothing"),
    "labelimg_short_classes": ("class 1", "classes.txt"),
    "variant_empty_coco": ("_annotations.coco.json", "empty"),
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root = tmp_path_factory.mktemp("samples")
    for name, write in runpy.run_path(str(SHARED / "samples.py"))["CASES"].items():
        write(root / name)
    return root


@pytest.mark.parametrize("name", RESULTS)
def test_counts_and_masks(cases, name):
    data = check_data(cases / name)
    areas = [int((item.index_map() > 0).sum()) for items in data.subsets.values() for item in items if item.index_map]
    assert (summary(data), areas, kinds(data, "error")) == (*RESULTS[name], {})


@pytest.mark.parametrize("name", ERRORS)
def test_errors(cases, name):
    first = check_data(cases / name).problems[0]
    assert first.severity == "error"
    assert all(word in f"{first.file} {first.message}" for word in ERRORS[name])


def test_shapes(cases):
    assert objects(check_data(cases / "cvat_coco_rotated", TaskType.DETECTION))[0] == ("bolt", 44, 8, 52, 56)
    corners = check_data(cases / "cvat_coco_rotated").subsets["train"][0].truth.corners[0]
    assert corners.tolist() == [[44, 8], [52, 8], [52, 56], [44, 56]]
    assert objects(check_data(cases / "variant_decimal_comma"))[0] == ("bolt", 12.5, 8, 36, 24)
    assert objects(check_data(cases / "zip_as_downloaded/parts.zip"))[1] == ("nut", 48, 32, 84, 56)
    assert masks.area(check_data(cases / "cvat_brush_masks").subsets["train"][0].truth.masks[0]) == 384


@pytest.mark.parametrize("name", [name for name, (result, _) in RESULTS.items() if result.startswith(SIX)])
def test_boxes_of_exports(cases, name):
    shift = 1 if "studio" in name else 0
    assert objects(check_data(cases / name))[2] == ("bolt", 12 + shift, 8, 36 + shift, 24)


def test_dicom_is_named(cases):
    with pytest.raises(InputError, match=r"DICOM is not read.*16-bit PNG"):
        check_data(cases / "dicom_class_folders")


def test_an_ignored_region_counts_for_no_class(cases):
    truth = check_data(cases / "labelme_ignore_label", TaskType.DETECTION).subsets["train"][0].truth
    assert (truth[truth.crowd].labels.tolist(), truth[truth.crowd].boxes.tolist()) == ([0, 1], [[0, 40, 30, 64]] * 2)
    index_map = check_data(cases / "labelme_ignore_label", TaskType.SEGMENTATION).subsets["train"][0].index_map()
    assert (index_map == IGNORED).sum() == 30 * 24


def test_pages_are_channels(cases):
    data = check_data(cases / "multipage_tiff")
    assert data.subsets["train"][0].source.read()[[10, 40], [20, 60], 1:].tolist() == [[255, 0], [0, 255]]
    assert "Left out: page 4 to 5" in data.problems[0].message


def test_splits(cases):
    assert len(load_training_data(cases / "yolo_empty_val").subsets["val"]) == 2
    sides = load_training_data(cases / "roboflow_augmented_copies").subsets.values()
    train, val = ({item.name.partition(".rf.")[0] for item in items} for items in sides)
    assert val and not train & val


def test_chess_survives_a_round_trip(tmp_path):
    def read(root):
        data = check_data(root)
        listed = ((subset, item) for subset, items in data.subsets.items() for item in items)
        return {(subset, Path(item.name).name): (names_of(data, item), item.truth.boxes) for subset, item in listed}

    source = SHARED / "data/chess/images/val"  # `python -m benchmarks.datasets` takes all of it
    before = read(source)
    for name in ("coco", "yolo", "voc", "cvat"):
        source = otx.convert(source, format=name, output=tmp_path / name)["output"]
    after = read(source)
    assert after.keys() == before.keys()
    for key, (labels, boxes) in before.items():
        assert after[key][0] == labels
        np.testing.assert_allclose(after[key][1], boxes, atol=0.02)
