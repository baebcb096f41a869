"""Doubtful labels, what to label next, and files for labelling tools."""

import csv
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import otx
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.algorithms.segmentation.pseudo_labels import PixelLabeller
from otx.api.entities.task_type import TaskType
from otx.data.checks.prelabels import UNCHECKED_FILE
from otx.data.loading import check_data
from otx.experiments.labelling import LabelRanking, with_shapes, write_prelabels
from otx.runtime.geometry import masks
from otx.runtime.items import IGNORED, Annotations, Item, Prediction
from otx.runtime.media.images import write_picture
from otx.runtime.records import prediction_record
from otx.testing.datasets import LABELS, write_video
from tests.support import as_words, quick, read_json

CLASSES = ClassificationPipeline(labels="ab", input_size=(8, 8), exclusive=[[0, 1]], independent=[], parents=[-1, -1])
BOXES = DetectionPipeline(labels="ab", input_size=(8, 8), threshold=0.6).pseudo_labeller()
BLANK = Item(None, "a.png", 100, 100)


def rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def boxes(labels, lefts, scores=None):
    corners = np.array([[left, 0, left + 10, 10] for left in lefts], np.float32).reshape(-1, 4)
    return Annotations(np.array(labels, np.int64), None if scores is None else np.array(scores), corners)


def test_a_misfiled_image_leads_the_list_and_its_name_stays_text(cli, colours, tmp_path):
    shutil.copytree(colours / "train", "data")
    (tmp_path / "data" / "grün").rename("data/=grün")
    (tmp_path / "data" / "青" / "3.png").rename("data/=grün/blue.png")
    words = ("ConvNeXt-Atto", "--train-data-roots", "data", "--check-labels", "-o", "run")
    assert cli("train", *words, *as_words(quick())).status == 0
    first, second, *rest = rows(tmp_path / "run" / "doubtful_labels.csv")
    assert (first["image"], first["given"], first["suggested"]) == ("'=grün/blue.png", "'=grün", "青")
    assert float(first["doubt"]) > 0.5 > float(second["doubt"]) and len(rest) == 19


def right_guesses(vectors, random):
    """For images of alternating classes, of which two are labelled, and a head that mostly says the first."""
    truth = np.arange(len(vectors)) % 2
    leaning = np.clip(0.25 + 0.15 * truth + random.normal(0, 0.15, len(truth)), 0.01, 0.99)
    answers = [
        (
            replace(BLANK, name=str(label), truth=Annotations(np.array([label][: n < 2], int))),
            Prediction(probabilities=np.array([1 - p, p]), feature_vector=vector),
        )
        for n, (label, p, vector) in enumerate(zip(truth, leaning, vectors, strict=True))
    ]
    guessed = CLASSES.pseudo_labeller().pseudo_labelled(answers[:2], answers[2:])
    return [item.truth.labels.tolist() == [int(item.name)] for item in guessed]


def test_pseudo_labels_follow_the_neighbours_where_the_head_is_biased():
    random = np.random.default_rng(0)
    right = right_guesses(random.normal(size=(102, 16)) + 2 * (np.arange(102) % 2)[:, None], random)
    assert 60 <= len(right) <= 80 and all(right)


def test_strong_directions_that_say_nothing_of_the_class_do_not_choose_the_neighbours():
    random = np.random.default_rng(0)
    lighting = random.normal(size=(202, 4)) @ random.normal(size=(4, 64))
    vectors = lighting + np.outer(np.arange(202) % 2, 0.5 * random.normal(size=64))
    assert np.mean(right_guesses(vectors, random)) > 0.88


def test_an_unsure_object_is_neither_learned_nor_background():
    found = BOXES.kept(BLANK, Prediction(boxes([0, 1, 0], [0, 20, 40], [0.9, 0.4, 0.1])))
    (item,) = BOXES.pseudo_labelled([(BLANK, Prediction())], [(BLANK, found)])
    assert (item.truth.labels.tolist(), item.truth.crowd.tolist()) == ([0, 1], [False, True])


@pytest.mark.parametrize(
    ("scores", "unchecked", "crowd"),
    [
        ([0.4, 0.3, 0.25, 0.1], (), [False, True, True]),
        ([0.4, 0.3, 0.25, 0.1], (1,), [False, False, True]),
        ([0.9, 0.7, 0.4, 0.2], (), [False, False, True]),  # the bar is never raised
        ([0.15, 0.1, 0.05], (), [True, True]),  # nor lowered into the noise
    ],
)
def test_a_label_that_scores_low_is_learned_as_often_as_it_was_labelled(scores, unchecked, crowd):
    labelled = [replace(BLANK, truth=boxes([1, 1], [0, 20])), replace(BLANK, ignored_labels=unchecked)]
    found = BOXES.kept(BLANK, Prediction(boxes([1] * len(scores), 20 * np.arange(len(scores)), scores)))
    (item,) = BOXES.pseudo_labelled([(each, Prediction()) for each in labelled], [(BLANK, found)])
    assert item.truth.crowd.tolist() == crowd


def test_a_faint_prediction_is_no_reason_for_doubt():
    assert not BOXES.label_issues([(BLANK, BOXES.kept(BLANK, Prediction(boxes([0], [0], [0.2]))))])


