"""The one export path: convert a learner's graphs, pack them as files, and check those against torch."""

import copy
import logging
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from otx.api.errors import InputError, OTXError
from otx.exporting.formats import find_format, open_files
from otx.exporting.formats.base import Files
from otx.exporting.formats.openvino import convert_linear_layers, convert_through_onnx
from otx.exporting.options import DEFAULT_OPSET, ExportOptions
from otx.exporting.quantize import Networks, record_inputs
from otx.exporting.quantizers import freeze_for_export
from otx.exporting.tracing import Tracer
from otx.runtime.engines import ExportedGraph, ExportedModel
from otx.runtime.export_spec import ExportSpec
from otx.runtime.items import Arrays
from otx.runtime.model_metadata import ModelSpec
from otx.runtime.pipeline import Pipeline
from otx.training.learner import Learner
from otx.training.validation import TorchGraph, as_input, torch_graphs

logger = logging.getLogger(__name__)

TOLERANCES = {"FP32": 2e-3, "FP16": 5e-2}
_NOTABLE_FP16_MISMATCH = 1e-2
_CHECKED_ROWS = 3
_CPU = torch.device("cpu")


def export_model(learner: Learner, spec: ModelSpec, options: ExportOptions) -> Files:
    """Return the content of each file by its name, once the files are shown to give the outputs of torch.

    The learner must be on the CPU, and is left as it was. `spec` goes into the files.
    """
    references = _record_references(learner, spec.pipeline, options.dump_features)
    precision = "FP16" if options.half_precision else "FP32"
    metadata = replace(spec.metadata, graphs=list(references), precision=precision, has_features=options.dump_features)
    spec = replace(spec, metadata=metadata)
    export_format = find_format(options.export_type)
    networks = {
        name: export_format.convert(reference.build_tracer(), options.opset, reference.is_faithful)
        for name, reference in references.items()
    }
    files = export_format.pack(networks, spec)
    try:
        exported = open_files(files, "The export", spec.template)
    except InputError as error:
        raise OTXError("The exporter wrote an invalid graph, so nothing was written. Try another --opset.") from error
    _check_export(exported, references)
    return files


def convert_quantized_networks(learner: Learner, pipeline: Pipeline) -> Networks:
    """Return each graph of a learner with NNCF's quantizers as an OpenVINO model with INT8 weights, by name.

    The learner must be on the CPU, and is left as it was. As with any INT8 model, the validation score is the check.
    """
    from openvino._offline_transformations import compress_quantize_weights_transformation

    networks = {}
    for name, reference in _record_references(learner, pipeline, with_features=False).items():
        frozen = copy.deepcopy(reference.graph.module)
        freeze_for_export(frozen)
        networks[name] = convert_through_onnx(reference.build_tracer(frozen), DEFAULT_OPSET)
        compress_quantize_weights_transformation(networks[name])
        convert_linear_layers(networks[name])
    return networks


class _Reference:
    """One torch graph, with example inputs and the outputs that an export must give for them."""

    def __init__(self, name: str, graph: TorchGraph, rows: list[Arrays], spec: ExportSpec) -> None:
        self.name, self.graph, self.spec = name, graph, spec
        rows = (rows * _CHECKED_ROWS)[:_CHECKED_ROWS]
        self.inputs = {key: np.concatenate([row[key] for row in rows]) for key in rows[0]}
        self.outputs = graph(self.inputs)

    def build_tracer(self, module: nn.Module | None = None) -> Tracer:
        """For this graph, or for a module with the same inputs and outputs."""
        # Traced on two rows and checked on one and three, so that a batch size fixed in the graph shows.
        rows = 2 if self.spec.dynamic_batch else 1
        inputs, outputs = ({key: value[:rows] for key, value in each.items()} for each in (self.inputs, self.outputs))
        dynamic_axes = {port: {0: "batch"} for port in (*inputs, *outputs) if self.spec.dynamic_batch}
        for port, axes in self.spec.free_axes(self.name).items():
            dynamic_axes[port] = dynamic_axes.get(port, {}) | {axis: f"{port}_{axis}" for axis in axes}
            for axis in axes:
                if port in inputs and inputs[port].shape[axis] == 1:
                    inputs[port] = inputs[port].repeat(2, axis)
        tensors = {key: as_input(value, _CPU) for key, value in inputs.items()}
        return Tracer(module or self.graph.module, tensors, outputs, dynamic_axes)

    def is_faithful(self, graph: ExportedGraph) -> bool:
        """By the tolerance for FP32, since the wider one for FP16 would hide a faulty conversion."""
        run = graph.run if self.spec.dynamic_batch else graph
        return self.mismatch(run(self.inputs)) <= TOLERANCES["FP32"]

    def mismatch(self, actual: Arrays) -> float:
        """How far another runtime's outputs are from torch's, as a fraction of their size."""
        if any(key not in actual or actual[key].shape != value.shape for key, value in self.outputs.items()):
            return np.inf
        return self.spec.mismatch(self.name, self.outputs, actual)


def _record_references(learner: Learner, pipeline: Pipeline, with_features: bool) -> dict[str, _Reference]:
    graphs = torch_graphs(learner, _CPU, with_features, with_embedding=pipeline.familiar is not None)
    examples = record_inputs(pipeline, graphs, pipeline.export_spec().example_inputs(), most=_CHECKED_ROWS)
    return {name: _Reference(name, graph, examples[name], pipeline.export_spec()) for name, graph in graphs.items()}


def _check_export(exported: ExportedModel, references: dict[str, _Reference]) -> None:
    precision = exported.spec.metadata.precision
    mismatches = []
    for name, graph in exported.graphs().items():
        reference = references[name]
        mismatches.append(reference.mismatch(graph(reference.inputs)))
        if reference.spec.dynamic_batch:
            batched = exported.compile_as_stored(exported.networks[name])
            mismatches.append(reference.mismatch(batched.run(reference.inputs)))
    worst = float(np.max(mismatches))
    if not worst <= TOLERANCES[precision]:
        remedy = "Export without --half-precision." if precision == "FP16" else "Try another --opset or backbone."
        raise OTXError(
            f"The {precision} export differs from torch by {worst:.2g} of the outputs' size, where "
            f"{TOLERANCES[precision]} is allowed, so nothing was written. {remedy}"
        )
    level = logging.WARNING if worst > _NOTABLE_FP16_MISMATCH else logging.INFO
    logger.log(level, "With %s weights, computed in FP32, the export differs from torch by %.1e.", precision, worst)
