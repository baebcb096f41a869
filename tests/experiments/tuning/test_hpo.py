import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from optuna.distributions import FloatDistribution

import otx
from otx.api.configuration.helper import create
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.task_type import TaskType
from otx.api.parameters import assign, flatten
from otx.api.templates import find_template, installed_template
from otx.data.adapter import DatasetAdapter
from otx.data.loading import load_training_data
from otx.experiments.tuning.search import Search, run_trial
from otx.experiments.tuning.space import Range, SearchSpace
from otx.experiments.tuning.study import COMPLETE, Study, noise_margin
from otx.experiments.tuning.training import SEARCH_FILE, Training, write_stage
from otx.training.devices import Devices
from otx.training.events import Progress
from otx.training.job import TrainOptions
from tests.experiments.tuning.unlucky import HANGS, KILLED, OUT_OF_MEMORY
from tests.support import OTX, as_words, last_state, quick, read_json

RATE = "learning_parameters.learning_rate"
RATES = SearchSpace({RATE: Range(FloatDistribution(1e-7, 1, log=True))})


def test_a_killed_search_goes_on_and_the_saved_settings_repeat_what_it_found(colours, cli, tmp_path):
    Path("space.yaml").write_text("max_trials: 6\n")
    words = ["--train-data-roots", colours, "--enable-hpo", "--hpo-time-ratio", 500, "--hpo-config", "space.yaml"]
    line = [*OTX, "train", "ConvNeXt-Atto", *words, "-o", "run", *as_words(quick(num_iters=4))]
    ended = []
    with subprocess.Popen(list(map(str, line)), stderr=subprocess.DEVNULL) as process:
        while len(ended) < 2 and process.poll() is None:
            time.sleep(0.02)
            with suppress(FileNotFoundError):
                ended = [trial for trial in read_json("run/hpo/study.json")["trials"] if trial["state"] != "running"]
        workers = psutil.Process(process.pid).children()
        process.kill()
    assert workers
    deadline = time.monotonic() + 20
    for worker in workers:
        with suppress(psutil.NoSuchProcess):
            while worker.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)
    assert not Path("run/metrics.json").exists()

    cli("train", "--resume-from", "run", "--seed", 5).assert_refused("study.json", "other settings")
    outcome = cli("train", "--resume-from", "run", "--seed", 0)
    assert outcome.status == 0, outcome.err
    search = read_json("run/metrics.json")["hpo"]
    assert search["trials"][:2] == ended[:2]
    assert search["trials"][0]["params"] == {"model.input_scale": 64, "learning_parameters.batch_size": 4, RATE: 1e-3}
    assert len({str(trial["params"]) for trial in search["trials"]}) == 6
    saved = yaml.safe_load(Path("run/config.yaml").read_text())
    best = next(trial for trial in search["trials"] if trial["number"] == search["best_trial"])
    assert (saved["learning_parameters"]["learning_rate"], saved["enable_hpo"]) == (best["params"][RATE], None)
    assert not list(tmp_path.rglob(".work"))
    assert "Trial" in Path("run/report.html").read_text()


def test_trials_that_crash_hang_or_run_out_of_memory_fail_alone(train, tmp_path):
    text = Path(installed_template("classification-convnext-atto").model_template_path).read_text()
    text = text.replace(
        "otx.algorithms.classification.task.ClassificationTask", "tests.experiments.tuning.unlucky.Unlucky"
    )
    Path("template.yaml").write_text(text.replace("classification-convnext-atto", "unlucky"))
    choices = {"param_type": "choice", "range": [0, KILLED, HANGS, OUT_OF_MEMORY]}
    space = {"hang_timeout": 10, "metric": "accuracy", "hp_space": {"learning_parameters.label_smoothing": choices}}
    Path("HPO_config.yaml").write_text(yaml.safe_dump(space))
    outcome = train("--enable-hpo", "--hpo-time-ratio", 500, "-o", "run", template="template.yaml")
    assert outcome.status == 0, outcome.err
    trials = {next(iter(each["params"].values())): each for each in read_json("run/metrics.json")["hpo"]["trials"]}
    assert [value for value in sorted(trials) if trials[value]["state"] != "failed"] == [0, 0.1]
    for value, phrase in {KILLED: "killed", HANGS: "hung", OUT_OF_MEMORY: "Out of memory"}.items():
        assert phrase in trials[value]["note"]


def training_on(data, folder, values, **options):
    template, dataset = find_template("ConvNeXt-Atto"), DatasetAdapter(load_training_data(data)).get_otx_dataset()
    parameters = create(template.hyper_parameters.data)
    assign(parameters, flatten(values))
    environment = TaskEnvironment(template, None, parameters, dataset.schema)
    return Training.of(environment, dataset, TrainOptions(folder=folder, devices=Devices(), **options))


def test_what_trials_share_changes_no_weight(colours, tmp_path):
    def trial(name):
        training, activities = training_on(colours, tmp_path / name, quick(num_iters=3), deterministic=True), set()
        training = replace(training, options=replace(training.options, shared_features=tmp_path / "features"))
        run_trial(training, Devices(), lambda e: isinstance(e, Progress) and activities.add(e.activity), lambda: False)
        return last_state(tmp_path / name)["weights"], "Computing features" in activities

    (first, has_computed), (second, has_computed_again) = trial("first"), trial("second")
    assert has_computed and not has_computed_again
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@pytest.mark.parametrize(("default", "is_second"), [(5e-4, True), (0.05, False), (7.0, False)])
def test_the_templates_value_is_tried_second_if_it_is_new_and_in_the_space(default, is_second):
    study = Study(RATES, {RATE: 0.05}, [], seed=0, defaults={RATE: default})
    first, second = (study.propose().params[RATE] for _ in range(2))
    assert (first, second == default) == (0.05, is_second)


