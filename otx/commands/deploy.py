"""`otx deploy`: a model with the code that runs it, as one archive."""

import logging
from collections.abc import Mapping

from otx.algorithms.task_adapter import create_exported_task
from otx.api.entities.model import ModelEntity
from otx.api.errors import OTXError
from otx.commands.export import choose_format, environment_with_export
from otx.experiments.models import open_model
from otx.experiments.outputs import PathLike, Run, output_folder
from otx.experiments.workspace import Workspace
from otx.exporting.formats import find_format
from otx.exporting.options import ExportOptions
from otx.runtime.files import write_bytes
from otx.runtime.output import Output

logger = logging.getLogger(__name__)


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
