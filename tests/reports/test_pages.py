import re
import shutil
from collections import Counter
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.algorithms.classification.pipeline import ClassificationPipeline
from otx.algorithms.detection.metrics import DetectionEvaluator
from otx.algorithms.detection.pipeline import DetectionPipeline
from otx.api.configuration.helper import create
from otx.api.entities.annotation import Annotation, AnnotationSceneEntity, AnnotationSceneKind
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.image import Image
from otx.api.entities.label_schema import LabelSchemaEntity
from otx.api.entities.model import ModelEntity
from otx.api.entities.scored_label import ScoredLabel
from otx.api.entities.shapes.rectangle import Rectangle
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.entities.task_type import TaskType
from otx.api.utils.importing import get_impl_class
from otx.data.checks.problems import Problem
from otx.data.labelled import LabelledData
from otx.reports import results as results_module
from otx.reports.elements import Axis, Matrix, Section
from otx.reports.page import write_page
from otx.reports.results import Results, show_data_warnings
from otx.reports.scoring import show_experiments
from otx.runtime.items import Annotations, Item, Prediction
from otx.runtime.media.images import ArraySource
from otx.testing.datasets import write_mvtec
from tests.reports.pages import Page, rows_of
from tests.support import quick, read_json, tiny_backbone

ODD_LABELS = {"red one": "<img src=x onerror=alert(1)>", "grün": '=1+1,"x"', "青": "{{ 7 * 7 }} &amp; 青"}
CELLS_OUT_OF_VIEW = """[...document.querySelectorAll("td.number")]
    .filter(cell => cell.getBoundingClientRect().right > 390).map(cell => cell.textContent)"""
BROKEN_WORDS = """[...document.querySelectorAll("td, th")].map(cell => cell.firstChild).filter(node => node?.data)
    .flatMap(node => [...node.data.matchAll(/[a-z0-9.]+/gi)].filter(word => {
        const range = new Range();
        range.setStart(node, word.index);
        range.setEnd(node, word.index + word[0].length);
        return range.getClientRects().length > 1;
    }))"""


@pytest.fixture(scope="module")
def odd_run(colours, tmp_path_factory):
    """Names that look like markup and formulas, one mislabelled validation image, and one that is no image."""
    root = tmp_path_factory.mktemp("odd")
    for subset in ("train", "val"):
        for old, new in ODD_LABELS.items():
            shutil.copytree(colours / subset / old, root / "data" / subset / new)
    wrong = root / "data" / "val" / ODD_LABELS["grün"]
    shutil.copy(colours / "test" / "red one" / "0.png", wrong / "<script>@sum.png")
    (wrong / "<b>empty.png").touch()
    return otx.train("ConvNeXt-Atto", train_data_roots=root / "data", output=root / "run", params=quick())


