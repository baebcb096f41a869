"""A command replaces only its own earlier results, and only once the new ones are whole."""

import logging
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import otx
from otx.api.errors import InputError
from otx.cli.main import COMMANDS
from otx.experiments.outputs import write_files
from otx.runtime.files import write_bytes
from otx.runtime.output import Output
from otx.training.events import EpochResult
from tests.support import OTX, as_words, quick, read_json


def contents(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if not any(part.startswith(".") for part in path.parts)}


def interrupt_at_epoch_1(event):
    if isinstance(event, EpochResult):
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    from otx.testing.datasets import write_coco

    write_coco(data := tmp_path_factory.mktemp("bars"))
    return otx.train(
        "segmentation-resnet18", train_data_roots=data, output=data.with_name("segmenter"), params=quick(num_iters=1)
    )


def test_a_forced_run_replaces_the_earlier_one_only_when_it_is_whole(cli, train, colours):
    train("--train-data-roots", colours, "-o", "run", "--remote-dir", "share")
    Path("run/notes.txt").write_text("mine")
    before, remote = contents("run"), contents("share")
    words = {"train_data_roots": colours, "load_weights": "run", "output": "run", "remote_dir": "share"}
    with pytest.raises(KeyboardInterrupt):
        otx.train(**words, force=True, params=quick(num_iters=3), progress=interrupt_at_epoch_1)
    assert contents("run") == before and contents("share").items() > remote.items()

    assert cli("train", "--resume-from", "run").status == 0
    assert len(read_json("run/metrics.json")["epochs"]) == 3 and read_json("share/metrics.json") == read_json(
        "run/metrics.json"
    )
    assert Path("run/notes.txt").is_file() and not Path("run/.replacement").exists()
    assert len(contents("run")) == len(before) + 1  # the curves of the resume
    assert {path.relative_to("run") for path in contents("run")} - {
        path.relative_to("share") for path in contents("share")
    } == {Path("notes.txt")}


def test_force_spares_what_the_command_did_not_write(cli, colour_run, colour_export, colours):
    shutil.copytree(colour_run.output, "run")
    shutil.copytree(colour_export.output, "export")
    Path("mine").mkdir()
    Path("mine/config.yaml").write_text("mine: 1")
    Path("mine/data.yaml").write_text("names: [cat]")
    before = contents(".")
    optimize = "optimize", "--load-weights", "export", "--train-data-roots", colours, "--force", "-o"
    cli(*optimize, "export").assert_refused("openvino.xml", "--force spares it")
    cli(*optimize, "run").assert_refused("metrics.json")
    cli("train", "--train-data-roots", colours, "-o", "mine", "--force").assert_refused("config.yaml")
    cli("build", "ConvNeXt-Atto", "--workspace", "mine", "--force").assert_refused("data.yaml")
    assert contents(".") == before


def test_optimize_leaves_a_folder_that_bears_its_name(cli, colour_run, colours):
    (mine := Path("int8/quantization-aware-training/notes.txt")).parent.mkdir(parents=True)
    mine.write_text("mine")
    words = {"load_weights": colour_run, "train_data_roots": colours, "output": "int8", "max_drop": 1}
    otx.optimize(**words, params={"nncf_optimization.max_epochs": 1})
    assert list(mine.parent.iterdir()) == [mine]
    shutil.copytree(colour_run.output, mine.parent, dirs_exist_ok=True)
    with pytest.raises(InputError, match=r"weights\.pth"):
        otx.optimize(**words, force=True)


def test_predict_replaces_its_own_files_but_no_true_or_corrected_ones(cli, segmenter, colours):
    def predict(source):
        return cli(
            "predict",
            "--load-weights",
            segmenter.weights,
            "-i",
            source,
            "-o",
            "out",
            "--force",
            "--annotation-format",
            "yolo",
        )

    assert predict(colours / "train/grün").status == predict(colours / "test/grün").status == 0
    for folder in ("masks", "yolo/labels"):
        assert sorted(path.stem for path in Path("out", folder).iterdir()) == ["0", "1"]
    for name in ("masks/1.png", "yolo/labels/0.txt"):
        written = Path("out", name).read_bytes()
        Path("out", name).write_bytes(b"corrected")
        before = contents("out")
        predict(colours / "val/grün").assert_refused(name)
        assert contents("out") == before
        Path("out", name).write_bytes(written)


