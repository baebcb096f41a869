"""Choosing a device, and what a GPU gets. CUDA's answers are given, in the words of torch's source."""

import warnings

import pytest
import torch

import otx
from otx.algorithms.effective_settings import with_gpu_batch
from otx.algorithms.preparing import prepare_job
from otx.api.entities.model_template import TaskType
from otx.api.errors import InputError
from otx.api.parameters import with_values
from otx.api.templates import default_template, installed_template, installed_templates
from otx.data.digests import with_digests
from otx.training import devices, validation
from otx.training.devices import Devices
from otx.training.job import TrainingData, TrainOptions
from otx.training.ranks import Ranks
from otx.training.trainer import Trainer
from tests.algorithms.detection.scenes import scene, schema_of
from tests.support import quick


@pytest.fixture
def cuda(monkeypatch):
    """Pretend to have two GPUs, whose kernels fail with this text. Returns the GPUs that were tried."""

    def pretend(error=""):
        tried = []
        monkeypatch.setattr(devices, "_try_kernel", lambda index: tried.append(index) or error)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "GTX 1080")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80"])
        return tried

    devices._warn_once.cache_clear()
    return pretend


def test_a_machine_without_a_gpu_trains_on_its_cpu_and_says_why_it_has_none(caplog):
    assert (Devices.chosen(), caplog.text) == (Devices(), "")
    with pytest.raises(InputError, match=r"(shows no GPU|built without CUDA).*--processes N"):
        Devices.chosen("0,1")


@pytest.mark.parametrize(
    ("error", "phrase"),
    [
        ("The NVIDIA driver on your system is too old (found version 11040).", "Update the driver"),
        ("CUDA error: no kernel image is available for execution on the device", "the GTX 1080, only for sm_75, sm_80"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "busy or unavailable. See what nvidia-smi"),
    ],
)
def test_a_gpu_that_does_not_work_is_refused_if_named_and_else_passed_over_aloud(cuda, caplog, error, phrase):
    cuda(error)
    with pytest.raises(InputError, match=phrase):
        Devices.chosen("0,1")
    assert Devices.chosen() == Devices.chosen() == Devices()
    assert (caplog.text.count(phrase), "Using the CPU" in caplog.text) == (1, True)


def test_a_command_touches_only_the_gpu_that_it_computes_on(cuda, colour_run, colours, tmp_path, monkeypatch):
    tried = cuda()
    assert (Devices.chosen("1,0").gpus, tried) == ((1, 0), [1])
    with pytest.raises(InputError, match=r"no GPU 2.*0,1"):
        Devices.chosen("0,2")
    tried.clear()
    otx.train(
        "ConvNeXt-Atto", train_data_roots=colours, output=tmp_path / "run", processes=1, params=quick(num_iters=1)
    )
    assert tried == []

    def stop_at_loading(self, local_rank=0):
        raise InputError(f"loads on {self.gpus}")

    monkeypatch.setattr(Devices, "of_rank", stop_at_loading)
    with pytest.raises(InputError, match=r"loads on \(\)"):
        otx.export(load_weights=colour_run, output=tmp_path / "export")
    with pytest.raises(InputError, match=r"loads on \(1,\)"):
        otx.optimize(load_weights=colour_run, train_data_roots=colours, gpus="1", output=tmp_path / "int8")


def test_the_command_line_shows_warnings_about_the_gpu_and_what_to_do_without_memory(cli, monkeypatch):
    def command():
        warnings.warn("CUDA initialization: the driver is too old", stacklevel=1)
        warnings.warn("this argument will be renamed", stacklevel=1)
        torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr("otx.commands.runs.runs", command)
    monkeypatch.setattr("sys.warnoptions", [])
    outcome = cli("runs")
    assert "warning: CUDA initialization" in outcome.err
    assert "renamed" not in outcome.err
    assert (outcome.status, "Out of memory" in outcome.err, "Lower --batch-size" in outcome.err) == (1, True, True)


def test_a_gpu_has_the_default_template_of_a_cpu():
    tasks = {each.task_type for each in installed_templates() if each.is_default_for_task}
    assert TaskType.DETECTION in tasks
    for task in tasks:
        assert default_template(task, "GPU").model_template_id == default_template(task, "CPU").model_template_id


@pytest.mark.parametrize(
    ("gpus", "steps", "stated", "factors"),
    [
        (0, 1000, (), (1, 1)),
        (1, 1000, (), (4, 2)),
        (4, 1000, (), (16, 4)),
        (8, 200, (), (4, 2)),
        (8, 20, (), (1, 1)),
        (4, 1000, ("batch_size",), (1, 1)),
        (4, 1000, ("learning_rate",), (16, 1)),
    ],
)
def test_gpus_get_larger_batches_unless_stated(gpus, steps, stated, factors):
    template = installed_template("detection-resnet18")
    settings = with_values(template.default_settings(), {"learning_parameters.train_fraction": 1}, "the test")
    usual, stated = settings.learning_parameters, {f"learning_parameters.{name}" for name in stated}
    own = with_gpu_batch(template, settings, stated, steps * usual.batch_size, gpus).learning_parameters
    names = ("batch_size", "learning_rate")
    assert [getattr(own, name) / getattr(usual, name) for name in names] == pytest.approx(factors)


def test_a_run_that_began_on_a_gpu_keeps_its_plan_on_a_cpu(tmp_path):
    template = installed_template("detection-resnet18")
    items = with_digests([scene(64, 64, [[30, 30, 20, 16, 0]], [0])])
    settings = with_values(template.default_settings(), quick(num_iters=1, head_steps=1), "the test")

    def job_on(devices, **options):
        options = TrainOptions(folder=tmp_path, devices=devices, **options)
        return prepare_job(template, settings, frozenset(), TrainingData(schema_of(), items, items), options)

    on_gpu = job_on(Devices((0,)))
    Trainer(on_gpu, Ranks(torch.device("cpu"))).run()
    usual = job_on(Devices()).settings.megapixels
    assert on_gpu.settings.megapixels == 4 * usual > 0
    assert job_on(Devices(), resume_from=on_gpu.checkpoint_path).settings.megapixels == 4 * usual


def test_validation_in_threads_gives_the_scores_of_one(train, colour_run, monkeypatch):
    monkeypatch.setattr(validation, "prediction_threads", lambda device: 3)
    monkeypatch.setattr(validation, "BATCH", 2)
    assert train().metrics["validation"] == colour_run.metrics["validation"]