@pytest.mark.parametrize(
    ("truth", "expected"),
    [
        (boxes([0], [0]), []),
        (boxes([1], [0]), [("b", "a")]),
        (boxes([], []), [("", "a")]),
        (boxes([0, 1], [0, 50]), [("b", "")]),
    ],
)
def test_a_wrong_a_missing_and_a_spurious_box_are_doubted(truth, expected):
    doubts = BOXES.label_issues([(replace(BLANK, truth=truth), Prediction(boxes([0], [1], [0.9])))])
    assert [(doubt.given, doubt.suggested) for doubt in doubts] == expected


def test_unsure_pixels_are_ignored_and_sure_disagreement_is_doubted():
    labeller, confidence = PixelLabeller(["background", "road"]), np.tile(np.linspace(0.5, 1, 100), (100, 1))
    found = Prediction(index_map=np.ones((100, 100), np.uint8), confidence_map=confidence)
    (item,) = labeller.pseudo_labelled([], [(BLANK, labeller.kept(BLANK, found))])
    assert item.index_map()[0].tolist() == [IGNORED] * 30 + [1] * 70
    labelled = replace(BLANK, index_map=lambda: np.zeros((100, 100), np.int16))
    (doubt,) = labeller.label_issues([(labelled, labeller.kept(labelled, found))])
    assert (doubt.doubt, doubt.given, doubt.suggested) == (0.4, "background", "road")


def test_unsure_images_come_first_and_their_copies_last(tmp_path):
    ranking = LabelRanking(CLASSES.pseudo_labeller())
    for name, belief, axis in [("sure", 0.95, 0), ("unsure", 0.5, 1), ("copy", 0.51, 1), ("other", 0.7, 2)]:
        found = Prediction(probabilities=np.array([belief, 1 - belief]), feature_vector=np.eye(3)[axis])
        ranking.add(replace(BLANK, name=name), found)
    ranking.write(tmp_path / "a.csv")
    assert [row["image"] for row in rows(tmp_path / "a.csv")] == ["unsure", "other", "sure", "copy"]


@pytest.mark.parametrize("kind", ["coco", "yolo", "cvat"])
@pytest.mark.parametrize("task", ["DETECTION", "ROTATED_DETECTION", "INSTANCE_SEGMENTATION"])
def test_written_annotations_read_back_as_they_were(kind, task, bars, tmp_path):
    items = check_data(bars / "objects", TaskType[task]).subsets["val"]
    records = []
    for number, item in enumerate(items):
        write_picture(tmp_path / "images" / f"{number}.png", item.source.read())
        records.append(
            with_shapes(prediction_record(replace(item, name=f"{number}.png"), Prediction(item.truth), LABELS), LABELS)
        )
    write_prelabels(kind, TaskType[task], records, LABELS, tmp_path.joinpath)
    assert check_data(tmp_path, TaskType[task]).subsets["train"] == []
    (tmp_path / UNCHECKED_FILE).unlink()
    again = check_data(tmp_path, TaskType[task])
    assert again.report()["labels"] == list(LABELS)
    for before, after in zip(items, again.subsets["train"], strict=True):
        assert after.truth.labels.tolist() == before.truth.labels.tolist()
        np.testing.assert_allclose(after.truth.boxes, before.truth.boxes, atol=1.01)
        for one, other in zip(before.truth.masks or (), after.truth.masks or (), strict=True):
            assert masks.shared_area(one, other) >= (0.85 if kind == "yolo" else 1) * masks.area(one)


@pytest.mark.parametrize("kind", ["coco", "cvat"])
def test_predict_ranks_and_writes_labels_that_read_back(cli, kind, colour_export, colours, tmp_path):
    words = ("--load-weights", colour_export.weights, "-i", colours / "test", "-o", "out")
    assert cli("predict", *words, "--rank", "--annotation-format", kind.upper()).status == 0
    (tmp_path / "out" / kind / UNCHECKED_FILE).unlink()
    ranked = [row["image"] for row in rows(tmp_path / "out" / "to_label.csv")]
    data, found = check_data(tmp_path / "out" / kind), read_json("out/predictions.json")["items"]
    names = data.report()["labels"]
    assert [names[item.truth.labels[0]] for item in data.subsets["train"]] == [
        i["annotations"][0]["label"] for i in sorted(found, key=lambda item: ranked.index(item["image"]))
    ]
    assert sorted(ranked) == [item["image"] for item in found]
    cli("predict", *words, "--force", "--annotation-format", "yolo").assert_refused("whole images")


def test_the_frames_of_a_video_come_with_their_labels(colour_export, tmp_path):
    write_video(tmp_path / "a.mp4", np.zeros((3, 64, 96, 3), np.uint8))
    otx.predict(load_weights=colour_export, input=tmp_path / "a.mp4", output=tmp_path, annotation_format="cvat")
    (tmp_path / "cvat" / UNCHECKED_FILE).unlink()
    items = check_data(tmp_path / "cvat").subsets["train"]
    assert [(item.name, item.width) for item in items] == [(f"images/frame_00000{n}.png", 96) for n in range(3)]


def test_a_semantic_mask_is_written_class_by_class(bars, tmp_path):
    run = otx.train(train_data_roots=bars / "pixels", output=tmp_path / "run", params=quick(num_iters=1))
    otx.predict(
        load_weights=run,
        input=bars / "pixels/val/images/val_0.png",
        output=tmp_path,
        annotation_format="coco",
        rank=True,
    )
    content = json.loads((tmp_path / "coco/annotations/instances_default.json").read_text())
    painted = sum(entry["category_id"] * masks.decode(entry["segmentation"]) for entry in content["annotations"])
    assert np.array_equal(painted, otx.load(run).predict(bars / "pixels/val/images/val_0.png")["mask"])
