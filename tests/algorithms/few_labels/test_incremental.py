"""Starting from a model whose classes are not the data's."""

import json
import shutil

import cv2
import pytest
import torch

import otx
from otx.api.entities.task_type import TaskType
from otx.data.labels import EarlierLabels, build_schema, label_names
from otx.data.loading import load_training_data, read_training_data
from otx.testing.datasets import LABELS
from otx.training.ranks import Ranks
from tests.support import as_words, in_whole_contract, quick, read_json

OLD, NEW = ["grün", "red one"], ["青"]
ALL = OLD + NEW
THOROUGH = quick(num_iters=1, head_steps=100)


def with_one_class(source, target, kept):
    """The same images, labelled for one class alone."""
    shutil.copytree(source, target)
    for file in target.glob("annotations/*.json"):
        content = read_json(file)
        content["annotations"] = [entry for entry in content["annotations"] if entry["category_id"] == kept]
        file.write_text(json.dumps(content | {"categories": content["categories"][kept : kept + 1]}))
    for file in target.glob("*/masks/*.png"):
        cv2.imwrite(str(file), (cv2.imread(str(file), 0) == kept + 1).astype("uint8"))
        (file.parents[1] / "dataset_meta.json").write_text(
            json.dumps({"label_map": {0: "background", 1: LABELS[kept]}})
        )
    return target


@pytest.fixture
def old_run(subset_of, tmp_path):
    return otx.train(
        "ConvNeXt-Atto", train_data_roots=subset_of("old", OLD), output=tmp_path / "first", params=THOROUGH
    )


def test_a_class_is_added_without_any_old_image(cli, old_run, subset_of, colours):
    words = ("--train-data-roots", subset_of("new", NEW, ["train"]), "--val-data-roots", colours / "val", "-o", "run")
    outcome = cli("train", "--load-weights", old_run.weights, *words)
    assert outcome.status == 0, outcome.err
    assert "not learned" not in outcome.err and "Old class" in outcome.out
    metrics = read_json("run/metrics.json")
    assert metrics["old_classes"] == {f"Recall/{name}": {"before": 1, "after": 1} for name in OLD}
    assert (metrics["validation"]["Accuracy"], len(metrics["epochs"]), otx.load("run").labels) == (1, 1, ALL)
    assert cli("train", "--resume-from", "run").status == 0
    assert read_json("run/metrics.json")["old_classes"] == metrics["old_classes"]


@pytest.mark.parametrize(("examples", "fades"), [(50, True), (500, False)])
def test_the_old_head_fades_only_if_the_replay_holds_all_that_it_learned_from(old_run, examples, fades):
    learner = otx.load(old_run).learner
    vectors = torch.randn(examples, len(learner.head.centre), generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        learner.memory.add(vectors, torch.tensor([[True, False]] * examples))
    before = learner.head(vectors)["logits"]
    learner.prepare_replay([0])
    learner.before_head_warmup([[vector] for vector in vectors], Ranks(torch.device("cpu")))
    torch.testing.assert_close(learner.head(vectors)["logits"], before * (0.25 if fades else 1), atol=1e-3, rtol=1e-3)


def test_an_old_class_without_stored_features_is_named(old_run, subset_of, tmp_path, caplog):
    stored = torch.load(old_run.weights)
    stored["weights"]["memory.packed"][0] = 0
    torch.save(stored, tmp_path / "old.pth")
    run = otx.train(load_weights=tmp_path / "old.pth", train_data_roots=subset_of("new", NEW), output=tmp_path / "run")
    assert otx.load(run).labels == ALL and f"kept no features of {OLD[0]}, so" in caplog.text


@pytest.mark.parametrize(
    ("keep", "classes", "expected"),
    [("Auto", ["b", "c"], "abc"), ("Auto", ["d", "c"], "abdc"), ("Always", ["c", "b"], "abc"), ("Never", ["c"], "c")],
)
def test_which_old_classes_stay(keep, classes, expected):
    old, new = (build_schema(TaskType.CLASSIFICATION, list(names), {}, {}) for names in ("ab", classes))
    merged = EarlierLabels(old, keep).merged(new, TaskType.CLASSIFICATION)
    assert label_names(merged) == list(expected) and len(merged.get_groups()) == 1


def test_each_dataset_is_only_asked_about_its_own_classes(bars, tmp_path):
    roots = [with_one_class(bars / "objects", tmp_path / name, kept) for kept, name in enumerate(("old", "new"))]
    earlier = EarlierLabels(load_training_data(roots[0]).schema)
    data = read_training_data(roots, earlier=earlier)
    assert label_names(data.schema) == list(LABELS)
    assert [item.ignored_labels for item in data.subsets["train"]] == [(1,)] * 12 + [(0,)] * 12


@pytest.mark.parametrize(
    ("task", "folder"),
    [("detection", "objects"), in_whole_contract("instance_segmentation", "objects"), ("segmentation", "pixels")],
)
def test_old_objects_that_the_new_data_leaves_unlabelled_are_still_found(task, folder, bars, tmp_path):
    old, new = (with_one_class(bars / folder, tmp_path / name, kept) for kept, name in enumerate(("old", "new")))
    first = otx.train(task=task, train_data_roots=old, output=tmp_path / "first", params=THOROUGH)
    words = {"train_data_roots": new, "val_data_roots": bars / folder, "output": tmp_path / "second"}
    second = otx.train(load_weights=first, params={"learning_parameters.head_steps": 100}, **words)
    ((name, scores),) = second.metrics["old_classes"].items()
    assert scores["before"] > 0.3 and scores["after"] > 0.75 * scores["before"]
    assert second.metrics["validation"][name.replace(*LABELS)] > 0.15


def test_weights_of_another_task_are_refused(cli, colour_run, bars):
    words = ("--load-weights", colour_run.weights, "--train-data-roots", bars / "objects", "-o", "run")
    cli("train", "detection-resnet18", *words, *as_words(quick())).assert_refused("weights.pth", "do not fit")
