import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import otx
from otx.algorithms.classification.parameters import ClassificationParameters
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.segmentation.pipeline import SegmentationPipeline
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.runtime.evaluator import Goal, choose_by_label, choose_threshold
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.ranking_metrics import FALSE_ALARM_RATE, Scored
from otx.testing.datasets import write_mvtec
from tests.reports.pages import rows_of
from tests.support import in_model_api, python, quick, read_json

PROPERTY = settings(derandomize=True, max_examples=25, deadline=None)
seeds = st.integers(0, 10_000)


def scored(random, positives, negatives=40, shift=0.0):
    """Scores with ties, of which the highest is right."""
    right = np.arange(positives + negatives) < positives
    scores = (random.integers(1, 12, len(right)) + 5 * right) / 40
    scores[:1] = 0.45
    return Scored(scores + shift, right, ~right, positives, negatives)


@PROPERTY
@given(seeds, st.floats(0.05, 1))
def test_a_threshold_meets_its_goal_at_the_least_cost(seed, level):
    own = scored(np.random.default_rng(seed), 30)
    precision, recall, _ = metrics.precision_recall_curve(own.right, own.scores)
    alarms, caught, _ = metrics.roc_curve(own.right, own.scores, drop_intermediate=False)

    def passed(*goal):
        threshold = choose_threshold(own, Goal(*goal), "")
        assert threshold not in own.scores
        return own.right, own.scores > threshold

    assert metrics.f1_score(*passed()) == pytest.approx(max(2 * precision * recall / (precision + recall)))
    sure, thorough, quiet = (passed(rate, level) for rate in ("Precision", "Recall", FALSE_ALARM_RATE))
    assert min(metrics.precision_score(*sure), metrics.recall_score(*thorough)) >= level >= quiet[1][own.false].mean()
    spare = 1 / 15  # what one more mistake may cost
    assert metrics.recall_score(*sure) >= recall[precision * 30 * recall / (30 * recall + 1) >= level].max(initial=0)
    assert metrics.precision_score(*thorough) >= precision[recall >= level + spare].max(initial=0)
    assert metrics.recall_score(*quiet) >= caught[alarms <= level - spare].max(initial=0)


@pytest.mark.parametrize("goal", [Goal("Precision", 0.9), Goal("Recall", 0.9), Goal(FALSE_ALARM_RATE, 0.1)], ids=str)
def test_a_stated_rate_holds_on_new_images_on_average(goal):
    random = np.random.default_rng(0)

    def sample(count):
        right = np.arange(2 * count) < count
        return Scored(random.normal(10 + 2.5 * right), right, ~right, count, count)

    thresholds = np.array([choose_threshold(sample(25), goal, "") for _ in range(400)])
    excess = sample(50_000).at(thresholds)[goal.rate].mean() - goal.value
    assert -0.005 < (-excess if goal.rate == FALSE_ALARM_RATE else excess) < 0.05


def test_only_a_label_with_enough_examples_gets_its_own_threshold():
    random = np.random.default_rng(0)
    labels = {"low": scored(random, 20), "high": scored(random, 20, shift=0.5), "rare": scored(random, 19)}
    labels["absent"] = scored(random, 0)
    common, (low, high, rare, absent) = choose_by_label(labels, dict.fromkeys(labels, 0.123), Goal())
    assert low.after < 0.45 < high.after and (rare.after, absent.after) == (common, 0.123)
    _, (*_, rare, _, other) = choose_by_label(
        labels | {"few": scored(random, 1)}, dict.fromkeys([*labels, "few"], 0), Goal()
    )
    assert (rare.basis, rare.after) == ("the rare labels", other.after)


def test_a_goal_beyond_reach_says_what_can_be_reached():
    own = Scored(np.array([0.9, 0.8, 0.2]), np.array([0, 1, 1]), np.array([1, 0, 0]), wanted=4)
    for goal, phrase in {Goal("Recall", 0.6): "0.500", Goal("Precision", 0.7): "0.667"}.items():
        with pytest.raises(InputError, match=f"Cats: no threshold gives {goal} .* the nearest is {phrase}"):
            choose_threshold(own, goal, "Cats")


