"""`otx export` and `otx deploy`: a model as OpenVINO or ONNX files, alone or with the code that runs them."""

import hashlib
import json
import logging
from collections.abc import Mapping
from pathlib import Path

from otx.algorithms.model_files import WEIGHTS_KEY, FileModel, stored_files
from otx.algorithms.task_adapter import create_base_task, create_exported_task
from otx.api.entities.model import ModelEntity, ModelPrecision
from otx.api.entities.task_environment import TaskEnvironment
from otx.api.errors import InputError, OTXError
from otx.api.parameters import values_of
from otx.experiments.models import MODEL_LIST, SCHEMA_FILE, open_model, with_list
from otx.experiments.outputs import PathLike, Run, output_folder
from otx.experiments.workspace import Workspace
from otx.exporting.end_to_end.base import find_end_to_end
from otx.exporting.formats import FORMATS, GRAPH_SUFFIXES, find_format, format_of
from otx.exporting.formats.base import ExportFormat
from otx.exporting.options import DEFAULT_OPSET, ExportOptions
from otx.runtime.engines import METADATA_KEY, ExportedModel
from otx.runtime.files import write_bytes
from otx.runtime.model_metadata import ModelMetadata
from otx.runtime.output import Output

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
    params: Mapping[str, object] | None = None,
) -> Run:
    """Export a model to OpenVINO or ONNX. The result is run against torch before anything is written.

    Args:
        load_weights: A .pth file, a training run's folder, or a URL.
        export_type: openvino or onnx.
        half_precision: Store the weights as FP16.
        dump_features: Add the outputs saliency_map and feature_vector.
        opset: The ONNX opset.
        end_to_end: Put resizing, suppression and thresholds into the graph. This also takes an export, such as INT8.
    """
    export_format = find_format(export_type)
    options = ExportOptions(export_format.name, half_precision, dump_features, opset)
    if end_to_end and dump_features:
        raise InputError("An end-to-end file gives final answers only. Leave out --dump-features.")
    space = Workspace.find(workspace)
    folder = output_folder(output, space, "export", "openvino")
    with Output(folder, "export", force, export_format.engine.file_names()) as results:
        stored = open_model(load_weights, template, space, params, processes=1)  # on the CPU
        if stored.is_export:
            _check_reexport(stored, folder, options, end_to_end)
        metadata = stored.loaded.spec.metadata if stored.loaded else None
        _keep_exports_of(metadata, results)
        exported = _end_to_end(stored, options) if end_to_end else export_model(stored, options)
        weights = write_export(results, stored, exported)
    return Run(folder, weights, metadata.validation if metadata else {})


def deploy(
    template: PathLike | None = None,
    *,
    load_weights: PathLike | None = None,
    runtime: str | None = None,
    output: PathLike | None = None,
    workspace: PathLike | None = None,
    force: bool = False,
    params: Mapping[str, object] | None = None,
) -> Run:
    """Pack a model with its runtime and a demo, as openvino.zip or onnx.zip. A .pth is exported first.

    Args:
        runtime: openvino or onnxruntime. Default: an export's own, and openvino for a .pth.
        params: Parameters of inference, such as a threshold, to store in the package.
    """
    space = Workspace.find(workspace)
    folder = output_folder(output, space, "deploy")
    wanted = None if runtime is None else find_format(runtime, by_runtime=True)
    export_format = choose_format(stored := open_model(load_weights, template, space, params), wanted)
    with Output(folder, "deploy", force, [archive := export_format.archive]) as results:
        if not stored.is_export:
            logger.info("Exporting %s in FP32. To deploy INT8, give the output of `otx optimize`.", stored.path)
        packed = ModelEntity(None, stored.configuration)
        create_exported_task(environment_with_export(stored, ExportOptions(export_format.name))).deploy(packed)
        if (content := packed.exportable_code) is None:
            raise OTXError(f"{stored.template.entrypoints.openvino}.deploy has not set the model's exportable_code.")
        write_bytes(results.path(archive), content)
    logger.info("Wrote %s (%.1f MB).", folder / archive, len(content) / 1e6)
    return Run(folder, folder / archive, stored.loaded.spec.metadata.validation if stored.loaded else {})


def export_model(stored: FileModel, options: ExportOptions) -> ModelEntity:
    opset = {} if options.opset == DEFAULT_OPSET else {"opset": options.opset}  # which a plugin's may not take
    export_type = find_format(options.export_type).export_type
    precision = ModelPrecision.FP16 if options.half_precision else ModelPrecision.FP32
    exported = ModelEntity(None, stored.configuration)
    create_base_task(stored.environment()).export(export_type, exported, precision, options.dump_features, **opset)
    return exported


def environment_with_export(stored: FileModel, options: ExportOptions) -> TaskEnvironment:
    """`options` are for a model that has yet to be exported."""
    environment = stored.environment()
    if not stored.is_export:
        environment.model = export_model(stored, options)
    return environment


def choose_format(stored: FileModel, wanted: ExportFormat | None = None) -> ExportFormat:
    """An export's own format, or the one to export a .pth to."""
    if not isinstance(stored.loaded, ExportedModel):
        return wanted or FORMATS[0]
    if wanted not in (None, own := format_of(stored.loaded)):
        raise InputError(f"{stored.path}: is an {own.name} export, whose format stays. Give its weights.pth.")
    return own


def _check_reexport(stored: FileModel, folder: Path, options: ExportOptions, end_to_end: bool) -> None:
    path, own_type = stored.path, choose_format(stored).name
    if not end_to_end:
        raise InputError(f"{path}: is an export already. Give the weights.pth of a training run.")
    if options != ExportOptions(own_type):
        raise InputError(
            f"{path}: is an export, whose format and precision stay. Give --export-type {own_type} "
            "without --half-precision and --opset, or give the weights.pth of a training run."
        )
    if path.parent.resolve() == folder.resolve():
        raise InputError(f"{path}: is the input, and would be replaced. Choose another output folder.")


def _end_to_end(stored: FileModel, options: ExportOptions) -> ModelEntity:
    if stored.loaded:
        find_end_to_end(stored.loaded.pipeline)  # refuses before the long work
    whole = ModelEntity(None, stored.configuration)
    create_exported_task(environment_with_export(stored, options)).export_end_to_end(whole)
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


def write_export(results: Output, source: FileModel, exported: ModelEntity) -> Path:
    """Write the files, and return the one that opens the model. Exports of one model may share a label schema."""
    if not (files := stored_files(exported)):
        raise OTXError("The task has left its output model empty. Fill it with set_data.")
    settings = source.settings
    if source.loaded:  # these are for hosts of OTX 1.6 alone
        for key in (WEIGHTS_KEY, *source.loaded.pipeline.export_spec().extra_files(settings)):
            files.pop(key, None)
    is_native = any(
        METADATA_KEY.encode() in content for name, content in files.items() if name.endswith(GRAPH_SUFFIXES)
    )
    labels = source.configuration.label_schema
    files = with_list(files, source.template, "openvino", values_of(settings), labels, source.seen, is_native)

    schema = results.folder / SCHEMA_FILE
    for name, content in files.items():
        if name == SCHEMA_FILE and schema.is_file() and schema.read_bytes() == content:
            results.keep([name])
        else:
            write_bytes(results.path(name), content)
    main = results.folder / next((name for name in files if name.endswith(GRAPH_SUFFIXES)), MODEL_LIST)
    logger.info("Wrote %s (%.1f MB).", main, sum(map(len, files.values())) / 1e6)
    return main
