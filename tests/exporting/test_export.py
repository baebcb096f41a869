import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.optimizer import register_optimizer_step_pre_hook

import otx
from otx.api.errors import OTXError
from otx.exporting.formats import open_files
from otx.exporting.formats.openvino import convert_directly
from otx.exporting.options import ExportOptions
from otx.exporting.tracing import Tracer
from otx.runtime.engines.onnx import OnnxGraph
from otx.runtime.export_spec import measure_mismatch
from tests.training.hosting import new_task

TORCHSCRIPT_OPSET = 17


def test_exports_in_any_order_are_the_same_and_leave_the_model_unchanged(colour_run):
    model = otx.load(colour_run)
    before = {name: value.clone() for name, value in model.learner.state_dict().items()}
    first = model.export(ExportOptions("onnx"))
    half = model.export(ExportOptions("onnx", half_precision=True, dump_features=True))
    model.export(ExportOptions(half_precision=True))
    assert model.export(ExportOptions("onnx")) == first
    assert len(half["model.onnx"]) < 0.6 * len(first["model.onnx"])
    onnx.checker.check_model(half["model.onnx"], full_check=True)
    torch.testing.assert_close(model.learner.state_dict(), before, rtol=0, atol=0)
    assert not any(module.training for module in model.learner.modules())


def test_a_users_own_code_learns_how_to_feed_the_file_and_may_batch(colour_run, colour_export, tmp_path):
    path = otx.export(load_weights=colour_run, export_type="onnx", opset=14, output=tmp_path).weights
    session = onnxruntime.InferenceSession(path)
    info = {
        key.removeprefix("model_info "): value for key, value in session.get_modelmeta().custom_metadata_map.items()
    }
    stated = [info[key] for key in ("channel_order", "value_range", "input_size", "labels", "confidence_threshold")]
    assert stated == ["RGB", "0 255", "64 64", "grün red_one 青", "0.5"]
    assert onnx.load(path).opset_import[0].version == 14
    batch = np.random.default_rng(0).uniform(0, 255, (4, 3, 64, 64)).astype(np.float32)
    singly = np.concatenate([session.run(None, {"image": row[None]})[0] for row in batch])
    np.testing.assert_allclose(session.run(None, {"image": batch})[0], singly, atol=1e-4)
    compiled = openvino.compile_model(colour_export.weights, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    np.testing.assert_allclose(compiled(batch)["logits"], singly, atol=1e-3)


def with_logits(run, change):
    """The model of a run, whose logits go through a function."""
    model = otx.load(run)
    model.learner.head.linear.register_forward_hook(lambda module, inputs, logits: change(logits))
    return model


@pytest.mark.parametrize("opset", [18, 20])
def test_later_opsets_need_no_torchscript_and_older_ones_say_so(colour_run, monkeypatch, opset):
    export = torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda program, **options: export(program, **options))
    monkeypatch.setattr(torch.jit, "_get_trace_graph", None)
    model = otx.load(colour_run)
    files = model.export(ExportOptions("onnx") if opset == 18 else ExportOptions("onnx", opset=opset))
    assert onnx.load_from_string(files["model.onnx"]).opset_import[0].version == opset
    with pytest.raises(OTXError, match=r"cannot be exported with opset 17.*Leave out --opset"):
        model.export(ExportOptions(opset=TORCHSCRIPT_OPSET))


@pytest.mark.parametrize("export_type", ["openvino", "onnx"])
def test_a_batch_size_that_is_fixed_in_the_graph_fails_the_export(colour_run, export_type):
    model = with_logits(colour_run, lambda logits: logits * len(logits))
    with pytest.raises(OTXError, match="differs from torch"):
        model.export(ExportOptions(export_type))


def test_a_value_that_torchscript_fixes_in_the_graph_fails_the_export(colour_run):
    model = with_logits(colour_run, lambda logits: logits * float(logits[-1].abs().sum()))
    with pytest.raises(OTXError, match="differs from torch"):
        model.export(ExportOptions(opset=TORCHSCRIPT_OPSET))