def test_a_training_report_shows_the_run_and_keeps_names_as_text(odd_run):
    page, (red, green, blue) = Page(odd_run.output / "report.html"), ODD_LABELS.values()
    assert list(page.sections)[1:] == [
        *("Next steps", "Learning curves", "Labels", "Confusion", "Curves and threshold", "Mistakes", "Data warnings")
    ]
    assert page.sections["Labels"][1:] == [
        [red, "3", "0.750", "1.000", "0.857"],
        [green, "4", "1.000", "0.750", "0.857"],
        [blue, "3", "1.000", "1.000", "1.000"],
    ]
    assert page.sections["Next steps"][1:] == [[green, "0.750", "4", "7"]]
    assert re.search(r"Data\s*data\s*", page.text) and re.search(r"95% interval: 0\.[56]\d\d to 0\.99", page.text)
    assert page.sections["Confusion"][2] == [green, "1", "3", ""]
    assert page.sections["Data warnings"][1][0] == f"val/{green}/<b>empty.png"
    assert f"val/{green}/<script>@sum.png" in page.text
    assert (page.count("script"), page.count("img")) == (0, 2)
    targets = [value for _, attributes in page.tags for name, value in attributes.items() if name in ("src", "href")]
    assert [target for target in targets if not target.startswith(("data:", "#"))] == ["mistakes.csv"]
    (row,) = rows_of(odd_run.output / "mistakes.csv")
    assert (row["kind"], row["truth"], row["predicted"]) == ("wrong label", f"'{green}", red)


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_a_browser_shows_the_page_offline(odd_run, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    address, events = (odd_run.output / "report.html").as_uri(), []
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        tab.on("request", lambda request: events.append(request.url))
        tab.on("console", lambda message: events.append(message.text))
        tab.goto(address)
        assert tab.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True, True]
        assert all(name in tab.inner_text("main") for name in ODD_LABELS.values())
        tab.set_viewport_size({"width": 390, "height": 800})
        assert tab.evaluate("document.documentElement.scrollWidth") <= 390
        assert tab.evaluate(CELLS_OUT_OF_VIEW) == tab.evaluate(BROKEN_WORDS) == []
        assert events == [address]

        names = [f"{number} a_long_name_without_any_space_to_break_at" for number in range(24)]
        matrix = Matrix(Counter(dict.fromkeys(product(names, names), 100)), names, "images")
        write_page(tmp_path / "wide.html", "eval", "Wide", {}, {}, [Section("Confusion", [matrix])])
        tab.goto((tmp_path / "wide.html").as_uri())
        for width in (390, 768):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.locator(".scroll").evaluate("box => (box.scrollLeft = 9999, box.scrollLeft)") > 0
            name, last = (tab.locator(f"tr:nth-child(2) > :{end}-child").bounding_box() for end in ("first", "last"))
            assert 0 <= name["x"] < name["x"] + name["width"] < width / 2 < last["x"] < width


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_long_paths_and_their_causes_stay_in_view(colours, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    for label in ODD_LABELS:
        folder = shutil.copytree(colours / "train" / label, tmp_path / "data" / label / ("long_name_" * 15))
        (folder / f"{'empty' * 12}.png").touch()
    otx.check(tmp_path / "data", output=tmp_path / "out")
    with playwright.sync_playwright() as driver:
        tab = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page(offline=True)
        tab.goto((tmp_path / "out/report.html").as_uri())
        for width in (390, 768, 1280):
            tab.set_viewport_size({"width": width, "height": 800})
            assert tab.evaluate("document.documentElement.scrollWidth") <= width
            assert tab.evaluate("[...document.querySelectorAll('.scroll')].every(b => b.scrollWidth <= b.clientWidth)")
            cause = tab.get_by_text("the file is empty").first.bounding_box()
            assert cause["width"] > 100 and cause["x"] + cause["width"] <= width


def test_an_anomaly_report_says_first_which_kind_of_image_it_lacks(tmp_path, caplog):
    def text_of(folder):
        return Page(tmp_path / folder / "report.html").text.partition("@media print")[2]

    caplog.set_level("INFO")
    write_mvtec(data := tmp_path / "cloth")
    words = {"train_data_roots": data / "train", "output": tmp_path / "run", "params": tiny_backbone()}
    run = otx.train("anomaly-segmentation-padim", **words)
    text, distance = text_of("run"), f"is a distance of {otx.load(run).pipeline.image_threshold:.4g}"
    assert text.index("No defective image was scored") < text.index("good_passed")
    assert "which cannot show every kind" in text and "Score the model on defective images" in text
    assert "Precision" not in text and "F1" not in text
    assert distance in text and distance in caplog.text and "No defective image was scored" in caplog.text

    otx.eval(load_weights=run, test_data_roots=data, output=tmp_path / "whole")
    assert "Not measured" not in text_of("whole") and "run/models/weights.pth" in text_of("whole")
    shutil.rmtree(data / "ground_truth")
    shutil.rmtree(data / "test/good")
    otx.eval(load_weights=run, test_data_roots=data, output=tmp_path / "defects")
    assert "No good image was scored" in text_of("defects") and "No defect has a mask" in text_of("defects")


def test_a_report_names_the_classes_and_the_runs_that_were_not_measured(colour_export, colours, tmp_path):
    shutil.copytree(colours / "test", data := tmp_path / "data", ignore=shutil.ignore_patterns("青"))
    otx.eval(load_weights=colour_export, test_data_roots=data, output=tmp_path / "eval")
    otx.compare(colour_export, colour_export, test_data_roots=data, output=tmp_path / "compare")
    for folder in ("eval", "compare"):
        assert "Not measured. No image shows '青'" in Page(tmp_path / folder / "report.html").text
    words = {"train_data_roots": colours, "skip_validation": "val", "params": quick(num_iters=1)}
    text = Page(otx.train("ConvNeXt-Atto", **words, output=tmp_path / "run").output / "report.html").text
    assert "Not measured. This run has no validation scores" in text and "the results are of" not in text


def test_a_hosts_report_names_its_images_folders_and_claims_no_check(colour_run, colours, tmp_path):
    template, schema = (spec := otx.load(colour_run).spec).template, spec.schema
    environment = TaskEnvironment(template, None, create(template.hyper_parameters.data), schema)
    environment.model = ModelEntity(None, environment.get_model_configuration())
    environment.model.set_data("weights.pth", colour_run.weights.read_bytes())
    green = next(label for label in environment.get_labels() if label.name == "grün")
    scene = AnnotationSceneEntity(
        [Annotation(Rectangle.generate_full_box(), [ScoredLabel(green)])], AnnotationSceneKind.ANNOTATION
    )
    item = DatasetItemEntity(Image(file_path=str(colours / "test/青/0.png")), scene)
    task = get_impl_class(template.entrypoints.base)(environment)
    otx.write_report(task, DatasetEntity([item]), tmp_path, model_name="Model <7>", dataset_name="line 2")
    text = Page(tmp_path / "report.html").text
    assert "Model <7> (FP32)" in text and "line 2" in text and "The data was not checked." in text
    assert [row["image"] for row in rows_of(tmp_path / "mistakes.csv")] == ["青/0.png"]


def test_a_resumed_run_without_a_better_epoch_reports_the_same(odd_run, tmp_path):
    run = otx.train(resume_from=shutil.copytree(odd_run.output, tmp_path / "run"))
    assert (run.output / "report.html").stat().st_mtime_ns > (odd_run.output / "report.html").stat().st_mtime_ns
    assert rows_of(run.output / "mistakes.csv") == rows_of(odd_run.output / "mistakes.csv")


def test_a_failing_report_loses_nothing_and_leaves_nothing_stale(odd_run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(results_module, "draw_comparison", None)
    run = otx.train(resume_from=shutil.copytree(odd_run.output, tmp_path / "run"))
    assert "the results are saved, but no report" in caplog.text
    assert otx.load(run).labels == list(ODD_LABELS.values())
    assert not [*run.output.glob("*.html"), *run.output.glob("*.csv")]


def test_commands_that_share_a_folder_keep_their_own_reports(colour_run, colours, tmp_path):
    run = shutil.copytree(colour_run.output, tmp_path / "run")
    before = (run / "report.html").read_bytes()
    for force in (False, True):
        otx.eval(load_weights=run, test_data_roots=colours, output=run, force=force)
    assert sorted(path.name for path in run.glob("*.html")) == ["report.html", "report_eval.html"]
    assert (run / "report.html").read_bytes() == before
    (tmp_path / "mistakes.csv").write_text("the user's own")
    otx.eval(load_weights=run, test_data_roots=colours, output=tmp_path)
    assert (tmp_path / "mistakes.csv").read_text() == "the user's own"
    assert "There are none in these 6 images" in Page(tmp_path / "report_eval.html").text


def test_an_int8_model_stands_beside_its_original(colour_export, colours, tmp_path):
    int8 = otx.optimize(load_weights=colour_export, train_data_roots=colours, max_drop=1, output=tmp_path / "int8")
    otx.eval(load_weights=int8, test_data_roots=colours, output=tmp_path / "eval")
    sides = [read_json(int8.output / "metrics.json")[side] for side in ("before", "after")]
    for folder in ("int8", "eval"):
        assert [row[:3] for row in Page(tmp_path / folder / "report.html").sections["Beside the original"][1:4]] == [
            ["Accuracy", *(f"{side['metrics']['Accuracy']:.3f}" for side in sides)],
            ["Size, MB", *(f"{side['size_bytes'] / 1e6:.3f}" for side in sides)],
            ["Latency, ms", *(f"{side['latency_ms']:,.3f}" for side in sides)],
        ]


def test_trials_folds_and_further_sets(tmp_path):
    trials = [
        {"number": 0, "state": "failed", "params": {}, "score": None, "seconds": 2.2, "note": "<i>no memory"},
        {
            "number": 1,
            "state": "complete",
            "params": {"a.rate": 3e-5, "a.n": 8},
            "score": 0.8,
            "seconds": 9,
            "note": "",
        },
    ]
    metrics = {
        "main_metric": "F1",
        "hpo": {"best_trial": 1, "seconds": 11.2, "budget_seconds": 12.0, "trials": trials},
        "cross_validation": {
            "folds": [{"fold": 1, "images": {"train": 80, "val": 20}, "validation": {"F1": 0.8, "AP/cat": 1.0}}],
            "mean": {"F1": 0.8},
            "std": {"F1": 0.02},
        },
        "other_validation": {"night": {"F1": 0.5}},
    }
    write_page(tmp_path / "page.html", "train", "", {}, {}, show_experiments(metrics))
    page, dash = Page(tmp_path / "page.html"), "\N{EN DASH}"
    assert page.sections["Hyper-parameter search"] == [
        ["Trial", "State", "F1", "Seconds", "rate", "n", "Note"],
        ["0", "failed", dash, "2", "", "", "<i>no memory"],
        ["1", "complete", "0.800", "9", "3e-05", "8", ""],
    ]
    assert page.count("circle") == 1
    assert page.sections["Cross-validation"][1:] == [
        ["Fold 1", "80", "20", "0.800"],
        ["Mean", dash, dash, "0.800"],
        ["Standard deviation", dash, dash, "0.020"],
    ]
    assert page.sections["Other validation sets"][1] == ["night", "0.500"]


@pytest.mark.parametrize(("images", "labels"), [(5000, 3), (1200, 1200)])
def test_a_page_stays_small_and_the_list_stays_whole(images, labels, tmp_path):
    random, names = np.random.default_rng(0), [f"{label}" + "<" * 200 for label in range(labels)]
    pipeline = ClassificationPipeline(
        labels=names, input_size=(8, 8), exclusive=[range(labels)], independent=[], parents=[-1] * labels
    )
    noise = ArraySource(random.integers(0, 256, (360, 556, 3), np.uint8))  # the worst case for JPEG
    true, probabilities = np.arange(images) % labels, random.random((images, labels), np.float32) ** labels
    items = [Item(noise, f"{n}.png", 556, 360, Annotations(true[n : n + 1])) for n in range(images)]
    problems = [Problem("warning", item.name, "is odd", "odd image") for item in items]
    data = LabelledData(TaskType.CLASSIFICATION, "", LabelSchemaEntity(), {}, problems)
    results = Results(pipeline, items, [Prediction(probabilities=row) for row in probabilities], {}, None)
    sections = [*results.sections(tmp_path / "mistakes.csv"), show_data_warnings(data)]
    write_page(tmp_path / "report.html", "eval", "", {}, {}, sections)
    assert (tmp_path / "report.html").stat().st_size < 10e6
    listed = [int(row["image"][:-4]) for row in rows_of(tmp_path / "mistakes.csv")]
    assert sorted(listed) == np.flatnonzero(probabilities.argmax(1) != true).tolist()
    assert np.all(np.diff((probabilities.max(1) - probabilities[range(images), true])[listed]) < 1e-6)


def test_a_plugin_that_condenses_in_its_own_way_still_gets_a_report(tmp_path):
    class OwnEvaluator(DetectionEvaluator):
        def condense(self, item, found):
            condensed = super().condense(item, found)
            return replace(condensed, tallies={"": condensed.tallies[""]})

    @dataclass(frozen=True, kw_only=True)
    class Own(DetectionPipeline):
        def evaluator(self):
            return OwnEvaluator(self)

    pipeline = Own(labels=["a"], input_size=(8, 8))
    truth = Annotations(np.array([0]), np.ones(1), np.array([[0.0, 0, 4, 4]]))
    items = [Item(None, "x", 8, 8, truth)]
    answers = [pipeline.evaluator().condense(items[0], Prediction(truth))]
    results = Results(pipeline, items, answers, pipeline.evaluator().score(items, answers), None)
    write_page(tmp_path / "page.html", "eval", "", {}, {}, results.sections(tmp_path / "mistakes.csv"))
    assert Page(tmp_path / "page.html").sections["Labels"] == [["Label", "AP"], ["a", "1.000"]]


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.floats(-1e9, 1e9).map(lambda value: round(value, 9)) | st.just(float("nan")), max_size=4))
def test_an_axis_has_a_few_distinct_ticks_around_its_values(values):
    axis = Axis("", values)
    assert 2 <= len({re.sub("^-0$", "0", f"{tick:.6g}") for tick in axis.ticks}) == len(axis.ticks) <= 8
    assert all(-1e-6 <= axis.share(value) <= 1 + 1e-6 for value in values if value == value)
