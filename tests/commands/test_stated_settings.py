"""A value that someone stated applies, even if it equals the default."""

import shutil
from pathlib import Path
from random import Random

import numpy as np
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.anomaly.pipeline import AnomalyPipeline
from otx.algorithms.effective_settings import follow_backbone, with_budget_of, with_epochs_for, with_planned_epochs
from otx.api.configuration.helper import convert, create, substitute_values
from otx.api.entities.model import ModelEntity
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError
from otx.api.parameters import declared, find_stated, values_of, with_values
from otx.api.templates import find_template
from otx.api.utils.importing import get_impl_class
from otx.experiments.run.config import TrainConfig
from otx.runtime.items import Annotations, Item, Prediction
from otx.testing.datasets import WRITERS, write_coco
from tests.support import REPO, quick, tiny_backbone
from tests.training.hosting import new_task

TILING, RATE = "tiling_parameters.enable_tiling", "postprocessing.false_alarm_rate"


@pytest.fixture(scope="module")
def tiled(tmp_path_factory):
    write_coco(data := tmp_path_factory.mktemp("bars"))
    params = quick(num_iters=1) | {TILING: True}
    return otx.train("detection-resnet18", train_data_roots=data, output=data.with_name("tiled"), params=params), data


def tuned_on(good, defects):
    truth = [Item(None, "", 1, 1, Annotations(np.array([label]))) for label in [0] * len(good) + [1] * len(defects)]
    found = [Prediction(tallies={"distance": np.float32(score)}) for score in (*good, *defects)]
    return AnomalyPipeline(labels=["Normal", "Anomalous"], input_size=(8, 8)).evaluator().fit_thresholds(truth, found)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.floats(0.5, 20), min_size=1, max_size=9))
def test_a_few_defects_neither_flag_good_images_nor_raise_the_threshold(defects):
    good = np.float32(np.linspace(1, 2, 40))
    assert 2 <= tuned_on(good, defects).image_threshold <= tuned_on(good, []).image_threshold


def test_many_defects_choose_the_threshold_unless_they_look_good():
    good = np.linspace(1, 2, 40)
    assert 1.8 < tuned_on(good, np.linspace(1.9, 2.2, 20)).image_threshold < 1.9
    assert tuned_on(good, np.linspace(0.9, 1.1, 10) + np.arange(10) / 9).image_threshold > 1.9


def test_a_stated_false_alarm_rate_wins_in_every_command(cli):
    template = find_template("anomaly-classification-padim")
    WRITERS[template.task_type](Path("cloth"))
    data = {"train_data_roots": "cloth/train", "val_data_roots": "cloth/test"}
    plain = otx.train(template.model_template_id, **data, output="plain", params=tiny_backbone())
    stated = otx.train(template.model_template_id, **data, output="stated", params=tiny_backbone() | {RATE: 0.5})
    median = otx.load(stated).pipeline.image_threshold
    assert median == pytest.approx(otx.load(plain).pipeline.good_scores[2], rel=0.01)  # of four
    assert otx.load(plain).pipeline.image_threshold > median
    for command in (otx.export, otx.deploy):
        assert otx.load(command(load_weights=plain, params={RATE: 0.5})).pipeline.image_threshold == median
    assert otx.eval(load_weights=plain, test_data_roots="cloth/test", params={RATE: 0.5})["good_passed"] < 0.8
    assert not otx.load(plain, params={RATE: 0.01}).pipeline.prefers_defects
    continued = otx.train(**data, load_weights=stated, output="continued")
    assert otx.load(continued).pipeline.image_threshold == pytest.approx(median, rel=0.05)


def test_a_stated_threshold_or_tile_overrules_the_chosen_one(tiled):
    chosen = otx.load(tiled[0]).pipeline

    def with_value(name, value):
        return otx.load(tiled[0], params={name: value}).pipeline

    assert with_value("postprocessing.confidence_threshold", 0.35).threshold == 0.35
    assert with_value("tiling_parameters.tile_size", 400).tile_size == 400 != chosen.tile_size
    overlapping = with_value("tiling_parameters.tile_overlap", 0.7)
    assert (overlapping.tile_size, overlapping.tile_overlap) == (chosen.tile_size, 0.7)