def test_labels_that_exclude_no_other_get_thresholds_that_a_stated_one_overrules():
    random, groups = np.random.default_rng(0), {"exclusive": [], "independent": [0, 1], "parents": [-1, -1]}
    pipeline = ClassificationPipeline(labels=["shy", "bold"], input_size=(8, 8), **groups)
    present = random.random((80, 2)) < 0.5
    items = [Item(None, "", 8, 8, Annotations(np.flatnonzero(row))) for row in present]
    found = [Prediction(probabilities=row) for row in 0.2 * present + 0.1 * random.random((80, 2)) + [0, 0.6]]
    calibration = pipeline.evaluator().calibrate(items, found, Goal())
    stored = with_values(ClassificationParameters(), calibration.params, "")
    calibrated = ClassificationPipeline(**vars(pipeline.configured(stored)) | calibration.fields)
    assert [each.evaluator().score(items, found)["F1"] == 1 for each in (pipeline, calibrated)] == [False, True]
    assert calibrated.configured(stored) == calibrated
    assert calibrated.configured(ClassificationParameters()).thresholds().tolist() == [0.5, 0.5]


@PROPERTY
@given(seeds)
def test_the_threshold_of_pixels_gives_the_stated_precision(seed):
    random, pipeline = np.random.default_rng(seed), SegmentationPipeline(labels=["a"], input_size=(8, 8), threshold=0)
    sure = random.random((40, 40))
    true = (random.random((40, 40)) < sure + 0.05).astype(np.int16)
    item, found = (
        Item(None, "", 40, 40, index_map=lambda: true),
        Prediction(index_map=0 * true + 1, confidence_map=sure),
    )
    evaluator = pipeline.evaluator()
    calibration = evaluator.calibrate([item], [evaluator.condense(item, found)], Goal("Precision", 0.8))
    threshold = calibration.params["postprocessing.soft_threshold"]
    assert true[sure >= threshold].mean() >= 0.8 > true[sure >= threshold - 0.01].mean() - 0.002  # one more mistake


def test_a_detector_keeps_its_weights_and_gets_the_stated_recall(cli, bar_run, bar_data):
    words = "--val-data-roots", bar_data, "--recall", 0.5
    stated = "params", "--postprocessing.confidence_threshold", 0.99, "--postprocessing.class_thresholds", "grün=1"
    done = cli("calibrate", "--load-weights", bar_run.output, *words, "-o", "out", *stated)
    assert done.status == 0, done.err
    old, new, summary = otx.load(bar_run), otx.load("out"), read_json("out/calibration.json")
    assert new.pipeline.thresholds().tolist() == [each["after"] for each in summary["thresholds"]]
    image = bar_data / "images/test/test_0.png"
    assert new.predict(image, threshold=0) == old.predict(image, threshold=0)

    scores = otx.eval(load_weights="out", test_data_roots=bar_data / "images/val", output="eval")
    missed = [row for row in rows_of(Path("eval/mistakes.csv")) if row["kind"] == "missed"]
    assert len(missed) <= 4 and summary["before"]["F1"] == 0 < scores["F1"] == summary["after"]["F1"]
    assert (
        otx.load("out", params={"postprocessing.confidence_threshold": 0.9}).pipeline.thresholds().tolist() == [0.9] * 2
    )

    cli("calibrate", "--load-weights", bar_run.output, *words, "-o", "out").assert_refused("exists already")
    cli("calibrate", "--load-weights", "out", *words, "-o", "out", "--force").assert_refused("--force spares it")
    assert read_json("out/calibration.json") == summary


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        (["--recall", 95], "--recall must be above 0 and at most 1"),
        (["--false-alarm-rate", 0], "--false-alarm-rate must be above 0"),
        (["--recall", 0.9, "--precision", 0.9], "only one goal"),
        (["--false-alarm-rate", 0.1], "Use --precision"),
    ],
)
def test_a_wrong_goal_is_refused(cli, bar_run, bar_data, words, phrase):
    cli("calibrate", "--load-weights", bar_run.output, "--val-data-roots", bar_data, *words).assert_refused(phrase)
    assert not any(Path().iterdir())