@pytest.fixture
def lines(colour_run, colour_export, colours):
    """Each command that writes, without its output."""
    model, images = ["--load-weights", colour_export.weights], ["-i", colours / "test/grün"]
    return {
        "train": ["ConvNeXt-Atto", "--train-data-roots", colours, "--check-labels", "--track-resource-usage", "cpu"],
        "build": ["ConvNeXt-Atto"],
        "check": [colours],
        "select": [colours / "test", "--count", 2],
        "convert": [colours / "test", "--format", "coco"],
        "eval": [*model, "--test-data-roots", colours],
        "compare": [colour_export.weights, colour_export.weights, "--test-data-roots", colours],
        "predict": [*model, *images, "--rank", "--annotation-format", "coco"],
        "export": ["--load-weights", colour_run.weights],
        "optimize": [*model, "--train-data-roots", colours, "--max-drop", 1],
        "explain": [*model, *images],
        "drift": [*model, *images],
        "demo": [*model, *images, "--delay", -1],
        "deploy": model,
        "benchmark": [*model, "--seconds", 0.01],
    }


WRITING_COMMANDS = sorted(COMMANDS.keys() - {"find", "runs", "jobs", "serve", "quickstart", "calibrate"})


@pytest.mark.parametrize("command", WRITING_COMMANDS)
def test_every_command_spares_edited_files_and_a_busy_folder(cli, lines, command):
    def run(*flags):
        return cli(command, *lines[command], "-o", "out", *flags, *(as_words(quick()) if command == "train" else ()))

    with Output(Path("out"), "other", force=False):
        run("--force").assert_refused("another otx command is writing here")
    assert not Path("out").exists()
    assert run().status == 0
    run().assert_refused("add --force")
    assert run("--force").status == 0
    written = contents("out")
    assert {Path("out", name) for name in read_json(f"out/.otx-{command}.json")["files"]} == written.keys()

    reports = [path for path in written if path.name in ("report.html", "mistakes.csv")]
    for path in reports:
        path.write_text("annotated")
    if reports:  # the new report takes other names
        assert run("--force").status == 0 and Path(f"out/report_{command}.html").is_file()
        assert {path.read_text() for path in reports} == {"annotated"}
    before = contents("out")
    results = sorted(path for path in before if not path.name.startswith(("report", "mistakes")))
    for path in results if command == "train" else results[:: max(1, len(results) - 1)]:
        path.write_bytes(edited := before[path] + b"\n")
        run("--force").assert_refused(path, "--force spares it")
        assert contents("out") == before | {path: edited}
        path.write_bytes(before[path])


def test_a_run_keeps_other_commands_out_but_not_its_hook(cli, colour_export, colours):
    predict = "predict", "--load-weights", colour_export.weights, "-i", colours / "test", "-o", "run"

    def race(event):
        if isinstance(event, EpochResult):
            cli(*predict).assert_refused("is writing here")

    def hook(run):
        logging.getLogger("otx").warning("This goes to the run's log.")
        assert cli(*predict).status == 0

    words = {"train_data_roots": colours, "output": "run", "params": quick(), "force": True}
    otx.train("ConvNeXt-Atto", **words, progress=race, deployment_hook=hook)
    otx.train("ConvNeXt-Atto", **words)
    assert len(read_json("run/predictions.json")["items"]) == 6


def test_a_resume_spares_an_edited_result_and_takes_edited_settings(cli, colour_run):
    run = shutil.copytree(colour_run.output, Path("run"))
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace("num_iters: 2", "num_iters: 3"))
    (run / "cli_report.log").write_text("my remarks")
    cli("train", "--resume-from", run).assert_refused("cli_report.log", "move it away")
    (run / "cli_report.log").rename(run / "remarks.log")
    assert len(otx.train(resume_from=run).metrics["epochs"]) == 3


@pytest.mark.parametrize("fate", ["killed", "of an earlier release"])
def test_a_run_without_a_finished_list_is_replaced(train, colour_run, colours, fate):
    def copy_as_if_killed(event):
        if isinstance(event, EpochResult) and not Path("run").exists():
            shutil.copytree("first", "run")

    if fate == "killed":
        otx.train("ConvNeXt-Atto", train_data_roots=colours, output="first", params=quick(), progress=copy_as_if_killed)
    else:
        shutil.copytree(colour_run.output, "run", ignore=shutil.ignore_patterns(".otx-*"))
    Path("run/notes.txt").write_text("mine")
    assert train("--train-data-roots", colours, "-o", "run", "--force", "--seed", 5).status == 0
    assert read_json("run/run.json")["seed"] == 5
    assert sorted(path.name for path in Path("run").glob("*.[ht]*")) == ["notes.txt", "report.html"]


