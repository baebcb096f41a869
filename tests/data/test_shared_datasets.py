"""Real datasets and the samples of other tools' files, read in place."""

from pathlib import Path

import pytest

from otx.api.entities.task_type import TaskType
from otx.data.loading import check_data, load_training_data
from tests.data.builders import kinds

SHARED = Path(__file__).resolve().parents[3] / "shared" / "data"
pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="the sample datasets are not in ../shared/data")

# Folder, task (with ! if it has to be asked for), format, and the images and labels of train, val and test.
CASES = """
trashnet CLASSIFICATION imagenet 604:604 201:201 201:201
dubai_multilabel CLASSIFICATION datumaro 210:723 84:273 84:240
bccd DETECTION coco 224:3074 72:936 68:876
horses KEYPOINT_DETECTION coco 220:220 70:70 70:70
nuclei INSTANCE_SEGMENTATION coco 144:2797 48:1125 48:957
nuclei_obb ROTATED_DETECTION dota 90:1770 30:715 30:578
dubai_aerial SEGMENTATION common_semantic_segmentation 210:812 84:306 84:274
ball_screw ANOMALY_SEGMENTATION! mvtec 200:200 100:100 100:100
home_actions ACTION_CLASSIFICATION kinetics 30:30 11:11 17:17
home_actions/val ACTION_CLASSIFICATION video_folders 11:11 - -
formats/ava ACTION_DETECTION ava 4:10 - -
formats/cityscapes/instance_ids SEGMENTATION cityscapes 1:1 1:0 2:3
formats/cityscapes/train_ids SEGMENTATION cityscapes 1:1 1:0 2:3
formats/cityscapes/train_ids INSTANCE_SEGMENTATION! cityscapes 1:1 1:0 2:3
formats/coco/all_tasks DETECTION coco 1:1 1:1 -
formats/coco/all_tasks CLASSIFICATION! coco 1:1 1:2 -
formats/coco/all_tasks SEGMENTATION! coco 1:1 1:2 -
formats/coco/instances DETECTION coco 1:1 1:1 -
formats/coco/mmdet DETECTION coco 1:1 1:1 -
formats/coco/person_keypoints KEYPOINT_DETECTION coco 1:1 1:1 -
formats/common_semantic_segmentation SEGMENTATION common_semantic_segmentation 2:4 - -
formats/common_semantic_segmentation VISUAL_PROMPTING! common_semantic_segmentation 2:5 - -
formats/cvat/project DETECTION cvat 2:2 2:2 2:2
formats/cvat/task DETECTION cvat 2:1 - -
formats/cvat/video DETECTION cvat 3:1 - -
formats/datumaro CLASSIFICATION datumaro 2:3 1:0 1:2
formats/dota ROTATED_DETECTION dota 2:2 1:2 -
formats/imagenet/flat CLASSIFICATION imagenet 3:3 - -
formats/imagenet/subsets CLASSIFICATION imagenet 3:3 3:3 3:3
formats/labelme INSTANCE_SEGMENTATION label_me 1:7 - -
formats/mvtec ANOMALY_CLASSIFICATION mvtec 3:3 - -
formats/roboflow/coco DETECTION coco 2:2 1:1 -
formats/roboflow/createml DETECTION roboflow_create_ml 2:2 1:2 -
formats/roboflow/multiclass CLASSIFICATION roboflow_multiclass 2:2 1:2 -
formats/roboflow/voc DETECTION voc 2:2 1:2 -
formats/roboflow/yolo DETECTION yolo 2:2 1:2 -
formats/roboflow/yolo_obb ROTATED_DETECTION dota 2:2 1:2 -
formats/voc DETECTION voc 1:2 - -
formats/voc SEGMENTATION! voc 1:1 - -
formats/voc INSTANCE_SEGMENTATION! voc 1:1 - -
formats/yolo/annotations DETECTION yolo 1:2 - -
formats/yolo/labels DETECTION yolo 1:2 1:2 -
formats/yolo/strict DETECTION yolo 1:2 - -
formats/yolo/ultralytics DETECTION yolo 1:2 1:2 -
"""


@pytest.mark.parametrize("case", CASES.strip().splitlines())
def test_counts(case):
    folder, task, format_name, *expected = case.split()
    data = check_data(SHARED / folder, TaskType[task[:-1]] if task.endswith("!") else None)
    report = data.report()
    found = {name: f"{s['images']}:{sum(s['labels'].values())}" for name, s in report["subsets"].items()}
    assert (report["task"], report["format"]) == (task.rstrip("!"), format_name)
    assert [found.get(name, "-") for name in ("train", "val", "test")] == expected
    assert kinds(data, "error") == {}
    if not folder.startswith("formats"):
        assert kinds(data) == {"bccd": {"empty box": 2}}.get(folder, {})


def test_the_panoptic_sample_has_one_mask_of_the_wrong_size():
    data = check_data(SHARED / "formats/coco/panoptic")
    assert [p.file for p in data.problems if p.severity == "error"] == ["annotations/panoptic_train/a.png"]
    assert data.counts("val") == {"a": 1, "b": 1}


def test_mvtec_subset_folders_as_otx_1_takes_them():
    data = load_training_data(SHARED / "ball_screw/train", SHARED / "ball_screw/test")
    assert data.task is TaskType.ANOMALY_CLASSIFICATION
    assert data.counts("val") == {"Normal": 50, "Anomalous": 50}
    assert set(data.subsets["val"][-1].index_map().ravel().tolist()) == {0, 2}