def test_learned_images_and_a_model_without_thresholds_are_refused(cli, colour_run, colours):
    words = "calibrate", "--load-weights", colour_run.output, "--val-data-roots"
    cli(*words, colours / "train").assert_refused("The model learned these images")
    cli(*words, colours).assert_refused("has no threshold to choose")


@pytest.fixture(scope="module")
def cloth(tmp_path_factory):
    root = tmp_path_factory.mktemp("cloth")
    write_mvtec(root / "data")
    params = {name: value for name, value in quick().items() if name.startswith("model.")}
    params["model.feature_channels"] = 8
    otx.train("anomaly-segmentation-padim", train_data_roots=root / "data", output=root / "run", params=params)
    for name in ("good", "blot"):
        shutil.copytree(root / "data/test" / name, root / "new" / name)
    return root


def anomaly_scores(weights, folder):
    model = otx.load(weights)
    return np.array([model.predict(path)["anomaly_score"] for path in sorted(folder.iterdir())])


def test_an_anomaly_model_follows_each_goal_and_keeps_a_stated_rate(cloth, tmp_path):
    def calibrate(name, weights=cloth / "run", roots=cloth / "new", **goal):
        return otx.calibrate(load_weights=weights, val_data_roots=roots, output=tmp_path / name, **goal)

    by_rate = calibrate("rate", false_alarm_rate=0.5)
    assert (anomaly_scores(by_rate, cloth / "new/good") > 0.5).sum() == 1  # the third of four is a new one's median
    assert calibrate("again", by_rate).metrics["goal"] == "a false-alarm rate of 0.5"
    by_recall = calibrate("recall", by_rate, recall=1)
    assert anomaly_scores(by_recall, cloth / "new/blot").min() > 0.5
    assert otx.load(by_recall).pipeline.image_threshold == by_recall.metrics["thresholds"][0]["after"]
    assert otx.load(by_recall).pipeline.mask_threshold == otx.load(cloth / "run").pipeline.mask_threshold is not None
    with pytest.raises(InputError, match="Only defective images"):
        calibrate("good", roots=cloth / "new/good", recall=0.9)


@pytest.mark.parametrize("kind", ["openvino", "onnx"])
def test_an_export_stays_in_its_format_and_states_the_new_threshold(cloth, kind, tmp_path):
    exported = otx.export(load_weights=cloth / "run", export_type=kind, opset=17, output=tmp_path / "export")
    models = (
        [exported, otx.deploy(load_weights=exported, output=tmp_path / "zip")] if kind == "openvino" else [exported]
    )
    for model in models:
        output = tmp_path / model.weights.suffix[1:] / "out"
        new = otx.calibrate(load_weights=model, val_data_roots=cloth / "new", false_alarm_rate=0.5, output=output)
        (choice,) = new.metrics["thresholds"]
        assert new.weights == output / model.weights.name and choice["before"] != choice["after"]
        before, after = (anomaly_scores(each, cloth / "new/good") for each in (model, new))
        np.testing.assert_allclose(after * choice["after"], before * choice["before"], rtol=1e-5)
    if kind == "openvino":
        assert in_model_api(tmp_path / "xml/out/openvino.xml").params.image_threshold == pytest.approx(choice["after"])
        int8 = otx.optimize(
            load_weights=tmp_path / "xml/out", train_data_roots=cloth / "data", max_drop=1, output=tmp_path / "int8"
        )
        assert otx.load(int8).pipeline.image_threshold == choice["after"]
        code = "import otx, sys; otx.calibrate(load_weights=sys.argv[1], val_data_roots=sys.argv[2], output='again')"
        python(f"{code}; assert 'torch' not in sys.modules", exported.weights, cloth / "new", cwd=tmp_path)
