"""Semi- and self-supervised training, and the folders that they read."""

import shutil

import numpy as np
import pytest
import torch

import otx
from otx.api.entities.model import ModelEntity
from otx.api.entities.subset import Subset
from otx.api.entities.task_type import TaskType
from otx.api.errors import InputError
from otx.api.utils.importing import get_impl_class
from otx.data.loading import load_training_data
from otx.data.unlabeled import load_unlabeled
from otx.runtime.media.images import write_picture
from otx.testing import datasets
from otx.testing.bench import Bench
from otx.testing.predictions import assert_same_answers, without_nms
from otx.training.checkpoints import load_model
from otx.training.events import EpochResult
from tests.support import in_whole_contract, last_state, quick, tiny_backbone

CLASSES = ["grün", "red one", "青"]


@pytest.fixture(scope="module")
def more_bars(tmp_path_factory):
    root = tmp_path_factory.mktemp("unlabelled")
    for name, pixels, _ in datasets._draw_scenes("train"):
        write_picture(root / name, np.ascontiguousarray(pixels[::-1]))
    return root


def interrupted_at(epoch):
    def listen(event):
        if isinstance(event, EpochResult) and event.epoch == epoch:
            raise KeyboardInterrupt

    return listen


def assert_resumes_exactly(run, folder, epoch):
    with pytest.raises(KeyboardInterrupt):
        otx.train(config=run.output / "config.yaml", output=folder, progress=interrupted_at(epoch))
    otx.train(resume_from=folder)
    resumed, unbroken = (last_state(each)["weights"] for each in (folder, run.output))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def test_held_out_labelled_and_repeated_images_are_left_out(colours, subset_of, tmp_path):
    few, pool = subset_of("few", CLASSES, ["train", "val", "test"], most=2), tmp_path / "pool"
    shutil.copytree(colours / "train", pool)
    for name, source in {"a": "val/青/0", "b": "test/青/1", "again": "train/青/5"}.items():
        shutil.copy(colours / f"{source}.png", pool / f"{name}.png")
    (pool / "broken.jpg").write_bytes(b"junk")
    data = load_unlabeled(pool, None, TaskType.CLASSIFICATION, load_training_data(few), few / "train")
    assert len(data.subsets["unlabeled"]) == 3 * (7 - 2)
    assert sorted((problem.file, problem.kind) for problem in data.problems) == [
        ("pool/a.png", "held-out image among the unlabelled"),
        ("pool/b.png", "held-out image among the unlabelled"),
        ("pool/broken.jpg", "unreadable image"),
    ]


def test_a_file_list_narrows_the_folder_however_it_was_saved(more_bars, tmp_path):
    (tmp_path / "list.txt").write_bytes(b'\xef\xbb\xbf# some\r\n.\\train_1.png\r\n\r\n"TRAIN_2.PNG"\r\n')
    data = load_unlabeled(more_bars, tmp_path / "list.txt", TaskType.DETECTION)
    assert [item.name for item in data.subsets["unlabeled"]] == ["train_1.png", "train_2.png"]


def test_bad_input_is_refused_before_training(cli, colours, more_bars, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "list.txt").write_text("train_1.png\ngone.png\n")
    train, pool = ("train", "--train-data-roots", colours, "-o", "run"), ("--unlabeled-data-roots", more_bars)
    cli(*train, "--unlabeled-data-roots", "empty").assert_refused("empty", "no images")
    cli(*train, *pool, "--unlabeled-file-list", "list.txt").assert_refused("list.txt", "line 2: gone.png")
    cli(*train, "--train-type", "Semisupervised").assert_refused("--unlabeled-data-roots")
    cli(*train, *pool, "--train-type", "Incremental").assert_refused("uses no unlabelled images")
    cli(*train, *pool, "--task", "anomaly_detection").assert_refused("ANOMALY_DETECTION", "Semisupervised")
    assert not (tmp_path / "run" / "models").exists()


@pytest.mark.parametrize("task", ["classification", "instance_segmentation", in_whole_contract("segmentation")])
def test_semi_supervised_training_resumes_and_exports(task, bars, more_bars, colours, subset_of, tmp_path, caplog):
    caplog.set_level("INFO", "otx")
    data, pool = bars / ("pixels" if task == "segmentation" else "objects"), more_bars
    if task == "classification":
        data, pool = subset_of("few", CLASSES, most=2), colours / "train"
    template = "ConvNeXt-Atto" if task == "classification" else None
    words = {"train_data_roots": data, "unlabeled_data_roots": pool, "params": quick(num_iters=4, head_steps=15)}
    run = otx.train(template, task=task, output=tmp_path / "run", **words)
    assert [epoch["stage"] for epoch in run.metrics["epochs"]] == ["head", "head", "fine-tune", "fine-tune"]
    assert "The model labelled" in caplog.text and run.metrics["images"]["unlabeled"] >= 12
    assert_resumes_exactly(run, tmp_path / "resumed", epoch=1 if task == "classification" else 3)
    no_nms, limit = without_nms(otx.load(run).pipeline)
    export = otx.export(load_weights=run, output=tmp_path / "export", params=no_nms)
    answers = [
        otx.predict(load_weights=model, input=more_bars, output=model.output / "out", params=no_nms).parent
        for model in (run, export)
    ]
    assert_same_answers(*answers, tolerance=2e-3, limit=limit)