def test_a_branch_on_values_is_a_short_error_that_names_a_way_out(colour_run, capfd):
    model = with_logits(colour_run, lambda logits: logits if logits.isfinite().all() else logits * 0)
    with pytest.raises(OTXError, match=r"^torch.export cannot trace the model: .*data-dependent.* Try --opset 17"):
        model.export(ExportOptions())
    assert capfd.readouterr() == ("", "")
    assert model.export(ExportOptions(opset=TORCHSCRIPT_OPSET))["openvino.bin"]


def test_openvino_needs_no_onnx_graph(colour_run, monkeypatch):
    monkeypatch.setattr(Tracer, "to_onnx", None)
    assert otx.load(colour_run).export(ExportOptions())["openvino.bin"]


def test_an_operator_that_openvino_lacks_goes_through_onnx_without_a_trace(colour_run, capfd, caplog):
    model, root = with_logits(colour_run, lambda logits: torch.special.sinc(logits) + logits), logging.getLogger()
    caplog.set_level(logging.DEBUG, "otx")
    before = root.level, list(root.filters), list(root.handlers)
    assert model.export(ExportOptions())["openvino.bin"]
    assert "OpenVINO cannot convert" in caplog.text
    assert (root.level, root.filters, root.handlers) == before
    assert capfd.readouterr() == ("", "")


def test_a_wrong_direct_conversion_goes_through_onnx_even_within_the_fp16_tolerance(colour_run, monkeypatch):
    model = otx.load(colour_run)

    def slightly_wrong(tracer):
        network = convert_directly(tracer)
        logits = openvino.opset13.multiply(network.get_results()[0].input_value(0), np.float32(1.03)).output(0)
        logits.tensor.set_names({"logits"})
        return openvino.Model([logits, network.get_results()[1].input_value(0)], network.get_parameters())

    monkeypatch.setattr("otx.exporting.formats.openvino.convert_directly", slightly_wrong)
    exported = open_files(model.export(ExportOptions(half_precision=True)), "")
    inputs = {"image": np.random.default_rng(0).integers(0, 256, (1, 3, 64, 64), np.uint8)}
    wanted, found = (each.graphs()["model"](inputs)["logits"] for each in (model, exported))
    assert np.abs(found - wanted).max() < 0.01 * np.abs(wanted).max()


def test_a_tiny_constant_still_guards_a_division():
    class Normalized(nn.Module):
        def forward(self, values):
            return {"unit": values / (functional.relu(values).sum() + 1e-9)}

    zeros = np.zeros((2, 3), np.float32)
    model = Tracer(Normalized(), {"values": torch.ones(2, 3)}, {"unit": zeros}, {}).to_onnx(18)
    np.testing.assert_array_equal(OnnxGraph(model.SerializeToString(), "").run({"values": zeros})["unit"], zeros)


def test_another_thread_may_predict_while_the_model_is_traced(colour_run, colours):
    image, exporting_thread, answers = colours / "test/青/0.png", threading.get_ident(), []

    def predict_meanwhile(logits):
        if torch.compiler.is_exporting() and threading.get_ident() == exporting_thread:
            with ThreadPoolExecutor(1) as pool:
                answers.append(pool.submit(model.predict, image).result()["annotations"][0])
        return logits

    model = with_logits(colour_run, predict_meanwhile)
    model.export(ExportOptions())
    assert answers == [pytest.approx(model.predict(image)["annotations"][0], abs=1e-4)]


def test_training_in_another_thread_waits_while_a_model_is_traced(colour_run):
    task, dataset, trained = new_task(num_iters=1000, enable_early_stopping=False)
    model, stepped, exporting = otx.load(colour_run), threading.Event(), []

    def note_step(*_):
        exporting.append(torch.compiler.is_exporting())
        stepped.set()

    with register_optimizer_step_pre_hook(note_step), ThreadPoolExecutor(1) as pool:
        training = pool.submit(task.train, dataset, trained)
        try:
            assert stepped.wait(60)
            model.export(ExportOptions())
        finally:
            task.cancel_training()
        training.result()
    assert not any(exporting)


def test_nan_in_any_output_is_a_mismatch():
    expected = {"logits": np.ones(3), "feature_vector": np.ones(4)}
    for name in expected:
        assert not measure_mismatch(expected, expected | {name: expected[name] * np.nan}) <= 1