def test_a_host_a_workspace_and_a_continued_run_can_turn_tiling_off(tiled, tmp_path):
    run, data = tiled
    template = find_template("detection-resnet18")
    parameters = create(template.hyper_parameters.data)
    environment = TaskEnvironment(template, None, parameters, otx.load(run).spec.schema)
    environment.model = ModelEntity(None, environment.get_model_configuration())
    environment.model.set_data("weights.pth", run.weights.read_bytes())
    task = get_impl_class(template.entrypoints.base)(environment)
    assert task._current_model().pipeline.tile_size
    parameters.tiling_parameters.enable_tiling = False
    assert not task._current_model().pipeline.tile_size

    for name, params in {"kept": {}, "off": {TILING: False}}.items():
        space = otx.build("detection-resnet18", workspace=tmp_path / name, params=params)
        again = otx.train(
            train_data_roots=data, load_weights=run, output=space / "run", params=quick(num_iters=1) | params
        )
        for model in (otx.export(load_weights=run, workspace=space), again):
            assert bool(otx.load(model).pipeline.tile_size) == (name == "kept")


def test_what_a_host_assigned_survives_saving_and_copying():
    template = find_template("detection-resnet18")
    parameters, copy, plain = (create(template.hyper_parameters.data) for _ in range(3))
    parameters.tiling_parameters.enable_tiling = False
    substitute_values(copy, parameters)
    substitute_values(plain, create(template.hyper_parameters.data))
    found = [find_stated(template.default_settings(), each) for each in (create(convert(parameters, str)), copy, plain)]
    assert found == [{TILING}, {TILING}, set()]


DETECTOR = find_template("detection-resnet18")
DEFAULTS = {name: leaf.value for name, leaf in declared(DETECTOR.default_settings()).items() if not leaf.stands_for}


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(1, len(DEFAULTS)), st.randoms(use_true_random=False))
@example(len(DEFAULTS), Random(0))
def test_values_stay_stated_however_many_they_are(tmp_path_factory, count, random):
    values = {name: DEFAULTS[name] for name in random.sample(sorted(DEFAULTS), count)}
    (path := tmp_path_factory.mktemp("stated") / "config.yaml").write_text(yaml.safe_dump(values))
    for config in (TrainConfig.from_arguments({}, values), TrainConfig.read(path)):
        assert config.stated(DETECTOR) == values.keys()
        assert TrainConfig.from_entries(config.entries(DETECTOR), path).stated(DETECTOR) == values.keys()


def test_a_host_states_all_the_plain_values_that_it_substitutes():
    parameters = create(DETECTOR.hyper_parameters.data)
    substitute_values(parameters, values_of(DETECTOR.default_settings()))
    assert find_stated(DETECTOR.default_settings(), parameters) >= DEFAULTS.keys()


def test_in_a_listing_only_changed_and_marked_values_are_stated(tmp_path):
    epochs, parameters = "learning_parameters.num_iters", create(DETECTOR.hyper_parameters.data)
    parameters.learning_parameters.num_iters, parameters.tiling_parameters.enable_tiling = 2, False
    version_1 = {"format_version": 1} | values_of(with_values(DETECTOR.default_settings(), {epochs: 2}, ""))
    layout = convert(parameters, dict, True, True)
    short_layout = {name: layout[name] for name in ("type", "tiling_parameters")}
    for content, expected in ((version_1, {epochs}), (layout, {epochs, TILING}), (short_layout, {TILING})):
        (path := tmp_path / "config.yaml").write_text(yaml.safe_dump(content))
        assert TrainConfig.read(path).stated(DETECTOR) == expected


def test_a_task_that_takes_no_seed_refuses_one_but_repeats_its_run(cli, colours):
    words = "train", REPO / "tests/plugins/mean_colour/template.yaml", "--train-data-roots", colours, "-o", "run"
    for flags in (["--seed", 0], ["--seed", 1], ["--deterministic"]):
        cli(*words, *flags).assert_refused(f"Leave out {flags[0]}")
    assert not Path("run").exists()
    assert cli(*words).status == cli("train", "--config", "run/config.yaml", "-o", "again").status == 0


