"""A search among templates and input sizes."""

import math
from pathlib import Path

import pytest
import torch
import yaml
from optuna.distributions import FloatDistribution

import otx
from otx.algorithms import latency
from otx.algorithms.latency import INPUT_SCALE, INPUT_SIZE
from otx.api.errors import InputError
from otx.api.templates import installed_template
from otx.data.loading import load_training_data
from otx.experiments.run.config import TrainConfig
from otx.experiments.run.inputs import choose_model
from otx.experiments.tuning.space import Range, SearchSpace
from otx.experiments.tuning.study import COMPLETE, Study
from otx.training.checkpoints import load_model
from otx.training.events import EpochResult
from tests.support import quick, read_json

RATE = "learning_parameters.learning_rate"


@pytest.fixture
def templates(tmp_path, monkeypatch):
    """Tiny classifiers in place of the shipped ones. The default cannot learn."""
    base = yaml.safe_load(Path(installed_template("classification-convnext-atto").model_template_path).read_text())
    inert = {RATE: 1e-7, "learning_parameters.head_steps": 0}
    for name, facts in {
        "usual": {"is_default_for_task": True, "hyper_parameters": quick() | inert},
        "fast": {"model_category": "SPEED"},
        "sharp": {"model_category": "ACCURACY", "weights_licence": "For research only"},
        "old": {"model_status": "DEPRECATED"},
        "odd": {"model_category": "OTHER"},
        "remote": {"extra": "mmdet"},
    }.items():
        (folder := tmp_path / "templates" / name).mkdir(parents=True)
        entries = base | {"model_template_id": name, "name": name, "hyper_parameters": quick()} | facts
        (folder / "template.yaml").write_text(yaml.safe_dump(entries))
    monkeypatch.setattr("otx.api.templates.shipped_folder", lambda: tmp_path / "templates")


def candidates(colours, params=None, **options):
    config = TrainConfig.from_arguments({"enable_hpo": True} | options, params)
    found = choose_model(config, installed_template("usual"), load_training_data(colours))[1].hpo_candidates
    return [(each.get("template"), each.get(INPUT_SIZE) or each[INPUT_SCALE]) for each in found]


def test_the_candidates_come_from_the_templates_and_what_is_stated_stays(colours, templates):
    assert candidates(colours) == [(None, 90), ("sharp", 64), ("fast", 64), ("sharp", 90), ("fast", 90)]
    assert candidates(colours, template="usual") == [(None, 90)]
    assert candidates(colours, {"model.backbone": "test_resnet"}) == [(None, 90)]
    assert [name for name, _ in candidates(colours, input_size=64)] == ["sharp", "fast"]


def test_only_models_within_the_latency_are_candidates(colours, templates, monkeypatch):
    def time_of(spec, data):
        per_pixel = {"usual": 2, "sharp": 9, "fast": 1}[spec.template.model_template_id]
        return per_pixel * math.prod(spec.pipeline.input_size) / 1000

    monkeypatch.setattr(latency, "_time_untrained", time_of)
    assert candidates(colours, max_latency=9) == [("fast", "64x64"), ("fast", "64x96")]


@pytest.mark.parametrize(("score", "following"), [(0.7, {"template": "b"}), (0.9, {"template": "a", INPUT_SCALE: 90})])
def test_a_template_that_leads_is_tried_at_its_larger_size_first(score, following):
    others = [{"template": "a"}, {"template": "b"}, {"template": "a", INPUT_SCALE: 90}]
    study = Study(SearchSpace({RATE: Range(FloatDistribution(0, 1))}, candidates=others), {RATE: 0.1}, [], 0, {})
    for value in (0.8, score):
        study.report(trial := study.propose(), 1, value)
        trial.state = COMPLETE
    assert study.propose().params == following


def test_a_better_template_wins_and_its_trial_is_the_runs_training(colours, templates, tmp_path, caplog):
    (space := tmp_path / "space.yaml").write_text("max_trials: 3")
    given = {"train_data_roots": colours, "epochs": 3, "validation_set": {"more": colours / "test"}}
    events, search = [], {"enable_hpo": True, "hpo_time_ratio": 500, "hpo_config": space}
    run = otx.train(output=tmp_path / "run", progress=events.append, **given, **search)
    assert run.metrics["template"] == read_json(run.output / "run.json")["template"] == "sharp"
    assert "For research only" in caplog.text
    assert not any(isinstance(event, EpochResult) for event in events)
    assert len(run.metrics["epochs"]) == 3 and run.metrics["other_validation"]["more"]
    assert list(run.output.glob("logs/events.*")) and not list(run.output.rglob(".work"))

    again = otx.train(config=run.output / "config.yaml", output=tmp_path / "again")
    taken, trained = (load_model(each.weights, "") for each in (run, again))
    torch.testing.assert_close(taken.weights, trained.weights)
    assert run.metrics["validation"] == again.metrics["validation"]

    # As a job that is requeued: with the settings from before its search.
    (before := tmp_path / "job.yaml").write_text("{template: usual, enable_hpo: true, hpo_candidates: []}")
    requeued = otx.train(config=before, resume_from=run.output)
    assert (requeued.metrics["template"], requeued.metrics["epochs"]) == ("sharp", run.metrics["epochs"])
    with pytest.raises(InputError, match="Leave out the search's flags"):
        otx.train(resume_from=run.output, **given, **search)
