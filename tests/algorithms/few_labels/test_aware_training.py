"""Quantization-aware training."""

import pytest
import torch

import otx
from otx.api.entities.model import ModelEntity, ModelOptimizationType, ModelPrecision
from otx.api.entities.resultset import ResultSetEntity
from otx.api.entities.subset import Subset
from otx.api.errors import OTXError
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.api.usecases.tasks.interfaces.optimization_interface import OptimizationType
from otx.api.utils.importing import get_impl_class
from otx.exporting import quantize, quantizers, recipes
from otx.runtime.engines.openvino import OpenVINOGraph, fix_batch_size
from otx.testing.bench import Bench
from otx.training.events import EpochResult
from tests.support import in_whole_contract, quick

BRIEF = {"nncf_optimization.max_epochs": 2, "pot_parameters.stat_subset_size": 6}


def runs_in_int8(weights):
    graph = OpenVINOGraph(fix_batch_size(otx.load(weights).networks["model"]))
    layers = [layer.get_rt_info() for layer in graph._compiled.get_runtime_model().get_ordered_ops()]
    return any(
        facts["layerType"] == "Convolution" and facts["runtimePrecision"].astype(str) in ("u8", "i8")
        for facts in layers
    )


@pytest.mark.parametrize(
    "template",
    [
        "detection-resnet18",
        in_whole_contract("segmentation-resnet18"),
        in_whole_contract("action-classification-resnet18"),
    ],
)
def test_a_pth_is_trained_with_quantizers_and_runs_in_int8(template, tmp_path):
    bench = Bench(template, quick(num_iters=1), tmp_path)
    words = {"train_data_roots": bench.data, "max_drop": 0.3, "params": BRIEF}
    result = otx.optimize(load_weights=bench.run, output=tmp_path / "int8", **words)
    assert result.metrics["recipe"] == recipes.TRAINED.name and runs_in_int8(result)
    suffixes = sorted(file.suffix for file in result.output.glob("[!.]*"))
    assert suffixes == [".bin", ".csv", ".html", *[".json"] * 4, ".xml"]


class TwoLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(8, 4, 3)

    def forward(self, image):
        return self.second(self.first(image).relu())


@pytest.mark.parametrize("clip_activations", [True, False])
def test_a_rare_strong_input_is_distorted_only_with_clipping(clip_activations):
    torch.manual_seed(0)
    network = TwoLayers()
    *usual, rare = [strength * torch.rand(1, 3, 8, 8) for strength in [1] * 9 + [10]]
    wanted = network(rare)
    quantizers.calibrate(network, [*usual, rare], False, (), clip_activations)
    error = (network(rare) - wanted).abs().max() / wanted.abs().max()
    assert error > 0.3 if clip_activations else error < 0.05


def test_an_interrupted_run_resumes_on_two_ranks(colour_run, colours, tmp_path):
    def interrupt(event):
        if isinstance(event, EpochResult):
            raise KeyboardInterrupt

    words = {"load_weights": colour_run, "train_data_roots": colours, "output": tmp_path, "params": BRIEF}
    with pytest.raises(OTXError, match="nothing to resume"):
        otx.optimize(resume=True, **words)
    with pytest.raises(KeyboardInterrupt):
        otx.optimize(progress=interrupt, **words)
    assert otx.optimize(resume=True, processes=2, max_drop=0.2, **words).metrics["recipe"] == recipes.TRAINED.name


def test_it_says_when_it_cannot_keep_within_the_drop(colour_run, colours, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(quantize, "RECIPES", [])
    monkeypatch.setattr(quantize, "_ROUNDING", -1)  # no drop is small enough
    with pytest.raises(OTXError, match="No smaller model stays within"):
        otx.optimize(load_weights=colour_run, train_data_roots=colours, output=tmp_path, params=BRIEF)
    assert "Quantization-aware training could not keep within" in caplog.text
    assert not (tmp_path / "openvino.xml").exists()


def test_a_host_optimizes_stores_and_exports(tmp_path, capfd):
    bench = Bench("ConvNeXt-Atto", quick() | BRIEF | {"nncf_optimization.maximal_accuracy_degradation": 50}, tmp_path)
    environment, dataset = bench.environment()
    trained, optimized, exported = (ModelEntity(dataset, environment.get_model_configuration()) for _ in range(3))
    get_impl_class(bench.template.entrypoints.base)(environment).train(dataset, trained)
    environment.model = trained
    get_impl_class(bench.template.entrypoints.nncf)(environment).optimize(OptimizationType.NNCF, dataset, optimized)
    assert (optimized.optimization_type, optimized.precision) == (ModelOptimizationType.NNCF, [ModelPrecision.INT8])
    environment.model = optimized
    task, truth = get_impl_class(bench.template.entrypoints.nncf)(environment), dataset.get_subset(Subset.VALIDATION)
    task.evaluate(results := ResultSetEntity(optimized, truth, task.infer(truth.with_empty_annotations())))
    assert results.performance.score.value == pytest.approx(optimized.performance.score.value)
    task.export(ExportType.OPENVINO, exported)
    assert exported.get_data("openvino.bin") == optimized.get_data("openvino.bin")
    assert capfd.readouterr() == ("", "")
