import codecs
import shutil
from pathlib import Path

import pytest

import otx
from tests.support import as_words, quick, read_json


def test_inside_a_workspace_commands_need_no_flags(cli, colours, monkeypatch):
    roots = ["--train-data-roots", colours, "--test-data-roots", colours / "test"]
    assert cli("build", "--model", "convnext-atto", *roots, "--seed", 3, *as_words(quick())).status == 0
    cli("build", "ConvNeXt-Atto").assert_refused("--force")
    monkeypatch.chdir("otx-workspace-CLASSIFICATION")
    cli("eval").assert_refused("no trained model yet")
    configuration = Path("configuration.yaml")
    configuration.write_text(configuration.read_text().replace("num_iters: 2", "num_iters: 1"))
    for command in ("train", "train", "eval", "export", "optimize"):
        outcome = cli(command)
        assert outcome.status == 0, outcome.err
    runs = sorted(Path("outputs").glob("2*_train*"))
    assert (len(runs), Path("outputs/latest_trained_model").resolve()) == (2, runs[1].resolve())
    assert len(read_json(runs[1] / "metrics.json")["epochs"]) == 1
    assert read_json(runs[1] / "config.json")["seed"] == 3
    assert "Validation Accuracy: 1.0000" in (runs[1] / "cli_report.log").read_text()
    assert read_json(next(Path("outputs").glob("*_eval")) / "performance.json")["Accuracy"] == 1


def test_a_workspace_needs_no_right_to_make_links(cli, colours, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    space = otx.build("ConvNeXt-Atto", train_data_roots=colours, params=quick(num_iters=1))
    otx.train(workspace=space, run_id="linked")
    monkeypatch.setattr(Path, "symlink_to", refuse)
    otx.train(workspace=space, run_id="青", seed=7)
    assert otx.train(resume_from=space / "outputs/latest_trained_model", epochs=2).output.name == "青"
    latest = space.rename("moved") / "outputs/latest_trained_model"
    for model in ("moved", latest, latest / "models/weights.pth"):
        assert otx.load(model).spec.metadata.seed == 7
    assert cli("eval", "--workspace", "moved").status == 0


def test_a_copy_of_a_workspace_that_has_lost_its_link_gets_a_new_one(cli, colours):
    space = otx.build("ConvNeXt-Atto", train_data_roots=colours, params=quick(num_iters=1))
    otx.train(workspace=space, run_id="first")
    otx.train(workspace=shutil.copytree(space, "copy"), seed=7)
    assert otx.load("copy").spec.metadata.seed == 7
    assert len(list(Path("copy/outputs").glob("2*/models/weights.pth"))) == 2


def test_training_without_an_output_makes_a_workspace_for_its_data(cli, colours):
    for data in (colours, colours, colours / "train"):
        assert cli("train", "ConvNeXt-Atto", "--train-data-roots", data, *as_words(quick(num_iters=1))).status == 0
    runs = {folder.name: len(list(folder.glob("outputs/2*_train*"))) for folder in Path().iterdir()}
    assert runs == {"otx-workspace-CLASSIFICATION": 2, "otx-workspace-CLASSIFICATION-2": 1}
    assert otx.load("otx-workspace-CLASSIFICATION").labels == ["grün", "red one", "青"]


def test_settings_are_layered_and_files_may_be_saved_any_way(cli, colours, colour_run):
    windows = (
        "seed: '4'\r\ndeterministic: no\r\nlearning_parameters:\r\n  learning_rate: 1e-3\r\n  weight_decay: '0.5'\r\n"
    )
    Path("mine.YAML").write_bytes(codecs.BOM_UTF8 + windows.encode())
    Path("data.yaml").write_text(f"data:\n  train: {{data-roots: {colours}/train, ann-files: null}}\n  val:\n")
    files = ["--config", colour_run.output / "config.yaml", "--config", "mine.YAML", "--data", "data.yaml"]
    assert cli("train", *files, "-o", "run", "params", "--learning_parameters.weight_decay=0.25").status == 0
    used = read_json("run/config.json")
    assert (used["seed"], used["deterministic"], used["train_data_roots"]) == (4, False, [f"{colours}/train"])
    assert [used["learning_parameters"][key] for key in ("num_iters", "learning_rate", "weight_decay")] == [
        2,
        0.001,
        0.25,
    ]
    assert sum(read_json("run/metrics.json")["images"].values()) == 21


@pytest.mark.parametrize(
    ("flag", "text", "phrase"),
    [
        ("--config", "sed: 1", "Did you mean 'seed'?"),
        ("--config", "seed: one", "seed"),
        ("--config", "learning_parameters: {batchsize: 2}", "learning_parameters.batch_size"),
        ("--config", "seed: 1\nseed: 2", "twice"),
        ("--config", "format_version: 9", "Upgrade otx"),
        ("--config", "a: " + "[" * 500, "nested"),
        ("--config", "#" * 2**21, "1 MiB"),
        ("--data", "data: {trian: {}}", "Did you mean 'train'?"),
        ("--data", "data: {train: {data-root: x}}", "Did you mean 'data-roots'?"),
        ("--data", "data: {unlabeled: {ann-files: x}}", "unknown key"),
    ],
    ids=range(10),
)
def test_a_faulty_settings_file_is_named(cli, colours, flag, text, phrase):
    Path("faulty.yaml").write_text(text)
    cli("train", "--train-data-roots", colours, flag, "faulty.yaml").assert_refused("faulty.yaml", phrase)


def test_without_test_data_eval_scores_the_held_out_images_and_not_the_training_ones(cli, colours):
    assert (
        cli("train", "ConvNeXt-Atto", "--train-data-roots", colours / "train", *as_words(quick(num_iters=1))).status
        == 0
    )
    held_out = read_json("otx-workspace-CLASSIFICATION/outputs/latest_trained_model/metrics.json")["images"]["val"]
    said = cli("eval", "--workspace", "otx-workspace-CLASSIFICATION").err
    assert "There is no test data" in said
    assert f"Scored {held_out} images" in said