def test_the_default_space_lies_around_the_templates_values(colours, tmp_path):
    training = training_on(colours, tmp_path, quick(num_iters=2))
    ranges = SearchSpace.of(training.job(), training, None).ranges
    limits = {name.partition(".")[2]: (each.distribution.low, each.distribution.high) for name, each in ranges.items()}
    assert limits == {"input_scale": (160, 314), "batch_size": (8, 32), "learning_rate": (2.5e-4, 4e-3)}


def test_a_stored_study_goes_on_with_its_own_parameters_and_trials(colours, tmp_path):
    training = training_on(colours, tmp_path, quick(num_iters=2))
    job, params = training.job(), {"learning_parameters.batch_size": 3, RATE: 0.07}  # outside today's ranges
    stamp = training.hash_config(job, sorted(params), None, "max")
    trial = {"number": 0, "params": params, "state": COMPLETE, "score": 0.5, "epochs": {"2": 0.5}, "rung": 0}
    write_stage(tmp_path / SEARCH_FILE, stamp, {"trials": [trial], "training_seconds": 1.0, "seconds": 1.0})
    study = Search(training, job, SearchSpace.of(job, training, None), 4).study
    assert study.best.params == params and study.propose().params.keys() == params.keys()


@pytest.mark.parametrize(("score", "winner"), [(0.82, 0), (0.84, 1)])
def test_the_starting_values_stay_unless_a_trial_gains_more_than_noise(score, winner):
    study = Study(RATES, {RATE: 1e-3}, [], seed=0, defaults={}, noise=0.03)
    for value in (0.8, score):
        study.report(trial := study.propose(), 2, value)
        trial.state = COMPLETE
    assert study.best.number == winner


@pytest.mark.parametrize("images", [47, 200])
def test_the_luckiest_of_equally_good_trials_seldom_replaces_the_starting_values(images):
    # Each of seven classifiers gets 2.5% of the images wrong by chance, so two of them differ on 5%.
    scores = 1 - np.random.default_rng(0).binomial(images, 0.025, (2000, 7)) / images
    leads = scores[:, 1:].max(1) - scores[:, 0]
    assert 0.01 < np.mean(leads > noise_margin(images, TaskType.CLASSIFICATION)) < 0.12


@pytest.mark.parametrize(("mode", "score", "goes_on"), [("max", 0.5, False), ("max", 0.79, True), ("min", 0.5, True)])
def test_only_a_trial_that_is_clearly_behind_is_pruned(mode, score, goes_on):
    study = Study(replace(RATES, mode=mode), {RATE: 1e-3}, [], seed=0, defaults={})
    first = study.propose()
    study.report(first, 2, 0.8)
    first.state = COMPLETE
    assert study.report(study.propose(), 2, score) is goes_on


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("hp_space: {}", "hp_space is empty"),
        ("hp_space:", "hp_space is empty"),
        ("hp_spaces: {}", "Did you mean 'hp_space'?"),
        ("mode: max\nmode: min", "'mode' is given twice"),
        ("max_trials: 0", "max_trials must be at least 1"),
        ("hp_space: {learning_parameters.learning_rat: {}}", f"Did you mean '{RATE}'?"),
        ("hp_space: {RATE: {param_type: uniform, range: [0.1, 7]}}", f"{RATE} must be from"),
        ("hp_space: {RATE: {param_type: uniform, range: [0.1, 0.1]}}", f"{RATE} has the empty range"),
        ("hp_space: {RATE: {param_type: quniform, range: [0.1, 0.2]}}", "[min, max, step]"),
        ("hp_space: {RATE: {param_type: choice, range: []}}", "at least one choice"),
        ("hp_space: {RATE: {param_type: uniform, rnge: [0.1, 0.2]}}", "Did you mean 'range'?"),
    ],
)
def test_a_faulty_space_is_refused_before_anything_is_written(train, text, phrase):
    Path("space.yaml").write_text(text.replace("RATE", RATE))
    train("--enable-hpo", "--hpo-config", "space.yaml", "-o", "run").assert_refused("space.yaml", phrase)
    assert not Path("run").exists()


def test_a_space_is_the_same_however_it_was_saved(colours, tmp_path):
    training = training_on(colours, tmp_path, quick())
    job, path, spaces = training.job(), tmp_path / "space.yaml", []
    for text in (
        "hp_space:\n  RATE:\n    param_type: qloguniform\n    range: [0.0001, 0.1, 0.0001, 10]\n",
        "\ufeffhp_space:\r\n  RATE: {param_type: QLogUniform, min: 1e-4, max: '0.1', step: 1E-4, log_base: 2}\r\n",
    ):
        path.write_bytes(text.replace("RATE", RATE).encode())
        spaces.append(SearchSpace.of(job, training, path).ranges)
    assert spaces == [{RATE: Range(FloatDistribution(1e-4, 0.1, log=True), 1e-4)}] * 2
    assert spaces[0][RATE].value(0.01234) == 0.0123


def test_a_finished_run_cannot_take_up_a_search(colour_run, tmp_path):
    with pytest.raises(ValueError, match="past its search"):
        otx.train(resume_from=colour_run.output, output=tmp_path, enable_hpo=True)
