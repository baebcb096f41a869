"""No score counts an image that the model learned, and training again cannot make a model worse unseen."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import otx
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.api.entities.label import Domain, LabelEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.errors import InputError
from otx.data.loading import load_training_data
from otx.runtime.items import Annotations, Item, Prediction
from tests.support import in_whole_contract, quick, read_json
from tests.training.hosting import coloured_dataset, new_task


def seen_by(model):
    return otx.load(model).spec.metadata.seen_images


def test_eval_leaves_out_what_a_model_or_its_exports_learned(cli, train, draw):
    photos = draw(red=15, green=15)
    train("--train-data-roots", photos, "-o", "run")
    counts = read_json("run/metrics.json")["images"]
    cli("export", "--load-weights", "run", "-o", "export")
    cli("export", "--load-weights", "run", "-o", "onnx", "--export-type", "onnx")
    cli("optimize", "--load-weights", "export", "--train-data-roots", photos, "-o", "int8", "--max-drop", 1)
    cli("deploy", "--load-weights", "int8", "-o", "package")
    moved = shutil.move(photos, "moved")
    for model in ("run", "export", "onnx", "int8", "package"):
        told = cli("eval", "--load-weights", model, "--test-data-roots", moved).err
        assert f"Left out {counts['train']} images" in told and f"Scored {counts['val']} images" in told
        assert "which chose the model" in told
    assert (
        "Scored 30 images"
        in cli("eval", "--load-weights", "run", "--test-data-roots", moved, "--include-training-images").err
    )


def test_learned_images_are_known_by_their_pixels(cli, colour_run, colours, tmp_path):
    files = sorted(colours.glob("train/*/*"))
    for file in files:
        (tmp_path / "copy" / file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).save(tmp_path / "copy" / file.parent.name / f"{file.stem}.bmp")
    in_memory = [Image.open(file) for file in files], [file.parent.name for file in files]
    for data in (tmp_path / "copy", in_memory):
        with pytest.raises(InputError, match=f"learned all {len(files)}"):
            otx.eval(load_weights=colour_run, test_data_roots=data)
    with pytest.raises(InputError, match="learned these images"):
        otx.calibrate(load_weights=colour_run, val_data_roots=tmp_path / "copy")
    split = load_training_data(colours / "train", tmp_path / "copy")
    train, val = ({item.source.read().tobytes() for item in split.subsets[name]} for name in ("train", "val"))
    assert val and not train & val


def test_a_class_that_the_model_lacks_is_left_out_only_on_request(cli, colour_run, colours, tmp_path):
    data = shutil.copytree(colours / "test", tmp_path / "misspelt")
    (data / "grün").rename(data / "grun")
    words = "--load-weights", colour_run.weights, "--test-data-roots", data
    cli("eval", *words).assert_refused("'grun'", "Did you mean 'grün'", "--skip-unknown-classes")
    cli("calibrate", *words[:2], "--val-data-roots", data).assert_refused("--skip-unknown-classes")
    cli("compare", colour_run.weights, *words[1:]).assert_refused("--skip-unknown-classes")
    kept = len([file for file in data.glob("*/*") if file.parent.name != "grun"])
    assert f"Scored {kept} images" in cli("eval", *words, "--skip-unknown-classes").err


def test_only_learned_images_cannot_score(cli, colour_run, colours):
    words = "--load-weights", colour_run.weights, "-o", "out"
    cli("eval", *words, "--test-data-roots", colours / "train").assert_refused("--include-training-images")
    cli("optimize", *words, "--train-data-roots", colours / "train").assert_refused("--val-data-roots")
    assert not Path("out").exists()


def test_a_test_part_stays_aside_and_is_what_eval_scores(cli, train, draw, colours):
    train("--train-data-roots", draw(red=20, green=20), "--test-fraction", 0.25, "-o", "run")
    train("--train-data-roots", "photos", "--load-weights", "run", "-o", "again")
    assert seen_by("again").set_aside == seen_by("run").set_aside
    told = cli("eval", "--load-weights", "again", "--test-data-roots", "photos").err
    assert "Scored 10 images" in told and "chose the model" not in told
    assert cli("train", "--resume-from", "again").status == 0
    cli("train", "--train-data-roots", colours, "--test-fraction", 0.2).assert_refused("test subset already")
    cli("train", "--train-data-roots", "photos", "--test-fraction", 0.9).assert_refused("--test-fraction")


def test_a_successor_validates_on_nothing_that_its_start_learned(train, draw):
    train("--train-data-roots", draw(red=15, green=15), "-o", "run")
    train(
        "--train-data-roots",
        draw(red=3, green=3),
        "--load-weights",
        "run",
        "--seed",
        5,
        "--cross-validation",
        2,
        "-o",
        "again",
        num_iters=1,
    )
    before, after = seen_by("run"), seen_by("again")
    assert before.validated <= after.validated and not before.learned & after.validated
    held_out = sum(fold["images"]["held_out"] for fold in read_json("again/metrics.json")["cross_validation"]["folds"])
    assert held_out == 36 - read_json("run/metrics.json")["images"]["train"]


def test_a_model_that_finds_a_rare_class_beats_one_that_never_answers_it():
    pipeline = ClassificationPipeline(
        labels=["ok", "bad"], input_size=(8, 8), exclusive=[[0, 1]], independent=[], parents=[-1, -1]
    )
    truth = [Item(None, "", 1, 1, Annotations(np.array([label]))) for label in [1] + [0] * 40]
    blind, keen = (
        pipeline.evaluator().score(
            truth, [Prediction(probabilities=np.eye(2)[int(place < alarms)]) for place in range(41)]
        )
        for alarms in (0, 4)
    )
    assert blind["Accuracy"] > keen["Accuracy"]
    assert (pipeline.evaluator().monitored(blind), pipeline.evaluator().monitored(keen)) == pytest.approx(
        (0.5, (1 + 37 / 40) / 2)
    )


@pytest.mark.parametrize("processes", [1, in_whole_contract(2)])
def test_the_starting_model_stays_if_no_epoch_beats_it(cli, colour_run, colours, tmp_path, processes):
    swapped = shutil.copytree(colours, tmp_path / "swapped")
    for old, new in (("grün", "other"), ("青", "grün"), ("other", "青")):
        (swapped / "train" / old).rename(swapped / "train" / new)
    run = otx.train(
        train_data_roots=swapped,
        load_weights=colour_run,
        output="run",
        processes=processes,
        params=quick(head_steps=200),
    )
    assert max(epoch["validation"]["Accuracy"] for epoch in run.metrics["epochs"]) < 1
    assert (run.metrics["best_epoch"], run.metrics["validation"]) == (0, colour_run.metrics["validation"])
    assert "No epoch beat the starting model" in cli("train", "--resume-from", "run").out
    torch.testing.assert_close(*(torch.load(each.weights)["weights"] for each in (run, colour_run)), rtol=0, atol=0)


def test_old_classes_stay_beside_one_old_and_one_new(train, draw):
    train("--train-data-roots", draw(red=8, green=8, blue=8), "-o", "run", head_steps=100)
    train("--train-data-roots", draw("more", red=8, yellow=8), "--load-weights", "run", "-o", "again", head_steps=100)
    assert otx.load("again").labels == ["blue", "green", "red", "yellow"]
    assert (
        otx.eval(load_weights="again", test_data_roots=draw("new", red=3, green=3, blue=3, yellow=3))["Accuracy"] == 1
    )


@pytest.mark.parametrize(("keep", "expected"), [("Auto", {"red", "green", "blue"}), ("Never", {"red", "blue"})])
def test_a_host_keeps_old_classes_too(keep, expected):
    task, dataset, model = new_task(["red", "green"], head_steps=100)
    task.train(dataset, model)
    task, dataset, second = new_task(["blue", "red"], model, head_steps=100)
    own = task.task_environment.get_labels()
    task.task_environment.get_hyper_parameters().algo_backend.keep_old_classes = keep
    task.train(dataset, second)
    labels = second.configuration.get_label_schema().get_labels(False)
    assert labels[:2] == own and len({label.id_ for label in labels}) == len(labels)
    images = coloured_dataset([LabelEntity(name, Domain.CLASSIFICATION) for name in ("red", "green", "blue")])
    assert {item.get_roi_labels()[0].name for item in task.infer(images.with_empty_annotations())} == expected


def test_old_classes_keep_their_thresholds():
    old = DetectionPipeline(labels=["a", "b"], input_size=(8, 8), threshold=0.2)
    new = DetectionPipeline(labels=["a", "b", "c"], input_size=(8, 8))
    new = new.evaluator().inherit_thresholds(old, ["a", "b"])
    boxes = np.array([[0, 0, 4, 4], [4, 4, 8, 8.0]])
    truth = Item(None, "", 8, 8, Annotations(np.array([2]), boxes=boxes[:1]))
    found = Prediction(Annotations(np.array([2, 2]), np.array([0.9, 0.7]), boxes))
    tuned = new.evaluator().fit_thresholds([truth], [new.evaluator().condense(truth, found)])
    assert tuned.thresholds().tolist() == [0.2, 0.2, pytest.approx(0.8, abs=0.05)]
    assert replace(tuned, fixed_threshold=True, threshold=0.6).thresholds().tolist() == [0.6] * 3


def test_a_hosts_evaluate_scores_neither_learned_images_nor_past_unknown_classes():
    task, dataset, model = new_task(["red", "green"])
    task.train(dataset, model)

    def accuracy(truth, **options):
        found = task.infer(truth.with_empty_annotations())
        for mine, theirs in zip(found, truth, strict=True):  # right on learned images alone
            if theirs.subset is not Subset.TRAINING:
                mine.annotation_scene.annotations.clear()
                mine.roi.set_labels([])
        task.evaluate(results := ResultSetEntity(ModelEntity(truth, model.configuration), truth, found), **options)
        return results.performance.score.value

    assert accuracy(dataset) == 0
    assert accuracy(dataset, include_training_images=True) == pytest.approx(0.6)
    assert accuracy(dataset.get_subset(Subset.TRAINING)) == 1
    with pytest.raises(InputError, match="10 items of the ground truth have the label 'blue'"):
        accuracy(coloured_dataset([LabelEntity(name, Domain.CLASSIFICATION) for name in ("red", "blue")]))
