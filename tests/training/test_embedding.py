import gc
import logging
import random
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import psutil
import pytest
import torch

from otx.algorithms.exported_task import ExportedModelTask
from otx.api.entities.dataset_item import DatasetItemEntity
from otx.api.entities.datasets import DatasetEntity
from otx.api.entities.explain_parameters import ExplainParameters
from otx.api.entities.image import Image
from otx.api.entities.inference_parameters import InferenceParameters
from otx.api.entities.model import ModelEntity, ModelOptimizationType, ModelPrecision
from otx.api.entities.optimization_parameters import OptimizationParameters
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.entities.train_parameters import TrainParameters
from otx.api.errors import InputError
from otx.api.usecases.adapters.model_adapter import ModelAdapter
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.usecases.tasks.interfaces.optimization_interface import OptimizationType
from otx.training.checkpoints import load_model
from tests.training.hosting import new_environment, new_task


@pytest.fixture(scope="module")
def trained():
    task, dataset, model = new_task()
    task.train(dataset, model)
    task.unload()
    return model


def accuracy(task, dataset, model):
    truth = dataset.get_subset(Subset.TESTING)
    results = ResultSetEntity(
        model, truth, task.infer(truth.with_empty_annotations(), InferenceParameters(is_evaluation=True))
    )
    task.evaluate(results)
    return results.performance.score.value


def weights(model):
    return load_model(model.get_data("weights.pth"), "").weights


def test_training_fills_the_model_with_its_score_and_curves(trained):
    assert set(trained.model_adapters) == {"weights.pth", "label_schema.json"}
    assert (trained.performance.score.name, trained.performance.score.value) == ("Accuracy", 1)
    curves = {group.visualization_info.name: group.metrics[0] for group in trained.performance.dashboard_metrics}
    assert curves["train/loss"].xs == curves["val/Accuracy"].xs == [1, 2]


def test_a_callback_with_a_metric_gets_it_after_each_epoch():
    class Callback:
        metric = "accuracy"

        def __call__(self, progress, score=None):
            scores.append(score)

    scores, curves = [], {}
    task, dataset, model = new_task()
    task.train(dataset, model, TrainParameters(update_progress=Callback(), update_curves=curves.__setitem__))
    assert [(epoch, values["val/Accuracy"]) for epoch, values in curves.items()] == [(1, 1), (2, 1)]
    assert [values["train/loss"] for values in curves.values()] == model.performance.dashboard_metrics[0].metrics[0].ys
    assert [score for score in scores if score is not None] == [1, 1]
    assert len(scores) > 30


def test_inference_attaches_the_hosts_own_labels_in_whatever_order_it_has_them(trained):
    trained.model_adapters |= {"resume": False, "config.json": ModelAdapter(b"")}
    task, dataset, _ = new_task(names=("blue", "red", "green"), model=trained)
    truth, percents = dataset.get_subset(Subset.TESTING), []
    found = task.infer(truth.with_empty_annotations(), InferenceParameters(update_progress=percents.append))
    assert all(one.get_roi_labels()[0] is other.get_roi_labels()[0] for one, other in zip(found, truth, strict=True))
    names = {entry.data.name for entry in found[0].get_metadata()}
    assert names == {"probabilities", "representation_vector", "active_score", "novelty", "unfamiliar", "blue"}
    assert percents == [16, 33, 50, 66, 83, 100]
    assert truth[0].get_metadata() == []


def test_a_model_label_that_the_environment_lacks_is_named(trained):
    task, dataset, _ = new_task(names=("red", "green"), model=trained)
    with pytest.raises(InputError, match="predicts 'blue'"):
        task.infer(dataset)


def test_export_optimize_and_explain_work_on_bytes_alone(trained, capfd):
    task, dataset, exported = new_task(model=trained)
    task.export(ExportType.OPENVINO, exported, ModelPrecision.FP16)
    exported_task, int8, percents = (
        ExportedModelTask(new_environment(model=exported)),
        ModelEntity(None, exported.configuration),
        [],
    )
    exported_task.optimize(OptimizationType.POT, dataset, int8, OptimizationParameters(update_progress=percents.append))
    assert (int8.optimization_type, int8.precision, int8.has_xai) == (
        ModelOptimizationType.POT,
        [ModelPrecision.INT8],
        True,
    )
    assert (percents == sorted(percents), percents[0] >= 0, percents[-1]) == (True, True, 100)
    assert accuracy(ExportedModelTask(new_environment(model=int8)), dataset, int8) == 1
    options = ExplainParameters(process_saliency_maps=True, explain_predicted_classes=False)
    item = exported_task.explain(dataset.with_empty_annotations(), options)[0]
    assert [(entry.data.name, entry.data.numpy.shape) for entry in item.get_metadata()] == [
        (name, (40, 56, 3)) for name in ("red", "green", "blue")
    ]
    with pytest.raises(InputError, match="INT8 already"):
        exported_task.optimize(OptimizationType.POT, dataset, int8)
    assert capfd.readouterr() == ("", "")
    assert logging.getLoggerClass() is logging.Logger