NAMES = st.sampled_from(["a.json", "[b].png", "sub/c.txt", "sub/deep/*.txt"])
WRITERS = st.sampled_from(["eval", "predict", "user"])
STEPS = st.tuples(WRITERS, st.sets(NAMES, min_size=1), st.booleans(), st.booleans())


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(STEPS, max_size=8))
def test_a_file_is_replaced_or_removed_only_by_its_last_writer_with_force(tmp_path_factory, steps):
    folder, writers = tmp_path_factory.mktemp("out"), {}
    for number, (who, names, force, fails) in enumerate(steps):
        before, content = contents(folder), b"%d" % number
        if who == "user":
            write_files(folder, dict.fromkeys(names, content))
            writers |= dict.fromkeys(names, who)
            continue
        is_allowed = all(force and writers[name] == who for name in names & writers.keys())
        with suppress(ZeroDivisionError, *[InputError] * (not is_allowed)), Output(folder, who, force) as output:
            for name in names:
                write_bytes(output.path(name), content)
            if fails:
                raise ZeroDivisionError
        if is_allowed and not fails:
            writers = {name: writer for name, writer in writers.items() if not (force and writer == who)}
            writers |= dict.fromkeys(names, who)
            before = {folder / name: content if name in names else before[folder / name] for name in writers}
        assert contents(folder) == before


def test_a_folder_of_exports_holds_one_model(cli, colour_run, segmenter):
    def export(run, *words):
        return cli("export", "--load-weights", run.weights, "-o", "out", *words)

    assert export(colour_run).status == export(colour_run, "--export-type", "onnx", "--force").status == 0
    assert Path("out/openvino.xml").is_file()
    export(segmenter, "--export-type", "onnx").assert_refused("--force")
    assert export(segmenter, "--export-type", "onnx", "--force").status == 0
    assert sorted(path.name for path in contents("out")) == ["label_schema.json", "model.onnx"]
    assert otx.load("out").labels == otx.load(segmenter).labels


def test_training_outlives_the_reader_of_its_output(colours, tmp_path):
    line = [*OTX, "train", "ConvNeXt-Atto", "--train-data-roots", colours, "-o", tmp_path, *as_words(quick())]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 0 and len(read_json(tmp_path / "metrics.json")["epochs"]) == 2


def test_only_a_runs_own_files_are_uploaded(train, draw, tmp_path_factory):
    share = tmp_path_factory.mktemp("share")
    for name in ("credentials.json", "logs/other.log", "hpo/notes.txt"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("secret")
    train("--train-data-roots", draw(red=5, green=5), "-o", ".", "--remote-dir", share)
    assert (share / "models/weights.pth").is_file() and not (share / "photos").exists()
    assert b"secret" not in contents(share).values()


def test_downloaded_settings_choose_no_code_to_run(cli, train, colours):
    Path("hooks.py").write_text("import pathlib\npathlib.Path('imported').touch()\ndef deploy(run): pass")
    train("--train-data-roots", colours, "-o", "run", "--remote-dir", "share", "--deployment-hook", "hooks.py:deploy")
    Path("imported").unlink()
    resume = "train", "--resume-from", Path("share").absolute().as_uri(), "-o", "again"
    cli(*resume).assert_refused("hooks.py:deploy", "--deployment-hook")
    assert not Path("imported").exists() and not Path("again").exists()
    assert cli(*resume, "--deployment-hook", "hooks.py:deploy").status == 0 and Path("imported").exists()


def test_demo_replaces_its_own_pictures_but_not_photos_of_those_names(cli, colour_export, colours):
    def demo(output):
        return cli(
            "demo", "--load-weights", colour_export.weights, "-i", colours / "test/grün", "-o", output, "--force"
        )

    assert demo("drawn").status == demo("drawn").status == 0
    shutil.copytree(colours / "val/grün", "photos")
    demo("photos").assert_refused("0.png", "--force spares it")
