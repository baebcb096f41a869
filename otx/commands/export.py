"""`otx export`: a trained model as OpenVINO or ONNX files."""

import copy
import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from otx.algorithms.model_files import WEIGHTS_KEY, FileModel, stored_files
from otx.api.entities.model import ModelEntity, ModelPrecision
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError, OTXError
from otx.api.parameters import from_configurable, values_of
from otx.api.usecases.tasks.interfaces.export_interface import ExportType
from otx.experiments.models import MODEL_LIST, SCHEMA_FILE, with_list
from otx.experiments.outputs import PathLike, Run, output_folder
from otx.experiments.tasks import call, check_takes, create_task, open_environment
from otx.experiments.workspace import Workspace
from otx.exporting.options import DEFAULT_OPSET, ExportOptions
from otx.runtime.engines.graphs import METADATA_KEY, onnx_name, openvino_names
from otx.runtime.files import write_bytes
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.output import Output
from otx.runtime.pipeline import MAIN_GRAPH

logger = logging.getLogger(__name__)


def export(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    export_type: str = "openvino",
    half_precision: bool = False,
    dump_features: bool = False,
    opset: int = DEFAULT_OPSET,
    end_to_end: bool = False,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, Any] | None = None,
) -> Run:
    """Export a model to OpenVINO or ONNX. The result is run against torch before anything is written.

    Args:
        template: A template's id, name or path. Default: the model's own.
        load_weights: A .pth file, a training run's folder, or a URL.
        export_type: openvino or onnx.
        half_precision: Store the weights as FP16.
        dump_features: Add the outputs saliency_map and feature_vector.
        opset: The ONNX opset.
        end_to_end: Put resizing, suppression and thresholds into the graph. This also takes an export, such as INT8.
        output: Where to write. Default: a dated folder under outputs/.
        workspace: Default: the current folder, if it is one.
        force: Replace this command's earlier results.
        params: Parameters of inference, by dotted name.
    """
    options = ExportOptions(export_type.lower(), half_precision, dump_features, opset)
    if end_to_end and dump_features:
        raise InputError("An end-to-end file gives final answers only. Leave out --dump-features.")
    space = Workspace.find(workspace)
    folder = output_folder(output, space, "export", "openvino")
    names = [onnx_name(MAIN_GRAPH)] if options.export_type == "onnx" else openvino_names(MAIN_GRAPH)
    with Output(folder, "export", force, names) as results:
        environment, stored = open_environment(load_weights, template, space, params, processes=1)  # on the CPU
        if stored.is_export:
            _check_reexport(stored.path, folder, options, end_to_end)
        assert isinstance(environment.model, FileModel)
        metadata = environment.model.loaded.spec.metadata if environment.model.loaded else None
        _keep_exports_of(metadata, results)
        if end_to_end:
            exported = _end_to_end(environment, None if stored.is_export else options)
        else:
            exported = export_model(environment, options)
        weights = write_export(results, environment, exported)
    return Run(folder, weights, metadata.validation if metadata else {})


def export_model(environment: TaskEnvironment, options: ExportOptions) -> ModelEntity:
    task = create_task(environment.model_template.entrypoints.base, environment)
    opset = {} if options.opset == DEFAULT_OPSET else {"opset": options.opset}
    check_takes(task, "export", **opset)
    export_type = ExportType.ONNX if options.export_type == "onnx" else ExportType.OPENVINO
    precision = ModelPrecision.FP16 if options.half_precision else ModelPrecision.FP32
    exported = ModelEntity(None, environment.get_model_configuration())
    call(task, "export", export_type, exported, precision, options.dump_features, **opset)
    return exported


def _check_reexport(path: Path, folder: Path, options: ExportOptions, end_to_end: bool) -> None:
    if not end_to_end:
        raise InputError(f"{path}: is an export already. Give the weights.pth of a training run.")
    own_type = "onnx" if path.suffix.lower() == ".onnx" else "openvino"
    if options != ExportOptions(own_type):
        raise InputError(
            f"{path}: is an export, whose format and precision stay. Give --export-type {own_type} "
            "without --half-precision and --opset, or give the weights.pth of a training run."
        )
    if path.parent.resolve() == folder.resolve():
        raise InputError(f"{path}: is the input, and would be replaced. Choose another output folder.")


def _end_to_end(environment: TaskEnvironment, options: ExportOptions | None) -> ModelEntity:
    """`options` are for a model that has yet to be exported."""
    from otx.exporting.end_to_end.base import end_to_end_of  # onnx is slow to import

    assert isinstance(environment.model, FileModel)
    if environment.model.loaded:
        end_to_end_of(environment.model.loaded.pipeline)  # refuses before the long work
    if options:
        exported = export_model(environment, options)
        environment = copy.copy(environment)
        environment.model = exported
    task = create_task(environment.model_template.entrypoints.openvino, environment)
    call(task, "export_end_to_end", whole := ModelEntity(None, environment.get_model_configuration()))
    return whole


def _keep_exports_of(metadata: ModelMetadata | None, results: Output) -> None:
    """A folder may hold one model in several formats. Another model's export would later be taken for this one's."""
    facts = metadata and [metadata.pipeline, metadata.label_schema, metadata.validation]
    source, manifest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest(), results.manifest
    if metadata and source == manifest.source:
        results.keep(manifest.hashes)
    else:
        results.check(*manifest.hashes)
    results.source = source


def write_export(results: Output, environment: TaskEnvironment, exported: ModelEntity) -> Path:
    """Write the files, and return the one that opens the model. Exports of one model may share a label schema."""
    source, files = environment.model, stored_files(exported)
    assert isinstance(source, FileModel)
    if not files:
        raise OTXError("The task has left its output model empty. Fill it with set_data.")
    settings = from_configurable(environment.model_template.default_settings(), environment.get_hyper_parameters())
    if source.loaded:  # these are for hosts of OTX 1.6 alone
        for key in (WEIGHTS_KEY, *source.loaded.pipeline.export_spec().extra_files(settings)):
            files.pop(key, None)
    is_native = any(
        METADATA_KEY.encode() in content for name, content in files.items() if name.endswith((".xml", ".onnx"))
    )
    files = with_list(
        files,
        environment.model_template,
        "openvino",
        values_of(settings),
        environment.label_schema,
        source.seen,
        is_native,
    )

    schema = results.folder / SCHEMA_FILE
    for name, content in files.items():
        if name == SCHEMA_FILE and schema.is_file() and schema.read_bytes() == content:
            results.keep([name])
        else:
            write_bytes(results.path(name), content)
    main = results.folder / next((name for name in files if name.endswith((".xml", ".onnx"))), MODEL_LIST)
    logger.info("Wrote %s (%.1f MB).", main, sum(map(len, files.values())) / 1e6)
    return main