def test_a_cancel_before_training_cancels_that_run_alone():
    task, dataset, model = new_task()
    task.cancel_training()
    task.train(dataset, model)
    assert model.model_adapters == {}
    task.train(dataset, model)
    assert model.performance.score.value == 1


@pytest.mark.parametrize("calls_before", [1, 10, 45])
def test_a_cancel_from_another_thread_stops_within_a_step(calls_before):
    def update_progress(percent, score=None):
        calls.append(percent)
        if len(calls) == calls_before:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(task.cancel_training)

    calls = []
    task, dataset, model = new_task(num_iters=500, enable_early_stopping=False)
    task.train(dataset, model, TrainParameters(update_progress=update_progress))
    assert len(calls) == calls_before
    assert model.model_adapters == {}
    task.save_model(model)
    assert bool(load_model(model.get_data("weights.pth"), "").metadata.validation) == (calls_before == 45)


@pytest.mark.parametrize("reads_before", [3, 30], ids=["while sizes are read", "while the model is planned"])
def test_a_cancel_while_data_loads_reads_no_further_image(reads_before):
    def read(pixels):
        reads.append(1)
        if len(reads) == reads_before:
            task.cancel_training()
        return pixels

    reads = []
    task, dataset, model = new_task()
    dataset = DatasetEntity(
        [
            DatasetItemEntity(Image(partial(read, item.numpy)), item.annotation_scene, subset=item.subset)
            for item in dataset
        ]
    )
    task.train(dataset, model)
    assert (len(reads), model.model_adapters) == (reads_before, {})


def test_a_cancelled_task_resumes_to_the_weights_of_an_unbroken_one(trained, tmp_path):
    def cancel_within_the_second_epoch(percent):
        if percent > 60:
            task.cancel_training()

    task, dataset, model = new_task(output_path=tmp_path)
    task.train(dataset, model, TrainParameters(update_progress=cancel_within_the_second_epoch))
    assert model.model_adapters == {}
    task, dataset, model = new_task(output_path=tmp_path)
    task.train(dataset, model, TrainParameters(resume=True))
    curves = [each.performance.dashboard_metrics[0].metrics[0].ys for each in (model, trained)]
    assert curves[0] == curves[1]
    torch.testing.assert_close(weights(model), weights(trained), rtol=0, atol=0)


def test_training_from_a_model_keeps_its_classes_by_name(trained):
    task, dataset, model = new_task(("blue", "red"), trained, num_iters=1, head_steps=1, head_learning_rate=1e-7)
    task.task_environment.get_hyper_parameters().algo_backend.keep_old_classes = "Never"
    task.train(dataset, model)
    torch.testing.assert_close(weights(model)["head.linear.weight"], weights(trained)["head.linear.weight"][[2, 0]])
    assert accuracy(task, dataset, model) == 1


def test_tasks_in_two_threads_leave_each_other_and_the_host_alone(trained, tmp_path, monkeypatch, capfd):
    def cycle(_):
        task, dataset, model = new_task()
        task.train(dataset, model)
        task.cleanup()
        assert accuracy(task, dataset, model) == 1
        task.unload()
        return weights(model)

    def host_state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return (
            generators,
            torch.get_num_threads(),
            list(logging.root.handlers),
            logging.root.level,
            np.get_printoptions(),
            repr(torch.tensor([1 / 3])),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
            set(threading.enumerate()),
        )

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = host_state()
    with ThreadPoolExecutor(2) as pool:
        for result in list(pool.map(cycle, range(2))):
            torch.testing.assert_close(result, weights(trained), rtol=0, atol=0)
    assert host_state() == before
    assert list(tmp_path.glob("otx-*")) == []
    assert capfd.readouterr() == ("", "")


def test_cycles_leave_no_model_thread_process_descriptor_or_file_behind(trained, tmp_path, monkeypatch):
    """benchmarks/embedding.py measures the memory itself."""

    def cycle():
        task, dataset, model = new_task(num_iters=2, head_steps=2)
        task.train(dataset, model)
        task.infer(dataset.with_empty_annotations())
        task.unload()
        return task  # a host may well keep it

    def held():
        tensors = sum(issubclass(type(each), torch.Tensor) for each in gc.get_objects())
        return tensors, set(threading.enumerate()), process.children(), process.num_fds(), list(tmp_path.glob("otx-*"))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    process, tasks = psutil.Process(), [cycle()]
    before = held()
    tasks.append(cycle())
    assert held() == before


def test_a_task_without_a_model_says_so():
    task, dataset, model = new_task()
    for call in (
        lambda: task.infer(dataset),
        lambda: task.export(ExportType.ONNX, model),
        lambda: task.save_model(model),
    ):
        with pytest.raises(InputError, match="has no model"):
            call()