def test_two_ranks_share_the_labelling_and_the_label_check(bars, more_bars, tmp_path):
    words = {"train_data_roots": bars / "pixels", "unlabeled_data_roots": more_bars, "check_labels": True}
    run = otx.train(output=tmp_path, processes=2, params=quick(num_iters=3), **words)
    val = load_training_data(bars / "pixels").subsets["val"]
    assert otx.load(run).score(val) == pytest.approx(run.metrics["validation"], abs=1e-4)
    assert len(run.metrics["epochs"]) == 3 and (tmp_path / "doubtful_labels.csv").is_file()


@pytest.fixture(scope="module")
def adapted(more_bars, tmp_path_factory):
    params = {name: value for name, value in tiny_backbone().items() if "head_" not in name}
    words = {"train_type": "selfsupervised", "params": params | {"learning_parameters.num_iters": 30}}
    return otx.train(
        "segmentation-resnet18", train_data_roots=more_bars, output=tmp_path_factory.mktemp("ssl"), **words
    )


def test_self_supervised_training_learns_resumes_and_exports(adapted, more_bars, tmp_path):
    losses = [epoch["losses"]["loss"] for epoch in adapted.metrics["epochs"]]
    assert np.mean(losses[-8:]) < np.mean(losses[:8])
    assert_resumes_exactly(adapted, tmp_path / "resumed", epoch=2)
    models = otx.load(adapted), otx.load(otx.export(load_weights=adapted, output=tmp_path / "export"))
    ours, theirs = (model.predict(more_bars / "train_0.png")["feature_vector"] for model in models)
    assert theirs == pytest.approx(ours, abs=1e-3) and np.ptp(ours) > 0
    with pytest.raises(InputError, match="no labels"):
        otx.eval(load_weights=adapted, test_data_roots=more_bars, output=tmp_path)


def test_self_supervised_training_runs_on_two_ranks(adapted, tmp_path):
    run = otx.train(
        config=adapted.output / "config.yaml", output=tmp_path, processes=2, params={"learning_parameters.num_iters": 2}
    )
    assert run.metrics["best_epoch"] == 2


@pytest.mark.parametrize(
    "template", ["ConvNeXt-Atto", "detection-resnet18", "anomaly-detection-padim", "action-detection-resnet18"]
)
def test_an_adapted_backbone_starts_any_task(adapted, template, tmp_path):
    bench = Bench(template, {"model.backbone": "test_resnet", "model.input_scale": 64}, tmp_path)
    bench.params |= {"learning_parameters.num_iters": 1, "learning_parameters.head_steps": 2}
    weights = load_model(bench.train("run", "--load-weights", adapted.weights) / "models/weights.pth", "").weights
    (own,) = [value for name, value in weights.items() if name.endswith("network.layer3.0.conv1.weight")]
    assert torch.equal(own, load_model(adapted.weights, "").weights["adapted.network.layer3.0.conv1.weight"])
    assert not torch.equal(own, torch.load(tiny_backbone()["model.pretrained_weights"])["layer3.0.conv1.weight"])


def test_an_adapted_backbone_of_another_kind_is_refused(cli, adapted, colours):
    words = ("--load-weights", adapted.weights, "--train-data-roots", colours, "-o", "run")
    cli("train", "ConvNeXt-Atto", *words).assert_refused("has the backbone test_resnet", "--model.backbone")


@pytest.mark.parametrize("train_type", ["Semisupervised", "Selfsupervised"])
def test_a_host_marks_items_as_unlabelled(train_type, tmp_path, caplog):
    caplog.set_level("INFO", "otx")
    bench = Bench("ConvNeXt-Atto", quick() | {"algo_backend.train_type": train_type}, tmp_path)
    environment, dataset = bench.environment()
    for item in list(dataset.get_subset(Subset.TRAINING))[::2]:
        item.subset = Subset.UNLABELED
    task = get_impl_class(bench.template.entrypoints.base)(environment)
    task.train(dataset, model := ModelEntity(dataset, environment.get_model_configuration()))
    metadata = load_model(model.get_data("weights.pth"), "").metadata
    assert metadata.parameters["algo_backend"]["train_type"] == train_type
    assert ("of 9 unlabelled images" in caplog.text) == (train_type == "Semisupervised")
