import shutil
from pathlib import Path

import pytest

import otx
from tests.reports.pages import Page
from tests.support import REPO, quick, read_json

RED, GREEN, BLUE = "red one", "grün", "青"


@pytest.fixture(scope="module")
def misled_run(colours, tmp_path_factory):
    """It has learned red as green and green as red, and one of the blue test images."""
    root = tmp_path_factory.mktemp("misled")
    for subset in ("train", "val"):
        for true, given in {RED: GREEN, GREEN: RED, BLUE: BLUE}.items():
            shutil.copytree(colours / subset / true, root / "data" / subset / given)
    shutil.copy(colours / "test" / BLUE / "0.png", root / "data" / "train" / BLUE / "taken.png")
    (root / "data" / "val" / BLUE / "0.png").unlink()
    return otx.train("ConvNeXt-Atto", train_data_roots=root / "data", output=root / "run", params=quick(num_iters=1))


def test_two_formats_are_compared_on_the_images_that_neither_learned(cli, misled_run, colour_export, colours):
    roots = ",".join(str(colours / subset) for subset in ("train", "val", "test"))
    done = cli("compare", misled_run.output, colour_export.weights, "--test-data-roots", roots, "-o", "out")
    assert done.status == 0, done.err
    summary = read_json("out/comparison.json")
    assert (summary["metric"], summary["images"], summary["a"], summary["b"]) == ("Accuracy", 14, 4 / 14, 1)
    assert 0 < summary["interval"][0] < 10 / 14 < summary["interval"][1]
    assert done.out.splitlines()[-1] == summary["verdict"] and summary["verdict"].startswith("B is better than A.")
    assert "Left out 22 images that A or B learned" in done.err and "8 chose A and 9 chose B" in done.err
    assert (len(summary["fixed"]), summary["newly_wrong"]) == (10, [])
    sizes = [sum(path.stat().st_size for path in colour_export.output.glob("openvino.*"))]
    assert [side["size_bytes"] for side in summary["models"].values()] == [misled_run.weights.stat().st_size, *sizes]

    page = Page(Path("out/report.html"))
    assert page.sections["Labels"][1] == [f"Recall/{BLUE}", "1.000", "1.000", "0.000"]
    assert page.count("img") == 18 and "names the other 4" in page.text
    assert str(colours.parent) not in page.text + Path("out/comparison.json").read_text()
    cli("compare", "x", "y", "--test-data-roots", colours, "-o", "out").assert_refused("exists already")

    swapped = otx.compare(colour_export, misled_run, test_data_roots=roots, output="out", force=True)
    assert swapped["interval"] == pytest.approx([-end for end in summary["interval"][::-1]])
    assert swapped["newly_wrong"] == summary["fixed"] and swapped["verdict"].startswith("B is worse")


def test_a_test_part_is_scored_alone(colours, tmp_path):
    data = shutil.copytree(colours / "train", tmp_path / "data")
    run = otx.train(
        "ConvNeXt-Atto", train_data_roots=data, test_fraction=0.3, output=tmp_path / "run", params=quick(num_iters=1)
    )
    summary = otx.compare(run, run, test_data_roots=data, output=tmp_path / "out")
    assert summary["images"] == run.metrics["images"]["test"]
    assert (
        summary["notes"][-1] == f"Left out {run.metrics['images']['val']} validation images, and scored the test part."
    )


def test_what_cannot_be_compared_is_refused(cli, colour_run, bar_run, colours):
    def compare(other, *roots):
        return cli("compare", colour_run.output, other.output, *roots)

    compare(bar_run, "--test-data-roots", colours).assert_refused("Give two models of one task")
    compare(colour_run, "--test-data-roots", colours / "train").assert_refused("learned each of these 21 images")
    compare(colour_run).assert_refused("--test-data-roots")
    assert not any(Path().iterdir())


def test_a_class_that_one_model_lacks_is_scored_for_neither(bar_run, bar_data, tmp_path):
    data = shutil.copytree(bar_data, tmp_path / "data")
    for path in data.glob("annotations/*"):
        path.write_text(path.read_text(encoding="utf-8").replace("red bar", "other bar"), encoding="utf-8")
    other = otx.train("detection-resnet18", train_data_roots=data, output=tmp_path / "run", params=quick(num_iters=1))
    summary = otx.compare(bar_run, other, test_data_roots=bar_data, output=tmp_path / "out")
    alone = otx.eval(load_weights=bar_run, test_data_roots=bar_data, output=tmp_path / "eval")
    assert summary["a"] == pytest.approx(alone["AP/grün"]) != alone["mAP"]
    assert [list(side["by_label"]) for side in summary["models"].values()] == [["AP/grün"]] * 2
    assert summary["notes"] == ["Only one model knows these classes, so they are not scored: other bar, red bar."]


def test_a_task_with_only_the_interfaces_is_compared_but_not_calibrated(cli, colours, monkeypatch):
    monkeypatch.setattr("otx.api.plugins._added", [])
    code = "--extra-code-directory", REPO / "tests/plugins/mean_colour"
    assert cli("train", code[1] / "template.yaml", "--train-data-roots", colours, "-o", "run").status == 0
    assert cli("compare", "run", "run", "--test-data-roots", colours, "-o", "out", *code).status == 0
    assert [read_json("out/comparison.json")[key] for key in ("a", "b", "interval")] == [1, 1, [0, 0]]
    cli("calibrate", "--load-weights", "run", "--val-data-roots", colours, *code).assert_refused("its own `infer`")


def test_runs_have_the_names_typed_and_scores_of_other_images_are_told(cli, colour_run, misled_run):
    for name, run in {"old": colour_run, "copy": colour_run, "new": misled_run}.items():
        shutil.copytree(run.output, name)
    same, other = (cli("runs", "--compare", "old", name).out for name in ("./copy", "new"))
    assert same.splitlines()[0].split() == ["old", "./copy"] and "different images" not in same
    assert "These scores come from different images" in other
    Path("new/metrics.json").write_text(Path("new/metrics.json").read_text().replace("validation_fingerprint", "x"))
    assert "These scores may come from different images" in cli("runs", "--compare", "old", "new").out
