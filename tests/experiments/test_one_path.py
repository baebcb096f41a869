"""Commands and hosts reach a model only through its task's public methods."""

from pathlib import Path

import numpy as np
import pytest

import otx
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.classification.task import ClassificationTask
from otx.api import plugins
from otx.api.configuration.helper import create
from otx.api.entities.model import ModelEntity
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.subset import Subset
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.parameters import assign
from otx.api.templates import find_template
from otx.api.utils.image_files import read_image
from otx.data import load_dataset
from tests.support import REPO, as_words, quick, read_json

OVERRIDING, MEAN_COLOUR = (REPO / "tests/plugins" / name / "template.yaml" for name in ("overriding", "mean_colour"))


def answers_in(folder):
    items = read_json(f"{folder}/predictions.json")["items"]
    return {item["image"]: [(each["label"], each["score"]) for each in item["annotations"]] for item in items}


def test_each_command_calls_the_method_that_a_plugin_overrides(cli, colours):
    def run(command, *words):
        done = cli(command, OVERRIDING, "-o", command, *words)
        assert done.status == 0, done.err

    run("train", "--train-data-roots", colours, *as_words(quick()))
    assert Path("train/models/trained_on.txt").read_text() == "30"
    model, images = ("--load-weights", "train"), colours / "test"
    run("predict", *model, "-i", images)
    assert set(map(tuple, answers_in("predict").values())) == {(("grün", 0.125),)}
    run("eval", *model, "--test-data-roots", colours)
    assert read_json("eval/performance.json") == {"Images": len(answers_in("predict"))}
    run("export", *model)
    assert Path("export/notice.txt").read_text() == "OPENVINO"
    run("explain", *model, "-i", images)
    maps = [read_image(path) for path in Path("explain").rglob("*.tiff")]
    assert len(maps) == len(answers_in("predict")) and all(np.all(each == 77) for each in maps)


class AlwaysFirst(ClassificationTask):
    answered = 0

    def infer(self, dataset, inference_parameters=None):
        AlwaysFirst.answered += len(dataset)
        for item in dataset:
            item.append_labels([ScoredLabel(self.task_environment.get_labels()[0], 0.125)])
        return dataset


class PassingOn(ClassificationTask):
    def infer(self, dataset, inference_parameters=None):
        return super().infer(dataset, inference_parameters)


def train_plugin(task, colours, folder, monkeypatch):
    monkeypatch.setattr(plugins, "_added", [])
    text = OVERRIDING.read_text().replace("overriding_task.OverridingTask", f"{__name__}.{task.__name__}")
    (folder / "template.yaml").write_text(text)
    otx.add_code_directory(folder)
    return otx.train(folder / "template.yaml", train_data_roots=colours, output=folder / "run", params=quick())


def test_an_overridden_infer_answers_for_predict_load_benchmark_and_compare(colours, colour_run, tmp_path, monkeypatch):
    run, images = train_plugin(AlwaysFirst, colours, tmp_path, monkeypatch), colours / "test"
    predicted = read_json(otx.predict(load_weights=run, input=images, output=tmp_path / "predicted"))["items"]
    assert [item["annotations"] for item in predicted] == [[{"label": "grün", "score": 0.125}]] * 6
    model = otx.load(run)
    assert model.predict(images) == list(model.stream(images)) == predicted
    assert model.predict(images / predicted[-1]["image"])["annotations"] == predicted[-1]["annotations"]

    compared = otx.compare(colour_run, run, test_data_roots=colours, output=tmp_path / "compared")
    assert (compared["a"], compared["b"]) == (1, pytest.approx(1 / 3))
    monkeypatch.setattr(AlwaysFirst, "answered", 0)
    monkeypatch.setattr(ClassificationPipeline, "predict", lambda *_: pytest.fail("it went round `infer`"))
    figures = otx.benchmark(load_weights=run, seconds=0.01, output=tmp_path / "timed")
    assert AlwaysFirst.answered > figures["timed_calls"] > 0


def test_an_infer_that_changes_nothing_keeps_the_scores_ranking_and_report(colours, colour_run, tmp_path, monkeypatch):
    runs, images = (train_plugin(PassingOn, colours, tmp_path, monkeypatch), colour_run), colours / "test"
    own, plain = (otx.load(run).predict(images, threshold=0) for run in runs)
    assert own == plain and len(own[0]["annotations"]) == 3
    otx.predict(load_weights=runs[0], input=images, rank=True, output=tmp_path / "ranked")
    assert otx.compare(*runs, test_data_roots=colours, output=tmp_path / "compared")["fixed"] == []


def test_a_task_with_only_the_interfaces_trains_predicts_and_evaluates(cli, colours):
    done = cli("train", MEAN_COLOUR, "--train-data-roots", colours, "-o", "run")
    assert done.status == 0, done.err
    assert read_json("run/models/means.json").keys() == {"grün", "red one", "青"}
    model = (MEAN_COLOUR, "--load-weights", "run")
    done = cli("predict", *model, "-i", colours / "test", "-o", "out", "params", "--postprocessing.sureness", 0.5)
    assert done.status == 0, done.err
    assert all(found == [(name.partition("/")[0], 0.5)] for name, found in answers_in("out").items())
    loaded = otx.load("run", MEAN_COLOUR, {"postprocessing.sureness": 0.5})
    assert loaded.predict(colours / "test") == read_json("out/predictions.json")["items"]
    assert cli("eval", *model, "--test-data-roots", colours, "-o", "scores").status == 0
    assert read_json("scores/performance.json") == {"Accuracy": 1.0}
    cli("export", *model, "-o", "none").assert_refused("MeanColourTask has no method `export`")
    cli("train", MEAN_COLOUR, "--train-data-roots", colours, "--enable-hpo", "-o", "none").assert_refused("OTXTask")
    assert not Path("none").exists()


def test_a_host_gets_a_search_and_a_report(colours, tmp_path):
    template, (dataset, schema) = find_template("ConvNeXt-Atto"), load_dataset(colours, test_data_roots=colours)
    environment = TaskEnvironment(template, None, create(template.hyper_parameters.data), schema)
    assign(environment.get_hyper_parameters(), quick())
    space = "max_trials: 2\nhp_space:\n  learning_parameters.batch_size: {param_type: choice, choice_list: [3, 5]}\n"
    (tmp_path / "space.yaml").write_text(space)
    tuned = otx.run_hpo(environment, dataset, tmp_path, hpo_config=tmp_path / "space.yaml")
    study = read_json(tmp_path / "hpo/study.json")
    best = study["trials"][study["best_trial"]]["params"]["learning_parameters.batch_size"]
    assert tuned.get_hyper_parameters().learning_parameters.batch_size == best

    task, model = ClassificationTask(tuned), ModelEntity(dataset, tuned.get_model_configuration())
    task.train(dataset, model)
    truth = dataset.get_subset(Subset.TESTING)
    otx.write_report(task, truth, tmp_path / "scores")
    results = ResultSetEntity(model, truth, task.infer(truth.with_empty_annotations()))
    task.evaluate(results)
    assert read_json(tmp_path / "scores/performance.json")["Accuracy"] == results.performance.score.value
    assert "Accuracy" in (tmp_path / "scores/report.html").read_text(encoding="utf-8")