def test_a_stored_run_with_an_idle_option_resumes(colour_run, tmp_path):
    path = shutil.copytree(colour_run.output, tmp_path / "run") / "config.yaml"
    path.write_text(path.read_text().replace("hpo_time_ratio: null", "hpo_time_ratio: 2"))
    assert len(otx.train(resume_from=path.parent, epochs=3).metrics["epochs"]) == 3
    with pytest.raises(InputError, match="--hpo-time-ratio has no effect"):
        otx.train(resume_from=path.parent, hpo_time_ratio=3)


def test_a_rate_that_no_epoch_used_is_named(colours, tmp_path, caplog):
    otx.train("ConvNeXt-Atto", train_data_roots=colours, output=tmp_path, lr=0.1, params=quick(num_iters=1))
    assert "--lr and --batch-size had no effect" in caplog.text


@pytest.mark.parametrize(
    ("template", "values", "expected"),
    [
        ("detection-resnet18", {"model.backbone": "mobilenetv3_large_100.ra_in1k"}, 0.1),
        ("detection-resnet18", {"model.backbone": "resnet50"}, 1.0),
        (
            "detection-resnet18",
            {"model.backbone": "facebook/dinov2-small", "learning_parameters.backbone_rate_factor": 1},
            1,
        ),
        ("classification-dinov2-small", {"model.backbone": "resnet18.a1_in1k"}, 2.0),
        ("classification-dinov2-small", {"model.pretrained": False}, 1.0),
        (
            "classification-dinov2-small",
            {"model.pretrained": False, "learning_parameters.backbone_rate_factor": 0.2},
            0.2,
        ),
    ],
)
def test_the_backbones_learning_rate_follows_its_weights_unless_stated(template, values, expected):
    template = find_template(template)
    used = follow_backbone(template, with_values(template.default_settings(), values, ""), values)
    assert used.learning_parameters.backbone_rate_factor == expected


def test_a_cancel_counts_before_the_first_run_but_not_after_one():
    task, dataset, model = new_task(num_iters=1)
    task.cancel_training()
    task.train(dataset, model)
    assert not model.model_adapters
    task.train(dataset, model)
    task.cancel_training()
    task.train(dataset, second := ModelEntity(dataset, model.configuration))
    assert "weights.pth" in second.model_adapters


def test_an_export_refuses_a_limit_that_its_graph_cannot_reach(tiled, tmp_path):
    export = otx.export(load_weights=tiled[0], output=tmp_path)
    assert otx.load(export, params={"postprocessing.max_num_detections": 5}).pipeline.object_limit == 5
    with pytest.raises(InputError, match="at most 100 objects"):
        otx.load(export, params={"postprocessing.max_num_detections": 500})


@pytest.mark.parametrize(
    ("network", "images", "epochs", "views"),
    [
        ("resnet18", 20, 30, 2),
        ("resnet18", 260, 10, 2),
        ("resnet18", 26_000, 4, 1),
        ("convnext-tiny", 70, 7, 8),
        ("convnext-tiny", 130, 1, 8),
        ("convnext-tiny", 350, 1, 4),
        ("convnext-tiny", 26_000, 1, 1),
    ],
)
def test_epochs_and_cached_views_follow_the_amount_of_data_unless_stated(network, images, epochs, views):
    defaults = find_template(f"detection-{network}").default_settings()
    learning = with_planned_epochs(defaults, (), images, (250, 400)).learning_parameters
    assert (learning.num_iters, learning.head_views) == (epochs, views)
    stated = {"learning_parameters.num_iters", "learning_parameters.head_views"}
    assert with_planned_epochs(defaults, stated, images, (250, 400)) == defaults


def test_a_plan_leaves_epochs_for_unlabelled_images_for_a_teacher_and_for_a_run_that_began_with_more():
    def epochs(settings):
        return with_planned_epochs(settings, (), 350, (250, 400)).learning_parameters.num_iters

    defaults = find_template("detection-convnext-tiny").default_settings()
    assert epochs(with_epochs_for(defaults, (), has_unlabeled=True, has_teacher=False)) == 2
    assert epochs(with_epochs_for(defaults, (), has_unlabeled=False, has_teacher=True)) == 4
    begun = with_planned_epochs(defaults, (), 70, (250, 400))
    assert epochs(with_budget_of(begun, defaults, ())) == 7
